"""What the stages of a step work on, and what they hand to the last one."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from muon_core.arithmetic import rounding
from muon_core.matrix import View
from muon_core.options import Options
from muon_torch import private
from muon_torch.params.layout import Box
from muon_torch.params.shard import ParamShard

_CHUNK = 2**24  # Entries: few launches, and copies of half a GB at most.


class SlabRange(NamedTuple):
    """Adjacent slabs of this rank's shard of one parameter.

    Attributes:
        shard: The shard's position in the step.
        lead: The position on all batch axes but the last.
        start: The first slab on the last batch axis.
        stop: The slab after the last.
    """

    shard: int
    lead: tuple[int, ...]
    start: int
    stop: int

    @property
    def slabs(self) -> int:
        """How many slabs there are."""
        return self.stop - self.start

    def pick(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        """Returns these slabs as (slabs, *outputs, *inputs), sharing the tensor's memory."""
        ordered = tensor if view.order == (0, 1) else tensor.permute(view.order)
        if not view.batch:
            return ordered.unsqueeze(0)
        return ordered[self.lead][self.start : self.stop]


class Dice(NamedTuple):
    """What the random numbers of a part of a tensor depend on.

    Attributes:
        seed: The slot's `rounding.seed`.
        step: Its parameter's step counter.
        start: The flat index of the part's first entry in the whole tensor.
        strides: How far that index moves along each axis of the part.
    """

    seed: int
    step: torch.Tensor
    start: int
    strides: tuple[int, ...]


def kind(shard: ParamShard) -> Hashable:
    """Returns what the slabs of one batch must have in common."""
    route, layout, dtype, backend, *_ = shard.traits
    view = route.matrix_view
    cuts = tuple(layout.axes[axis] for axis in view.outputs + view.inputs)
    geometry = view.slab, view.order, layout.grid, cuts
    origin = shard.origin and kind(shard.origin)
    return geometry, dtype, backend, shard.rate_key, shard.variants, origin


class Batch:
    """Slabs of one `kind`, which go through the stages together.

    Each stage sees this rank's part of them either as `pieces`, one for each range of slabs, or
    *stacked* as (slabs, *outputs, *inputs).

    Attributes:
        ranges: The slabs.
        first: The shard of the first range, whose options and traits hold for all.
        pieces: The part of its shard that each range covers.
        as_stored: Whether each piece is a shard in its own shape, with no axis for slabs.
        rows: For one of `chunks`, the part of the shard's first axis which it covers.
    """

    def __init__(
        self,
        shards: Sequence[ParamShard] | Mapping[int, ParamShard],
        ranges: Sequence[SlabRange],
        as_stored: bool = False,
    ) -> None:
        """Takes the step's shards by position."""
        self._shards = shards
        self.rows: slice | None = None
        self.ranges, self.first, self.as_stored = ranges, shards[ranges[0].shard], as_stored
        self.pieces = [shards[r.shard] if as_stored else _piece(shards[r.shard], r) for r in ranges]

    @classmethod
    def of(cls, shard: ParamShard) -> "Batch":
        """Returns a batch that treats one whole shard, of any shape, as a single slab."""
        return cls([shard], [SlabRange(0, (), 0, 1)], as_stored=True)

    @classmethod
    def chunks(cls, shard: ParamShard) -> list["Batch"]:
        """Cuts `of(shard)` into runs of rows, which bounds the copies that a stage makes.

        Each has its own copy of the step counter.
        """
        size, length = shard.param.numel(), len(shard.param) if shard.param.ndim else 1
        if size <= _CHUNK:
            return [cls.of(shard)]
        height, found = max(1, _CHUNK * length // size), []
        for start in range(0, length, height):
            rows = slice(start, start + height)
            part = shard.map(operator.itemgetter(rows))
            found.append(cls.of(part._replace(step=shard.step.clone())))
            found[-1].rows = rows
        return found

    @property
    def origin(self) -> "Batch":
        """The same slabs of the parameters, if this batch only stands for what is sent of them."""
        if self.first.origin is None:
            return self
        shards = {r.shard: self._shards[r.shard] for r in self.ranges}
        return Batch({i: shard.origin or shard for i, shard in shards.items()}, self.ranges)

    @property
    def options(self) -> Options:
        """The options of its group."""
        return self.first.settings.options

    @property
    def slabs(self) -> int:
        """How many slabs there are."""
        return sum(r.stop - r.start for r in self.ranges)

    @property
    def view(self) -> View:
        """The matrices of the whole slabs, stacked. Only Muon's parameters have them."""
        return self.first.route.matrix_view.stacked(self.slabs)

    @property
    def state(self) -> "StackedState":
        """The state by slot, stacked. Reading makes a copy, and assigning writes one back."""
        return StackedState(self)

    @property
    def grad(self) -> torch.Tensor:
        """The gradient, stacked."""
        return self.stack([piece.grad for piece in self.pieces])

    def stack(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns a stacked copy, in the working type, of one tensor for each piece."""
        stacked = torch.stack(list(pieces)) if self.as_stored else torch.cat(list(pieces))
        return stacked.to(self.first.traits.dtype)

    def divide(self, stacked: torch.Tensor) -> Sequence[torch.Tensor]:
        """Undoes `stack` without a copy. A tensor with one slab is broadcast to every slab."""
        if len(stacked) < self.slabs:
            stacked = stacked.expand(self.slabs, *stacked.shape[1:])
        return stacked.unbind() if self.as_stored else stacked.split([r.slabs for r in self.ranges])

    def local(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns this rank's slice of a stacked tensor. Axes of length 1 stay as they are."""
        return cut(whole, slab_box(self.first, len(whole)))

    def dice(self, slot: str) -> list[Dice]:
        """Returns the random numbers of each piece, for its weights or one of its state tensors."""
        found = []
        for piece, slabs in zip(self.pieces, self.ranges, strict=True):
            shape, box = piece.layout.shape, piece.layout.box()
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            start = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
            start += piece.traits.offset
            if self.rows:
                start += self.rows.start * strides[0]
            if not self.as_stored:
                view = piece.route.matrix_view
                firsts = zip((*slabs.lead, slabs.start), view.batch, strict=False)
                start += sum(first * strides[axis] for first, axis in firsts)
                across = strides[view.batch[-1]] if view.batch else 0
                strides = [across, *(strides[axis] for axis in view.outputs + view.inputs)]
            found.append(Dice(rounding.seed(slot), piece.step, start, tuple(strides)))
        return found

    def collect(self, wholes: Sequence[torch.Tensor]) -> torch.Tensor:
        """Takes one whole-parameter tensor for each piece, and stacks this rank's slices."""
        parts = []
        for whole, piece, slabs in zip(wholes, self.pieces, self.ranges, strict=True):
            part = cut(whole, piece.layout.box())
            if self.rows and len(part) > 1:
                part = part[self.rows]
            if not self.as_stored:
                view, shape = piece.route.matrix_view, piece.layout.local_shape
                part = part.expand([n if a in view.batch else -1 for a, n in enumerate(shape)])
                part = slabs.pick(part, view)
            parts.append(part)
        kept = 0 if self.as_stored else 1
        common = torch.broadcast_shapes(*(part.shape[kept:] for part in parts))
        return self.stack([part.expand((*part.shape[:kept], *common)) for part in parts])


class StackedState:
    """A batch's state. A slot with one value for each neuron covers the whole slabs."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __getitem__(self, slot: str) -> torch.Tensor:
        if slot in self._batch.first.neurons:
            return torch.cat(self._neurons(slot))
        return self._batch.stack([piece.state[slot] for piece in self._batch.pieces])

    def __setitem__(self, slot: str, stacked: torch.Tensor) -> None:
        batch = self._batch
        if slot in batch.first.neurons:
            places, parts = self._neurons(slot), stacked.split([r.slabs for r in batch.ranges])
        else:
            places, parts = [p.state[slot] for p in batch.pieces], tuple(batch.divide(stacked))
        private.foreach_copy_(places, list(parts))

    def _neurons(self, slot: str) -> list[torch.Tensor]:
        pairs = zip(self._batch.pieces, self._batch.ranges, strict=True)
        return [r.pick(own_neurons(p, p.neurons[slot]), p.route.matrix_view) for p, r in pairs]


class Update(NamedTuple):
    """The step W = factor (W - rate (gain direction + decay mask W)), for one batch.

    Attributes:
        directions: For each piece, the result of Newton-Schulz or Adam's direction.
        gain: A positive number, or a tensor that broadcasts to the stacked directions.
        decay: The weight decay.
        decay_mask: Says from a direction and its weights where decay acts; None is everywhere.
        factor: A tensor that broadcasts to the stacked weights; None is 1.
        neuron_gain: A further gain for each neuron of the whole slabs; None is 1. It is part of
            `gain` once all variants have acted.
        dice: For each piece, what rounds its new half-precision weights; None is to the nearest.
    """

    directions: Sequence[torch.Tensor]
    gain: float | torch.Tensor
    decay: float
    decay_mask: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    factor: torch.Tensor | None = None
    neuron_gain: torch.Tensor | None = None
    dice: Sequence[Dice] | None = None

    def by_neuron(self, gain: torch.Tensor) -> "Update":
        """Returns the update with each neuron of the whole slabs multiplied by its gain."""
        return self._replace(
            neuron_gain=gain if self.neuron_gain is None else gain * self.neuron_gain
        )


def slab_box(shard: ParamShard, slabs: int, at: tuple[int, ...] | None = None) -> Box:
    """Returns the part of that many whole slabs which the rank at `at`, or else this one, holds."""
    view, box = shard.route.matrix_view, shard.layout.box(at)
    return slice(0, slabs), *(box[axis] for axis in view.outputs + view.inputs)


def own_neurons(shard: ParamShard, neurons: torch.Tensor) -> torch.Tensor:
    """Returns the part of a parameter's neuron state that belongs to this rank's slabs."""
    if not (batch := shard.route.matrix_view.batch):
        return neurons
    sides = enumerate(shard.layout.box())
    return neurons[tuple(side if axis in batch else slice(None) for axis, side in sides)]


def cut(whole: torch.Tensor, box: Box) -> torch.Tensor:
    """Returns a box of a tensor, leaving alone the axes along which it broadcasts."""
    return whole[tuple(slice(None) if n == 1 else s for n, s in zip(whole.shape, box, strict=True))]


def _piece(shard: ParamShard, slabs: SlabRange) -> ParamShard:
    view = shard.route.matrix_view
    return shard.map(lambda tensor: slabs.pick(tensor, view))
