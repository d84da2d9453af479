"""NorMuon's hooks. Its arithmetic is in the core."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.arithmetic import normuon
from muon_jax.params.shard import ParamShard, Update
from muon_jax.scalars import like
from muon_jax.variants import hooks


class Hooks(hooks.Hooks):
    """Divides each neuron by the root of its running mean square."""

    def sums(self, shard: ParamShard, direction: jax.Array, weights: Any) -> list[jax.Array]:
        """Returns each neuron's sum of squares."""
        return [jnp.square(direction).sum(shard.view.inputs, keepdims=True)]

    def after(self, shard: ParamShard, update: Update, sums: Sequence[jax.Array]) -> Update:
        """Moves the mean squares, and gives each neuron its gain."""
        (squares,), view, options = sums, shard.view, shard.options
        old, decay = shard.state["normuon"], like(options.normuon_b2, squares)
        moved = decay * old + (1 - decay) * squares / view.fan_in
        new = normuon.mean_square(old, moved, squares, options, jnp)
        new = shard.state["normuon"] = shard.layout.replicated(new.ndim).constrain(new)
        eps = like(options.normuon_eps, squares)
        return update.by_neuron(normuon.gain(new, squares, eps, view, jnp))
