"""Deep models whose layers are separate arrays, beside `optax.contrib.muon`, on a CPU.

Each is compiled twice: as a step that updates weights and state in place, and as `update` alone
with nothing donated, where XLA can keep small temporaries in the memory of the results.

    python -m benchmarks.jax_unscanned [--rounds 100]
"""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks import hlo
from benchmarks.jax_mesh import (
    LAYOUTS,
    ONE_DEVICE,
    OURS,
    PEER,
    compile_step,
    step_cost_in_subprocess,
    transformation,
)
from benchmarks.shapes import Shapes, gpt2, llama3_8b

NARROW: dict[str, Shapes] = {
    "48 layers of 64 x 64": {f"blocks.{i}.mlp.dense.weight": (64, 64) for i in range(48)},
    "48 GPT-2 blocks of width 64": gpt2(48, 64),
}
LARGE: dict[str, Shapes] = {
    "Llama-3-8B's MLPs": {name: x for name, x in llama3_8b().items() if ".mlp." in name},
    "Llama-3-8B": llama3_8b(),
}
PROGRAMS = {"in place": True, "`update` alone": False}
# Returns processor and wall-clock seconds.
Timer = Callable[[], tuple[float, float]]


def _contender(optimizer: str, shapes: Shapes, in_place: bool) -> tuple[int, Timer]:
    """Returns the bytes of a step's temporaries, and a function that takes and times a step."""
    step, random = (
        compile_step(optimizer, shapes, ONE_DEVICE, in_place=in_place),
        np.random.default_rng(0),
    )
    kernels, shardings = ONE_DEVICE.kernels(shapes), step.input_shardings[0]
    params, grads = (
        {name: random.standard_normal(shape, np.float32) for name, (shape, _) in kernels.items()}
        for _ in range(2)
    )
    state = transformation(optimizer, shardings[0], ONE_DEVICE.matrix_axes).init(params)
    arguments = [*jax.device_put((params, state, grads), shardings)]

    def timed() -> tuple[float, float]:
        processor, clock = time.process_time(), time.perf_counter()
        results = jax.block_until_ready(step(*arguments))
        seconds = time.process_time() - processor, time.perf_counter() - clock
        if in_place:
            arguments[:2] = results
        return seconds

    return hlo.measure(step).temp_bytes, timed


def main() -> None:
    """Prints both tables. Each cell has `muon_jax` first and Optax second, or is their ratio."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds

    print("| one device | program | temporary MB | ratio | processor time | wall-clock time |")
    print("|---|---|--:|--:|--:|--:|")
    for name, shapes in NARROW.items():
        for program, in_place in PROGRAMS.items():
            sizes, timers = zip(
                *(_contender(x, shapes, in_place) for x in (OURS, PEER)), strict=True
            )
            ours, theirs = np.array(sizes) / 1e6
            seconds = np.array([[timed() for timed in timers] for _ in range(rounds + 1)])[1:]
            processor, clock = np.median(seconds[:, 0] / seconds[:, 1], 0)
            print(
                f"| {name} | {program} | {ours:.2f} / {theirs:.2f} | {ours / theirs:.2f}x "
                f"| {processor:.2f}x | {clock:.2f}x |",
                flush=True,
            )

    print("\n| FSDP on 8 devices | program | temporary GB | ratio | collectives |")
    print("|---|---|--:|--:|--:|")
    for name, shapes in LARGE.items():
        for program, in_place in PROGRAMS.items():
            a, b = (
                step_cost_in_subprocess(x, shapes, LAYOUTS["FSDP"], in_place=in_place)
                for x in (OURS, PEER)
            )
            print(
                f"| {name} | {program} | {a.temp_bytes / 1e9:.2f} / {b.temp_bytes / 1e9:.2f} "
                f"| {a.temp_bytes / b.temp_bytes:.2f}x "
                f"| {a.collective_count} / {b.collective_count} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
