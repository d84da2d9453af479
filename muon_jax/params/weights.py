"""The weights that a step reads, which are the master copies where there are any."""

from typing import Any

import jax
import jax.numpy as jnp

from muon_jax.params.shard import ParamShard
from muon_jax.scalars import like


def load(shard: ParamShard) -> jax.Array:
    """Returns the weights in the type of the element-wise steps."""
    if shard.param is None:
        raise ValueError(
            "Weight decay, qk_clip and master_weights need the parameters, as do hyperball "
            "and diagnostics. Call update(gradients, state, params)."
        )
    if "master" in shard.state:
        return _current_master(shard.state["master"], shard.param, shard.rate)
    return jnp.asarray(shard.param, shard.grad.dtype)


def store(shard: ParamShard, weights: jax.Array, change: jax.Array) -> jax.Array:
    """Moves any master weights by `change`, and returns the update that Optax should add."""
    if "master" not in shard.state:
        return change
    master = shard.state["master"] = weights + change
    rounded = _rounded(master, shard.param.dtype)
    return rounded.astype(master.dtype) - shard.param.astype(master.dtype)


def step_at_random(shard: ParamShard, change: jax.Array) -> jax.Array:
    """Returns the update that lands on a random neighbour of where `change` leads."""
    name, dtype = shard.route.param.name, shard.route.param.dtype
    if shard.param is None:
        raise ValueError(
            f"The gradient of {name!r} is {dtype}. If its weights are too, they are needed to keep "
            "small steps from being rounded away. "
            "Call update(gradients, state, params), or pass stochastic_rounding=False."
        )
    weights = load(shard)
    if shard.later_factor is None:
        return shard.at_random(weights + change, "weight", dtype) - weights
    # What has to land on a neighbour is the product, so round that and divide again.
    factor = shard.layout.receive(shard.later_factor.astype(change.dtype))
    limit = float(jnp.finfo(dtype).max)
    step = shard.at_random(weights + factor * change, "weight", dtype) - weights
    return (step / jnp.where(factor == 0, 1, factor)).clip(-limit, limit)


def _current_master(master: jax.Array, param: jax.Array, rate: Any) -> jax.Array:
    """Returns the master weights, corrected wherever something else has changed the parameter.

    Rounding our own update to half precision can leave a weight near zero slightly off its master.
    So a difference of under a sixteenth of the rate does not count as a change.
    """
    wide = param.astype(master.dtype)
    ours = (_rounded(master, param.dtype) == param) | (abs(master - wide) <= like(rate, wide) / 16)
    return jnp.where(ours, master, wide)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    # The barrier keeps XLA from dropping the cast when another follows.
    return jax.lax.optimization_barrier(x.astype(dtype))
