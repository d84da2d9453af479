"""Boxes of a tensor, and windows on the memory that holds them. This is all integers."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
Span = tuple[int, int]  # A start and a stop.
# An axis may be made of blocks, such as a gate and an up projection, that are each cut on their
# own. These are the widths of every rank's part of every block.
Widths = tuple[tuple[int, ...], ...]


class Window(NamedTuple):
    """A strided view, of any tensor whose memory is laid out for it."""

    offset: int
    shape: Shape
    strides: Shape

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the view."""
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


class Box(NamedTuple):
    """A block of a tensor."""

    start: Shape  # Its first corner in the whole tensor.
    shape: Shape
    local: Shape  # That corner in the shard that holds it.

    @property
    def slices(self) -> tuple[slice, ...]:
        """What picks it from the whole tensor."""
        return tuple(slice(at, at + n) for at, n in zip(self.start, self.shape, strict=True))

    def within(self, limits: Mapping[int, Span]) -> "Box | None":
        """Returns its part that lies in these spans of the whole tensor's axes, if it has one."""
        start, shape, local = map(list, self)
        for axis, (low, high) in limits.items():
            skipped = max(0, low - start[axis])
            shape[axis] = min(shape[axis], high - start[axis]) - skipped
            start[axis], local[axis] = start[axis] + skipped, local[axis] + skipped
            if shape[axis] <= 0:
                return None
        return Box(tuple(start), tuple(shape), tuple(local))


class Cut(NamedTuple):
    """One rank's part of an axis that `ranks` divide: by `widths`, or else as `torch.chunk`."""

    dim: int
    rank: int
    ranks: int
    widths: Widths | None = None

    def spans(self, length: int) -> list[Span]:
        """Returns where that part lies along an axis of this length."""
        if self.widths is None:
            chunk = -(-length // self.ranks)
            return [(self.rank * chunk, (self.rank + 1) * chunk)]
        edges = [0, *itertools.accumulate(width for block in self.widths for width in block)]
        return [*itertools.pairwise(edges)][self.rank :: self.ranks]


def shard_spans(shape: Shape, cuts: Iterable[Cut]) -> list[list[Span]]:
    """Returns, for each axis, the spans of the whole tensor that a shard holds end to end."""
    spans = [[(0, length)] for length in shape]
    for cut in cuts:
        held = spans[cut.dim]
        picked = (x for span in cut.spans(extent(held)) for x in _overlaps(held, span))
        spans[cut.dim] = [(start, start + length) for start, length, _ in picked]
    return spans


def boxes_of(spans: Sequence[Sequence[Span]], run: Span | None = None) -> tuple[Box, ...]:
    """Returns the boxes of a shard, or of a `run` of its entries in row-major order."""
    shape, found = tuple(map(extent, spans)), []
    for block in _blocks(shape, *(run or (0, math.prod(shape)))):
        for sides in itertools.product(*map(_overlaps, spans, block)):
            found.append(Box(*(tuple(side[i] for side in sides) for i in range(3))))
    return tuple(found)


def extent(spans: Iterable[Span]) -> int:
    """Returns the length of some spans together."""
    return sum(stop - start for start, stop in spans)


def contiguous(shape: Sequence[int]) -> Shape:
    """Returns the strides of a row-major tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(corner: Iterable[int], strides: Iterable[int]) -> int:
    """Returns the offset of a corner."""
    return sum(map(operator.mul, corner, strides))


def _overlaps(spans: Sequence[Span], local: Span) -> Iterator[tuple[int, int, int]]:
    """Yields the start, length and local start of each span's part in a local range."""
    at = 0
    for start, stop in spans:
        low, high = max(at, local[0]), min(at + stop - start, local[1])
        if low < high:
            yield start + low - at, high - low, low
        at += stop - start


def _blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Span, ...]]:
    """Divides a run of entries into the end of a row, whole rows, and the beginning of a row."""
    if start < stop and not shape:
        yield ()
    row = math.prod(shape[1:])
    while start < stop and shape:
        at, skipped = divmod(start, row)
        rows = 1 if skipped else max(1, (stop - start) // row)
        for rest in _blocks(shape[1:], skipped, min(row, stop - at * row)):
            yield (at, at + rows), *rest
        start = (at + rows) * row
