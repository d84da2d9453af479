"""What a parameter's name says about it, and the globs that users match names with."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Mapping

from muon_core.errors import nearest

EMBEDDING, HEAD, ROUTER, BIAS, GAIN = "embedding", "output head", "router", "bias", "norm gain"

# Globs over the name of a layer, or of a parameter that is in no layer, in snake case.
_LAYERS = {
    GAIN: "*norm *norm[0-9] norm_? *_norm_* ln ln[0-9] ln_* *_ln bn bn[0-9] scale gain gamma "
    "layer_scale* layerscale* a_log",
    BIAS: "bias *_bias bias_? beta offset",
    EMBEDDING: "embed embeds emb embedder embedding embeddings *_embed *_embeds *_emb *_embedder "
    "*_embedding *_embeddings lora_embedding_? *_embedding_table embedding_table embed_tokens "
    "embed_positions embed_in wte wpe tok pos positions posemb posembed* pos_table position_table "
    "pos_enc* position*_encoding *bias_table cls cls_token *_token *_tokens",
    HEAD: "head *_head lmhead classifier score logits logits_dense to_logits unembed* embed_out "
    "output_layer readout qa_outputs seq_relationship",
    ROUTER: "router *_router router_* gating_network",
}
_PATTERNS = {
    role: re.compile("|".join(map(fnmatch.translate, globs.split())))
    for role, globs in _LAYERS.items()
}
_WEIGHTS = ("weight", "kernel", "w")
_WRAPPERS = ("~", "modules_to_save", "default")  # What Haiku and PEFT put into a path.


def snake_case(word: str) -> str:
    """Spells "LayerNorm_0" as "layer_norm"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"_\d+$", "", word)).lower()


def parent(name: str) -> str:
    """Returns the name of the module that holds `name`."""
    return name.rpartition(".")[0]


def child(module: str, name: str) -> str:
    """Returns the full name of `name` inside `module`."""
    return f"{module}.{name}" if module else name


def role(name: str, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Says why the name keeps a parameter from Muon, if it does. `shapes` is the whole model."""
    *path, leaf = (word for word in re.split("[./]", name) if word not in _WRAPPERS or word == name)
    words = [snake_case(word) for word in path if not word.isdigit()]
    if leaf == "b" and len(shapes[name]) < len(shapes.get(child(parent(name), "w"), ())):
        return BIAS  # Haiku's spelling.
    if leaf not in _WEIGHTS:
        words.append(snake_case(leaf))
    if not words:
        return None
    if found := _role_of_word(words[-1]):
        return found
    if words[-1] == "gate" and _gates_experts(parent(name) if leaf in _WEIGHTS else name, shapes):
        return ROUTER
    if words[-1] in ("query", "key", "value"):  # One of attention's heads, not the model's.
        return None
    if words == ["shared"]:  # T5 and BART.
        return EMBEDDING
    if len(words) > 1 and words[-2] in ("router", "head", "classifier", "lm_head"):
        return _role_of_word(words[-2])
    if words[-2:] == ["predictions", "decoder"]:
        return HEAD
    # Deeper in a model these name hidden layers, and "fc" is a head in convolutional nets only.
    if words in (["output"], ["proj_out"]):
        return HEAD
    if words == ["fc"] and any(len(s) == 4 for s in shapes.values()):
        return HEAD
    return None


@functools.lru_cache(maxsize=4096)
def _role_of_word(word: str) -> str | None:
    return next((role for role, pattern in _PATTERNS.items() if pattern.match(word)), None)


def _gates_experts(gate: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Tells a router named "gate" from the gate of a gated MLP, which has an "up" of its shape."""
    prefix = child(parent(gate), "")
    beside = {n.removeprefix(prefix): s for n, s in shapes.items() if n.startswith(prefix)}
    own = {s for n, s in beside.items() if child(parent(gate), n.split(".")[0]) == gate}
    if any(re.match("(w_)?up", n) and s in own for n, s in beside.items()):
        return False
    return any("expert" in n.lower() for n in beside) or "moe" in prefix.lower()


def matches(glob: str, names: Iterable[str]) -> bool:
    """Says whether `glob` matches the whole of any of `names`."""
    return any(fnmatch.fnmatchcase(name, glob) for name in names)


def check_globs(option: str, globs: Iterable[str], names: Collection[str]) -> None:
    """Raises for the first glob that matches none of `names`."""
    known = set(names)
    for glob in globs:
        if glob not in known and not matches(glob, names):
            raise ValueError(
                f"{option} has {glob!r}, which matches nothing. The nearest names are "
                f"{nearest(glob.replace('*', ''), names)}. Correct the glob, or pass "
                "strict_rules=False if this optimizer holds only part of the model."
            )


def is_image_convolution(layer: str, window: tuple[int, ...]) -> bool:
    """Says whether a layer is named a convolution and has a square or cubic window.

    Any other window may hide an axis of scanned layers.
    """
    return "conv" in layer.lower() and len(window) > 1 and len(set(window)) == 1
