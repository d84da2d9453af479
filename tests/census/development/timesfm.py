from dataclasses import replace

import jax.numpy as jnp

from tests.census.development._support import without
from tests.census.specimen import Jax, specimen

with without(init_of="timesfm"):
    from timesfm.flax import util
    from timesfm.timesfm_2p5 import timesfm_2p5_flax


def forecasts(model, patches, masks):
    counts, keys = jnp.zeros((3, 2), int), jnp.zeros((3, 2, 4, 2, 64))
    return model(patches, masks, util.DecodeCache(counts, counts, keys, keys))[0][2:]


class Small(timesfm_2p5_flax.TimesFM_2p5_200M_flax_module):
    """A tenth of the width, and three layers."""

    full = timesfm_2p5_flax.TimesFM_2p5_200M_flax_module.config
    layer = replace(
        full.stacked_transformers.transformer, model_dims=128, hidden_dims=128, num_heads=2
    )
    config = replace(
        full,
        tokenizer=replace(full.tokenizer, hidden_dims=128, output_dims=128),
        stacked_transformers=replace(full.stacked_transformers, num_layers=3, transformer=layer),
        output_projection_point=replace(
            full.output_projection_point, input_dims=128, hidden_dims=128
        ),
        output_projection_quantiles=replace(
            full.output_projection_quantiles, input_dims=128, hidden_dims=128
        ),
    )


@specimen
def forecaster():
    model = Small()
    return Jax(forecasts, model, jnp.zeros((2, 4, 32)), jnp.zeros((2, 4, 32), bool))
