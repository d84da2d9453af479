"""What the stages of a step work on."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from muon_core.options import Iteration, Options
from muon_core.routing import Route
from muon_torch.mesh import Layout


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of parameter group number `group` for one step."""

    group: int
    rate: float | torch.Tensor
    options: Options
    iteration: Iteration


class Neurons(NamedTuple):
    """NorMuon's state for a whole parameter.

    Attributes:
        stored: The mean squares, which every rank holds.
        written: Where an owner puts the new ones. On a mesh it starts as zeros and is summed over
            the ranks afterwards; otherwise it is `stored`.
    """

    stored: torch.Tensor
    written: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Entry:
    """This rank's shard of one parameter, or of some of its slabs. Every tensor is a plain one.

    Attributes:
        route: The parameter's route.
        layout: How the whole parameter is sharded.
        settings: Its group's options.
        param: The weights.
        grad: Their gradient.
        state: The state that has their shape, by slot.
        step: The parameter's step counter.
        neurons: Its NorMuon state.
    """

    route: Route
    layout: Layout
    settings: Settings
    param: torch.Tensor
    grad: torch.Tensor
    state: dict[str, torch.Tensor]
    step: torch.Tensor
    neurons: Neurons | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The type of the element-wise steps."""
        return torch.float64 if self.param.dtype == torch.float64 else torch.float32

    @property
    def decay(self) -> float:
        """The weight decay."""
        return self.settings.options.weight_decay if self.route.decay else 0.0

    def map(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Entry":
        """Returns the entry with `view` applied to the weights, the gradient and the state."""
        state = {slot: view(tensor) for slot, tensor in self.state.items()}
        param, grad = view(self.param), view(self.grad)
        return Entry(
            self.route, self.layout, self.settings, param, grad, state, self.step, self.neurons
        )
