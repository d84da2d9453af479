from unittest import mock

import jax
import jax.numpy as jnp

from tests.census.development._jax import KEY
from tests.census.development._support import without
from tests.census.specimen import Jax, specimen

# Equinox no longer has this module, which only the models with batch norm need.
with without("equinox.experimental"), mock.patch("equinox.experimental", create=True):
    from eqxvision import models


def classifier(build, side, **options):
    def function(model, images):
        return jax.vmap(lambda image: model(image, key=KEY))(images)

    model = build(num_classes=100, key=KEY, **options)
    return Jax(function, model, jnp.zeros((2, 3, side, side)))


@specimen
def vit():
    return classifier(models.vit_tiny, 64, img_size=64, depth=3)


@specimen
def convnext():
    return classifier(models.convnext_tiny, 64)


@specimen
def squeezenet():
    return classifier(models.squeezenet1_1, 64)
