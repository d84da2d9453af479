"""What the stages of a step work on, and what they hand to the last one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from muon_core.matrix import View
from muon_core.options import Options
from muon_core.routing import Route
from muon_jax.params.layout import Layout
from muon_jax.params.ops import ShardOps


@dataclasses.dataclass
class ParamShard:
    """One parameter in one step. Inside the caller's `shard_map`, its arrays are this device's.

    Attributes:
        route: Its route.
        layout: How it is sharded.
        options: The keywords.
        param: The weights as the caller holds them, or None if it passed none.
        grad: Their gradient, in the type of the element-wise steps.
        state: Its state by slot. The stages put the new arrays here.
        rate: Its learning rate in this step: a number, or an array that broadcasts to the weights.
        step: The number of this step, from 1.
        figures: What `diagnostics` has measured in it.
        later_factor: What the rest of the chain will multiply its update by; None is 1.
    """

    route: Route
    layout: Layout
    options: Options
    param: Any
    grad: jax.Array
    state: dict[str, jax.Array]
    rate: Any
    step: jax.Array
    figures: dict[str, jax.Array] | None = None
    later_factor: jax.Array | None = None

    @property
    def view(self) -> View:
        """Its matrices, if Muon trains it."""
        return self.route.matrix_view

    @property
    def ops(self) -> ShardOps:
        """The operations for `muon_core.arithmetic`."""
        return ShardOps(self.layout)

    def at_random(self, x: jax.Array, slot: str, dtype: str = "bfloat16") -> jax.Array:
        """Rounds the weights or a state array to `dtype` at random, and returns float32."""
        return self.ops.at_random(x, dtype, slot, self.step)

    def local(self, whole: Any) -> Any:
        """Returns this device's slice of a global array. Axes of length 1 stay as they are."""
        return self.layout.local(whole)


class Update(NamedTuple):
    """The step W = factor (W - rate (gain direction + decay mask W)).

    Attributes:
        direction: The result of Newton-Schulz, or Adam's direction.
        gain: A number, or an array that broadcasts to the direction.
        decay: The weight decay.
        decay_mask: Says from the direction and the weights where decay acts; None is everywhere.
        factor: An array that broadcasts to the weights; None is 1.
        neuron_gain: A further gain for each neuron of the whole parameter; None is 1. It is part
            of `gain` once all variants have acted.
        at_random: Whether the new weights are rounded at random.
        deviation: With `diagnostics`, the owners' sum of (s^2 - 1)^2 over all singular values.
    """

    direction: jax.Array
    gain: Any
    decay: Any
    decay_mask: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    factor: jax.Array | None = None
    neuron_gain: jax.Array | None = None
    at_random: bool = False
    deviation: jax.Array | None = None

    def by_neuron(self, gain: jax.Array) -> "Update":
        """Returns the update with each neuron of the whole parameter multiplied by its gain."""
        return self._replace(
            neuron_gain=gain if self.neuron_gain is None else gain * self.neuron_gain
        )
