"""One process per framework, so that their thread pools and allocators never meet."""

import abc
import dataclasses
import importlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.shapes import Shapes
from muon_core.options import Options


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command line chose.

    Attributes:
        repeats: The least number of interleaved rounds.
        least_seconds: A shape set gets further rounds until it has been timed for this long.
        dtype: The dtype of the iteration. None takes the twins' default for the device.
        compile_peers: Whether peers may use torch.compile. None allows it on accelerators.
        patience: The seconds per shape set spent on a peer that forces another precision.
        sample_seconds: A faster step is repeated until one sample has lasted this long.
        real_gradients: Whether the gradients come from training a small language model.
    """

    repeats: int = 3
    least_seconds: float = 20.0
    dtype: str | None = None
    compile_peers: bool | None = None
    patience: float = 10.0
    sample_seconds: float = 0.1
    real_gradients: bool = False

    def dtype_on(self, platform: str) -> str:
        """Returns the dtype of the iteration on "cpu", "gpu" or "tpu"."""
        return Options(ns_dtype=self.dtype).iteration().dtype_on(platform, "float32")


@dataclasses.dataclass(frozen=True)
class Device:
    """Where a worker runs, and the dtype that counts as equal precision there."""

    platform: str
    name: str
    version: str
    dtype: str
    runs_triton: bool = False


@dataclasses.dataclass(frozen=True)
class FirstStep:
    """What a contender's first, untimed step showed.

    Attributes:
        compile_seconds: The time spent tracing and compiling.
        state_bytes: The size of the optimizer's state.
        peak_bytes: The most that it allocated at once, state included.
        weights: For each distinct shape one (out, in) matrix, which was zero before the step.
        note: How it was run, if not as it ships.
    """

    compile_seconds: float
    state_bytes: int
    peak_bytes: int
    weights: dict[tuple[int, ...], np.ndarray]
    note: str = ""


class Seconds(NamedTuple):
    """How long a call took until the device had finished, and until the host had launched it."""

    total: float
    host: float


class Bench(abc.ABC):
    """A framework's side of the benchmark. It lives in the worker process."""

    device: Device

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Each callable takes one step and returns its duration.
        self.steps: dict[str, Callable[[], Seconds]] = {}

    def clear(self) -> None:
        """Frees every contender's weights and state."""
        self.steps.clear()

    def sample(self, key: str) -> Seconds:
        """Returns the seconds per step of a prepared contender."""
        durations = [self.steps[key]()]
        deadline = time.perf_counter() + self.settings.sample_seconds - durations[0].total
        while time.perf_counter() < deadline:
            durations.append(self.steps[key]())
        return Seconds(*np.median(durations, axis=0).tolist())

    def matmul_rate(self, dtype: str) -> float:
        """Returns the best FLOP/s of square products, grown until one is long enough to time."""
        best = 0.0
        for size in 2 ** np.arange(7, 14):
            multiply = self.matmul(int(size), dtype)
            seconds = min(multiply(), multiply())
            best = max(best, 2 * float(size) ** 3 / seconds)
            if seconds > self.settings.sample_seconds / 4:
                break
        return best

    @abc.abstractmethod
    def matmul(self, size: int, dtype: str) -> Callable[[], float]:
        """Returns a function that times one product of two (size, size) matrices."""

    @abc.abstractmethod
    def dtype_of(self, name: str) -> str:
        """Returns the dtype that a contender multiplies in."""

    @abc.abstractmethod
    def prepare(self, key: str, name: str, shapes: Shapes) -> FirstStep:
        """Builds a contender, takes its first step and keeps it in `steps` under `key`."""


class Worker:
    """A fresh process that holds one framework's `Bench` and sleeps between calls."""

    def __init__(self, framework: str, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context)
        self.device: Device = self._pool.submit(_start, framework, settings).result()

    def __call__(self, method: str, *args: Any) -> Any:
        """Calls a method of the bench and waits for its result."""
        time.sleep(0.02)  # the other worker's threads spin for a moment before they sleep
        return self._pool.submit(_call, method, *args).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()


_bench: Bench


def _start(framework: str, settings: Settings) -> Device:
    global _bench
    _bench = importlib.import_module(f"benchmarks.step.{framework}_bench").create(settings)
    return _bench.device


def _call(method: str, *args: Any) -> Any:
    return getattr(_bench, method)(*args)
