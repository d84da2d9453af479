"""One parameter in one step: this rank's part of it, and its group's options."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from muon_core.backends import Backend
from muon_core.options import NUMBERS, Iteration, Options
from muon_core.routing import MUON, Route
from muon_core.variants import Variant
from muon_torch.params.layout import Layout


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of parameter group number `group` for one step."""

    group: int
    rate: float | torch.Tensor
    options: Options
    iteration: Iteration
    variants: tuple[Variant, ...]

    @property
    def signature(self) -> Any:
        """What a binding and a plan depend on. Schedulers may move the numbers."""
        return self.iteration, [x for name, x in vars(self.options).items() if name not in NUMBERS]

    def describe(self, route: Route) -> str:
        """Returns the options of one parameter, in words that are the same on every rank."""
        options = dict(vars(self.options))
        if callable(scaling := options["scaling"]):  # Its address differs from rank to rank.
            options["scaling"] = route.rule == MUON and route.matrix_view.scales(scaling)
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


class Traits(NamedTuple):
    """What stays true of a parameter from step to step.

    Attributes:
        route: Its route.
        layout: How it is sharded.
        dtype: The type of its element-wise steps.
        backend: What does its arithmetic.
        scale: The scale of its update: a number, or a tensor that broadcasts to our part of a slab.
        offset: If its tensors are a flat slice, where that begins in the whole parameter.
    """

    route: Route
    layout: Layout
    dtype: torch.dtype
    backend: Backend
    scale: float | torch.Tensor
    offset: int = 0


class ParamShard(NamedTuple):
    """This rank's shard of one parameter, or of some of its slabs. Every tensor is a plain one.

    Attributes:
        traits: What stays true of it.
        settings: Its group's options.
        param: The weights.
        grad: Their gradient.
        state: The state that has their shape, by slot.
        neurons: The state that has one value for each neuron of the whole parameter, by slot.
        step: The parameter's step counter.
        variants: The hooks of the variants that act on it.
        origin: If it only stands for the lines that Dion2 sends, the shard that they are from.
    """

    traits: Traits
    settings: Settings
    param: torch.Tensor
    grad: torch.Tensor
    state: dict[str, torch.Tensor]
    neurons: dict[str, torch.Tensor]
    step: torch.Tensor
    variants: tuple[Any, ...] = ()
    origin: "ParamShard | None" = None

    @property
    def route(self) -> Route:
        """Its route."""
        return self.traits.route

    @property
    def layout(self) -> Layout:
        """How the whole parameter is sharded."""
        return self.traits.layout

    @property
    def rate(self) -> float | torch.Tensor:
        """The learning rate."""
        scale = self.traits.route.lr_scale
        return self.settings.rate if scale == 1 else self.settings.rate * scale

    @property
    def decay(self) -> float:
        """The weight decay."""
        route = self.traits.route
        return self.settings.options.weight_decay * route.decay_scale if route.decay else 0.0

    @property
    def changes_exchange(self) -> bool:
        """Whether what travels is other than its whole shard in floating point."""
        return any(variant.in_exchange for variant in self.settings.variants)

    @property
    def rate_key(self) -> tuple[int, bool, float, float]:
        """What the shards that have the same options, rate and decay in every step share."""
        route = self.traits.route
        return self.settings.group, route.decay, route.lr_scale, route.decay_scale

    def map(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "ParamShard":
        """Returns the shard with `view` applied to the weights, the gradient and `state`."""
        state = {slot: view(tensor) for slot, tensor in self.state.items()}
        arrays = view(self.param), view(self.grad), state, self.neurons, self.step
        return ParamShard(self.traits, self.settings, *arrays, self.variants, self.origin)
