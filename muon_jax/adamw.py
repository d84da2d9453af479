"""The AdamW half."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.options import Options
from muon_jax.scalars import like


def direction(
    grad: jax.Array, mu: jax.Array, nu: jax.Array, step: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns Adam's direction at `step`, counted from 1, and the two new moments."""
    b1, b2 = like(options.adam_b1, grad), like(options.adam_b2, grad)
    mu = b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * grad * grad
    step = step.astype(grad.dtype)
    root = jnp.sqrt(nu / _weight_so_far(b2, step)) + like(options.adam_eps, grad)
    return mu / _weight_so_far(b1, step) / root, mu, nu


def _weight_so_far(decay: Any, step: jax.Array) -> jax.Array:
    """Returns 1 - decay^step, which computed as written loses three digits for 0.999."""
    log = math.log(decay) if type(decay) is float and decay else jnp.log(decay)
    return -jnp.expm1(step * log)
