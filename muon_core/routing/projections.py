"""Finds the query, key and value projections of a module, and the size of their heads.

A size counts only if all that the module says agrees with the widths of its layers. Heads of one
size are cut alike in whatever order they are fused, so nothing here needs to know that order.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

# The sizes of the blocks of outputs, which repeat until they cover a projection. () is unknown.
Sizes = tuple[int, ...]

ATTENTION = re.compile(r"attention|attn|m(h|s|hs|l)a$", re.IGNORECASE)
_PARTS = re.compile(r"w?(q?k?v?)[zg]?s?")
_SPELT_OUT = {"quer(y|ies)": "q", "key": "k", "value": "v"}
# A query that is first compressed, normed or learned has no heads yet.
_OTHER = {"a", "down", "embed", "embedding", "embeddings", "tokens", "bias", "norm", "pool"}
_OUTPUT = re.compile(
    r"(.*_)?w?(o|out|output|post|vec)(_.*)?|(c_|linear_)?proj(ect|ection)?|dense|linear"
)

_HEADS = re.compile(r"_?((n|nb|num)_?(attention_|attn_|q_|query_)?heads?|heads|heads?_num)")
_KEY_HEADS = re.compile(r"(n_|num_)?(heads?_(kv|k)|(kv|key_value)_?(n_)?heads?|query_groups)")
_SIZE = re.compile(
    r"(attention_|q_|qk_|k_)?head_(k_)?(dim|size)|(dim|d|size)_(per_)?head(_qk)?|key_value_proj_dim"
    r"|hidden_size_per_attention_head|qk_size|d_k"
)
_VALUE_SIZE = re.compile(r"(v|value)_head_dim|head_v_dim|dim_head_v|vo_size")


class Layer(NamedTuple):
    """The features that a layer of a module writes and reads."""

    outputs: int
    inputs: int


@functools.lru_cache(maxsize=4096)
def parts(word: str) -> str:
    """Says which of "q", "k" and "v" a layer of this name holds, in that order."""
    word = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).lower()
    for spelling, letter in _SPELT_OUT.items():
        word = re.sub(spelling, letter, word)
    if re.fullmatch(r"c_attn|in_proj_weight|att_proj", word):
        return "qkv"
    pieces = re.split(r"[_\d]+", word)
    said = "".join(found[1] for x in pieces if (found := _PARTS.fullmatch(x)))
    return "" if _OTHER.intersection(pieces) else "".join(x for x in "qkv" if x in said)


def is_output(word: str) -> bool:
    """Says whether a layer is named like the one that joins the heads."""
    return not parts(word) and bool(_OUTPUT.fullmatch(word.lower()))


def among(words: Collection[str], is_attention: bool) -> dict[str, str]:
    """Returns the `parts` of a module's projections. A lone key or value may be anything."""
    found = {word: parts(word) for word in words if parts(word)}
    if "q_attn" in found and "c_attn" in found:  # GPT-2's cross-attention.
        found["c_attn"] = "kv"
    said = {*"".join(found.values())}
    is_paired = said > {"q"} or "kv" in found.values()
    return found if is_attention or is_paired else {}


def is_attention(module: Any) -> bool:
    """Says whether a module's class calls it attention."""
    return bool(ATTENTION.search(type(module).__name__))


def head_sizes(
    module: Any, layers: Mapping[str, Layer], is_divided: bool = False
) -> dict[str, Sizes]:
    """Returns the sizes of the heads in each projection among a module's layers.

    Args:
        module: An object whose attributes, or whose `config`'s, may tell its heads.
        layers: Its layers, by name.
        is_divided: Whether tensor parallelism divides it. Its counts may then be one rank's.
    """
    heads, size = _told(module, _HEADS), _told(module, _SIZE)
    found = among(layers, is_attention(module))
    if not found and heads and "in_proj" in layers and not hasattr(module, "A_log"):  # No Mamba.
        found = {"in_proj": "qkv"}
    if not found:
        return {}
    config, value = getattr(module, "config", None), _told(module, _VALUE_SIZE)
    groups = _told(module, _KEY_HEADS)
    if not (heads or size):
        heads, size, groups = (_told(config, x) for x in (_HEADS, _SIZE, _KEY_HEADS))
    if is_divided:
        heads = groups = 0
    if content := getattr(module, "qk_nope_head_dim", 0):
        query = content + getattr(module, "qk_rope_head_dim", 0)
        blocks = {name: _latent(name, x, query, content, value) for name, x in found.items()}
        fit = {n: not heads or layers[n].outputs == heads * sum(x) for n, x in blocks.items()}
        return {name: x if fit[name] else () for name, x in blocks.items()}

    # A single head may serve as both the key and the value.
    found = {n: "k" if x == "kv" and layers[n].outputs == size else x for n, x in found.items()}
    widths = {x: layers[name].outputs for name, x in reversed(found.items())}
    name = min(found, key=lambda name: ("q" not in found[name], len(found[name])))
    is_fused, is_told = any(len(x) > 1 for x in widths), bool(size)
    size = size or _share(layers[name].outputs, _count(found[name], heads, groups))
    groups = groups or _share(widths.get("k", 0), size) or _share(widths.get("kv", 0), 2 * size)
    shown = value or _share(widths.get("v", 0), groups) or size

    # The output projection reads a value for each head, which confirms the sizes that we derived.
    joined = {layer.inputs for name, layer in layers.items() if is_output(name)}
    if is_told and (value or not (is_fused or shown != size)):
        fits = True
    elif joined:
        fits = any(x == heads * shown if heads else _share(x, shown) for x in joined)
    else:
        fits = shown == size if is_told else not is_fused or layers[name].inputs == heads * shown
    if not (size and fits) or (groups and heads % groups):
        return dict.fromkeys(found, ())
    value = shown

    def sizes(held: str, outputs: int) -> Sizes:
        if "v" in held and len(held) > 1 and value != size:
            return ()  # It matters in which order they are fused.
        block = value if held == "v" else size
        count, expected = _share(outputs, block), _count(held, heads, groups)
        has_gates = held == "q" and count == 2 * heads
        return (block,) if count and (not heads or count == expected or has_gates) else ()

    return {name: sizes(held, layers[name].outputs) for name, held in found.items()}


def _latent(name: str, held: str, query: int, content: int, value: int) -> Sizes:
    """DeepSeek's second projection gives one head's key and value after another."""
    if held == "kv":
        return (content, value) if value and re.search("_(b|up)", name) else ()
    return {"q": (query,), "k": (content,), "v": (value,) if value else ()}.get(held, ())


def _count(held: str, heads: int, groups: int) -> int:
    return sum(heads if part == "q" else groups or heads for part in held)


def _share(total: int, count: int) -> int:
    """Divides, and returns 0 unless that leaves no rest."""
    return total // count if count and total % count == 0 else 0


def _told(owner: Any, spellings: re.Pattern[str]) -> int:
    """Returns the number that an object has under any of these names, or 0 unless it is one."""
    fields = getattr(owner, "__dict__", {}).items()
    found = {
        x
        for name, x in fields
        if type(x) is int and spellings.fullmatch(name.removeprefix("index_"))
    }
    return found.pop() if len(found) == 1 else 0
