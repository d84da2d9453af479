import haiku as hk
import jax
import jax.numpy as jnp

from muon_core.matrix import Matrix
from tests.census.development._jax import TOKENS, from_haiku
from tests.census.specimen import Either, specimen

IMAGES = jnp.zeros((2, 64, 64, 3))


@specimen(labels={"*/linear_2.w": "adamw", "*/linear_0.w": Either("muon"), "*": "muon"})
def mlp():
    return from_haiku(lambda x: hk.nets.MLP([300, 100, 10])(x), jnp.zeros((2, 784)))


@specimen
def resnet():
    return from_haiku(lambda x: hk.nets.ResNet18(1000, resnet_v2=True)(x, True), IMAGES)


@specimen(
    labels={
        "*/depthwise_conv.w": "adamw",
        "*/logits.w": "adamw",
        "*/conv2_d.w": Either("muon"),
        "*": "muon",
    }
)
def mobilenet():
    return from_haiku(lambda x: hk.nets.MobileNetV1()(x, True), IMAGES)


@specimen(
    labels={
        "conv2_d_transpose.w": Matrix((0, 1, 3), 2),
        "*.embeddings": "adamw",
        "conv2_d_transpose_1.w": "adamw",
        "conv2_d.w": Either("muon"),
        "*": "muon",
    }
)
def vq_vae():
    def forward(x):
        for width in (64, 128):
            x = jax.nn.relu(hk.Conv2D(width, 4, stride=2)(x))
        coded = hk.nets.VectorQuantizer(64, 512, 0.25)(hk.Conv2D(64, 1)(x), True)
        x = jax.nn.relu(hk.Conv2D(128, 3)(coded["quantize"]))
        x = jax.nn.relu(hk.Conv2DTranspose(64, 4, stride=2)(x))
        return hk.Conv2DTranspose(3, 4, stride=2)(x), coded["loss"]

    return from_haiku(forward, IMAGES)


@specimen(labels={"embed.*": "adamw", "mlp/~/linear_1.w": "adamw", "*": "muon"})
def recurrent():
    def forward(text):
        core = hk.DeepRNN([hk.LSTM(256), jax.nn.relu, hk.GRU(256), hk.nets.MLP([256, 128])])
        x = hk.Embed(128, 64)(text)
        return hk.dynamic_unroll(core, x, core.initial_state(2), time_major=False)[0]

    return from_haiku(forward, TOKENS)
