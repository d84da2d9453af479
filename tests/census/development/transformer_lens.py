from muon_core.matrix import Matrix
from tests.census.development._support import VOCABULARY, tokens, without
from tests.census.specimen import Torch, specimen

DATA = "datasets", "datasets.arrow_dataset", "datasets.load", "pandas"
with without(*DATA, "transformer_lens.loading_from_pretrained", init_of="transformer_lens"):
    from transformer_lens.HookedTransformer import HookedTransformer

SIZES = {"n_layers": 2, "d_model": 128, "d_head": 32, "n_ctx": 64, "d_vocab": VOCABULARY}


@specimen(
    labels={
        "*.W_[QKV]": Matrix(1, (0, 2)),
        "*.W_O": Matrix((0, 1), 2),
        "*.mlp.W_*": Matrix(0, 1),
        "*embed.*": "adamw",
        "*.b_?": "adamw",
    }
)
def gpt():
    return Torch(HookedTransformer(SIZES | {"act_fn": "gelu"}), tokens())


@specimen(
    labels={
        "*W_[QKV]": Matrix(1, (0, 2)),
        "*.W_O": Matrix((0, 1), 2),
        "*.mlp.W_*": Matrix(0, 1),
        "*embed.*": "adamw",
        "*b_?": "adamw",
    }
)
def llama():
    settings = {"act_fn": "silu", "gated_mlp": True, "n_key_value_heads": 2}
    settings |= {"normalization_type": "RMS", "positional_embedding_type": "rotary"}
    return Torch(HookedTransformer(SIZES | settings), tokens())
