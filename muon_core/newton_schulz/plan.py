"""The cost model: which products Newton-Schulz does for a shape, a dtype and a platform.

Every choice follows from those and the coefficients, never from a timing, so that all ranks and all
runs make the same one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from muon_core.coefficients import Row
from muon_core.matrix import View
from muon_core.options import HALF_DTYPES, Iteration

Segment = tuple[Row, ...]


class _Platform(NamedTuple):
    block_side: int  # Narrower blocks of a symmetric product lose more speed than they save work.
    most_blocks: int  # Each block is a product of its own to compile and to launch.
    alignment: int  # Blocks begin at multiples of the width that the kernels work in.


# "cpu" is XLA's. Torch has other kernels there, and no products to compile.
_PLATFORMS = {
    "cpu": _Platform(128, 4, 32),
    "torch cpu": _Platform(96, 8, 48),
    "gpu": _Platform(1024, 4, 32),
    "mi200": _Platform(1024, 4, 32),
    "tpu": _Platform(1024, 2, 32),  # Its compiler is slow on each large product.
}

# Below these sides a restart costs little, so `_widest_spread` is tighter.
_SMALL_IN_HALF = 128
_SMALL_IN_FLOAT16 = 256
_SMALL_IN_FLOAT32 = 512

# Up to these sides, no sum is long enough for its rounding errors to add up to 1e-3.
_SHORT_SUMS = 192, 512


@dataclasses.dataclass(frozen=True)
class NSPlan:
    """The products that orthogonalize one n x m matrix, n <= m.

    Attributes:
        segments: The steps, divided at the restarts. A segment of one step is a standard step;
            a longer one iterates on the Gram matrix.
        householder: Whether to iterate on a Householder reflection of the matrix.
        edges: Where the blocks of a symmetric product begin and end, from 0 to n.
        dtype: The type of the products.
        flops: The cost of all products, apart from a reflection's few with a vector.
        chunk: How many such matrices to batch at most.
        lanes: Into how many independent parts to divide a full chunk. XLA gives a batch of small
            products one core of a CPU, so only other batches can keep a second core busy.
        shares: Whether it may run in `shared_launches`.
    """

    segments: tuple[Segment, ...]
    householder: bool
    edges: tuple[int, ...]
    dtype: str
    flops: int
    chunk: int
    lanes: int
    shares: bool


@functools.lru_cache(maxsize=4096)
def ns_plan(n: int, m: int, iteration: Iteration, platform: str, param_dtype: str) -> NSPlan:
    """Returns the cheapest plan that is accurate for an n x m matrix or its transpose."""
    n, m = sorted((n, m))
    dtype = iteration.dtype_on(platform, param_dtype)
    edges = _edges(n, iteration, platform)
    triangle = sum((stop - start) * stop for start, stop in itertools.pairwise(edges))

    def cost(steps: int) -> int:
        # X X^T and Q X, then R R for each step, and Q Z, R Z and Z (R Z) for each but one.
        return 2 * (triangle * m + n * n * m + (4 * steps - 3) * triangle * n)

    # Matrices can share launches only if they have one schedule, so squares follow the others.
    shares = iteration.shares_on(platform, param_dtype)
    fewest = iteration.method == "gram" or (shares and dtype == "float16")

    # best[i] is (what to minimize, the worst spread, the segments) for the first i steps.
    rows = iteration.rows
    best: list[tuple[int, float, tuple[Segment, ...]]] = [(0, 0.0, ())]
    for stop in range(1, len(rows) + 1):
        choices = []
        for start in range(stop):
            widest = _widest_spread(start, stop, n, dtype, iteration)
            spread = _spread(rows[:start], rows[start:stop]) if 0 < widest < math.inf else 0.0
            if spread < widest:
                total, worst, segments = best[start]
                total += 1 if fewest else cost(stop - start)
                choices.append((total, max(worst, spread), (*segments, rows[start:stop])))
        best.append(min(choices))
    segments = best[-1][2]
    flops = sum(cost(len(segment)) for segment in segments)
    blocks = len(edges) - 1
    chunk = _chunk(n, m, blocks, platform)
    if workspace := iteration.backend.workspace:  # The most copies of X and n x n matrices at once.
        entries = max(2 * m + 5 * n, 3 * m + n) * n
        chunk = max(1, workspace // ((2 if dtype in HALF_DTYPES else 4) * entries))
    in_lanes = platform == "cpu" and blocks == 1 and not iteration.backend.fixed_order
    lanes = min(4, chunk) if in_lanes else 1
    householder = dtype not in HALF_DTYPES and (n > _SHORT_SUMS[0] or m > _SHORT_SUMS[1])
    return NSPlan(segments, householder, edges, dtype, flops, chunk, lanes, shares)


def shared_launches(batches: Sequence[tuple[float, NSPlan]]) -> list[list[int]]:
    """Gathers batches that can do their n x n products together.

    Each is given by the share of the work space that it needs, and its plan. It joins the first
    alike ones that leave it room.
    """
    launches: list[list[int]] = []
    rooms: dict[object, dict[int, float]] = {}
    for i, (share, plan) in enumerate(batches):
        room = rooms.setdefault((plan.edges[-1], plan.segments, plan.dtype), {})
        need = share if plan.shares else math.inf
        if (at := next((at for at in room if room[at] >= need - 1e-9), None)) is None:
            at = len(launches)
            launches.append([])
        launches[at].append(i)
        if (left := room.pop(at, 1.0) - need) > 0:
            room[at] = left
    return launches


def slab_flops(
    view: View,
    iteration: Iteration,
    platform: str,
    param_dtype: str,
    kept: Sequence[int] | None = None,
) -> int:
    """Returns the cost of all matrices in one slab of `view`, or of `kept` lines of each part."""
    where = iteration, platform, param_dtype
    return sum(
        count * ns_plan(kept[i] if kept else min(sides), max(sides), *where).flops
        for i, (count, *sides) in enumerate(view.slab.matrices)
    )


def _chunk(n: int, m: int, blocks: int, platform: str) -> int:
    elements = n * m
    if platform == "cpu" and blocks == 1:  # XLA runs smaller lanes one after the other.
        fitting = 2**20 // elements
    elif platform == "cpu":  # A batch should fit the cache.
        fitting = min(4, 2**21 // elements)
    elif platform == "torch cpu":  # Each thread takes its own X, R, Z and Q, a block at a time.
        fitting = 2**20 * max(2, blocks) // (elements + 3 * n * n)
        if blocks > 1:  # Threads lose time if they share a narrow product.
            fitting = max(fitting, min(2, 2**23 // elements))
    else:  # Enough to keep an accelerator busy.
        fitting = 2**26 // elements
    return 2 ** int(math.log2(max(1, fitting)))  # A power of two divides evenly among threads.


def _edges(n: int, iteration: Iteration, platform: str) -> tuple[int, ...]:
    if iteration.backend.fixed_order:
        return 0, n  # Each block would round its operands to the grid again.
    if tile := iteration.backend.tile:
        return *range(0, n, tile), n
    side, most, alignment = _PLATFORMS[platform]
    blocks = max(1, min(n // side, most))
    return *(n * i // blocks // alignment * alignment for i in range(blocks)), n


def _widest_spread(start: int, stop: int, n: int, dtype: str, iteration: Iteration) -> float:
    """Returns the spread that a segment must stay under, which is 0 if it has too many steps.

    The figures come from errors measured on real and low-rank gradients, and the parity tests hold
    them to the limits in docs/parity.md.
    """
    if (steps := stop - start) == 1:
        return math.inf
    is_small = dtype in HALF_DTYPES and n < _SMALL_IN_HALF and iteration.method == "auto"
    if iteration.method == "standard" or is_small:
        return 0.0
    # The first segment cancels the most, and any later one would amplify the error of a long one.
    if dtype == "float16" and n >= _SMALL_IN_FLOAT16 and start:
        return 200.0 if steps == 2 else 100.0 if (steps, stop) == (3, len(iteration.rows)) else 0.0
    if dtype in HALF_DTYPES or iteration.backend.fixed_order:
        return 150.0 if steps == 2 else 0.0
    return 0.0 if steps > 16 else 150.0 if n < _SMALL_IN_FLOAT32 else 1000.0


@functools.lru_cache(maxsize=4096)
def _spread(before: Segment, segment: Segment) -> float:
    """Returns the largest over the smallest factor by which a segment multiplies a singular value.

    A segment accumulates those factors in Q without looking at X again, so rounding errors in the
    directions that grow most leak into the directions that grow least.
    """
    sigma = np.linspace(0.0, 1.0, 1025)
    factors = [np.ones_like(sigma)]
    with np.errstate(all="ignore"):  # A user's coefficients may diverge.
        for step, (a, b, c) in enumerate(before + segment):
            square = sigma * sigma
            factor = a + (b + c * square) * square
            sigma = sigma * factor
            if step >= len(before):
                factors.append(factors[-1] * factor)
        spread = float(np.abs(factors).max() / np.abs(factors).min())
    return spread if math.isfinite(spread) else math.inf
