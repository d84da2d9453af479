"""Equimo: ImageNet classifiers in Equinox."""

from functools import partial

import jax.numpy as jnp
from equimo import models

from tests.census.held_out._equinox import KEY, batched
from tests.census.held_out._labels import channels_first
from tests.census.specimen import Either, specimen

DENSE, CONVOLUTION = channels_first(0), channels_first(2)


def classifier(build):
    return batched(build, jnp.zeros((2, 3, 224, 224)), key=KEY, inference=False)


@specimen(
    labels={
        "patch_embed.*": Either(CONVOLUTION),
        "global_pos_embed.*": "adamw",
        "head.*": "adamw",
        "*": DENSE,
    }
)
def vit():
    return classifier(partial(models.vit_tiny_patch16_224, depths=[3], num_classes=1000))


@specimen(
    labels={
        "blocks.0.downsample.*": Either(CONVOLUTION),
        "*.dwconv.*": "adamw",
        "head.*": "adamw",
        "*": CONVOLUTION,
    }
)
def convnext():
    return classifier(partial(models.ConvNeXt, depths=[1, 1, 2, 1]))


@specimen(
    labels={
        "conv1.*": Either(CONVOLUTION),
        "*.depth_conv.*": "adamw",
        "classifier.*": "adamw",
        "*": CONVOLUTION,
    }
)
def mobilenet_v3():
    return classifier(models.mobilenetv3_small)
