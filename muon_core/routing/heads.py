"""Which layers end a model: those outside its blocks whose outputs no other layer reads."""

import re
from collections.abc import Collection

from muon_core.routing import names
from muon_core.routing.module_tree import Shape, ancestors, leaf, parent
from muon_core.routing.names import HEAD, LAST
from muon_core.routing.network import Network

# Names decide what the widths leave open.
OUTERMOST = re.compile(r"(model\.)?(actor|critic|policy|head_\w+|proj_out|readout|output(_\w+)?)")
_PREDICTS = re.compile(r"(?i)head|pred|class|logit|bbox|^fc\.")
_EARLY = re.compile(r"(?i)encoder|backbone|embed|gate")


def find(net: Network, named: Collection[str], tables: Collection[Shape]) -> dict[str, str]:
    """Returns `HEAD` or `LAST` for each head. `named` has what is called one, or lies in one."""
    heads, unsure = dict[str, str](), dict[str, str]()
    for name, layer in net.layers.items():
        facts, is_outermost = net.params[name].facts, OUTERMOST.fullmatch(parent(name))
        if net.is_inside(name) or (name in named and _is_within_a_head(net, name)):
            continue
        later = net.later_readers(name, layer.outputs)
        if is_outermost or layer.writes_image:
            later = (x for x in later if net.before(name, x))
        elif (layer.outputs, layer.inputs) in tables and layer.outputs > layer.inputs:
            # A block's MLP may happen to be as wide as the vocabulary.
            later = (x for x in later if not (x in net.layers and net.is_inside(x)))
        if name not in named and (facts.feeds or any(later)):
            continue
        is_open, (inputs, outputs, is_dense) = not facts.has_declared_heads, layer
        # It has an output for each token, though a vocabulary may be padded.
        fits = any(inputs < rows <= outputs <= rows * 1.01 for rows, _ in tables)
        scores = is_dense and fits and (is_open or (outputs, inputs) in tables)
        is_likely = layer.writes_image or (is_dense and _PREDICTS.search(name))
        if name in named or is_outermost or scores:
            heads[name] = HEAD
        elif (is_likely or is_open) and _is_last(net, name):
            # Hidden widths tend to be round, and numbers of classes or actions do not.
            is_odd = (outputs % 32 or layer.is_narrow) and not _EARLY.search(name)
            (heads if is_likely or is_odd else unsure)[name] = LAST
    has_head = any(p.facts.role == HEAD or p.aliases for p in net.params.values())
    return heads if heads or has_head else unsure


def _is_within_a_head(net: Network, name: str) -> bool:
    """Says whether a layer is a hidden one in a module that is called a head."""
    is_itself = names.role_of_word(names.snake_case(leaf(parent(name)))) == HEAD
    if is_itself and not net.params[name].facts.feeds:
        return False
    layer, module = net.layers[name], parent(parent(name))
    ends = (net.layers[x].is_narrow for x in net.readers[layer.outputs] if x in net.layers)
    if layer.inputs == layer.outputs and any(ends):
        return True
    return net.is_read_reshaped(name) or any(
        module in ancestors(other) or (net.before(name, other) and not layer.is_narrow)
        for other in net.later_readers(name, layer.outputs)
    )


def _is_last(net: Network, name: str) -> bool:
    """Says whether a layer is fed, and nothing reads it. Earlier layers may read the data."""
    if not net.is_fed(name) or net.is_read_reshaped(name) or net.is_read_unseen(name):
        return False
    layer = net.layers[name]
    readers, writers = net.readers[layer.outputs], net.writers[layer.outputs]
    if not readers or layer.outputs <= min(4, layer.inputs - 1):
        return True
    if any(x not in net.layers for x in (*readers, *writers)) or layer.inputs == layer.outputs:
        return False
    # Layers whose numbers run backwards read one another too, but make no loop.
    is_loop = net.params[name].facts.order or any(net.leads(x, name) for x in readers)
    return bool(is_loop) and not any(net.before(x, y) for x in writers for y in readers)
