"""Which boxes of a parameter every rank holds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch.placement.boxes import Box, Cut, Shape, Span, boxes_of, shard_spans
from muon_torch.placement.source import Source
from muon_torch.ranks.grid import ALONE, Coordinate, Grid, Peers


@dataclasses.dataclass(frozen=True)
class Placement:
    """How one tensor is spread over a grid of ranks."""

    shape: Shape
    grid: Grid | None  # None if this rank works on it alone.
    cuts: tuple[tuple[int, Cut], ...]  # As in its `Source`.
    slice_axis: int | None  # The axis of the grid along which each shard is then sliced flat.
    slices: tuple[tuple[int, Span], ...]  # Each rank that has a slice, and its entries.

    @classmethod
    def of(
        cls, name: str, source: Source, grid: Grid | None, slices: Mapping[int, Span]
    ) -> "Placement":
        """Returns the placement, or raises if it cannot be known for sure."""
        source.check(name)
        axis = None
        if grid and source.slice and source.slice.group in source.cutting:
            axis = source.factors.index(source.slice.group)
            runs = [slices.get(rank) for rank in grid.peers((axis,)).ranks]
            edges = [0, *itertools.chain(*filter(None, runs)), math.prod(source.shard_shape)]
            if edges[::2] != edges[1::2]:
                raise ValueError(
                    f"The ranks' slices of {name!r}, as (start, stop), are {runs}, which do not "
                    f"make up its shape {source.shard_shape}. Do not reshape or shard it in any "
                    "other way after building the optimizer, or use FSDP2."
                )
        return cls(source.shape, grid, tuple(source.cuts), axis, tuple(slices.items()))

    @functools.cached_property
    def ours(self) -> tuple[Box, ...]:
        """This rank's boxes."""
        return self.boxes(self.grid.here if self.grid else ())

    def boxes(self, at: Coordinate) -> tuple[Box, ...]:
        """Returns the boxes that the rank at this place holds."""
        run = None
        if self.grid and self.slice_axis is not None:
            run = self._slices.get(int(self.grid.ranks[at]), (0, 0))
        cuts = (cut._replace(rank=at[axis]) for axis, cut in self.cuts)
        return () if run == (0, 0) else boxes_of(shard_spans(self.shape, cuts), run)

    def along(self, dims: Collection[int] | None = None) -> tuple[int, ...]:
        """Returns the axes of the grid that may cut these axes of the tensor, or else any."""
        axes = {axis for axis, cut in self.cuts if dims is None or cut.dim in dims}
        return tuple(sorted(axes if self.slice_axis is None else {*axes, self.slice_axis}))

    @property
    def replica_axes(self) -> tuple[int, ...]:
        """The axes of the grid along which ranks hold the same boxes."""
        return tuple(a for a in self.grid.axes if a not in self.along()) if self.grid else ()

    @functools.cached_property
    def copies(self) -> tuple[int, ...]:
        """The ranks that hold the same boxes as this one, without a process group for them."""
        grid, axes = self.grid, self.replica_axes
        return tuple(int(grid.ranks[at]) for at in grid.coordinates(axes)) if grid and axes else ()

    def peers(self, axes: tuple[int, ...] | None = None) -> Peers:
        """Returns the ranks along these axes of the grid, or else all of them."""
        return self.grid.peers(self.grid.axes if axes is None else axes) if self.grid else ALONE

    @functools.cached_property
    def _slices(self) -> dict[int, Span]:
        return dict(self.slices)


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
