import torch
import x_transformers as xt

from tests.census.development._support import VOCABULARY, tokens
from tests.census.specimen import Either, Torch, specimen


def decoder(wrapper=None, **settings):
    layers = xt.Decoder(dim=256, depth=2, heads=4, **settings)
    model = xt.TransformerWrapper(
        num_tokens=VOCABULARY, max_seq_len=128, attn_layers=layers, **wrapper or {}
    )
    return Torch(model, tokens())


@specimen(labels={"token_emb.*": "adamw", "*.rel_pos.*": "adamw", "*": "muon"})
def gated():
    return decoder({"tie_embedding": True}, ff_glu=True, rel_pos_bias=True, attn_gate_values=True)


@specimen(
    labels={
        "memory_tokens": "adamw",
        "*.emb.*": "adamw",
        "*.mem_[kv]": "adamw",
        "to_logits.*": "adamw",
        "*": "muon",
    }
)
def memories():
    talking = {"attn_pre_talking_heads": True, "attn_post_talking_heads": True}
    return decoder({"num_memory_tokens": 8}, attn_num_mem_kv=16, **talking)


@specimen
def translator():
    half = {"num_tokens": VOCABULARY, "depth": 2, "heads": 4, "max_seq_len": 128}
    settings = {f"{side}_{name}": x for side in ("enc", "dec") for name, x in half.items()}
    return Torch(xt.XTransformer(dim=256, **settings), tokens(), tokens())


@specimen(
    labels={
        "pos_emb.*": "adamw",
        "project_out.*": "adamw",
        "project_in.*": Either("muon"),
        "*": "muon",
    }
)
def continuous():
    layers = xt.Encoder(dim=256, depth=2, heads=4, dynamic_pos_bias=True)
    model = xt.ContinuousTransformerWrapper(
        dim_in=32, dim_out=100, max_seq_len=128, attn_layers=layers
    )
    return Torch(model, torch.randn(2, 16, 32))
