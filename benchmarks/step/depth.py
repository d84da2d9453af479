"""How the twins' step time, workspace and compile time grow with a model's depth."""

import dataclasses
from collections.abc import Mapping
from statistics import fmean

from benchmarks.shapes import gpt2
from benchmarks.step.compare import in_turn, progress
from benchmarks.step.worker import FirstStep, Settings, Worker

GROWTH = 10


@dataclasses.dataclass
class Run:
    """One twin at one depth. The workspace is all that a step allocates beyond the state."""

    name: str
    layers: int
    workspace_bytes: int
    seconds: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class DepthStudy:
    """Each twin's shallow and deep run, and the JAX compile times of an unscanned model."""

    width: int
    runs: list[tuple[Run, Run]]
    compiled_layers: int
    compile_seconds: dict[str, list[float]]


def study_depth(
    layers: int, compiled_layers: int, width: int, workers: Mapping[str, Worker], settings: Settings
) -> DepthStudy:
    """Measures GPT-2's blocks at `layers` and at ten times as many."""
    runs = [
        _grow(f"muon_{framework}", layers, width, worker, settings)
        for framework, worker in workers.items()
    ]
    compile_seconds: dict[str, list[float]] = {}
    for index in range(settings.repeats if "jax" in workers else 0):
        for name in in_turn(("muon_jax", "optax.contrib.muon"), index):
            progress(f"depth: compiling {compiled_layers} layers with {name}")
            with Worker("jax", settings) as fresh:  # no cache of any kind is warm
                seconds = fresh("compile_seconds", name, gpt2(compiled_layers, width))
            compile_seconds.setdefault(name, []).append(seconds)
    return DepthStudy(width, runs, compiled_layers, compile_seconds)


def _grow(
    name: str, layers: int, width: int, worker: Worker, settings: Settings
) -> tuple[Run, Run]:
    def prepare(depth: int) -> Run:
        progress(f"depth: first step of {name} with {depth} layers")
        first: FirstStep = worker("prepare", str(depth), name, gpt2(depth, width))
        return Run(name, depth, first.peak_bytes - first.state_bytes)

    runs = prepare(layers), prepare(GROWTH * layers)
    for index in range(settings.repeats):
        progress(f"depth: round {index + 1} of {settings.repeats} of {name}")
        for run in in_turn(runs, index):
            # Both depths are timed for equally long, so that a short pause cannot favour either.
            steps = GROWTH * layers // run.layers
            run.seconds.append(fmean(worker("sample", str(run.layers)).total for _ in range(steps)))
    worker("clear")
    return runs
