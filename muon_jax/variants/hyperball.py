"""MuonH (arXiv 2606.16899): each matrix keeps the Frobenius norm that it had at its first step."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.arithmetic import hyperball
from muon_core.routing import MUON
from muon_jax.params.shard import ParamShard, Update
from muon_jax.scalars import like
from muon_jax.variants import hooks


class Hooks(hooks.Hooks):
    """Replaces scale and decay by a step along the sphere."""

    def inspect(self, params: Mapping[str, jax.Array]) -> None:
        """Raises for a matrix of zeros. Under `jit`, that happens when the program runs."""
        empty = {}
        for name, param in params.items():
            route, layout = self.model.routes[name], self.model.layouts[name]
            if route.rule == MUON and not isinstance(param, jax.ShapeDtypeStruct):
                view = route.matrix_view
                with jax.ensure_compile_time_eval():  # Keras traces `init` around real weights.
                    entries = layout.whole_sum((jnp.asarray(param) != 0).astype(float), view.inputs)
                    empty[name] = (view.matrix_sums(entries, jnp) == 0).any()
        if any(isinstance(flag, jax.core.Tracer) for flag in empty.values()):
            jax.debug.callback(functools.partial(_refuse, [*empty]), [*empty.values()])
        else:
            _refuse([*empty], [*empty.values()])

    def sums(self, shard: ParamShard, direction: jax.Array, weights: Any) -> list[jax.Array]:
        """Returns each neuron's part of the three inner products."""
        pairs = (direction, direction), (direction, weights), (weights, weights)
        return [(a * b).sum(shard.view.inputs, keepdims=True) for a, b in pairs]

    def after(self, shard: ParamShard, update: Update, sums: Sequence[jax.Array]) -> Update:
        """Gives the direction the length of the weights, and the result their first norm."""
        gain = 1.0 if update.neuron_gain is None else update.neuron_gain
        rate = like(self.model.rates[shard.route.param.name], sums[0])
        sphere = hyperball.step(sums, shard.state["radius"], gain, rate, shard.view, jnp)
        shard.state["radius"] = shard.layout.replicated(sums[0].ndim).constrain(sphere.radius)
        factor = shard.local(sphere.factor)
        return update._replace(gain=1.0, neuron_gain=sphere.gain, decay=0.0, factor=factor)


def _refuse(names: Sequence[str], are_empty: Sequence[Any]) -> None:
    for name, is_empty in zip(names, are_empty, strict=True):
        if is_empty:
            raise hyperball.starts_at_zero(name)
