"""What a parameter's name says about it."""

import fnmatch
import functools
import re
from typing import NamedTuple

from muon_core.routing.module_tree import ModuleTree

EMBEDDING, HEAD, ROUTER, BIAS, GAIN = "embedding", "output head", "router", "bias", "norm gain"
TABLE, DEPTHWISE, VECTOR = "table", "depthwise convolution", "vector for each layer"
UNDECAYED = BIAS, GAIN, VECTOR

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
ATTENTION = re.compile("attn|attention|multi_?head")
_WEIGHTS = ("weight", "kernel", "w")
_WRAPPERS = ("~", "modules_to_save", "default")  # What Haiku and PEFT put into a path.
# PEFT keeps each adapter's weights under the name that the user gave it.
_ADAPTER_NAME = re.compile(
    r"(\b(?:(?:lora|hada|lokr|vera|b?oft|ia3)_\w+|modules_to_save|trainable_tokens_delta"
    r"|prompt_encoder))"
    r"\.(?!(?:weight|kernel|bias|w|b)$)[^.]+"
)
_ADAPTER = re.compile(r"(.*?)\.?\b(lora(_[ab])?|modules_to_save)\b", re.IGNORECASE)
_ADAPTER_WRAPPERS = re.compile(r"^base_model\.model\.|\b(base_layer|original_module)\.")


class Words(NamedTuple):
    """A name in snake case, without what says nothing of its layer.

    Attributes:
        outer: The modules around its layer.
        layer: Its layer; or its own name, if it is a bare parameter and no layer's weight.
        is_weight: Whether it is the weight of a layer.
    """

    outer: tuple[str, ...]
    layer: str
    is_weight: bool

    @property
    def in_attention(self) -> bool:
        """Whether an attention module is around it."""
        return any(map(ATTENTION.search, self.outer))


@functools.lru_cache(maxsize=4096)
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


@functools.lru_cache(maxsize=2**16)
def without_adapter(name: str) -> str:
    """Drops the name of a PEFT adapter, and the wrappers around the layer that it adapts."""
    return unwrapped(_ADAPTER_NAME.sub(r"\1", name))


def unwrapped(name: str) -> str:
    """Returns the name that a parameter had before PEFT wrapped its model and its layer."""
    return _ADAPTER_WRAPPERS.sub("", name)


def adapted(name: str) -> str | None:
    """Returns the layer that a parameter adapts, if it is an adapter's."""
    return found[1] if (found := _ADAPTER.match(name)) else None


@functools.lru_cache(maxsize=2**16)
def words(name: str) -> Words:
    """Reads a name. "weight" and its like say nothing of the layer, so they are dropped."""
    path = _path(name)
    is_weight = path[-1] in _WEIGHTS
    spelt = [snake_case(w) for w in (path[:-1] if is_weight else path) if not w.isdigit()]
    *outer, layer = [w for w in spelt if w != "layers"] or [""]
    return Words(tuple(outer), layer, is_weight)


def role(name: str, model: ModuleTree, spelling: str | None = None) -> str | None:
    """Says why its name, or another `spelling` of that, keeps a parameter from Muon."""
    shapes, last = model.shapes, _path(spelling or name)[-1]
    if last == "b" and len(shapes[name]) < len(shapes.get(child(parent(name), "w"), ())):
        return BIAS  # Haiku's spelling.
    if last == "weight" and shapes.get(child(parent(name), "bias")) == shapes[name]:
        return GAIN

    outer, word, is_weight = found = words(spelling or name)
    around = role_of_word(outer[-1]) if outer else None
    # Inside attention, "head" means an attention head, and not the output head.
    in_attention = word in ("query", "key", "value") or found.in_attention
    for said in role_of_word(word), around if around in (HEAD, ROUTER) or not is_weight else None:
        if said and not (said == HEAD and in_attention):
            return said

    gate = re.match(r"((?:.*\.)?(?:w_)?gate)(\.(linear|dense))?(\.(weight|kernel|w))?$", name)
    if gate and _gates_experts(gate[1], model):
        return ROUTER
    if (*outer, word)[-2:] == ("predictions", "decoder"):
        return HEAD
    if is_lone_fc(found):  # The head of a convolutional net, and any layer of another.
        return HEAD if any(len(shape) == 4 for shape in shapes.values()) else None
    return _OUTERMOST.get(word) if outer in ((), ("model",), ("transformer",)) else None


def is_lone_fc(found: Words) -> bool:
    """Says whether the layer is the "fc" of the model itself."""
    return found.layer == "fc" and not found.outer


@functools.lru_cache(maxsize=2**16)
def _path(name: str) -> list[str]:
    path = re.split("[./]", unparametrized(name))
    return [w for w in path if w not in _WRAPPERS and not w.startswith("~")] or [name]


@functools.lru_cache(maxsize=4096)
def role_of_word(word: str) -> str | None:
    """Looks one word up in the table."""
    return next((role for role, pattern in _PATTERNS.items() if pattern.match(word)), None)


def _gates_experts(gate: str, model: ModuleTree) -> bool:
    """Tells a router named "gate" from the gate of a gated MLP, which has an "up" of its shape."""
    prefix = child(parent(gate), "")
    names = (n for n in model.under(parent(gate)) if n.startswith(prefix))
    beside = {n.removeprefix(prefix): model.shapes.get(n) for n in names}
    own = {s for n, s in beside.items() if child(parent(gate), n.split(".")[0]) == gate}
    if any(re.match("(w_)?up", n) and s in {*own, None} for n, s in beside.items()):
        return False
    return any("expert" in n.lower() for n in beside) or "moe" in prefix.lower()
