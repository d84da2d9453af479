"""The networks of nnU-Net, with the deep supervision that it trains them with."""

import torch
from dynamic_network_architectures.architectures import unet
from torch import nn

from tests.census.held_out._labels import INPUT, transposed
from tests.census.specimen import Torch, specimen

PLAN = {
    "input_channels": 1,
    "n_stages": 4,
    "features_per_stage": (32, 64, 128, 256),
    "kernel_sizes": 3,
    "strides": (1, 2, 2, 2),
    "num_classes": 3,
    "conv_bias": True,
    "norm_op_kwargs": {"affine": True},
    "nonlin": nn.LeakyReLU,
    "nonlin_kwargs": {"inplace": True},
    "deep_supervision": True,
}


@specimen(
    labels={
        "encoder.stages.0.0.convs.0.*": INPUT,
        "decoder.transpconvs.*": transposed(3),
        "decoder.seg_layers.*": "adamw",
        "*": "muon",
    }
)
def plain():
    depths = {"n_conv_per_stage": 2, "n_conv_per_stage_decoder": 2}
    model = unet.PlainConvUNet(conv_op=nn.Conv3d, norm_op=nn.InstanceNorm3d, **depths, **PLAN)
    return Torch(model, torch.randn(1, 1, 16, 16, 16))


@specimen(
    labels={
        "encoder.stem.*": INPUT,
        "decoder.transpconvs.*": transposed(2),
        "decoder.seg_layers.*": "adamw",
        "*": "muon",
    }
)
def residual_encoder():
    plan = PLAN | {"n_blocks_per_stage": (1, 3, 4, 6), "n_conv_per_stage_decoder": 1}
    model = unet.ResidualEncoderUNet(conv_op=nn.Conv2d, norm_op=nn.InstanceNorm2d, **plan)
    return Torch(model, torch.randn(1, 1, 32, 32))
