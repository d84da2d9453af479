from tests.census.development._support import VOCABULARY, tokens, without
from tests.census.specimen import Torch, specimen

with without("mambapy.mamba2"):  # It needs CUDA kernels.
    from mambapy import jamba, lm, mamba


@specimen(
    labels={
        "embedding.*": "adamw",
        "lm_head.*": "adamw",
        "*.A_log": "adamw",
        "*.conv1d.*": "adamw",
        "*": "muon",
    }
)
def language_model():
    return Torch(lm.LM(mamba.MambaConfig(d_model=128, n_layers=2), VOCABULARY), tokens())


@specimen(
    labels={
        "embedding.*": "adamw",
        "*.router.*": "adamw",
        "*.A_log": "adamw",
        "*.conv1d.*": "adamw",
        "*": "muon",
    }
)
def mixture():
    config = jamba.JambaLMConfig(128, 6, 448, vocab_size=VOCABULARY, num_experts=4)
    config.num_attention_heads, config.num_key_value_heads = 8, 2
    return Torch(jamba.JambaLM(config), tokens())
