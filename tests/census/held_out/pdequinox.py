"""PDEQuinox: emulators of a two-dimensional flow, in Equinox."""

from functools import partial

import jax.numpy as jnp
from pdequinox import arch

from tests.census.held_out._equinox import batched
from tests.census.held_out._labels import channels_first
from tests.census.specimen import Either, specimen

CONVOLUTION = channels_first(2)


def emulator(kind):
    return batched(partial(kind, 2, in_channels=2, out_channels=2), jnp.zeros((3, 2, 64, 64)))


@specimen(
    labels={"lifting.conv_1.*": Either(CONVOLUTION), "projection.*": "adamw", "*": CONVOLUTION}
)
def unet():
    return emulator(arch.ClassicUNet)


@specimen(labels={"lifting.*": Either(CONVOLUTION), "projection.*": "adamw", "*": CONVOLUTION})
def resnet():
    return emulator(arch.ClassicResNet)
