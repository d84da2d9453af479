"""Tianshou: the networks of its Atari and MuJoCo examples."""

import torch
from tianshou.env.atari.atari_network import DQNet
from tianshou.utils.net.common import ActorCritic, Net, Recurrent
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen


def without_state(model, observations):
    return model(observations)[0]


def act_and_judge(model, observations):
    return model.actor(observations)[0], model.critic(observations)


@specimen(labels={"net.0.0.weight": INPUT, "net.3.weight": "adamw", "*": "muon"})
def atari_dqn():
    return Torch(DQNet(4, 84, 84, 6), torch.rand(2, 4, 84, 84), forward=without_state)


@specimen(labels={"*.net.0.0.weight": INPUT, "actor.last.*": "adamw", "*": "muon"})
def atari_ppo():
    trunk = DQNet(4, 84, 84, 6, features_only=True, output_dim_added_layer=512)
    actor = DiscreteActor(preprocess_net=trunk, action_shape=6, softmax_output=False)
    model = ActorCritic(actor, DiscreteCritic(preprocess_net=trunk))
    return Torch(model, torch.rand(2, 4, 84, 84), forward=act_and_judge)


@specimen(labels={"*.preprocess.model.model.0.*": INPUT, "actor.mu.*": "adamw", "*": "muon"})
def mujoco_ppo():
    def trunk():
        return Net(state_shape=17, hidden_sizes=(64, 64), activation=torch.nn.Tanh)

    actor = ContinuousActorProbabilistic(preprocess_net=trunk(), action_shape=6, unbounded=True)
    model = ActorCritic(actor, ContinuousCritic(preprocess_net=trunk()))
    return Torch(model, torch.randn(5, 17), forward=act_and_judge)


@specimen(labels={"fc1.weight": INPUT, "fc2.weight": "adamw", "*": "muon"})
def cartpole_drqn():
    model = Recurrent(layer_num=2, state_shape=4, action_shape=2)
    return Torch(model, torch.randn(3, 4, 4), forward=without_state)
