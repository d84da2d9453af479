"""How the ranks' boxes divide each slab of a parameter."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from muon_core.arithmetic import lines
from muon_core.matrix import View
from muon_torch.placement.boxes import Box, Shape, Span, extent
from muon_torch.placement.placement import Placement
from muon_torch.ranks.grid import Peers


class Tile(NamedTuple):
    """The rows and columns of a slab that one rank's boxes touch, as an array of their own.

    The stages see a rank's part of a slab in this form, however many boxes it has. Where a flat
    slice begins or ends inside a row, the tile has zeros for the rest of that row.
    """

    spans: tuple[tuple[Span, ...], ...]  # For each axis, those that it holds end to end.
    boxes: tuple[Box, ...]  # Each has its `local` corner in the tile.
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The boxes that some ranks hold of a slab, whose axes are its outputs and then its inputs."""

    slab: View
    peers: Peers
    boxes: tuple[tuple[int, tuple[Box, ...]], ...]  # Each peer that holds any, with its boxes.

    @functools.cached_property
    def tile(self) -> Tile:
        """This rank's tile."""
        boxes = dict(self.boxes).get(self.peers.me, ())
        spans = tuple(_union(x.slices[axis] for x in boxes) for axis in range(len(self.slab.shape)))
        placed = (box._replace(local=tuple(map(_position, spans, box.start))) for box in boxes)
        return Tile(spans, tuple(placed), tuple(map(extent, spans)))

    @functools.cached_property
    def cut_axes(self) -> frozenset[int]:
        """The axes of the slab that some box does not span."""
        shapes = {box.shape for _, boxes in self.boxes for box in boxes}
        return frozenset(a for x in shapes for a, n in enumerate(self.slab.shape) if x[a] != n)

    def packed(self, fraction: float) -> tuple[lines.Packing, "Tiling"]:
        """Returns what Dion2 sends of such a slab, and how the ranks then divide that.

        It leaves lines behind only if the boxes form a grid, with one for each rank.
        """
        slab, cut = self.slab, len(self.slab.outputs)
        halves = slice(cut), slice(cut, None)
        every = [box for _, boxes in self.boxes for box in boxes]
        sides = [sorted({(x.start[s], x.shape[s]) for x in every}) for s in halves]
        counts = len(sides[0]), len(sides[1])
        is_grid = len(every) == len(self.boxes) == len(self.peers.ranks) == counts[0] * counts[1]
        least = [is_grid * min(math.prod(shape) for _, shape in side) for side in sides]
        packing = lines.packing(slab, fraction, counts, (least[0], least[1]))
        if packing.axis is None:
            return packing, self
        side = halves[packing.axis - 1]
        places = {x: i * packing.lines for i, x in enumerate(sides[packing.axis - 1])}

        def sent(box: Box) -> Box:
            start, shape = [*box.start], [*box.shape]
            start[side], shape[side] = [places[box.start[side], box.shape[side]]], [packing.lines]
            return Box(tuple(start), tuple(shape), ())

        boxes = tuple((peer, (sent(box),)) for peer, (box,) in self.boxes)
        return packing, Tiling(packing.packed, self.peers, boxes)


@functools.lru_cache(maxsize=4096)
def tilings(placement: Placement, view: View) -> list[tuple[tuple[Span, ...], Tiling]]:
    """Divides the slabs that this rank's peers hold into blocks, within which they are cut alike.

    Each comes with its span on every batch axis.
    """
    sides = view.outputs + view.inputs
    axes = placement.along(sides)
    places = placement.grid.coordinates(axes) if placement.grid else [()]
    held = [(peer, boxes) for peer, at in enumerate(places) if (boxes := placement.boxes(at))]
    indices = [box.slices for _, boxes in held for box in boxes]
    edges = (sorted({x for i in indices for x in (i[a].start, i[a].stop)}) for a in view.batch)
    found = []
    for block in itertools.product(*map(itertools.pairwise, edges)):
        limits = dict(zip(view.batch, block, strict=True))
        parts = ((peer, tuple(_in_slab(boxes, limits, sides))) for peer, boxes in held)
        if holders := tuple(part for part in parts if part[1]):
            found.append((block, Tiling(view.slab, placement.peers(axes), holders)))
    return found


def _in_slab(boxes: Sequence[Box], limits: dict[int, Span], sides: Shape) -> Iterator[Box]:
    for box in boxes:
        if box.within(limits):
            yield Box(tuple(box.start[a] for a in sides), tuple(box.shape[a] for a in sides), ())


def _union(sides: Iterator[slice]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start, stop in sorted((side.start, side.stop) for side in sides):
        if merged and start <= merged[-1][1]:
            start, last = merged.pop()
            stop = max(stop, last)
        merged.append((start, stop))
    return tuple(merged)


def _position(spans: Sequence[Span], index: int) -> int:
    return sum(min(stop, index) - start for start, stop in spans if start < index)
