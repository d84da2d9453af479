import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models import simple_mlp
from penzai.models.transformer.variants import gpt_neox, llamalike_common

from muon_core.matrix import Matrix
from tests.census.development._jax import KEY, TOKENS
from tests.census.development._support import VOCABULARY
from tests.census.specimen import Either, Jax, specimen

SIZES = {"embedding_dim": 256, "projection_dim": 64, "mlp_hidden_dim": 768}
SIZES |= {"num_decoder_blocks": 3, "vocab_size": VOCABULARY}
TEXT = pz.nx.wrap(TOKENS, "batch", "seq")


def unbound(build, inputs):
    """Penzai's trainer gives the optimizer a tuple of frozen parameters."""
    structure = []

    def init():
        model, params = pz.unbind_params(build(), freeze=True)
        structure.append(model)
        return params

    params = jax.eval_shape(init)
    return Jax(lambda params, x: pz.bind_variables(structure[0], params)(x), params, inputs)


def llamalike(**settings):
    config = llamalike_common.LlamalikeTransformerConfig(**SIZES, **settings)
    return unbound(lambda: llamalike_common.build_llamalike_transformer(config, KEY), TEXT)


@specimen
def llama():
    heads = {"num_kv_heads": 2, "query_head_multiplier": 2}
    return llamalike(**heads, mlp_variant="swiglu", tie_embedder_and_logits=False)


@specimen(
    labels={
        "*query.kernel": Matrix(1, (2, 3)),
        "*output.kernel": Matrix((1, 2), 3),
        "*.kernel": Matrix(1, 2),
        "*": "adamw",
    }
)
def stacked_gemma():
    heads = {"num_kv_heads": 1, "query_head_multiplier": 4, "use_layer_stack": True}
    return llamalike(**heads, mlp_variant="geglu_approx", tie_embedder_and_logits=True)


@specimen
def neox():
    config = gpt_neox.GPTNeoXTransformerConfig(
        **SIZES,
        num_attention_heads=4,
        activation_fn="gelu_exact",
        rope_subset_size=16,
        rope_wavelength=10_000,
        layernorm_epsilon=1e-5,
        parameter_dtype=jnp.float32,
        activation_dtype=jnp.float32,
    )
    return unbound(lambda: gpt_neox.build_gpt_neox_transformer(config, KEY), TEXT)


@specimen(labels={"*_2.kernel": "adamw", "*_0.kernel": Either("muon"), "*": "muon"})
def mlp():
    inputs = pz.nx.wrap(jnp.zeros((2, 784)), "batch", "features")
    return unbound(lambda: simple_mlp.MLP.from_config(KEY, [784, 256, 256, 10]), inputs)
