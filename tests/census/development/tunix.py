import jax.numpy as jnp
from flax import nnx

from muon_core.matrix import Matrix
from tests.census.development._jax import POSITIONS, TOKENS
from tests.census.development._support import VOCABULARY, without
from tests.census.specimen import Jax, specimen

with without(init_of="tunix"):  # Its models need none of its trainers.
    from tunix.models.gemma3 import model as gemma3
    from tunix.models.llama3 import model as llama3
    from tunix.models.qwen3 import model as qwen3

SIZES = {"num_layers": 2, "embed_dim": 256, "hidden_dim": 768, "num_heads": 4, "head_dim": 64}
LLAMA = SIZES | {"vocab_size": VOCABULARY, "num_kv_heads": 2, "rope_theta": 10**6, "norm_eps": 1e-6}


def language_model(cls, config):
    def function(model, text):
        return model(text, POSITIONS, None, jnp.tril(jnp.ones((2, 16, 16), bool)))[0]

    return Jax(function, nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0))), TOKENS)


@specimen(
    labels={
        "*.[qkv]_proj.w": Matrix(0, (1, 2)),
        "embedder.*": "adamw",
        "lm_head.*": "adamw",
        "*": "muon",
    }
)
def llama():
    return language_model(llama3.Llama3, llama3.ModelConfig(**LLAMA))


@specimen(
    labels={
        "*.[qkv]_proj.w": Matrix(0, (1, 2)),
        "*.mlp.*_proj": Matrix(1, 2),
        "embedder.*": "adamw",
        "lm_head.*": "adamw",
        "*.router.*": "adamw",
        "*": "muon",
    }
)
def qwen_experts():
    config = qwen3.ModelConfig(**LLAMA, num_experts=8, num_experts_per_tok=2)
    return language_model(qwen3.Qwen3, config)


@specimen(
    labels={
        "*.q_einsum.w": Matrix(1, (0, 2)),
        "*.kv_einsum.w": Matrix(2, (0, 1, 3)),
        "embedder.*": "adamw",
        "*": "muon",
    }
)
def gemma():
    config = gemma3.ModelConfig(
        **SIZES, num_embed=VOCABULARY, num_kv_heads=1, sliding_window_size=8
    )
    return language_model(gemma3.Gemma3, config)
