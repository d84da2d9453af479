"""Abstract inputs and parameters for the JAX models."""

import haiku as hk
import jax
import jax.numpy as jnp

from tests.census.specimen import Jax

KEY = jax.random.key(0)
TOKENS = jnp.zeros((2, 16), int)
POSITIONS = jnp.tile(jnp.arange(16), (2, 1))


def from_linen(model, *inputs, **keywords):
    """The optimizer gets the collection "params". The others keep their starting values."""
    variables = jax.eval_shape(lambda: model.init(KEY, *inputs, **keywords))
    others = {name: zeros(tree) for name, tree in variables.items() if name != "params"}

    def function(params, *inputs):
        return model.apply({"params": params} | others, *inputs, mutable=True, **keywords)[0]

    return Jax(function, variables["params"], *inputs)


def from_haiku(forward, *inputs):
    model = hk.transform_with_state(forward)
    params, state = jax.eval_shape(model.init, KEY, *inputs)
    return Jax(lambda params, *x: model.apply(params, zeros(state), KEY, *x)[0], params, *inputs)


def zeros(shapes):
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
