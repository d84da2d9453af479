"""Every tile and threshold of the Triton kernels, by architecture and size.

`make tune` measures them on your card and prints the entries to paste into `TABLE`. A step times
nothing and asks the card only for its architecture, so replicas choose alike and get the same bits.
"""

from collections.abc import Iterator
from typing import NamedTuple


class Tiles(NamedTuple):
    """One form of the symmetric kernel, under the names that its launch takes.

    Attributes:
        height: The rows of a program's tile.
        width: Its columns: as many, or twice as many.
        depth: The terms that it adds at a time.
        group: How many rows of `width` x `width` blocks run together, to share the cache.
        num_warps: The warps of a program.
        num_stages: How many of its loads are in flight.
        tma: Whether those are bulk tensor copies, which need rows at multiples of 16 bytes.
    """

    height: int
    width: int
    depth: int
    group: int
    num_warps: int
    num_stages: int
    tma: bool = False

    def programs(self, side: int) -> int:
        """Returns how many programs a (side, side) result takes."""
        blocks = -(-side // self.width)
        return blocks * (blocks + 1) // 2 * (self.width // self.height)

    def blocks(self, by_columns: bool) -> list[list[int]]:
        """Returns what a bulk copy reads of each operand, as that lies in memory."""
        sides = self.height, self.width
        return [[1, self.depth, n] if by_columns else [1, n, self.depth] for n in sides]


class Product(NamedTuple):
    """How to launch a symmetric product.

    Attributes:
        side: The least side of the result.
        programs: The fewest programs that the launch may have. Fewer leave the card idle.
        tiling: The kernel's form.
        dense_gram: Whether X X^T is the framework's product instead, which can cut its long sums.
        bits: The size of the type.
        measured: The card on which this entry won a sweep, or None for an estimate.
    """

    side: int
    programs: int
    tiling: Tiles
    dense_gram: bool = False
    bits: int = 16
    measured: str | None = None


class Stage(NamedTuple):
    """How to launch the element-wise kernels of the "muon" or "adamw" half, for each program."""

    half: str
    entries: int
    num_warps: int
    measured: str | None = None


ANY = "any"

# The first entry that fits is taken: from the card's own, and then from those for any card, which
# need no more shared memory than the 64 KiB of AMD's and the 99 KiB of sm_89.
TABLE: dict[str, tuple[Product | Stage, ...]] = {
    "sm_90": (
        # One wide program fills a multiprocessor. In under eight waves, the last wastes too much.
        Product(2048, 1056, Tiles(128, 256, 64, 8, 8, 4, tma=True), measured=None),
        Product(512, 132, Tiles(128, 128, 64, 16, 8, 3, tma=True), measured=None),
        Product(256, 264, Tiles(64, 64, 64, 16, 4, 4, tma=True), measured=None),
        Product(256, 0, Tiles(64, 64, 64, 16, 4, 4, tma=True), dense_gram=True, measured=None),
    ),
    "sm_100": (
        Product(2048, 256, Tiles(128, 256, 64, 8, 8, 4, tma=True), measured=None),
        Product(512, 148, Tiles(128, 128, 64, 16, 8, 3, tma=True), measured=None),
        Product(256, 296, Tiles(64, 64, 64, 16, 4, 4, tma=True), measured=None),
        Product(256, 0, Tiles(64, 64, 64, 16, 4, 4, tma=True), dense_gram=True, measured=None),
    ),
    "sm_120": (Product(512, 170, Tiles(128, 128, 64, 16, 8, 3, tma=True), measured=None),),
    ANY: (
        Product(512, 108, Tiles(128, 128, 64, 8, 8, 3), measured=None),
        Product(256, 216, Tiles(64, 64, 64, 8, 4, 3), measured=None),
        Product(256, 0, Tiles(64, 64, 64, 8, 4, 3), dense_gram=True, measured=None),
        Product(33, 0, Tiles(64, 64, 64, 8, 4, 3), measured=None),
        Product(0, 0, Tiles(32, 32, 32, 8, 2, 2), measured=None),
        Product(33, 0, Tiles(64, 64, 32, 8, 4, 2), bits=32, measured=None),
        Product(0, 0, Tiles(32, 32, 32, 8, 2, 2), bits=32, measured=None),
        Stage("muon", 4096, 8, measured=None),
        Stage("adamw", 1024, 4, measured=None),
    ),
}
_LIKE = {"sm_103": "sm_100", "sm_121": "sm_120"}  # Cards that use another's entries.

# Ranks with different cards must make one plan, so these hold for all. None is measured.
PLANNED_TILE = 128  # The side by which the cost model counts a triangle.
WIDEST_RUN = 1024  # The entries of a row that share one scale on their way to the owner.
SQUARE_RUN = 64  # Those of weights stored as (in, out), where a tile must read well either way.
NORM_BLOCK = 1024  # How many of those scales a norm adds up at a time.
WORKSPACE = 1_700_000_000  # The bytes that the matrices of shared launches may fill.


def product(
    card: str, count: int, side: int, bits: int, is_aligned: bool, tried: Tiles | None = None
) -> Product:
    """Returns how to launch `count` products with this side.

    Args:
        card: The architecture, such as "sm_90" or "gfx942".
        count: The matrices of the launch.
        side: That of the result.
        bits: The size of the type.
        is_aligned: Whether bulk tensor copies can read the operands.
        tried: A form to take wherever it can run, for a check or a sweep.
    """
    if tried and (is_aligned or not tried.tma):
        return Product(0, 0, tried)
    fitting = _fitting(card, side, bits, is_aligned)
    return next(x for x in fitting if count * x.tiling.programs(side) >= x.programs)


def forms(card: str, rows: int, columns: int) -> list[Tiles]:
    """Returns each form that any number of such half-precision matrices could get."""
    side, found = min(rows, columns), []
    for is_aligned in sorted({rows % 8 == 0, columns % 8 == 0}):
        for entry in _fitting(card, side, 16, is_aligned):
            found.append(entry.tiling)
            if entry.tiling.programs(side) >= entry.programs:
                break
    return [*dict.fromkeys(found)]


def stage(card: str, half: str) -> Stage:
    """Returns how to launch the element-wise kernels of one half."""
    return next(x for x in entries(card) if isinstance(x, Stage) and x.half == half)


def entries(card: str) -> tuple[Product | Stage, ...]:
    """Returns all that hold for a card, in the order in which they are tried."""
    return TABLE.get(card, TABLE.get(_LIKE.get(card, ""), ())) + TABLE[ANY]


def _fitting(card: str, side: int, bits: int, is_aligned: bool) -> Iterator[Product]:
    for entry in (entry for entry in entries(card) if isinstance(entry, Product)):
        if entry.bits == bits and entry.side <= side and (is_aligned or not entry.tiling.tma):
            yield entry
