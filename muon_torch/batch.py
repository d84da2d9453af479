"""What the stages of a step work on, and what they hand to the last one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.options import Options
from muon_torch import private
from muon_torch.placement.boxes import Window
from muon_torch.plan.batches import BatchPlan
from muon_torch.plan.member import GRAD, STEP, WEIGHT
from muon_torch.ranks.ordering import Ordering


class Operands(NamedTuple):
    """All that is new in a step."""

    tensors: list[torch.Tensor]  # This rank's gradients, weights and state.
    options: Sequence[Options]  # By group, like the rates.
    rates: Sequence[float | torch.Tensor]
    inputs: Mapping[str, Any]  # The keywords of `step` that are for variants.
    ordering: Ordering  # What starts every collective of the step.
    cache: dict[Any, Any]  # It lasts as long as the plan.
    scratch: dict[Any, Any]  # What one stage leaves for a later one.


class Pieces(NamedTuple):
    """A window on one tensor for each piece of a batch."""

    tensor: torch.Tensor
    windows: Sequence[Window]

    def views(self) -> list[torch.Tensor]:
        """Returns the pieces."""
        view, first = self.tensor.as_strided, self.tensor.storage_offset()
        return [view(shape, strides, first + offset) for offset, shape, strides in self.windows]


class Batch:
    """A `BatchPlan` in one step.

    A stage sees this rank's part of the slabs either as pieces, which share the memory of the
    weights and the state, or as a copy that is stacked as (slabs, *outputs, *inputs).
    """

    def __init__(self, plan: BatchPlan, operands: Operands) -> None:
        self.plan, self.operands = plan, operands
        self.first = plan.first  # One of its parameters, whose options hold for all.
        self.view = plan.view  # The matrices of the whole slabs, stacked.
        self.options = operands.options[plan.first.group]
        self.visiting: dict[str, Pieces] = {}  # By slot, the device's copies of offloaded state.

    @property
    def sent(self) -> "Batch":
        """The same slabs in the shape in which they travel."""
        return self if self.plan.sent is self.plan else Batch(self.plan.sent, self.operands)

    @property
    def rate(self) -> float | torch.Tensor:
        """The learning rate. A tensor of several numbers broadcasts to the stacked weights."""
        rate, scale = self.operands.rates[self.first.group], self.first.route.lr_scale
        if scale == 1:
            return rate
        if type(scale) is tuple:
            return self._by_layer(rate, self.first.factors[0])
        if self.options.reproducible and isinstance(rate, torch.Tensor):
            return (rate.double() * scale).to(rate.dtype)  # Rounded once, as a number would be.
        return rate * scale

    @property
    def decay(self) -> Any:
        """The weight decay: a number, or a tensor that broadcasts to the stacked weights."""
        route, decay = self.first.route, self.options.weight_decay
        if not (route.decay and decay):
            return 0.0
        if type(route.decay_scale) is tuple:
            return self._by_layer(decay, self.first.factors[1])
        return decay * route.decay_scale

    @property
    def grad(self) -> torch.Tensor:
        """The gradient, stacked."""
        return self.stack(self.pieces(GRAD))

    @property
    def state(self) -> "StackedState":
        """The state by slot, stacked. Reading makes a copy, and assigning writes one back."""
        return StackedState(self)

    def pieces(self, slot: str) -> list[torch.Tensor]:
        """Returns each piece's weights, gradient, or array of state."""
        if slot in self.visiting:
            return self.visiting[slot].views()
        tensors = self.operands.tensors
        return [window.of(tensors[at]) for at, window in self.plan.stored(slot, tensors)]

    def counters(self) -> list[torch.Tensor]:
        """Returns each piece's step counter."""
        return [self.operands.tensors[run.member.positions[STEP]] for run, _ in self.plan.pieces]

    def weights(self) -> list[torch.Tensor]:
        """Returns each piece's weights in the working type: themselves, a copy, or the masters.

        Master weights are corrected wherever something else has changed the parameter.
        """
        weights, dtype = self.pieces(WEIGHT), self.first.dtype
        if "master" not in self.first.positions:
            return [w if w.dtype == dtype else w.to(dtype) for w in weights]
        pairs = zip(self.pieces("master"), weights, strict=True)
        return [x.copy_(x.where(x.to(w.dtype) == w, w)) for x, w in pairs]

    def blank(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a stacked tensor that has zeros wherever no piece lies."""
        make = torch.empty if len(self.plan.tiling.tile.boxes) == 1 else torch.zeros
        return make(self.plan.shape, dtype=dtype or self.first.dtype, device=self.first.home)

    def stack(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns a stacked copy, in the working type, of one tensor for each piece."""
        if len(self.plan.tiling.tile.boxes) == 1:
            return torch.cat(list(pieces)).to(self.first.dtype)
        stacked = self.blank()
        copy(pieces, self.divide(stacked).views())
        return stacked

    def divide(self, stacked: torch.Tensor) -> Pieces:
        """Undoes `stack` without a copy, for any tensor that broadcasts to a stacked one."""
        stacked = stacked if stacked.shape == self.plan.shape else stacked.expand(self.plan.shape)
        return Pieces(stacked, self.plan.stacked(stacked.stride()))

    def local(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns our tiles of a tensor that broadcasts to the whole slabs."""
        for axis, spans in enumerate(self.plan.tiling.tile.spans, start=1):
            if whole.shape[axis] > 1:
                parts = [whole.narrow(axis, a, b - a) for a, b in spans or [(0, 0)]]
                whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        return whole

    def collect(self, wholes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Stacks our tiles of tensors that broadcast to whole parameters, given those by name."""
        parts = []
        for run in self.plan.runs:
            whole = wholes[run.member.name]
            parts.append(run.in_whole(whole.shape, whole.stride()).of(whole))
        common = torch.broadcast_shapes(*(part.shape[1:] for part in parts))
        stacked = torch.cat([part.expand(len(part), *common) for part in parts])
        return self.local(stacked).to(self.first.dtype)

    def _by_layer(self, number: float | torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        whole = factors * (number.reshape(()) if isinstance(number, torch.Tensor) else number)
        return self.collect({run.member.name: whole for run in self.plan.runs})


class StackedState:
    """A batch's state. A slot with one value for each neuron covers the whole slabs."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __getitem__(self, slot: str) -> torch.Tensor:
        pieces = self._batch.pieces(slot)
        return torch.cat(pieces) if slot in self._batch.first.starts else self._batch.stack(pieces)

    def __setitem__(self, slot: str, stacked: torch.Tensor) -> None:
        batch, by_run = self._batch, slot in self._batch.first.starts
        parts = stacked.split(batch.plan.sizes) if by_run else batch.divide(stacked).views()
        copy(parts, batch.pieces(slot))


class Update(NamedTuple):
    """The step W = factor (W - rate (gain direction + decay mask W)), for one batch.

    Its tensors broadcast to the stacked weights.
    """

    direction: Pieces  # The result of Newton-Schulz, or Adam's direction.
    gain: float | torch.Tensor  # A number is positive.
    decay: Any  # A number, or a tensor.
    # Says from a direction and its weights where decay acts.
    decay_mask: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    factor: torch.Tensor | None = None
    neuron_gain: torch.Tensor | None = None  # For the whole slabs. It joins `gain` in the end.
    at_random: bool = False  # Whether new half-precision weights are rounded at random.

    def by_neuron(self, gain: torch.Tensor) -> "Update":
        """Returns the update with each neuron of the whole slabs multiplied by its gain."""
        before = self.neuron_gain
        return self._replace(neuron_gain=gain if before is None else gain * before)


def copy(sources: Sequence[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
    """Copies many tensors, in as few kernels as their strides allow."""
    if places:
        private.foreach_copy_(list(places), list(sources))


def as_matrices(batch: Batch, x: torch.Tensor) -> torch.Tensor:
    """Merges the axes of a stacked tensor into (slabs, rows, columns), any of which may be none."""
    cut = 1 + len(batch.view.outputs)
    return x.reshape(len(x), math.prod(x.shape[1:cut]), math.prod(x.shape[cut:]))
