"""What a parameter's name says about it, and the globs that users match names with."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Mapping

from muon_core.errors import nearest

EMBEDDING, HEAD, ROUTER, BIAS, GAIN = "embedding", "output head", "router", "bias", "norm gain"

# Globs over the name of a layer, or of a parameter that is in no layer, in snake case.
_LAYERS = {
    GAIN: """*norm *norm[0-9] norm_* *_norm_* ln ln[0-9] ln_* *_ln rms rms[0-9] rms_* bn bn[0-9]
        scale gain gamma layer_scale* layerscale* a_log""",
    BIAS: "bias *_bias bias_? beta offset sinks",
    EMBEDDING: """embed embeds emb embedder embedding embeddings *_embed *_embeds *_emb *_embedder
        *_embedding *_embeddings lora_embedding_? *embedding_table embed_tokens embed_positions
        embed_in wte wpe pe tok pos positions posemb posembed* pos_table position_table pos_enc*
        position*_encoding *bias_table cls cls_token *_token *_tokens""",
    HEAD: """head *_head lmhead classifier score logits logits_dense to_logits unembed* embed_out
        output_layer readout qa_outputs seq_relationship""",
    ROUTER: "*router router_* gating gating_network",
}
# Names that say something only at the top of a model; deeper in, hidden layers have them.
_OUTERMOST = {"shared": EMBEDDING, "output": HEAD, "output_proj": HEAD, "proj_out": HEAD}
_PATTERNS = {
    role: re.compile("|".join(map(fnmatch.translate, globs.split())))
    for role, globs in _LAYERS.items()
}
_ATTENTION = "attn|attention|multi_?head"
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


def unparametrized(name: str) -> str:
    """Returns the name that a weight had before torch's `weight_norm` or the like wrapped it."""
    return re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)


def role(name: str, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Says why the name keeps a parameter from Muon, if it does. `shapes` is the whole model."""
    path = [w for w in re.split("[./]", unparametrized(name)) if w not in _WRAPPERS] or [name]
    if path[-1] == "b" and len(shapes[name]) < len(shapes.get(child(parent(name), "w"), ())):
        return BIAS  # Haiku's spelling.
    if path[-1] == "weight" and shapes.get(child(parent(name), "bias")) == shapes[name]:
        return GAIN

    # The words that name the layer. A parameter's own name counts unless it is just "weight".
    is_weight = path[-1] in _WEIGHTS
    words = [snake_case(w) for w in (path[:-1] if is_weight else path) if not w.isdigit()]
    *outer, word = [w for w in words if w != "layers"] or [""]
    around = _role_of_word(outer[-1]) if outer else None
    # A head of attention is not the model's.
    in_attention = word in ("query", "key", "value") or re.search(_ATTENTION, ".".join(outer))
    for found in _role_of_word(word), around if around in (HEAD, ROUTER) or not is_weight else None:
        if found and not (found == HEAD and in_attention):
            return found

    gate = re.match(r"((?:.*\.)?(?:w_)?gate)(\.(linear|dense))?(\.(weight|kernel|w))?$", name)
    if gate and _gates_experts(gate[1], shapes):
        return ROUTER
    if words[-2:] == ["predictions", "decoder"]:
        return HEAD
    if words == ["fc"]:  # The head of a convolutional net, and any layer of another.
        return HEAD if any(len(shape) == 4 for shape in shapes.values()) else None
    return _OUTERMOST.get(word) if words[:-1] in ([], ["model"], ["transformer"]) else None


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
    """Says whether a layer is named a convolution and has a square window.

    Any other window may hide an axis of scanned layers.
    """
    named = re.search("conv(?!1d|3d)", layer.lower())
    return bool(named) and len(window) == 2 and window[0] == window[1]
