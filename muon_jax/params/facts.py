"""Gathers what a tree's nodes say of its arrays: its layers' types, labels and axis names.

Classes are known by name, so that none of those libraries is imported.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from muon_core.matrix import Matrix
from muon_core.routing import Facts, layouts, names
from muon_core.routing.module_tree import parent
from muon_core.routing.records import EXPERTS
from muon_jax.params import boxes, tree

_FUSED_AXES = ("qkv", "kv_fused", "gate_up")

# What the latest `init` saw of a model, by all of its names and shapes. `inject_hyperparams` makes
# a new optimizer for each step, which has no other way to know.
_AT_INIT: dict[frozenset[Any], dict[str, Facts]] = {}


class Memory:
    """Keeps the facts that `init` saw, since steps often get the arrays without their boxes."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[tuple[int, ...], Facts]] = {}

    def facts(
        self, model: Any, shapes: Mapping[str, tuple[int, ...]], fresh: bool
    ) -> dict[str, Facts]:
        """Returns the facts of each array. A `fresh` model takes the place of what was seen."""
        found = gather(model)
        if fresh:
            self._seen |= {
                name: (shape, found.get(name, Facts())) for name, shape in shapes.items()
            }
            _AT_INIT[frozenset(shapes.items())] = found
        elif not self._seen:
            return _AT_INIT.get(frozenset(shapes.items()), {}) | found
        known = {n: facts for n, (shape, facts) in self._seen.items() if shapes.get(n) == shape}
        return known | found

    def saved(self) -> dict[str, Any]:
        """Returns what was seen, as plain data."""
        blank = vars(Facts())
        return {
            name: (shape, {field: x for field, x in vars(facts).items() if x != blank.get(field)})
            for name, (shape, facts) in self._seen.items()
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Undoes `saved`."""
        self._seen = {name: (shape, Facts(**facts)) for name, (shape, facts) in saved.items()}


def gather(model: Any) -> dict[str, Facts]:
    """Returns the facts of each array that has any, by name."""
    found = {
        name: Facts(axes=tuple(x if isinstance(x, str) else None for x in axes))
        for name, axes in boxes.axis_names(model).items()
    }
    marks = tree.leaves(jax.tree.map(_mark, model, is_leaf=_is_known))
    for name, facts in marks.items():
        if isinstance(facts, Facts):
            # The array of a NamedArray has one more word in its name.
            path = facts.path or (parent(name) if facts.axes else None)
            found[name] = dataclasses.replace(facts, path=path)
    return found


def _is_known(node: Any) -> bool:
    layers = {"Linear", "Conv", "ConvTranspose", "LSTMCell", "GRUCell", "Embedding"}
    layers |= {"LayerNorm", "RMSNorm", "GroupNorm", "MoELinear", "Stacked", "NamedArray"}
    kinds = tree.kinds(node, "equinox.nn") | tree.kinds(node, "haliax")
    return bool(kinds & layers) or _is_penzai(node) or tree.is_keras(node) or tree.is_sparse(node)


def _is_penzai(node: Any) -> bool:
    return "ParameterValue" in tree.kinds(node, "penzai")


def _mark(node: Any, stacks: tuple[str, ...] = ()) -> Any:
    """Puts facts in place of a node's arrays. `stacks` names the axes that Haliax scans it on."""
    if tree.is_keras(node):
        return Facts(path=node.path, stacked=())
    if _is_penzai(node):  # Its trees are tuples. The weights of a layer have their inputs first.
        label = str(node.label)
        path = re.sub(
            r"(?<!scale)\.weights$", ".kernel", re.sub(r"/(Linear|AddBias)\.", ".", label)
        )
        facts = Facts(path=path, axes=tuple(getattr(node.value, "named_axes", ())))
        return jax.tree.map(lambda _: facts, node)
    if "Stacked" in tree.kinds(node, "haliax"):
        inner = (*stacks, node.Block.name)
        return jax.tree.map(
            lambda x: _mark(x, inner), node, is_leaf=lambda x: x is not node and _is_known(x)
        )
    if tree.kinds(node, "haliax"):
        return jax.tree.map_with_path(
            lambda path, x: _in_haliax(node, _field(path), x, stacks), node, is_leaf=_is_named
        )
    if tree.kinds(node, "equinox.nn"):
        return jax.tree.map_with_path(
            lambda path, x: _in_equinox(node, _field(path), x), node, is_leaf=tree.is_sparse
        )
    return node


def _field(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True)


def _is_named(node: Any) -> bool:
    return "NamedArray" in tree.kinds(node, "haliax")


def _in_equinox(layer: Any, field: str, x: Any) -> Any:
    """Reads an array of a layer. Any axes beyond the layer's own are in front, from a vmap."""
    kinds, rank = tree.kinds(layer, "equinox.nn"), getattr(x, "ndim", None)
    is_weight, is_conv = field.startswith("weight"), bool(kinds & {"Conv", "ConvTranspose"})
    if rank is None or not (is_weight or field.startswith("bias")):
        return x
    if is_conv:
        own = layer.num_spatial_dims + 1 + is_weight
    elif kinds & {"LayerNorm", "RMSNorm", "GroupNorm"}:
        own = len(getattr(layer, "shape", [0]))
        return Facts(role=names.GAIN, stacked=tuple(range(rank - own)))
    else:
        own = 1 + is_weight
    first, stacked = rank - own, tuple(range(rank - own))
    if not is_weight:
        return Facts(role=names.BIAS, stacked=stacked)
    if "Embedding" in kinds:
        return Facts(names.EMBEDDING, Matrix(first, first + 1), stacked=stacked)
    if not is_conv:
        return Facts(layout=Matrix(first + 1, first), layer=type(layer).__name__, stacked=stacked)
    matrix = Matrix(tuple(range(first + 1, rank)), first)
    facts = layouts.convolution(matrix, layer.groups, layer.in_channels)
    return dataclasses.replace(facts, stacked=stacked)


def _in_haliax(layer: Any, field: str, x: Any, stacks: tuple[str, ...]) -> Any:
    """Reads a NamedArray, whose layer names the axes that are its inputs and outputs."""
    if not _is_named(x):
        return x
    axes = tuple(axis.name for axis in x.axes)

    def positions(spec: Any) -> Iterator[int]:
        for axis in spec if isinstance(spec, tuple | list | dict) else [spec]:
            if (name := getattr(axis, "name", axis)) in axes:
                yield axes.index(name)

    kinds, stacked = tree.kinds(layer, "haliax"), tuple(positions(stacks))
    facts = Facts(stacked=stacked, axes=axes)
    if "Embedding" in kinds:
        facts = dataclasses.replace(facts, role=names.EMBEDDING)
    elif kinds & {"Linear", "MoELinear"} and field == "weight":
        inputs, outputs = (tuple(sorted(positions(side))) for side in (layer.In, layer.Out))
        apart = tuple(i for i in outputs if axes[i] not in _FUSED_AXES or x.axes[i].size > 3)
        kind = EXPERTS if "MoELinear" in kinds else "Linear"
        if inputs and outputs:
            facts = dataclasses.replace(facts, layout=Matrix(inputs, apart or outputs), layer=kind)
    return jax.tree.map(lambda _: facts, x)
