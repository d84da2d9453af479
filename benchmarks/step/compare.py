"""Every contender on one shape set, in interleaved rounds."""

import dataclasses
import functools
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from benchmarks.shapes import Shapes
from benchmarks.step.contenders import LEARNING_RATE, Contender, first_matrix, gradient
from benchmarks.step.worker import FirstStep, Settings, Worker
from muon_parity import oracle

T = TypeVar("T")
_OPTIONAL_MODULES = {
    "heavyball": "heavyball",
    "gram-newton-schulz": "gram_newton_schulz",
    "dion": "dion",
    "muon_jax+triton": "jax_triton",
}


@dataclasses.dataclass
class Row:
    """One contender's figures. `seconds` has one sample per round, and none if it did not run."""

    name: str
    framework: str
    role: str
    platform: str
    dtype: str
    equal_precision: bool
    flops: int
    seconds: list[float] = dataclasses.field(default_factory=list)
    host_seconds: list[float] = dataclasses.field(default_factory=list)
    error: float | None = None
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    note: str = ""


@dataclasses.dataclass
class Comparison:
    """The rows of one shape set, and each platform's matmul rate in FLOP/s, once per round."""

    title: str
    rows: list[Row]
    matmul_rates: dict[str, list[float]]


def in_turn(items: Sequence[T], round_index: int) -> Sequence[T]:
    """Reverses every other round, so that a drift in the machine's speed favours nobody."""
    return items[::-1] if round_index % 2 else items


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Returns the median of the ratios within each round, which cancels slow changes in load."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=False))


def progress(message: str) -> None:
    """Reports on standard error, which leaves standard output to the table."""
    print(message, file=sys.stderr, flush=True)


def compare(
    title: str,
    shapes: Shapes,
    contenders: Sequence[Contender],
    workers: Mapping[str, Worker],
    settings: Settings,
) -> Comparison:
    """Warms every contender up, checks its first step, and then times them in turn."""
    rows = []
    for contender in contenders:
        progress(f"{title}: first step of {contender.name}")
        rows.append(_prepare(contender, shapes, workers[contender.framework], settings))
    timed = [row for row in rows if row.peak_bytes is not None]

    rates: dict[str, list[float]] = {}
    deadline = time.perf_counter() + settings.least_seconds
    for index in itertools.count():
        if index >= settings.repeats and time.perf_counter() > deadline:
            break
        progress(f"{title}: round {index + 1}")
        for platform, rate in _matmul_rates(workers).items():
            rates.setdefault(platform, []).append(rate)
        for row in in_turn(timed, index):
            if not (_rationed(row) and row.seconds and sum(row.seconds) > settings.patience / 3):
                total, host = workers[row.framework]("sample", row.name)
                row.seconds.append(total)
                row.host_seconds.append(host)
    for row in timed:
        if len(row.seconds) < index:
            row.note = f"timed in {len(row.seconds)} of {index} rounds (see `--patience`)"
    for worker in workers.values():
        worker("clear")
    return Comparison(title, rows, rates)


def _prepare(contender: Contender, shapes: Shapes, worker: Worker, settings: Settings) -> Row:
    """Returns a contender's row with the figures of its first step, or with why it took none."""
    name, device = contender.name, worker.device
    dtype = worker("dtype_of", name)
    equal = dtype[-2:] == device.dtype[-2:]  # the same number of bits
    flops = contender.flops(shapes, device.platform, device.dtype)
    row = Row(name, contender.framework, contender.role, device.platform, dtype, equal, flops)

    if name in _OPTIONAL_MODULES and importlib.util.find_spec(_OPTIONAL_MODULES[name]) is None:
        row.note = "not run: it is not installed"
        return row
    if _rationed(row):
        estimate = flops / worker("matmul_rate", dtype)
        if estimate > settings.patience / 2:
            row.note = (
                f"not run: it forces {dtype}, and at this device's rate for that a step would take "
                f"about {estimate:.2g} s (see `--patience`)"
            )
            return row

    try:
        first: FirstStep = worker("prepare", name, name, shapes)
    except Exception as error:
        if name not in _OPTIONAL_MODULES:
            raise
        reason = str(error).strip().partition("\n")[0]
        row.note = f"not run: it raised {type(error).__name__}: {reason}"
        return row
    row.peak_bytes, row.compile_seconds = first.peak_bytes, first.compile_seconds
    row.note = first.note
    if contender.role != "scale":
        row.error = _worst_error(contender, first.weights, settings.real_gradients)
    return row


def _rationed(row: Row) -> bool:
    """Returns whether a peer forces a dtype that the device may only emulate."""
    return row.role == "peer" and not row.equal_precision


def _matmul_rates(workers: Mapping[str, Worker]) -> dict[str, float]:
    """Returns the best rate that any framework reaches on each platform."""
    rates: dict[str, float] = {}
    for worker in workers.values():
        rate = worker("matmul_rate", worker.device.dtype)
        rates[worker.device.platform] = max(rate, rates.get(worker.device.platform, 0.0))
    return rates


def _worst_error(
    contender: Contender, weights: Mapping[tuple[int, ...], np.ndarray], real: bool
) -> float:
    """Compares weights that started at zero with the contender's own update, done in float64."""
    errors = []
    for shape, weight in weights.items():
        step_size = LEARNING_RATE * oracle.SCALINGS[contender.scaling](*weight.shape)
        expected = -step_size * _direction(shape, contender.coefficients, real)
        errors.append(oracle.relative_error(weight, expected))
    return max(errors)


@functools.lru_cache(maxsize=16)
def _direction(shape: tuple[int, ...], coefficients: str, real: bool) -> np.ndarray:
    return oracle.orthogonalize(first_matrix(gradient(shape, real)), coefficients)
