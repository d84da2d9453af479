import jax.numpy as jnp

from tests.census.development._jax import from_linen
from tests.census.development._support import without
from tests.census.specimen import specimen

ABSENT = (
    "tensorflow_probability",
    "tensorflow_probability.substrates",
    "tensorflow_probability.substrates.jax",
    "sbx.common.distributions",
)
with without(*ABSENT, init_of="sbx"):
    from sbx.common import policies
    from sbx.crossq import policies as crossq
    from sbx.dqn import policies as dqn

STATE, ACTION = jnp.zeros((2, 17)), jnp.zeros((2, 6))


@specimen
def atari_dqn():
    return from_linen(dqn.CnnQNetwork(18), jnp.zeros((2, 4, 84, 84)))


@specimen
def quantile_critics():
    return from_linen(policies.VectorCritic([256, 256], output_dim=25), STATE, ACTION)


@specimen
def simba_critics():
    return from_linen(policies.SimbaVectorCritic([256, 256]), STATE, ACTION)


@specimen
def crossq_critics():
    return from_linen(crossq.VectorCritic([1024, 1024]), STATE, ACTION, train=True)
