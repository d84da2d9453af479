"""Slabs that go through the stages together, and where this rank's pieces of them lie."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from muon_core import tuning
from muon_core.arithmetic.lines import Packing
from muon_core.newton_schulz.plan import slab_flops
from muon_torch.placement.boxes import Box, Shape, Window, contiguous, dot
from muon_torch.plan.member import Member
from muon_torch.plan.tiling import Tiling


class Run(NamedTuple):
    """Adjacent slabs of one parameter."""

    member: Member
    lead: tuple[int, ...] = ()  # Their position on all batch axes but the last.
    start: int = 0  # The first one on the last batch axis.
    slabs: int = 1

    @property
    def limits(self) -> dict[int, tuple[int, int]]:
        """Their span on each batch axis."""
        spans = *((i, i + 1) for i in self.lead), (self.start, self.start + self.slabs)
        return dict(zip(self.member.view.batch, spans, strict=False))

    def stacked(self, window: Window) -> Window:
        """Reorders a window on these slabs as (slabs, *outputs, *inputs)."""
        view = self.member.view
        shape, strides = ([x[a] for a in view.outputs + view.inputs] for x in window[1:])
        across = window.strides[view.batch[-1]] if view.batch else math.prod(shape)
        return Window(window.offset, (self.slabs, *shape), (across, *strides))

    def in_whole(self, shape: Shape, strides: Shape, offset: int = 0) -> Window:
        """Returns these slabs of an array that broadcasts to the whole parameter."""
        strides = tuple(stride * (n > 1) for n, stride in zip(shape, strides, strict=True))
        offset += sum(start * strides[axis] for axis, (start, _) in self.limits.items())
        return self.stacked(Window(offset, shape, strides))


@dataclasses.dataclass(frozen=True)
class Kind:
    """What the slabs of a batch have in common."""

    tiling: Tiling
    likeness: Any  # Their parameters' `Member.likeness`, and the order of their axes.
    first: Member = dataclasses.field(compare=False)  # One of those, whose options hold for all.

    @functools.cached_property
    def packed(self) -> tuple[Packing | None, Tiling]:
        """What Dion2 sends, if it is on, and how the ranks divide what is sent."""
        fraction = self.first.is_muon and self.first.options.dion_fraction
        return self.tiling.packed(fraction) if fraction else (None, self.tiling)

    @property
    def kept(self) -> tuple[int, ...] | None:
        """How many lines of each part the owner orthogonalizes, or None for all."""
        return self.packed[0].kept if self.packed[0] else None

    @functools.cached_property
    def flops(self) -> int:
        """The cost of one slab."""
        return slab_flops(self.packed[1].slab, *self.first.products, self.kept)

    @functools.cached_property
    def width(self) -> int:
        """The width of Triton's tiles, which is the same on every rank."""
        view = self.first.view
        if view.inputs < view.outputs:
            return tuning.SQUARE_RUN
        widest = max(box.shape[-1] for _, boxes in self.tiling.boxes for box in boxes)
        return min(tuning.WIDEST_RUN, max(16, 2 ** (widest - 1).bit_length()))


class BatchPlan:
    """Runs of one kind. A *piece* is one of this rank's boxes of one run.

    A *stacked* tensor has the shape (slabs, *outputs, *inputs), and is either this rank's tile of
    each slab or the whole slabs.
    """

    def __init__(self, kind: Kind, runs: Sequence[Run], tiling: Tiling | None = None) -> None:
        self.kind, self.first, self.runs = kind, kind.first, runs
        self.tiling = tiling or kind.tiling
        self.sizes = [run.slabs for run in runs]
        self.view = self.tiling.slab.stacked(sum(self.sizes))  # Of the whole slabs.
        self.shape = sum(self.sizes), *self.tiling.tile.shape  # Of our tiles.
        self.firsts = [*itertools.accumulate(self.sizes, initial=0)][:-1]
        # Where each piece begins in our stacked tiles.
        self.corners = [(at, *box.local) for at in self.firsts for box in self.tiling.tile.boxes]
        self.cache: dict[Any, Any] = {}  # What a back end has derived from this plan.
        self._stored: dict[str, list[tuple[int, Window]]] = {}
        self._stacked: dict[Shape, list[Window]] = {}
        packed = kind.packed[1]
        self._packed = None if packed is self.tiling else BatchPlan(kind, runs, packed)

    @property
    def sent(self) -> "BatchPlan":
        """The same runs in the shape in which they travel, which only Dion2 changes."""
        return self._packed or self

    @functools.cached_property
    def pieces(self) -> list[tuple[Run, Box]]:
        """Each piece's run, and its box of the parameter."""
        found, axes = [], self.first.view.outputs + self.first.view.inputs
        for run, box in itertools.product(self.runs, self.tiling.tile.boxes):
            sides = zip(axes, box.slices, strict=True)
            limits = run.limits | {axis: (x.start, x.stop) for axis, x in sides}
            found += [(run, x) for ours in run.member.placement.ours if (x := ours.within(limits))]
        return found

    @functools.cached_property
    def indices(self) -> list[Window]:
        """For each piece, the flat indices of its entries in the whole parameter."""
        strides = [contiguous(run.member.placement.shape) for run, _ in self.pieces]
        pairs = zip(self.pieces, strides, strict=True)
        return [run.stacked(Window(dot(box.start, x), box.shape, x)) for (run, box), x in pairs]

    def stored(self, slot: str, tensors: Sequence[torch.Tensor]) -> list[tuple[int, Window]]:
        """Returns which of a step's tensors has this slot of each piece, and where.

        Neuron state has one window for each run, on its whole slabs.
        """
        if slot in self._stored:
            return self._stored[slot]
        found = self._stored[slot] = []
        for run in self.runs if slot in self.first.starts else ():
            shape, at = run.member.view.neuron_shape, run.member.positions[slot]
            found.append((at, run.in_whole(shape, contiguous(shape), run.member.starts[slot])))
        for run, box in () if slot in self.first.starts else self.pieces:
            at = run.member.positions[slot]
            found.append((at, run.stacked(run.member.source.window(box, tensors[at]))))
        return found

    def stacked(self, strides: Shape) -> list[Window]:
        """Returns where each piece lies in stacked tiles of these strides."""
        if strides not in self._stacked:
            shapes = ((n, *box.shape) for n in self.sizes for box in self.tiling.tile.boxes)
            pairs = zip(self.corners, shapes, strict=True)
            self._stacked[strides] = [Window(dot(at, strides), x, strides) for at, x in pairs]
        return self._stacked[strides]
