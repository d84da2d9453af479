"""Where the boxes of a batch lie in a flat buffer, on their way to an owner or back."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from muon_core.distributed.wire import encoded_sizes
from muon_torch.placement.boxes import Shape, Window, contiguous, dot


class Format(enum.Enum):
    """What a parcel holds of a box."""

    VALUES = "its entries"
    SCALED = "each row divided by a power of two, and then the exponents of those"
    ENCODED = "what `muon_kernels.stages` makes of it"


class Parcel(NamedTuple):
    """One box of some slabs: its corner in a stacked tensor, and its windows on a buffer."""

    corner: Shape
    values: Window
    scales: Window | None = None


class Buffer:
    """Lays out a flat tensor that has parcels for, or from, each of some peers in turn."""

    def __init__(self, peers: int) -> None:
        self.sizes, self.size = [0] * peers, 0

    def add(self, peer: int, corner: Shape, shape: Shape, form: Format, inputs: int = 0) -> Parcel:
        """Makes room for a stacked box. The peer is no earlier than the last one.

        `inputs` is how many axes are inputs if it is `SCALED`, and a run's width if `ENCODED`.
        """
        values, scales = Window(self.size, shape, contiguous(shape)), None
        size = math.prod(shape)
        if form is Format.ENCODED:
            slab = encoded_sizes(shape[1], shape[2], inputs)[1]
            values, size = values._replace(strides=(slab, shape[2], 1)), shape[0] * slab
        elif form is Format.SCALED:
            rows = (*shape[:-inputs], *[1] * inputs)
            scales, size = Window(self.size + size, rows, contiguous(rows)), size + math.prod(rows)
        self.sizes[peer] += size
        self.size += size
        return Parcel(corner, values, scales)


class Parcels:
    """The parcels of one batch in one buffer, run by run."""

    def __init__(self, form: Format, each: Sequence[Parcel]) -> None:
        self.format, self.each = form, each
        self.windows = [parcel.values for parcel in each]
        self._merged: dict[tuple[Shape, ...], list[tuple[Window, ...]]] = {}

    def views(self, buffer: torch.Tensor, *stacked: torch.Tensor) -> list[list[torch.Tensor]]:
        """Returns views that correspond: of each `stacked` tensor, the entries, and any scales.

        One view covers all boxes that lie at even distances, so their number does not grow with
        the ranks. A second stacked tensor has one entry for each row, like the scales.
        """
        if (strides := tuple(map(torch.Tensor.stride, stacked))) not in self._merged:
            self._merged[strides] = _merged([_windows(x, stacked) for x in self.each])
        columns = zip(*self._merged[strides], strict=True)
        pairs = zip(columns, (*stacked, buffer, buffer), strict=False)
        return [[window.of(tensor) for window in windows] for windows, tensor in pairs]


def _windows(parcel: Parcel, stacked: Sequence[torch.Tensor]) -> tuple[Window, ...]:
    ours, places = [*filter(None, (parcel.values, parcel.scales))], []
    for x, window in zip(stacked, ours, strict=False):
        corner = (at * (n > 1) for at, n in zip(parcel.corner, x.shape, strict=True))
        places.append(Window(dot(corner, x.stride()), window.shape, x.stride()))
    return *places, *ours


def _merged(items: list[tuple[Window, ...]]) -> list[tuple[Window, ...]]:
    """Joins neighbours whose windows are alike and evenly spaced, along a new first axis."""
    joined, first = [], 0
    while first < len(items):
        steps, stop = _steps(items[first : first + 2]), first + 1
        while steps and _steps(items[stop - 1 : stop + 1]) == steps:
            stop += 1
        pairs = zip(items[first], steps or (), strict=False)
        wider = (Window(w.offset, (stop - first, *w.shape), (n, *w.strides)) for w, n in pairs)
        joined.append(tuple(wider) or items[first])
        first = stop
    return _merged(joined) if len(joined) < len(items) else joined


def _steps(pair: Sequence[tuple[Window, ...]]) -> list[int] | None:
    """Returns how far each window moves from one item to the next, if that is all that differs."""
    moves = [(b.offset - a.offset, a[1:] == b[1:]) for a, b in zip(pair[0], pair[-1], strict=True)]
    is_even = len(pair) == 2 and all(is_alike and n >= 0 for n, is_alike in moves)
    return [n for n, _ in moves] if is_even else None
