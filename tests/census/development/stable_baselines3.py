import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common import policies
from stable_baselines3.dqn.policies import CnnPolicy
from stable_baselines3.sac.policies import SACPolicy

from tests.census.development._support import images
from tests.census.specimen import Either, Torch, specimen

STATE, TORQUES = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,))
SCREEN, BUTTONS = spaces.Box(0, 255, (4, 84, 84), "uint8"), spaces.Discrete(18)


def rate(progress):
    return 3e-4


def evaluate(policy, *inputs):
    return policy.evaluate_actions(*inputs)


@specimen(labels={"action_net.*": "adamw", "*_net.0.*": Either("muon"), "*": "muon"})
def ppo():
    policy = policies.ActorCriticPolicy(STATE, TORQUES, rate)
    return Torch(policy, torch.randn(2, 17), torch.randn(2, 6), forward=evaluate)


@specimen
def ppo_atari():
    policy = policies.ActorCriticCnnPolicy(SCREEN, BUTTONS, rate, ortho_init=False)
    return Torch(policy, images(84, channels=4), torch.tensor([0, 1]), forward=evaluate)


@specimen(labels={"action_net.*": "adamw", "*.weight_ih_l0": Either("muon"), "*": "muon"})
def ppo_recurrent():
    memory = RNNStates(*[(torch.zeros(1, 2, 256),) * 2] * 2)
    inputs = torch.randn(2, 17), torch.randn(2, 6), memory, torch.zeros(2)
    return Torch(RecurrentActorCriticPolicy(STATE, TORQUES, rate), *inputs, forward=evaluate)


@specimen
def dqn():
    return Torch(CnnPolicy(SCREEN, BUTTONS, rate).q_net, images(84, channels=4))


@specimen(labels={"*.4.*": "adamw", "*.0.*": Either("muon"), "*": "muon"})
def quantile_dqn():
    return Torch(QRDQNPolicy(STATE, spaces.Discrete(4), rate).quantile_net, torch.randn(2, 17))


@specimen(
    labels={
        "actor.mu.*": "adamw",
        "actor.log_std.*": "adamw",
        "*.0.weight": Either("muon"),
        "*": "muon",
    }
)
def sac():
    def forward(model, state, action):
        return model["actor"].action_log_prob(state), model["critic"](state, action)

    policy = SACPolicy(STATE, TORQUES, rate)
    model = torch.nn.ModuleDict({"actor": policy.actor, "critic": policy.critic})
    return Torch(model, torch.randn(2, 17), torch.randn(2, 6), forward=forward)
