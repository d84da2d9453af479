import gymnasium
import torch
from torch import nn

from tests.census.development._support import images, without
from tests.census.specimen import Torch, specimen

with without("gym", "gym.spaces", "gym.wrappers", init_of="pfrl"):
    import pfrl.nn
    from pfrl import policies, q_functions


def values(model, seen):
    return model(seen).q_values


@specimen
def dueling():
    return Torch(q_functions.DuelingDQN(18), images(84, 4), forward=values)


@specimen
def rainbow():
    model = q_functions.DistributionalDuelingDQN(18, 51, -10, 10)
    pfrl.nn.to_factorized_noisy(model, sigma_scale=0.5)
    return Torch(model, images(84, 4), forward=values)


@specimen
def a3c():
    policy = nn.Sequential(nn.Linear(256, 6), policies.SoftmaxCategoricalHead())
    model = nn.Sequential(pfrl.nn.SmallAtariCNN(), pfrl.nn.Branched(policy, nn.Linear(256, 1)))
    return Torch(model, images(84, 4))


@specimen
def normalized_advantage():
    space = gymnasium.spaces.Box(-1, 1, (6,))
    model = q_functions.FCQuadraticStateQFunction(17, 6, 100, 2, space)
    actions = torch.rand(2, 6)
    return Torch(model, torch.randn(2, 17), forward=lambda m, x: m(x).evaluate_actions(actions))
