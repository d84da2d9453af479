import gymnasium
import torch

from tests.census.development._support import images, without
from tests.census.specimen import Torch, specimen

with without("gym", "gym.spaces", "structlog", init_of="d3rlpy"):
    import gym

    gym.Env = gymnasium.Env  # A type annotation needs it.
    from d3rlpy import models
    from d3rlpy.constants import PositionEncodingType
    from d3rlpy.models import builders

HERE = {"device": "cpu", "enable_ddp": False}
ENCODER = models.DefaultEncoderFactory()


def ensemble(critics, *inputs):
    return [critic(*inputs) for critic in critics]


@specimen
def gaussian_policy():
    return Torch(builders.create_normal_policy((17,), 6, ENCODER, **HERE), torch.randn(2, 17))


@specimen
def twin_critics():
    kind = models.MeanQFunctionFactory()
    critics, _ = builders.create_continuous_q_function(
        (17,), 6, ENCODER, kind, n_ensembles=2, **HERE
    )
    return Torch(critics, torch.randn(2, 17), torch.randn(2, 6), forward=ensemble)


@specimen
def implicit_quantiles():
    kind = models.IQNQFunctionFactory()
    critics, _ = builders.create_discrete_q_function((4, 84, 84), 18, ENCODER, kind, **HERE)
    return Torch(critics, images(84, 4), forward=ensemble)


@specimen
def decision_transformer():
    model = builders.create_continuous_decision_transformer(
        (17,),
        6,
        models.VectorEncoderFactory([128], exclude_last_activation=True),
        num_heads=1,
        max_timestep=1000,
        num_layers=3,
        context_size=20,
        attn_dropout=0.1,
        resid_dropout=0.1,
        embed_dropout=0.1,
        activation_type="relu",
        position_encoding_type=PositionEncodingType.SIMPLE,
        **HERE,
    )
    steps = [torch.randn(2, 20, width) for width in (17, 6, 1)]
    return Torch(model, *steps, torch.arange(20).repeat(2, 1), torch.ones(2, 20, 1))
