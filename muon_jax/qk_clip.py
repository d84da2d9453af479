"""QK-Clip: the factor by which each parameter shrinks after its update."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from muon_core import qk_clip
from muon_jax.mesh import Layout, max_over_manual_axes


def factors(
    max_logits: Any,
    layers: Mapping[str, qk_clip.Layer],
    threshold: float,
    layouts: Mapping[str, Layout],
) -> dict[str, jax.Array]:
    """Returns, by name, an array that broadcasts to each query and key weight and bias."""
    found = {}
    for name, batches in qk_clip.micro_batches(max_logits, layers).items():
        layer = layers[name]
        everywhere = layouts[layer.targets[0].name].replicated(len(layer.shape))
        maxima = jnp.stack([everywhere.constrain(jnp.asarray(x)) for x in batches]).astype(float)
        maxima = max_over_manual_axes(jnp.where(jnp.isfinite(maxima), maxima, 0).max(0))
        table = qk_clip.factors(maxima, layer, threshold, jnp)
        for target, view, rows in layer.targets:
            factor = table[..., rows].reshape([view.neuron_shape[i] for i in view.order])
            found[target] = layouts[target].local(factor.transpose(view.inverse))
    return found
