"""Times `assert_same_update` on Llamas that have no weights: a scanned tree and Transformers' own.

python -m benchmarks.same_update --dtype bfloat16
"""

import argparse
import resource
import time

import jax

from muon_parity import assert_same_update
from parity_tests import ports

# Width, hidden width, layers, heads, key heads and vocabulary.
SIZES = {"135M": (576, 1536, 30, 9, 3, 49152), "1B": (2048, 5632, 22, 32, 4, 32000)}


def main() -> None:
    """Prints the time and the peak memory of one check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    params, port = ports.llama(*SIZES[args.size], args.dtype)
    start = time.perf_counter(), time.process_time()
    assert_same_update(params, port, name_map=ports.LLAMA_NAMES, weight_decay=0.1)
    wall, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
    count = sum(x.size for x in jax.tree.leaves(params))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{count:,} parameters: {wall:.0f} s, {cpu:.0f} s of CPU time, {memory:.1f} GiB at most")


if __name__ == "__main__":
    main()
