"""Sweeps the kernels' tiles on this card, beside its dense product, and prints the best.

Paste the entries into `TABLE` in `muon_core/tuning.py`. It needs only torch, NumPy and Triton.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import muon_torch
from muon_core import tuning
from muon_core.newton_schulz.products import Factors
from muon_core.tuning import Product, Stage, Tiling
from muon_torch import devices
from muon_torch.backends.triton.symmetric import GRAM, symmetric_product

SIDES = 8192, 4096, 2048, 1024, 512, 256, 128, 64, 32
COUNTS = 256, 64, 16, 8, 4, 2, 1
STAGES = [Stage(entries, warps) for entries in (2048, 4096, 8192) for warps in (4, 8)]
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
    tiling: Tiling
    ours: Times
    dense: Times


def milliseconds(function: Callable[[], Any]) -> float:
    """Returns the median time that the card takes."""
    return triton.testing.do_bench(function, warmup=5, rep=20, return_mode="median")


def candidates(card: str) -> list[Tiling]:
    """Returns the forms to try: today's, and a grid around them."""
    has_tma = card.startswith("sm_") and int(card[3:]) >= 90
    grid = itertools.product(_TILES, (4, 16), (3, 4), sorted({False, has_tma}))
    found = [Tiling(*tile, group, warps, *rest) for (*tile, warps), group, *rest in grid]
    found += (x.tiling for x in tuning.entries(card) if isinstance(x, Product) and x.bits == 16)
    return [*dict.fromkeys(found)]


def sweep(side: int, count: int, forms: Sequence[Tiling], device: torch.device) -> Winner:
    """Times every form that fits the card and gives the dense product's result."""
    x = torch.randn(count, side, _RATIO * side, dtype=torch.float16, device=device) / side**0.5 / 2
    gram = functools.partial(torch.bmm, x, x.mT)
    r = gram()
    square = functools.partial(torch.baddbmm, r, r, r, alpha=2.0, beta=-4.75)
    times = {}
    for tiling in forms:
        if tiling.height > side or tiling.programs(side) > 4096:  # Far too large, or too small.
            continue
        ours = [
            functools.partial(symmetric_product, y, y, factors, tiling)
            for y, factors in ((x, GRAM), (r, _POLYNOMIAL))
        ]
        try:
            results = [product() for product in ours]
        except triton.OutOfResources:
            continue
        if all(
            map(functools.partial(torch.allclose, rtol=4e-3, atol=1e-3), results, (r, square()))
        ):
            times[tiling] = Times(*map(milliseconds, ours))
        else:
            print(f"{tiling} is WRONG for {count} x {side}, and left out.", file=sys.stderr)
    best = min(times, key=lambda tiling: times[tiling].total)
    return Winner(side, count, best, times[best], Times(*map(milliseconds, (gram, square))))


def entries(winners: Sequence[Winner], measured: str) -> Iterator[Product]:
    """Turns winners, largest first, into the entries that would choose them."""
    for side, alike in itertools.groupby(winners, lambda x: x.side):
        choices = itertools.groupby(alike, lambda x: (x.tiling, x.dense.gram < x.ours.gram))
        runs = [(*choice, min(x.count for x in run)) for choice, run in choices]
        for i, (tiling, dense_gram, fewest) in enumerate(runs, start=1):
            programs = fewest * tiling.programs(side) if i < len(runs) else 0
            yield Product(side, programs, tiling, dense_gram, measured=measured)


def stage_milliseconds(stage: Stage, device: torch.device) -> float:
    """Times a step of both halves, on bfloat16 weights."""
    params = {name: torch.ones(STAGE_SHAPE, dtype=torch.bfloat16, device=device) for name in "ab"}
    for param in params.values():
        param.requires_grad_().grad = torch.randn_like(param)
    rules: Any = {"a": muon_torch.Matrix(inputs=2, outputs=1), "b": "adamw"}
    options: Any = {"ns_kernel": "triton", "ns_dtype": "float16", "ns_steps": 1}
    with mock.patch.object(tuning, "stage", lambda _: stage):
        return milliseconds(muon_torch.Muon(params, rules=rules, **options).step)


def report(device: torch.device, name: str, sides: Sequence[int]) -> Iterator[str]:
    """Yields a table of the winners' speed over the dense product's, and then the entries."""
    card, winners = devices.architecture(device), []
    yield "| side | matrices | tiling | X X^T, over dense | n x n, over dense | dense TFLOPS |"
    yield "|--:|--:|---|--:|--:|--:|"
    for side, count in itertools.product(sorted(set(sides), reverse=True), COUNTS):
        if count == 1 or count * side * side <= 2**27:
            with devices.full_precision(device):
                winners.append(x := sweep(side, count, candidates(card), device))
            ratios = (f"{dense / ours:.2f}x" for dense, ours in zip(x.dense, x.ours, strict=True))
            rate = f"{2 * count * side**3 / x.dense.square / 1e9:,.0f}"
            yield f"| {' | '.join(map(str, (side, count, tuple(x.tiling), *ratios, rate)))} |"
    stage = min(STAGES, key=functools.partial(stage_milliseconds, device=device))
    yield f"\n    {card!r}: ("
    for entry in (*entries(winners, name), stage._replace(measured=name)):
        yield f"        {entry!r},"
    yield "    ),"


def main() -> None:
    """Runs the sweep that the command line asks for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=SIDES, choices=SIDES)
    sides = parser.parse_args().sides
    if not torch.cuda.is_available() or devices.interprets_triton():
        parser.error("This needs a GPU that torch can use, and TRITON_INTERPRET unset.")
    device = torch.device("cuda", torch.cuda.current_device())
    for line in report(device, torch.cuda.get_device_name(), sides):
        print(line, flush=True)


if __name__ == "__main__":
    main()
