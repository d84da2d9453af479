"""QK-Clip (arXiv 2507.20534): shrinks query and key weights after their update."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from muon_core import qk_clip
from muon_jax import private
from muon_jax.params.layout import max_over
from muon_jax.params.shard import ParamShard, Update
from muon_jax.variants import hooks


class Hooks(hooks.Hooks):
    """Turns the step's largest logits into a factor for each query and key weight and bias."""

    def begin(self, inputs: Mapping[str, Any]) -> None:
        """Takes the maximum over micro-batches and devices, and finds the factors."""
        self._factors: dict[str, jax.Array] = {}
        routes, layouts, clip, _ = self.model
        layers = qk_clip.find_layers(clip, [*routes.values()], strict=False)
        for name, batches in qk_clip.micro_batches(
            _as_arrays(inputs.get("max_logits")), layers
        ).items():
            layer = layers[name]
            whole = layouts[layer.targets[0].name].replicated(len(layer.shape))
            if whole.mesh is None and private.is_in_pmap():
                raise ValueError(
                    "Under pmap, qk_clip has to know whether the devices hold one model. If they "
                    "do, pass param_shardings=PartitionSpec(). For several models, use vmap."
                )
            maxima = jnp.stack([whole.constrain(jnp.asarray(x)) for x in batches]).astype(float)
            maxima = max_over(jnp.where(jnp.isfinite(maxima), maxima, 0).max(0), whole.manual)
            table = qk_clip.factors(maxima, layer, clip.threshold, jnp)
            for target, view, rows in layer.targets:
                factor = table[..., rows].reshape([view.neuron_shape[i] for i in view.order])
                self._factors[target] = factor.transpose(view.inverse)

    def applies_to(self, shard: ParamShard) -> bool:
        """Says whether the parameter belongs to a layer that has maxima."""
        return shard.route.param.name in self._factors

    def after(self, shard: ParamShard, update: Update, sums: Sequence[jax.Array]) -> Update:
        """Shrinks the heads that exceeded the threshold."""
        factor = shard.local(self._factors[shard.route.param.name])
        return update._replace(factor=factor if update.factor is None else factor * update.factor)


def _as_arrays(max_logits: Any) -> Any:
    """Makes an array of each layer's list of maxima, which NumPy cannot read if they are traced."""
    if isinstance(max_logits, list | tuple):
        return [*map(_as_arrays, max_logits)]
    if not isinstance(max_logits, Mapping):
        return max_logits
    return {k: jnp.asarray(x) if isinstance(x, list | tuple) else x for k, x in max_logits.items()}
