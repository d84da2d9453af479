"""The PyTorch twin on meshes, beside its peers.

    python -m benchmarks.torch_mesh           FLOPs, bytes and memory on 8 and 64 simulated ranks
    python -m benchmarks.torch_mesh --time    the time of a step on two real ranks

The counts are for Llama-3-8B's blocks, with float32 weights and the iteration in bfloat16, which
is the only dtype that the peers offer. A rank's payload is what it hands to collectives; its shard
is its part of the matrices, in bfloat16. Extra memory is the peak beyond weights, gradients and
state, on the rank that needs most. `make peers` installs the peers.
"""

import argparse

from benchmarks import torch_mesh_counts as counts
from benchmarks import torch_mesh_timing as timing
from benchmarks.shapes import llama


def main() -> None:
    """Prints the tables that the command line asks for."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layout", action="append", choices=counts.LAYOUTS, help="default: all")
    parser.add_argument("--optimizer", action="append", choices=counts.OPTIMIZERS, help="the same")
    parser.add_argument("--layers", type=int, help="default: 32, or 4 with --time")
    parser.add_argument("--time", action="store_true", help="time real ranks; count nothing")
    parser.add_argument("--width", type=int, default=256, help="of the timed model")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each optimizer")
    args = parser.parse_args()

    if args.time:
        timing.run(llama(args.layers or 4, args.width, hidden=args.width * 7 // 2), args.rounds)
        return
    optimizers, layouts = args.optimizer or counts.OPTIMIZERS, args.layout or list(counts.LAYOUTS)
    for line in counts.table(optimizers, layouts, args.layers or 32):
        print(line, flush=True)
    print(f"\n{counts.planning()}")


if __name__ == "__main__":
    main()
