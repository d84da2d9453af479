"""Sweeps the kernels' tiles on this card, beside its dense product, and prints the best.

Paste the entries into `TABLE` in `muon_core/tuning.py`. It needs only torch, NumPy and Triton.
"""

import argparse
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import muon_torch
from muon_core import tuning
from muon_core.newton_schulz.products import Factors
from muon_core.tuning import Product, Stage, Tiles
from muon_torch import devices
from muon_torch.backends.triton.symmetric import GRAM, symmetric_product

SIDES = 8192, 4096, 2048, 1024, 512, 256, 128, 64, 32
COUNTS = 256, 64, 16, 8, 4, 2, 1
STAGES = [*itertools.product((1024, 2048, 4096, 8192), (4, 8))]  # Entries and warps.
STAGE_SHAPE = 256, 64, 8192  # So flat that its products take no time.

_RATIO = 4  # The long side over the short one.
_POLYNOMIAL = Factors(2.0, -4.75)
# Height, width, depth and warps.
_TILES = [(128, 256, 64, 8), (128, 128, 64, 8), (128, 128, 64, 4), (64, 128, 64, 4)]
_TILES += [(64, 64, 64, 4), (32, 32, 32, 2)]


class Times(NamedTuple):
    """Milliseconds for X X^T, and for a product between n x n matrices."""

    gram: float
    square: float

    @property
    def total(self) -> float:
        """Those of five steps with one restart."""
        return 2 * self.gram + 14 * self.square


class Winner(NamedTuple):
    """The fastest form for `count` matrices with this short side, and the dense product's times."""

    side: int
    count: int  # type: ignore[assignment]
    tiling: Tiles
    ours: Times
    dense: Times


def milliseconds(function: Callable[[], Any]) -> float:
    """Returns the median time that the card takes."""
    return triton.testing.do_bench(function, warmup=5, rep=20, return_mode="median")


def candidates(card: str) -> list[Tiles]:
    """Returns the forms to try: today's, and a grid around them."""
    has_tma = card.startswith("sm_") and int(card[3:]) >= 90
    grid = itertools.product(_TILES, (4, 16), (3, 4), sorted({False, has_tma}))
    found = [Tiles(*tile, group, warps, *rest) for (*tile, warps), group, *rest in grid]
    found += (x.tiling for x in tuning.entries(card) if isinstance(x, Product) and x.bits == 16)
    return [*dict.fromkeys(found)]


def sweep(side: int, count: int, forms: Sequence[Tiles], device: torch.device) -> Winner:
    """Returns the fastest form that runs, and that gives the dense products' results."""
    x = torch.randn(count, side, _RATIO * side, dtype=torch.float16, device=device) / side**0.5 / 2
    gram = functools.partial(torch.bmm, x, x.mT)
    r = gram()
    square = functools.partial(torch.baddbmm, r, r, r, alpha=2.0, beta=-4.75)
    shifted = square().add_(r).add_(torch.eye(side, device=device), alpha=0.5)
    # The first two are timed. The others differ from them only in a load or a term.
    cases = [(x, GRAM, r), (r, _POLYNOMIAL, square()), (x.mT.contiguous().mT, GRAM, r)]
    cases += [(r, _POLYNOMIAL._replace(gamma=1.0, delta=0.5), shifted)]

    def timed(tiling: Tiles) -> Times:
        calls = (functools.partial(symmetric_product, y, y, *how, tiling) for y, *how, _ in cases)
        return Times(*map(milliseconds, itertools.islice(calls, 2)))

    def verified(tiling: Tiles) -> bool:
        for y, factors, expected in cases:
            result = symmetric_product(y, y, factors, tiling)
            torch.testing.assert_close(result, expected, rtol=4e-3, atol=1e-3)
        return True

    fitting = (x for x in forms if x.height <= side and x.programs(side) <= 4096)
    times = {tiling: x for tiling in fitting if (x := _unless_it_fails(timed, tiling))}
    ranked = sorted(times, key=lambda tiling: times[tiling].total)
    best = next(tiling for tiling in ranked if _unless_it_fails(verified, tiling))
    return Winner(side, count, best, times[best], Times(*map(milliseconds, (gram, square))))


def _unless_it_fails(function: Callable[[Tiles], Any], tiling: Tiles) -> Any:
    try:
        return function(tiling)
    except triton.OutOfResources:
        return None
    except Exception as raised:  # Compilers raise all kinds.
        print(f"{tiling} is left out: {raised}", file=sys.stderr)
        return None


def entries(winners: Sequence[Winner], measured: str) -> Iterator[Product]:
    """Turns winners, largest first, into the entries that would choose them."""
    for side, alike in itertools.groupby(winners, lambda x: x.side):
        choices = itertools.groupby(alike, lambda x: (x.tiling, x.dense.gram < x.ours.gram))
        runs = [(*choice, min(x.count for x in run)) for choice, run in choices]
        for i, (tiling, dense_gram, fewest) in enumerate(runs, start=1):
            programs = fewest * tiling.programs(side) if i < len(runs) else 0
            yield Product(side, programs, tiling, dense_gram, measured=measured)


def stage_milliseconds(stage: Stage, device: torch.device) -> float:
    """Times a step of one half, on bfloat16 weights."""
    param = torch.ones(STAGE_SHAPE, dtype=torch.bfloat16, device=device, requires_grad=True)
    param.grad = torch.randn_like(param)
    rule = muon_torch.Matrix(inputs=2, outputs=1) if stage.half == "muon" else "adamw"
    options: Any = {"ns_kernel": "triton", "ns_dtype": "float16", "ns_steps": 1}
    with (
        mock.patch.object(tuning, "stage", lambda *_: stage),
        warnings.catch_warnings(action="ignore"),
    ):
        return milliseconds(muon_torch.Muon({"w": param}, rules={"w": rule}, **options).step)


def report(device: torch.device, name: str) -> Iterator[str]:
    """Yields a table of the winners' speed over the dense product's, and then the entries."""
    card, winners = devices.architecture(device), []
    yield "| side | matrices | tiling | X X^T, over dense | n x n, over dense | dense TFLOPS |"
    yield "|--:|--:|---|--:|--:|--:|"
    for side, count in itertools.product(SIDES, COUNTS):
        if count == 1 or count * side * side <= 2**27:
            with devices.full_precision(device):
                winners.append(x := sweep(side, count, candidates(card), device))
            ratios = (f"{dense / ours:.2f}x" for dense, ours in zip(x.dense, x.ours, strict=True))
            rate = f"{2 * count * side**3 / x.dense.square / 1e9:,.0f}"
            yield f"| {' | '.join(map(str, (side, count, tuple(x.tiling), *ratios, rate)))} |"
    found: list[Product | Stage] = [*entries(winners, name)]
    for half in "muon", "adamw":
        stages = (Stage(half, *sizes, measured=name) for sizes in STAGES)
        found.append(min(stages, key=functools.partial(stage_milliseconds, device=device)))
    yield f"\n    {card!r}: ("
    yield from (f"        {entry!r}," for entry in found)
    yield "    ),"


def main() -> None:
    """Runs the sweep on the current card."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available() or devices.interprets_triton():
        parser.error("This needs a GPU that torch can use, and TRITON_INTERPRET unset.")
    device = torch.device("cuda", torch.cuda.current_device())
    for line in report(device, torch.cuda.get_device_name()):
        print(line, flush=True)


if __name__ == "__main__":
    main()
