import torch
from torchrl import modules
from torchrl.envs.utils import ExplorationType, set_exploration_type

from muon_core.matrix import Matrix
from tests.census.development._support import images
from tests.census.specimen import Either, Torch, specimen


def materialized(model, *inputs):
    model(*inputs)  # Lazy layers get their shapes.
    return Torch(model, *inputs)


@specimen(labels={"advantage.2.*": "adamw", "features.0.*": Either("muon"), "*": "muon"})
def dueling_dqn():
    return materialized(modules.DuelingCnnDQNet(18), images(84, channels=4))


@specimen(labels={"*_sigma": "adamw", "4.*": "adamw", "0.*": Either("muon"), "*": "muon"})
def noisy_dqn():
    def explore(model, state):
        with set_exploration_type(ExplorationType.RANDOM):  # Otherwise the layers add no noise.
            return model(state)

    model = modules.MLP(8, 4, num_cells=[128, 128], layer_class=modules.NoisyLinear)
    return Torch(model, torch.randn(2, 8), forward=explore)


@specimen(
    labels={
        "params.0.weight": Either(Matrix(2, 1)),
        "params.2.weight": Matrix(2, 1),
        "*.bias": "adamw",
        "params.4.*": "adamw",
    }
)
def agents():
    model = modules.MultiAgentMLP(
        18, 5, n_agents=3, centralized=False, share_params=False, depth=2, num_cells=256
    )
    return Torch(model, torch.randn(2, 3, 18))


@specimen
def qmix():
    model = modules.QMixer((48,), mixing_embed_dim=32, n_agents=3, device="cpu")
    return Torch(model, torch.randn(2, 3, 1), torch.randn(2, 48))


@specimen(labels={"mlp.4.*": "adamw", "convnet.0.*": Either("muon"), "*": "muon"})
def ddpg_actor():
    model = modules.DdpgCnnActor(6)
    model(images(84))
    return Torch(model, images(84), forward=lambda model, x: model(x)[0])
