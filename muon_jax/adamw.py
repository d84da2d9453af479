"""The AdamW half."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from muon_jax.params.shard import ParamShard
from muon_jax.scalars import like


def direction(shard: ParamShard) -> jax.Array:
    """Moves the two moments, and returns Adam's direction."""
    grad, state, options = shard.grad, shard.state, shard.options
    b1, b2 = like(options.adam_b1, grad), like(options.adam_b2, grad)
    mu = b1 * state["adam_mu"].astype(grad.dtype) + (1 - b1) * grad
    nu = b2 * state["adam_nu"].astype(grad.dtype) + (1 - b2) * grad * grad
    for slot, x in (("adam_mu", mu), ("adam_nu", nu)):
        # Rounded to the nearest bfloat16, a moment that decays by 0.999 would never move.
        at_random = options.adam_dtype == "bfloat16"
        state[slot] = (shard.at_random(x, slot) if at_random else x).astype(
            options.adam_dtype or grad.dtype
        )
    step = shard.step.astype(grad.dtype)
    square = nu / _weight_so_far(b2, step)
    if options.adam_eps_root is not None:
        square += like(options.adam_eps_root, grad)
    root = jnp.sqrt(square) + like(options.adam_eps, grad)
    return mu / _weight_so_far(b1, step) / root


def _weight_so_far(decay: Any, step: jax.Array) -> jax.Array:
    """Returns 1 - decay^step, which computed as written loses three digits for 0.999."""
    log = math.log(decay) if type(decay) is float and decay else jnp.log(decay)
    return -jnp.expm1(step * log)
