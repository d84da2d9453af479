import torch
from torchrl import modules

from tests.census.development._support import images
from tests.census.specimen import Torch, specimen


def materialized(model, *inputs):
    model(*inputs)  # Lazy layers get their shapes.
    return Torch(model, *inputs)


@specimen
def dueling_dqn():
    return materialized(modules.DuelingCnnDQNet(18), images(84, channels=4))


@specimen
def noisy_dqn():
    model = modules.MLP(8, 4, num_cells=[128, 128], layer_class=modules.NoisyLinear)
    return Torch(model, torch.randn(2, 8))


@specimen
def agents():
    model = modules.MultiAgentMLP(
        18, 5, n_agents=3, centralized=False, share_params=False, depth=2, num_cells=256
    )
    return Torch(model, torch.randn(2, 3, 18))


@specimen
def qmix():
    model = modules.QMixer((48,), mixing_embed_dim=32, n_agents=3, device="cpu")
    return Torch(model, torch.randn(2, 3, 1), torch.randn(2, 48))


@specimen
def ddpg_actor():
    model = modules.DdpgCnnActor(6)
    model(images(84))
    return Torch(model, images(84), forward=lambda model, x: model(x)[0])
