"""Which layers end a model: those outside its blocks whose outputs no other layer reads."""

import re
from collections.abc import Collection, Mapping

from muon_core.routing import names
from muon_core.routing.module_tree import ancestors, leaf, parent
from muon_core.routing.names import HEAD
from muon_core.routing.network import Network
from muon_core.routing.records import Param

LAST = "last layer"  # A head that only its place and its widths show.

# Names decide what the widths leave open. The first two are of layers, the others of whole paths.
_INNER = re.compile(r"hidden|up|down|wo|(up|down|gate|c|o)_proj")
_FINAL = re.compile(r"(.*_)?(out(put)?|final|last)(_.*)?")
_OUTERMOST = re.compile(r"(model\.)?(actor|critic|policy|head_\w+|output(_[a-z]+)?)\.\w+")
_PREDICTS = re.compile(r"(?i)head|pred|class|logit|bbox|^fc\.")
_EARLY = re.compile(r"(?i)encoder|backbone|embed|gate")

_PADDING = 1.01  # How many outputs a head may have for each token.
_ROUND = 32  # Hidden widths tend to be its multiples, and numbers of classes or actions do not.


def find(
    net: Network, params: Mapping[str, Param], named: Collection[str], vocabularies: Collection[int]
) -> dict[str, str]:
    """Returns `HEAD` or `LAST` for each head.

    Args:
        net: The model's layers.
        params: Its parameters.
        named: The layers that are called a head, or lie in a module that is.
        vocabularies: The numbers of rows of its embeddings.
    """
    heads, ends = {}, []
    for name, layer in net.layers.items():
        facts, is_outermost = params[name].facts, _OUTERMOST.fullmatch(name)
        if net.is_inside(name) or _INNER.fullmatch(leaf(parent(name))):
            continue
        later = net.later_readers(name, layer.outputs)
        if is_outermost or layer.writes_image:
            later = (x for x in later if net.before(name, x))
        if name in named:
            heads |= {} if _is_within_a_head(net, name, facts.feeds) else {name: HEAD}
        elif facts.feeds or any(later):
            continue
        elif is_outermost or any(
            layer.inputs < n <= layer.outputs <= n * _PADDING for n in vocabularies
        ):
            heads[name] = HEAD
        elif net.is_fed(name) and not (net.is_read_reshaped(name) or net.is_read_unseen(name)):
            is_likely = layer.writes_image or (layer.is_dense and _PREDICTS.search(name))
            ends += [name] if is_likely or not facts.has_declared_heads else []

    unread = [name for name in ends if not _has_a_hidden_width(net, name)]
    for name in unread:
        is_odd = net.layers[name].outputs % _ROUND or _FINAL.fullmatch(names.words(name).layer)
        if _PREDICTS.search(name) or (is_odd and not _EARLY.search(name)):
            heads[name] = LAST
    if any(map(_shows_a_head, params.values())):
        return heads
    # Weaker signs count if the model has no other end, and for the layer that it lists last.
    last = [
        x
        for x in ends
        if _may_project(net, x) and all(net.before(y, x) for y in net.layers if y != x)
    ]
    weak = [name for name in last if name in unread] if heads else unread or last
    return dict.fromkeys(weak, LAST) | heads


def _shows_a_head(param: Param) -> bool:
    facts = param.facts
    return facts.has_declared_heads or facts.role == HEAD or bool(facts.is_lookup and param.aliases)


def _is_within_a_head(net: Network, name: str, feeds: bool) -> bool:
    """Says whether a layer is a hidden one in a module that is called a head."""
    if names.role_of_word(names.snake_case(leaf(parent(name)))) == HEAD and not feeds:
        return False
    layer, module = net.layers[name], parent(parent(name))
    for other in (x for x in net.readers[layer.outputs] if x != name):
        is_end = other in net.layers and net.layers[other].is_narrow
        if module in ancestors(other) and (is_end or not net.before(other, name)):
            return True
        if net.before(name, other) and not layer.is_narrow:
            return True
    return net.is_read_reshaped(name)


def _has_a_hidden_width(net: Network, name: str) -> bool:
    """Says whether earlier layers read a layer's width from another, rather than from the data."""
    layer = net.layers[name]
    readers, writers = net.readers[layer.outputs], net.writers[layer.outputs]
    if not readers or layer.outputs <= min(4, layer.inputs - 1):
        return False
    if any(x not in net.layers for x in (*readers, *writers)) or layer.inputs == layer.outputs:
        return True
    # Layers whose numbers run backwards read one another too, but make no loop.
    is_loop = any(net.leads(x, name) for x in readers)
    return not is_loop or any(net.before(x, y) for x in writers for y in readers)


def _may_project(net: Network, name: str) -> bool:
    """Rules out the end of a residual branch, and a layer that computes scales and shifts."""
    inputs, outputs, _ = net.layers[name]
    return outputs not in net.normed and (outputs % inputs != 0 or outputs > 9 * inputs)
