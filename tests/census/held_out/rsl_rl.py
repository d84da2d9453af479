"""RSL-RL: an actor and a critic for a legged robot, which one optimizer trains."""

import torch
from rsl_rl.models import MLPModel, RNNModel
from tensordict import TensorDict

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen

GROUPS = {"actor": ["policy"], "critic": ["policy"]}


def actor_critic(kind, **options):
    seen = torch.randn(5, 48)
    example = TensorDict({"policy": seen}, [5])
    gaussian = {"class_name": "GaussianDistribution", "init_std": 1.0}
    actor = kind(example, GROUPS, "actor", 12, distribution_cfg=gaussian, **options)
    critic = kind(example, GROUPS, "critic", 1, **options)

    def forward(model, seen):
        for network in model.values():
            network.reset()
        return [network(TensorDict({"policy": seen}, [5])) for network in model.values()]

    return Torch(torch.nn.ModuleDict({"actor": actor, "critic": critic}), seen, forward=forward)


@specimen(labels={"*.mlp.0.weight": INPUT, "actor.mlp.6.weight": "adamw", "*": "muon"})
def feedforward():
    return actor_critic(MLPModel, hidden_dims=(512, 256, 128))


@specimen(labels={"*.weight_ih_l0": INPUT, "actor.mlp.6.weight": "adamw", "*": "muon"})
def recurrent():
    return actor_critic(RNNModel)
