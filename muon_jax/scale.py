"""The stages after the iteration: NorMuon, and the scale that the shape calls for."""

import jax
import jax.numpy as jnp

from muon_core.options import Options
from muon_jax import exact
from muon_jax.exchange import Leaf
from muon_jax.scalars import like


def by_shape(x: jax.Array, leaf: Leaf, options: Options) -> jax.Array:
    """Multiplies each matrix by its `scaling`."""
    scale = leaf.layout.local(jnp.asarray(leaf.view.scale(options.scaling), x.dtype))
    if options.reproducible:
        with exact.arithmetic() as ops:
            return ops.times(scale, x)
    return scale * x


def by_neuron(
    x: jax.Array, mean_square: jax.Array, leaf: Leaf, options: Options
) -> tuple[jax.Array, jax.Array]:
    """NorMuon (arXiv 2510.05491): evens out the output neurons, keeping each matrix's norm.

    Returns:
        The direction, and the new running mean square of each neuron.
    """
    view, layout = leaf
    squares = layout.whole_sum(jnp.square(x), view.inputs)
    decay = like(options.normuon_b2, x)
    mean_square = decay * mean_square + (1 - decay) * squares / view.fan_in
    gain = 1 / (jnp.sqrt(mean_square) + like(options.normuon_eps, x))

    def per_matrix(neurons: jax.Array) -> list[jax.Array]:
        return view.cut(neurons.transpose(view.order).reshape(view.slabs, view.fan_out, 1))

    gains = []
    for rows, g in zip(per_matrix(squares), per_matrix(gain), strict=True):
        before, after = rows.sum(1, keepdims=True), (rows * g * g).sum(1, keepdims=True)
        gains.append(g * jnp.sqrt(before / after.clip(min=jnp.finfo(x.dtype).tiny)))
    gain = view.join(gains, jnp.concatenate).reshape([gain.shape[i] for i in view.order])
    return x * layout.local(gain.transpose(view.inverse)), mean_square
