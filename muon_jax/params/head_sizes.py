"""Reads the size of the heads from the static fields of a tree's modules, for `per_head`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from muon_core.routing import Facts, Param, projections
from muon_jax.params import tree


def added(model: Any, params: Sequence[Param]) -> list[Param]:
    """Returns the parameters of `model`, with the sizes in the facts of its projections."""
    marks = tree.leaves(jax.tree.map(_marked, model, is_leaf=_is_node))
    return [
        dataclasses.replace(x, facts=dataclasses.replace(x.facts, heads=mark.heads))
        if isinstance(mark := marks.get(x.name), Facts)
        else x
        for x in params
    ]


def _is_node(x: Any) -> bool:
    return "Module" in tree.kinds(x, "equinox") | tree.kinds(x, "flax.nnx") or tree.is_sparse(x)


def _marked(module: Any) -> Any:
    """Puts facts in place of the arrays of the projections in a module, at any depth."""
    if not _is_node(module) or tree.is_sparse(module):
        return module
    layers = {name: sides for name, x in vars(module).items() if (sides := _sides(x))}
    sizes = projections.head_sizes(module, layers)

    def mark(path: tuple[Any, ...], x: Any) -> Any:
        heads = sizes.get(jax.tree_util.keystr(path, simple=True))
        return _marked(x) if heads is None else jax.tree.map(lambda _: Facts(heads=heads), x)

    return jax.tree.map_with_path(mark, module, is_leaf=lambda x: x is not module and _is_node(x))


def _sides(layer: Any) -> projections.Layer | None:
    """Returns the widths of a dense layer or a convolution whose outputs lie on one axis."""
    for unit in "features", "channels":
        outputs, inputs = (getattr(layer, f"{side}_{unit}", None) for side in ("out", "in"))
        if isinstance(outputs, int) and isinstance(inputs, int):
            return projections.Layer(outputs, inputs)
    return None
