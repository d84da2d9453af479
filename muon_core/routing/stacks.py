"""Which axes hold scanned layers.

Scanning stacks all parameters of a module on one axis. So a module is a stack if all of its
parameters agree on an axis, and a norm gain or a bias in it has that axis too. They may also agree
because the model has one width throughout, and that is no evidence.
"""

import re
from collections.abc import Iterator, Mapping

from muon_core.routing import layouts, names
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, parent
from muon_core.routing.records import Facts

# Flax's users put the layers first, and MaxText second.
_USUAL_AXES = 0, 1
LAYER_AXIS = re.compile(r"(\w+_)?(layers?|blocks?|stages?|repeats?)(_stack)?|depth|stack")
_HAIKU_STACK = "__layer_stack"
_FLAX_ATTENTION = "query", "key", "value", "out"
_BLOCK_PART = re.compile(r"attn|attention|mlp|ffn|ffw|feed_?forward")
_PROJECTION = re.compile(r"(w_?)?(query|key|value|out|output|qkv|[qkvo])(_proj)?")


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
    stacks = dict(_stacks(model, "", _USUAL_AXES if axis is None else (axis,), need_vector=True))
    if axis is not None:
        stacks = _without_vectors(model, axis, stacks) | stacks
    for module, axes in stacks.items():
        for name in _members(model, module):
            if found[name] is None:
                is_scalar = len(model.shapes[name]) == 1
                found[name] = (0,) if is_scalar else axes

    holders = {module for name in found if not found[name] for module in _proven(name, model)}
    return {
        name: () if axes is None and _block(name) in holders else axes
        for name, axes in found.items()
    }


def is_vector_name(name: str, model: ModuleTree) -> bool:
    """Says whether the name is one of a norm gain, a bias or another vector."""
    if names.words(name).is_weight:
        return leaf(name) == "weight" and names.role(name, model) == names.GAIN
    short = bool(parent(name)) and leaf(name) in ("D", "g")
    is_named = short or leaf(name).endswith("decay") or is_bias_of_a_bare_weight(name, model)
    return is_named or names.role(name, model) in names.UNDECAYED


def is_bias_of_a_bare_weight(name: str, model: ModuleTree) -> bool:
    """Says whether it is the "b1" of a "w1", or the "b_Q" of a "W_Q"."""
    found = re.fullmatch(r"b(\d+|_\w+)", leaf(name))
    weight = found and model.beside(name, f"w{found[1]}", f"W{found[1]}")
    return bool(weight) and len(weight or ()) > len(model.shapes[name])


def _without_vectors(model: ModuleTree, axis: int, shown: Mapping[str, Shape]) -> dict[str, Shape]:
    """Finds the stacks that only `scan_axis` reveals. They are as deep as any that show."""
    depths = {_depth(model, module, axis) for module in shown}
    found = {
        module: axes
        for module, axes in _stacks(model, "", (axis,), need_vector=False)
        if not depths or _depth(model, module, axis) in depths
    }
    # A stack may share its module with a final norm, and then its bare vectors lie beside it.
    beside = {(parent(x), _depth(model, x, axis)) for x in (*found, *shown)}
    for name, shape in model.shapes.items():
        if len(shape) == 2 and not names.words(name).is_weight and axis < 2:
            is_table = names.role(name, model) in (names.EMBEDDING, names.HEAD)
            if (parent(name), shape[axis]) in beside and not is_table:
                found[name] = (axis,)
    return found


def _declared(facts: Facts) -> Shape | None:
    named = tuple(i for i, axis in enumerate(facts.axes) if LAYER_AXIS.fullmatch(axis or ""))
    return named or facts.stacked


def _stacks(
    model: ModuleTree, module: str, axes: Shape, need_vector: bool
) -> Iterator[tuple[str, Shape]]:
    """Yields the outermost modules that are stacks on one of `axes`, each with its stacked axes."""
    fitting = tuple(axis for axis in axes if _depth(model, module, axis))
    if 0 in fitting and len(nested := _nested_axes(model, module)) > 1:
        yield module, nested
        return
    kernels = [model.shapes.get(names.child(module, f"{x}.kernel"), ()) for x in _FLAX_ATTENTION]
    if {*map(len, kernels)} == {4} and len(fitting) == 1:
        yield module, fitting
        return
    if leaf(module).startswith(_HAIKU_STACK) and 0 in fitting:
        yield module, (0,)
        return
    if fitting and len(axes) > 1:
        fitting = _without_coincidences(model, module, fitting)
    if len(fitting) == 1 and _may_be_scanned(model, module, need_vector):
        yield module, fitting
        return
    for inner in model.children(module):
        if not (need_vector and inner in model.shapes):
            yield from _stacks(model, inner, axes, need_vector)


def _without_coincidences(model: ModuleTree, module: str, fitting: Shape) -> Shape:
    """Keeps those of the usual axes that have more for them than a width that is repeated."""
    shapes = {name: model.shapes[name] for name in _members(model, module)}
    vectors = [s for name, s in shapes.items() if len(s) == 2 and is_vector_name(name, model)]
    # A table or a convolution may lie beside the layers, so it cannot choose between their axes.
    kernels = [
        shape
        for name, shape in shapes.items()
        if len(shape) > 2 and not names.role(name, model) and "conv" not in name.lower()
    ]
    if not (vectors and kernels):
        return fitting
    agreed = [axis for axis in _USUAL_AXES if len({s[axis] for s in (*vectors, *kernels)}) == 1]
    outputs = {shape[-1] for shape in kernels}

    def is_width(axis: int) -> bool:
        """Says whether the vectors match some kernel's outputs on this axis, and not the other."""
        return vectors[0][axis] in outputs and outputs.isdisjoint(s[1 - axis] for s in vectors)

    if agreed == [0, 1]:
        return (0,) if 0 in fitting and is_width(1) else ()
    return tuple(axis for axis in fitting if axis == 0 or not is_width(axis))


def _nested_axes(model: ModuleTree, module: str) -> Shape:
    """Returns the axes of scans within scans, which a norm's gain has before its own."""
    shapes = {name: model.shapes[name] for name in _members(model, module)}
    ranks = [len(s) for n, s in shapes.items() if names.role(n, model) == names.GAIN and s[-1] > 1]
    count = min(ranks, default=0) - 1
    has_matrix = any(len(shape) > count + 1 for shape in shapes.values())
    is_nested = has_matrix and len({shape[:count] for shape in shapes.values()}) == 1
    return tuple(range(count)) if is_nested else ()


def _members(model: ModuleTree, module: str) -> list[str]:
    """Lists the visible parameters of a module. A bare parameter is a module of one."""
    return [name for name in model.under(module) or [module] if name in model.shapes]


def _depth(model: ModuleTree, module: str, axis: int) -> int | None:
    """Returns the length that all parameters of a module have on an axis, if they agree."""
    lengths = set()
    for name in _members(model, module):
        shape = model.shapes[name]
        # One axis is enough for a stack of scalars, but a vector needs two and a kernel three.
        least = 3 if leaf(name) in ("kernel", "w") else 1
        if len(shape) < least or (len(shape) == 1 and is_vector_name(name, model)):
            return None
        lengths.add(shape[min(axis, len(shape) - 1)])
        if len(lengths) > 1:
            return None
    return lengths.pop() if lengths else None


def _may_be_scanned(model: ModuleTree, module: str, need_vector: bool) -> bool:
    """Rules out the modules whose parameters agree on an axis for another reason."""
    members, word = _members(model, module), names.snake_case(leaf(module))
    shapes = [model.shapes[name] for name in members]
    if max(map(len, shapes)) < 3 and len(members) == len(model.under(module) or [module]):
        return False
    is_layer = all(module in (name, parent(name)) for name in members)
    if module in model.shapes and names.words(module).is_weight:
        return False  # Its layer was looked at already.
    has_heads = _PROJECTION.fullmatch(word) and module not in model.shapes
    if has_heads or word.endswith("einsum"):
        return False
    if not need_vector:
        return not (is_layer and re.search("conv|expert", word)) and any(
            not names.role(name, model) for name in members
        )
    is_pair = len(shapes) == 2 and len({*map(parent, members)}) == 1
    if is_pair and max(shapes, key=len)[1:] == min(shapes, key=len):
        return False  # One layer with several output axes has such a bias too.
    if names.ATTENTION.search(word) and not any(leaf(name) == "kernel" for name in members):
        return False  # An einsum's weights and a gain for each head.
    pairs = zip(members, shapes, strict=True)
    return any(
        len(s) == 2 and s[1] > 1 and is_vector_name(n, model) and not _is_bias_by_head(n, model)
        for n, s in pairs
    )


def _is_bias_by_head(name: str, model: ModuleTree) -> bool:
    """Says whether it is a projection's bias that has two axes even without any scan."""
    is_projection = _PROJECTION.fullmatch(names.snake_case(leaf(parent(name))))
    return bool(is_projection) and (model.beside(name, "kernel") or ())[1:] == model.shapes[name]


def _block(name: str) -> str:
    """Returns the module that would be scanned if this parameter were."""
    module = layouts.holder_of(name)
    return parent(module) if _BLOCK_PART.search(leaf(module).lower()) else module


def _proven(name: str, model: ModuleTree) -> Iterator[str]:
    """Yields the modules that a plain vector shows to be no stacks."""
    if len(model.shapes[name]) == 1 and is_vector_name(name, model):
        yield from ancestors(name)
