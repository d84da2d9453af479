"""Rejax: the Linen networks of its agents, each of which has its own optimizer."""

import jax.numpy as jnp
from flax import linen as nn
from rejax import networks

from tests.census.held_out._flax import KEY, linen
from tests.census.held_out._labels import INPUT
from tests.census.specimen import specimen

HIDDEN = 64, 64
RANGE = -1.0, 1.0


@specimen(labels={"features.Dense_0.*": INPUT, "action_logits.*": "adamw", "*": "muon"})
def ppo_actor():
    model = networks.DiscretePolicy(3, HIDDEN, nn.swish)
    return linen(model, jnp.zeros((5, 6)), jnp.zeros(5, int), method="log_prob_entropy")


@specimen(labels={"features.Dense_0.*": INPUT, "action_*": "adamw", "*": "muon"})
def sac_actor():
    model = networks.SquashedGaussianPolicy(6, RANGE, HIDDEN, nn.relu, log_std_range=(-10, 2))
    return linen(model, jnp.zeros((5, 17)), KEY)


@specimen(labels={"Dense_0.kernel": INPUT, "Dense_2.kernel": "adamw", "*": "muon"})
def td3_actor():
    return linen(networks.DeterministicPolicy(6, RANGE, HIDDEN, nn.swish), jnp.zeros((5, 17)))


@specimen(labels={"MLP_0.Dense_0.*": INPUT, "Dense_1.kernel": "adamw", "*": "muon"})
def dueling_dqn():
    return linen(networks.DuelingQNetwork(HIDDEN, nn.swish, action_dim=3), jnp.zeros((5, 6)))
