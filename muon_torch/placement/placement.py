"""Which boxes of a parameter every rank holds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch.placement import boxes, dtensor
from muon_torch.placement.boxes import Box, Cut, Shape, Span, Widths
from muon_torch.placement.source import Source
from muon_torch.ranks.grid import ALONE, Coordinate, Grid, Peers


@dataclasses.dataclass(frozen=True)
class Placement:
    """How one tensor is spread over a grid of ranks.

    Attributes:
        shape: Its global shape.
        grid: The ranks, or None if this one works on it alone.
        cuts: In the order in which they cut: an axis of the grid, one of the tensor, and how.
        slice_axis: The axis of the grid along which each resulting shard is sliced flat, if any.
        slices: Then, each rank that has entries of its shard, and which.
    """

    shape: Shape
    grid: Grid | None
    cuts: tuple[tuple[int, int, Widths | None], ...] = ()
    slice_axis: int | None = None
    slices: tuple[tuple[int, Span], ...] = ()

    @classmethod
    def of(
        cls, name: str, source: Source, grid: Grid | None, slices: Mapping[int, Span]
    ) -> "Placement":
        """Returns the placement, or raises if it cannot be known for sure."""
        if grid is None:
            return cls(source.shape, None)
        factors, shard = source.factors, source.shard
        cuts: list[Any] = []
        if shard.is_cut:
            cuts.append((factors.index(shard.group), shard.dim, shard.widths))
        if source.spec:
            cuts += [(len(factors) - 1 + a, dim, None) for a, dim in dtensor.cuts(name, source)]
        is_sliced = source.slice and source.slice.group in source.cutting
        axis = factors.index(source.slice.group) if source.slice and is_sliced else None
        made = cls(source.shape, grid, tuple(cuts), axis, tuple(slices.items()))
        if source.spec:
            dtensor.check_shard(name, source, made.shard_shape)
        if axis is not None:
            made._check_slices(name, [slices.get(rank) for rank in grid.peers((axis,)).ranks])
        return made

    @functools.cached_property
    def ours(self) -> tuple[Box, ...]:
        """This rank's boxes."""
        return self.boxes(self.grid.here if self.grid else ())

    @property
    def shard_shape(self) -> Shape:
        """The shape of this rank's shard, before any slicing."""
        return tuple(map(boxes.extent, self._spans(self.grid.here if self.grid else ())))

    def boxes(self, at: Coordinate) -> tuple[Box, ...]:
        """Returns the boxes that the rank at this place holds."""
        if self.grid is None or self.slice_axis is None:
            return boxes.boxes_of(self._spans(at))
        run = self._slices.get(int(self.grid.ranks[at]))
        return boxes.boxes_of(self._spans(at), run) if run else ()

    def along(self, dims: Collection[int] | None = None) -> tuple[int, ...]:
        """Returns the axes of the grid that may cut these axes of the tensor, or else any."""
        axes = {axis for axis, dim, _ in self.cuts if dims is None or dim in dims}
        return tuple(sorted(axes if self.slice_axis is None else {*axes, self.slice_axis}))

    @property
    def replica_axes(self) -> tuple[int, ...]:
        """The axes of the grid along which ranks hold the same boxes."""
        return tuple(a for a in self.grid.axes if a not in self.along()) if self.grid else ()

    def peers(self, axes: tuple[int, ...] | None = None) -> Peers:
        """Returns the ranks along these axes of the grid, or else all of them."""
        return self.grid.peers(self.grid.axes if axes is None else axes) if self.grid else ALONE

    @functools.cached_property
    def _slices(self) -> dict[int, Span]:
        return dict(self.slices)

    def _spans(self, at: Coordinate) -> list[list[Span]]:
        sizes = self.grid.ranks.shape if self.grid else ()
        cuts = (Cut(dim, at[axis], sizes[axis], widths) for axis, dim, widths in self.cuts)
        return boxes.shard_spans(self.shape, cuts)

    def _check_slices(self, name: str, slices: Sequence[Span | None]) -> None:
        edges = [0, *itertools.chain(*filter(None, slices)), math.prod(self.shard_shape)]
        if edges[::2] != edges[1::2]:
            raise ValueError(
                f"The ranks' slices of {name!r}, as (start, stop), are {slices}, which do not make "
                f"up its shape {self.shard_shape}. Do not reshape or shard it in any other way "
                "after building the optimizer, or use FSDP2."
            )


def gather_slices(sources: Sequence[Source], grids: Sequence[Grid | None]) -> list[dict[int, Span]]:
    """Returns every rank's slice of each parameter, with one collective for each sliced grid."""
    found: list[dict[int, Span]] = [{} for _ in sources]
    sliced = (grid if x.slice else None for x, grid in zip(sources, grids, strict=True))
    for grid, same in positions_by(sliced).items():
        if grid:
            runs = enumerate(sources[i].slice for i in same)
            ours = {i: (x.start, x.start + x.length) for i, x in runs if x and x.length}
            everyone: list[Any] = [None] * grid.ranks.size
            dist.all_gather_object(everyone, ours, grid.everyone.group)
            for rank, theirs in zip(grid.everyone.ranks, everyone, strict=True):
                for i in (i for i in theirs if i < len(same)):  # The ranks have yet to agree.
                    found[same[i]][rank] = theirs[i]
    return found
