"""Liquid neural networks. The loss reads the outputs and not the last state."""

import torch
from ncps.torch import LTC, CfC
from ncps.wirings import AutoNCP

from tests.census.specimen import Torch, specimen


def outputs(model, series):
    return model(series)[0]


@specimen(labels={"fc.weight": "adamw", "*": "muon"})
def cfc():
    return Torch(CfC(20, 50, proj_size=4), torch.randn(2, 6, 20), forward=outputs)


# Every synapse has its own nonlinearity, so each matrix is used entry by entry.
@specimen(labels={"*": "adamw"})
def ltc():
    return Torch(LTC(20, AutoNCP(28, 4)), torch.randn(2, 6, 20), forward=outputs)
