"""Turns Flax models into functions of their parameters."""

import jax
import jax.numpy as jnp
from flax import nnx

from tests.census.specimen import Jax

KEY = jax.random.key(0)


def linen(model, *inputs, **keywords):
    """Only the collection "params" is trained."""
    shapes = dict(jax.eval_shape(lambda: model.init(KEY, *inputs, **keywords)))
    params = shapes.pop("params")

    def apply(params, *inputs):
        rest = jax.tree.map(jnp.zeros_like, shapes)
        variables = {"params": params, **rest}
        return model.apply(variables, *inputs, rngs=KEY, mutable=True, **keywords)[0]

    return Jax(apply, params, *inputs)


def stateful(build, forward, *inputs, trained=nnx.Param):
    """The optimizer gets the `trained` state of the NNX model that `build()` returns."""
    graph, params, shapes = nnx.split(nnx.eval_shape(build), trained, ...)
    rest = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def apply(params, *inputs):
        return forward(nnx.merge(graph, params, rest, copy=True), *inputs)

    return Jax(apply, params, *inputs)
