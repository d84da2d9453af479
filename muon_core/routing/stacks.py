"""Which axes hold scanned layers.

Scanning stacks all parameters of a module on one axis. So a module is a stack if all of its
parameters agree on an axis, and a norm gain or a bias in it has that axis too. They may also agree
because the model has one width throughout, and that is no evidence.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from muon_core.routing import layouts, names
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, parent
from muon_core.routing.records import Facts

LAYER_AXIS = re.compile(r"(\w+_)?(layers?|blocks?|stages?|repeats?)(_stack)?|depth|stack")
_BLOCK_PART = re.compile(r"attn|attention|mlp|ffn|ffw|feed_?forward")

Members = Mapping[str, Shape]


def find(
    model: ModuleTree, facts: Mapping[str, Facts], axis: int | None
) -> dict[str, Shape | None]:
    """Returns the stacked axes of each parameter, or None where there may be some unseen.

    Args:
        model: The model.
        facts: What it says of each parameter.
        axis: The `scan_axis` keyword.
    """
    found = {name: _declared(facts[name]) for name in model.shapes}
    if None not in found.values():
        return found
    stacks = dict(_outermost(model, "", lambda module, x: _shown(model, module, x, axis)))
    for name, axes in (stacks if axis is None else _told(model, axis, stacks) | stacks).items():
        if found[name] is None:
            found[name] = axes if len(model.shapes[name]) > 1 else (0,)  # A scalar for each layer.

    plain = (x for x, shape in model.shapes.items() if len(shape) == 1 and not found[x])
    single = {module for x in plain if is_vector_name(x, model) for module in ancestors(x)}
    return {x: () if axes is None and _block(x) in single else axes for x, axes in found.items()}


def is_vector_name(name: str, model: ModuleTree) -> bool:
    """Says whether the name is one of a norm gain, a bias or another vector."""
    if names.words(name).is_weight:
        return leaf(name) != "kernel" and names.role(name, model) == names.GAIN
    short = bool(parent(name)) and leaf(name) in ("D", "g")
    is_named = short or leaf(name).endswith("decay") or is_bias_of_a_bare_weight(name, model)
    return is_named or names.role(name, model) in names.UNDECAYED


def is_bias_of_a_bare_weight(name: str, model: ModuleTree) -> bool:
    """Says whether it is the "b1" of a "w1", or the "b_Q" of a "W_Q"."""
    found = re.fullmatch(r"(_?)b(\d+|_\w+)", leaf(name))
    weight = found and model.beside(name, found.expand(r"\1w\2"), found.expand(r"\1W\2"))
    return bool(weight) and len(weight or ()) > len(model.shapes[name])


def _declared(facts: Facts) -> Shape | None:
    named = tuple(i for i, axis in enumerate(facts.axes) if LAYER_AXIS.fullmatch(axis or ""))
    return named or facts.stacked


def _outermost(
    model: ModuleTree, module: str, read: Callable[[str, Members], Shape]
) -> Iterator[tuple[str, Shape]]:
    """Yields each parameter of the outermost modules to which `read` gives stacked axes."""
    members = {x: model.shapes[x] for x in model.under(module) or [module] if x in model.shapes}
    word = names.snake_case(leaf(module))
    if (layouts.QKV.fullmatch(word) or layouts.ATTENTION_OUT.fullmatch(word)) and all(
        parent(name) == module for name in members
    ):
        return  # What its parameters agree on may be its heads.
    if members and (axes := read(module, members)):
        yield from ((name, axes) for name in members)
        return
    for inner in model.children(module):
        yield from _outermost(model, inner, read)


def _agree(model: ModuleTree, members: Members, axis: int) -> bool:
    """One axis is enough for a stack of scalars, but a vector needs two and a kernel three."""
    return len({s[min(axis, len(s) - 1)] if s else 0 for s in members.values()}) == 1 and all(
        len(s) >= (2 if is_vector_name(name, model) else 3 if leaf(name) in ("kernel", "w") else 1)
        for name, s in members.items()
    )


def _shown(model: ModuleTree, module: str, members: Members, told: int | None) -> Shape:
    """Returns the stacked axes that a module's own parameters show."""
    # Flax's users put the layers first, and MaxText second.
    axes = tuple(x for x in ((0, 1) if told is None else (told,)) if _agree(model, members, x))
    is_partial = len(members) < len(model.under(module))  # Its weights may be masked.
    if not axes or not (is_partial or max(map(len, members.values())) > 2):
        return ()
    gains = [len(s) for x, s in members.items() if names.role(x, model) == names.GAIN and s[-1] > 1]
    count = min(gains, default=0) - 1
    if count > 1 and 0 in axes and len({s[:count] for s in members.values()}) == 1:
        return tuple(range(count))  # Scans within scans.
    heads = [members.get(names.child(module, f"{x}.kernel"), ()) for x in ("query", "key", "out")]
    if leaf(module).startswith("__layer_stack") or ({*map(len, heads)} == {4} and len(axes) == 1):
        return axes[:1]  # Haiku says so, and Flax's attention has three axes of its own.
    if names.ATTENTION.search(leaf(module).lower()) and "kernel" not in map(leaf, members):
        return ()  # An einsum's weights, and a gain for each head.

    vectors = {x: s for x, s in members.items() if len(s) == 2 and is_vector_name(x, model)}
    # A layer with several output axes has such a bias too.
    if all(
        s[1] == 1 or (model.beside(x, "kernel", "w") or ())[1:] == s for x, s in vectors.items()
    ):
        return ()
    likely = _likely(model, members, [*vectors.values()]) if told is None else axes
    return tuple(axis for axis in axes if axis in likely)


def _likely(model: ModuleTree, members: Members, vectors: list[Shape]) -> Shape:
    """Chooses an axis of the vectors. The other one has a weight's outputs. Tables have no say."""
    weights = [s for name, s in members.items() if len(s) > 2 and not names.role(name, model)]
    first, second = (any(v[i] == w[-1] for v in vectors for w in weights) for i in (1, 0))
    agreed = tuple(i for i in (0, 1) if len({s[i] for s in (*vectors, *weights)}) == 1)
    if len(agreed) == 2:
        return (0,) if first and not second else ()
    return () if agreed == (1,) and first and not second else agreed


def _told(model: ModuleTree, axis: int, shown: Mapping[str, Shape]) -> dict[str, Shape]:
    """Finds the stacks that only `scan_axis` reveals. They are as deep as any that show."""
    shapes = model.shapes
    depths = {shapes[name][axis] for name in shown if len(shapes[name]) > axis}

    def read(module: str, members: Members) -> Shape:
        is_layer = all(module in (name, parent(name)) for name in members)
        if is_layer and re.search("conv|expert", leaf(module).lower()):
            return ()
        own = {
            s[axis] for x, s in members.items() if s[max(axis, 2) :] and not names.role(x, model)
        }
        is_part = module in shapes and names.words(module).is_weight  # Its layer was read.
        fits = own and not is_part and own <= (depths or own) and _agree(model, members, axis)
        return (axis,) if fits else ()

    found = dict(_outermost(model, "", read))
    # Bare weights may share their module with a final norm, and then their vectors lie beside them.
    beside = {(parent(x), shapes[x][axis:][:1]) for x in found}
    beside |= {(layouts.holder_of(x), shapes[x][axis:][:1]) for x in found}
    for name, shape in shapes.items():
        is_bare = len(shape) == 2 and not names.words(name).is_weight
        is_table = names.role(name, model) in (names.EMBEDDING, names.HEAD)
        if is_bare and not is_table and (parent(name), shape[axis:][:1]) in beside:
            found[name] = (axis,)
    return found


def _block(name: str) -> str:
    """Returns the module that would be scanned if this parameter were."""
    module = layouts.holder_of(name)
    return parent(module) if _BLOCK_PART.search(leaf(module).lower()) else module
