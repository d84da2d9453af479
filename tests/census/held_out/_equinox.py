"""Turns Equinox models into functions of their parameters."""

import equinox as eqx
import jax

from tests.census.specimen import Jax

KEY = jax.random.key(0)


def batched(build, inputs, **keywords):
    """The optimizer gets the model's arrays, as from `eqx.filter(model, eqx.is_array)`."""
    model = eqx.filter_eval_shape(build, key=KEY)
    params, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(params, inputs):
        return jax.vmap(lambda x: eqx.combine(params, static)(x, **keywords))(inputs)

    return Jax(apply, params, inputs)
