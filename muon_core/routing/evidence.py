"""Reads a whole model: its stacks of layers, each layer's axes, the roles, and last its heads."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from muon_core.matrix import Matrix, sides
from muon_core.routing import names, stacks
from muon_core.routing.layouts import LayerLayout, Layouts, usual
from muon_core.routing.module_tree import ModuleTree, Shape
from muon_core.routing.records import IN_OUT, Facts, Param
from muon_core.routing.roles import Roles


def read(
    params: Sequence[Param], masked: Iterable[str] = (), scan_axis: int | None = None
) -> list[Facts]:
    """Returns what the evidence says of each parameter.

    Args:
        params: The parameters of one model, whatever groups they are in.
        masked: The names of its parameters that cannot be seen.
        scan_axis: The keyword of that name.
    """
    named = dict(zip(_unique_paths(params), params, strict=True))
    named |= _adapted_layers(named)
    whole = ModuleTree({name: param.shape for name, param in named.items()}, masked)
    stacked = stacks.find(whole, {name: p.facts for name, p in named.items()}, scan_axis)
    kept = {
        name: tuple(axis for axis in range(len(shape)) if axis not in (stacked[name] or ()))
        for name, shape in whole.shapes.items()
    }
    shapes = {name: tuple(named[name].shape[axis] for axis in kept[name]) for name in named}
    layer = ModuleTree(shapes, whole.masked) if any(stacked.values()) else whole

    reader = Layouts(layer, named, stacked)
    layouts = {name: _declared(name, p, kept[name], reader) for name, p in named.items()}
    roles = Roles(layer, named, layouts, stacked)

    conclusions = []
    for name, layout in layouts.items():
        role = roles.read(name)
        matrix, kind, split = layout or (None, None, None)
        matrix = matrix and _renumbered(matrix, dict(enumerate(kept[name])))
        if matrix is None and len(whole.shapes[name]) == 2:
            matrix = usual(named[name])  # For whoever sends a stack of vectors to Muon.
        undecayed = _is_undecayed(name, named[name], role, whole)
        conclusions.append(Facts(role, matrix, split, kind, stacked[name], undecayed=undecayed))
    return conclusions[: len(params)]


def _adapted_layers(named: Mapping[str, Param]) -> dict[str, Param]:
    """Stands in for each layer of which only the two factors of its LoRA were given."""
    factors = collections.defaultdict(list)
    for name in sorted(named):
        if (host := names.adapted(name)) is not None and len(named[name].shape) == 2:
            factors[host].append(named[name])
    found = {}
    for host, (a, *rest) in factors.items():
        if len(rest) == 1 and not any(names.child(host, x) in named for x in names.WEIGHTS):
            left, right = (a, *rest)[:: 1 if usual(a) == IN_OUT else -1]
            name = names.child(host, "kernel" if usual(a) == IN_OUT else "weight")
            found[name] = dataclasses.replace(a, name=name, shape=(left.shape[0], right.shape[1]))
    return found


def _is_undecayed(name: str, param: Param, role: str | None, model: ModuleTree) -> bool:
    """Exempts biases and gains. Where a role keeps it from Muon, its own type or name says which.

    So a norm's gain inside a block of embeddings does not decay.
    """
    is_gain = param.facts.role in names.UNDECAYED and names.words(name).is_weight
    is_typed = param.facts.is_lookup or is_gain
    if role and not is_typed and names.without_adapter(param.name) == param.name:
        named = (names.role(name, model, spelling) for spelling in (param.name, *param.aliases))
        own = next(filter(None, named), None)
        if own or math.prod(param.shape) == max(param.shape, default=1):
            role = own
    return role in names.UNDECAYED or param.facts.undecayed


def _declared(name: str, param: Param, kept: Shape, reader: Layouts) -> LayerLayout | None:
    """Prefers the layout that the model gives to the one that names and shapes suggest."""
    facts = param.facts
    if facts.layout is None:
        found = reader.read(name)
        split = found and (facts.split or found.split)
        return found and LayerLayout(found.matrix, facts.layer or found.layer, split)
    matrix = _renumbered(facts.layout, {axis: i for i, axis in enumerate(kept)})
    return LayerLayout(matrix, facts.layer, facts.split or reader.split(name))


def _renumbered(matrix: Matrix, numbers: dict[int, int]) -> Matrix:
    inputs, outputs = (tuple(numbers[axis] for axis in side) for side in sides(matrix))
    return Matrix(
        inputs[0] if len(inputs) == 1 else inputs, outputs[0] if len(outputs) == 1 else outputs
    )


def _unique_paths(params: Iterable[Param]) -> Iterable[str]:
    """Keeps apart the equal names of modules in separate groups, by a word that says nothing."""
    seen = collections.Counter[str]()
    for param in params:
        path = names.unwrapped(param.facts.path or param.name)
        yield f"~{seen[path]}~.{path}" if seen[path] else path
        seen[path] += 1
