"""Flax Models: ImageNet classifiers in Linen."""

import flaxmodels
import jax.numpy as jnp

from tests.census.held_out._flax import linen
from tests.census.held_out._labels import INPUT
from tests.census.specimen import specimen


@specimen(labels={"Conv_0.kernel": INPUT, "Dense_0.kernel": "adamw", "*": "muon"})
def resnet50():
    return linen(flaxmodels.ResNet50("logits", pretrained=None), jnp.zeros((2, 224, 224, 3)))


@specimen(labels={"conv1_1.kernel": INPUT, "fc8.kernel": "adamw", "*": "muon"})
def vgg16():
    return linen(flaxmodels.VGG16("logits", pretrained=None), jnp.zeros((2, 224, 224, 3)))
