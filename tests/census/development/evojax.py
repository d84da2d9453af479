import jax.numpy as jnp

from tests.census.development._jax import from_linen
from tests.census.development._support import without
from tests.census.specimen import specimen

with without(init_of="evojax"), without(init_of="evojax.policy"), without(init_of="evojax.task"):
    from evojax.policy import convnet, mlp_pi


@specimen
def digits():
    return from_linen(convnet.CNN(), jnp.zeros((2, 28, 28, 1)))


@specimen
def attention_neuron():
    model = mlp_pi.AttentionNeuronMLP(8, 32, 32, 8, mlp_pi.pos_table(32, 8))
    return from_linen(model, jnp.zeros(28), jnp.zeros(8), (jnp.zeros((28, 8)),) * 2)
