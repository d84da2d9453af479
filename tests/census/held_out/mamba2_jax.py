"""Mamba-2 in NNX."""

import jax.numpy as jnp
from flax import nnx
from mamba2_jax import Mamba2Config, Mamba2ForCausalLM, Mamba2Forecaster

from tests.census.held_out._flax import stateful
from tests.census.held_out._labels import INPUT
from tests.census.specimen import specimen


@specimen(labels={"*.embedding": "adamw", "*.conv1d.*": "adamw", "*": "muon"})
def language_model():
    return stateful(
        lambda: Mamba2ForCausalLM(Mamba2Config.tiny(), rngs=nnx.Rngs(0)),
        lambda model, tokens: model(tokens)["logits"],
        jnp.zeros((2, 48), int),
    )


@specimen(
    labels={"input_proj.*": INPUT, "*.conv1d.*": "adamw", "output_proj.*": "adamw", "*": "muon"}
)
def forecaster():
    return stateful(
        lambda: Mamba2Forecaster(input_dim=10, d_model=256, n_layers=2, rngs=nnx.Rngs(0)),
        Mamba2Forecaster.__call__,
        jnp.zeros((2, 100, 10)),
    )
