"""The last stage: from a direction to the update that Optax adds to the weight."""

from typing import Any

import jax
import jax.numpy as jnp

from muon_jax import exact
from muon_jax.scalars import is_zero, like


def step(
    direction: jax.Array, weight: Any, rate: Any, decay: Any, cautious: bool, reproducible: bool
) -> jax.Array:
    """Returns -rate (direction + decay weight). Without decay, `weight` may be None."""
    if cautious and not is_zero(decay):  # arXiv 2510.12402: decay never opposes the direction.
        weight = jnp.where(jnp.sign(direction) * jnp.sign(weight) >= 0, weight, 0)
    if reproducible:
        with exact.arithmetic() as ops:
            total = direction if is_zero(decay) else ops.combine(1.0, direction, decay, weight)
            return ops.times(-rate, total)
    total = direction if is_zero(decay) else direction + like(decay, direction) * weight
    return -like(rate, direction) * total


def current_master(master: jax.Array, param: jax.Array, rate: Any) -> jax.Array:
    """Returns the master weights, corrected wherever something else has changed the parameter.

    A half-precision update can leave a weight near zero a small part of a step off. That is ours.
    """
    wide = param.astype(master.dtype)
    ours = (_rounded(master, param.dtype) == param) | (abs(master - wide) <= like(rate, wide) / 16)
    return jnp.where(ours, master, wide)


def towards(master: jax.Array, param: jax.Array) -> jax.Array:
    """Returns the update that takes the parameter to its rounded master weights."""
    return _rounded(master, param.dtype).astype(master.dtype) - param.astype(master.dtype)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    # The barrier keeps XLA from dropping the cast when another follows.
    return jax.lax.optimization_barrier(x.astype(dtype))
