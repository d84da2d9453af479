"""What a parameter's name says about it."""

import functools
import re
from typing import NamedTuple

from muon_core.routing.module_tree import ModuleTree, parent

EMBEDDING, HEAD, ROUTER, BIAS, GAIN = "embedding", "output head", "router", "bias", "norm gain"
TABLE, DEPTHWISE, VECTOR = "table", "depthwise convolution", "vector for each layer"
LAST, NO_MATRIX = "last layer", "bare, with a side that is no layer's width"
UNDECAYED = BIAS, GAIN, VECTOR

# For the name of a layer, or of a parameter that is in no layer, in snake case.
_ROLES = {
    GAIN: r".*norm\d?|(.*_)?(norm_.*|ln)|(ln|rms)(\d|_.*)?|bn\d?"
    r"|layer_?scale.*|scale|gain|gamma|a_log",
    BIAS: r"(.*_)?bias|bias_.|beta|offset|sinks",
    HEAD: r"(.*_|lm)?(head|classifier|logits?)|logits_dense|score|unembed.*|embed_out",
    EMBEDDING: r"(.*_|pos)?emb(eds?|edder|eddings?)?(_(tokens|positions|in|[ab]))?"
    r"|w[tp]e|pe|tok|pos(_enc.*)?|.*_table",
    ROUTER: r".*router|rout(er|ing)_.*|gating(_network)?",
}
ATTENTION = re.compile("attn|attention|multi_?head")
WEIGHTS = ("weight", "kernel", "w")
_WRAPPERS = ("~", "modules_to_save", "default")  # What Haiku and PEFT put into a path.
# PEFT keeps each adapter's weights under the name that the user gave it.
_ADAPTER_NAME = re.compile(
    r"(\b(?:(?:lora|hada|lokr|vera|b?oft|ia3)_\w+|modules_to_save|trainable_tokens_delta"
    r"|prompt_encoder))"
    r"\.(?!(?:weight|kernel|bias|w|b)$)[^.]+"
)
_ADAPTER = re.compile(r"(.*?)\.?\b(lora(_[ab])?|(hada|lokr)_\w+|modules_to_save)\b", re.IGNORECASE)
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
        """Whether it is a part of attention."""
        is_query = self.layer.endswith(("query", "key", "q_proj", "qkv"))
        return is_query or any(map(ATTENTION.search, self.outer))


@functools.lru_cache(maxsize=4096)
def snake_case(word: str) -> str:
    """Spells "LayerNorm_0" as "layer_norm"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"_\d+$", "", word)).lower()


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
    is_weight = path[-1] in WEIGHTS
    spelt = [snake_case(w) for w in (path[:-1] if is_weight else path) if not w.isdigit()]
    *outer, layer = [w for w in spelt if w != "layers"] or [""]
    return Words(tuple(outer), layer, is_weight)


def role(name: str, model: ModuleTree, spelling: str | None = None) -> str | None:
    """Says what its name, or another `spelling` of that, makes of a parameter."""
    shapes, last = model.shapes, _path(spelling or name)[-1]
    if last == "b" and len(shapes[name]) < len(shapes.get(child(parent(name), "w"), ())):
        return BIAS  # Haiku's spelling.
    if last == "weight" and shapes.get(child(parent(name), "bias")) == shapes[name]:
        return GAIN

    outer, word, is_weight = found = words(spelling or name)
    around = role_of_word(outer[-1]) if outer else None
    own = role_of_word(word)
    if (own, around) == (HEAD, ROUTER):
        return ROUTER
    for said in own, around if around in (HEAD, ROUTER) or not is_weight else None:
        # Inside attention, "head" means an attention head.
        if said and not (said == HEAD and found.in_attention):
            return said
    return None


@functools.lru_cache(maxsize=2**16)
def _path(name: str) -> list[str]:
    path = re.split("[./]", unparametrized(name))
    return [w for w in path if w not in _WRAPPERS and not w.startswith("~")] or [name]


@functools.lru_cache(maxsize=4096)
def role_of_word(word: str) -> str | None:
    """Looks one word up in the table."""
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, word)), None)
