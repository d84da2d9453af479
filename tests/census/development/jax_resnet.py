import jax.numpy as jnp
import jax_resnet

from muon_core.matrix import Matrix
from tests.census.development._jax import from_linen
from tests.census.specimen import Either, specimen

IMAGES = jnp.zeros((2, 64, 64, 3))
STAGES = {"stage_sizes": [1, 1, 1, 1], "n_classes": 1000}


@specimen
def resnet():
    return from_linen(jax_resnet.ResNet18(n_classes=10), IMAGES)


@specimen(
    labels={
        "*.ConvBlock_1.*": Matrix((0, 1, 2), 3, split=32),
        "layers_7.*": "adamw",
        "layers_0.*": Either("muon"),
        "*": "muon",
    }
)
def resnext():
    return from_linen(jax_resnet.ResNeXt50(**STAGES), IMAGES)


@specimen
def resnest():
    return from_linen(jax_resnet.ResNeSt50(**STAGES), IMAGES)
