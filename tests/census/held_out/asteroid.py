"""Asteroid: speech separation."""

import torch
from asteroid import models

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen


@specimen(
    labels={
        "encoder.*": INPUT,
        "*.shared_block.3.weight": "adamw",  # Depthwise.
        "masker.TCN.7.res_conv.*": "unused",
        "decoder.*": "adamw",
        "*": "muon",
    }
)
def conv_tasnet():
    return Torch(models.ConvTasNet(n_src=2, n_blocks=4, n_repeats=2), torch.randn(2, 800))


@specimen(labels={"encoder.*": INPUT, "decoder.*": "adamw", "*": "muon"})
def dprnn_tasnet():
    return Torch(models.DPRNNTasNet(n_src=2, n_repeats=2, chunk_size=20), torch.randn(2, 400))
