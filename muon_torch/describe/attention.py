"""Reads the attention layers of `transformers` models: which rows belong to which head."""

import re
from typing import Any, NamedTuple

from torch import nn

from muon_core.matrix import Matrix
from muon_core.qk_clip import Attention
from muon_torch.private import clean_name

_SEPARATE = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
]

# Neither a name nor a shape tells the order of fused rows, so only these classes are trusted.
# Each has its projection, and whether the rows are interleaved by key head.
_FUSED = {
    "BloomAttention": ("query_key_value", True),
    "FalconAttention": ("query_key_value", True),
    "GPT2Attention": ("c_attn", False),
    "GPTBigCodeAttention": ("c_attn", True),
    "GPTNeoXAttention": ("query_key_value", True),
    "ModernBertAttention": ("Wqkv", False),
    "MptAttention": ("Wqkv", False),
    "PersimmonAttention": ("query_key_value", True),
    "Phi3Attention": ("qkv_proj", False),
    "Phi4MultimodalAttention": ("qkv_proj", False),
}

_HEADS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_DIM = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim")

# Latent attention's `q_a_layernorm` and `kv_a_layernorm` come before the clipped projections.
_QK_NORM = re.compile(r"(q|k|qk|query|key)_(?!a_)\w*(norm|ln)|(norm|ln)_(q|k)")


class Projections(NamedTuple):
    """How one attention layer arranges its projections."""

    clip: Attention | None  # The layer as QK-Clip describes it, if it can.
    parts: dict[str, Matrix]  # The split of each fused projection into its query, key and value.


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules by the names that rules use, without compile or DDP wrappers."""
    # A wrapper cleans to the name of what it wraps, which comes later and so replaces it.
    return {
        clean_name(f"{name}.weight".lstrip(".")).removesuffix("weight").rstrip("."): module
        for name, module in model.named_modules()
    }


def class_names(module: nn.Module) -> list[str]:
    """Returns the names of a module's class and its bases; FSDP2 subclasses what it shards."""
    return [cls.__name__ for cls in type(module).__mro__]


def out_features(module: Any) -> int | None:
    """Returns the width of a dense layer's output, with or without an adapter around it."""
    return getattr(module, "nf" if "Conv1D" in class_names(module) else "out_features", None)


def attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the innermost modules that call themselves attention and have parameters."""

    def is_attention(module: nn.Module) -> bool:
        named = any(re.search(r"Attention\d*$", name) for name in class_names(module))
        named = named or hasattr(module, "kv_b_proj")
        return named and next(module.parameters(), None) is not None

    return {
        name: module
        for name, module in named_modules(model).items()
        if is_attention(module) and sum(map(is_attention, module.modules())) == 1
    }


def has_qk_norm(layer: nn.Module) -> bool:
    """Tells whether a norm follows the query or key projection, undoing any rescaling."""
    return any(
        _QK_NORM.fullmatch(name) and not isinstance(child, nn.Identity)
        for name, child in layer.named_children()
    )


def read_projections(layer: nn.Module) -> Projections | None:
    """Returns the layout of an attention layer, or None if it is not a known one."""
    widths = {
        name: n
        for name, child in layer.named_children()
        if isinstance(n := out_features(child), int) and n
    }
    if "kv_b_proj" in widths:
        return _latent(layer, widths)
    head_dim = _first(layer, _HEAD_DIM)
    if not head_dim:
        return None
    counts = {name: width // head_dim for name, width in widths.items() if width % head_dim == 0}
    for query, key, value in _SEPARATE:
        if {query, key, value} <= counts.keys() and counts[query] % counts[key] == 0:
            clip = Attention(counts[query], counts[key], query=query, key=key)
            return Projections(clip, {})
    name, interleaved = next((_FUSED[c] for c in class_names(layer) if c in _FUSED), ("", False))
    if name not in counts:
        return None
    if "q_attn" in counts:  # GPT-2's cross-attention fuses only the key and the value.
        return Projections(None, {name: Matrix(split=2)})
    heads = _first(layer, _HEADS) or _first(getattr(layer, "config", None), _HEADS)
    if heads is None:
        return None
    kv_heads = (counts[name] - heads) // 2
    repeats = kv_heads if interleaved else 1
    sizes = tuple(count * head_dim // repeats for count in (heads, kv_heads, kv_heads))
    clip = Attention(heads, kv_heads, qkv=name, interleaved=interleaved)
    return Projections(clip, {name: Matrix(split=sizes, interleave=repeats)})


def _latent(layer: nn.Module, widths: dict[str, int]) -> Projections | None:
    """Reads DeepSeek's latent attention, whose `kv_b_proj` gives a key and a value per head."""
    content, rotary, value, rank = (
        _first(layer, (name,)) or 0
        for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank")
    )
    query = "q_b_proj" if "q_b_proj" in widths else "q_proj"
    if not (content and rotary and value):
        return None
    heads = widths["kv_b_proj"] // (content + value)
    if widths.get(query) != heads * (content + rotary):
        return None
    parts = {"kv_b_proj": Matrix(split=(content, value), interleave=heads)}
    if widths.get("kv_a_proj_with_mqa") == rank + rotary:
        parts["kv_a_proj_with_mqa"] = Matrix(split=(rank, rotary))
    clip = Attention(heads, query=query, key="kv_b_proj", rotary_dim=rotary)
    return Projections(clip, parts)


def _first(owner: Any, attributes: tuple[str, ...]) -> int | None:
    """Returns the first of several spellings of an integer attribute that `owner` has."""
    values = (getattr(owner, name, None) for name in attributes)
    return next((value for value in values if isinstance(value, int)), None)
