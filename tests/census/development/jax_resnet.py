import jax.numpy as jnp
import jax_resnet

from tests.census.development._jax import from_linen
from tests.census.specimen import specimen

IMAGES = jnp.zeros((2, 64, 64, 3))
STAGES = {"stage_sizes": [1, 1, 1, 1], "n_classes": 1000}


@specimen
def resnet():
    return from_linen(jax_resnet.ResNet18(n_classes=10), IMAGES)


@specimen
def resnext():
    return from_linen(jax_resnet.ResNeXt50(**STAGES), IMAGES)


@specimen
def resnest():
    return from_linen(jax_resnet.ResNeSt50(**STAGES), IMAGES)
