"""What paths and shapes say about the layer that a parameter belongs to."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from muon_core.matrix import Matrix
from muon_core.routing import IN_OUT, OUT_IN, Facts, Param, names
from muon_jax.params import tree

Shapes = Mapping[str, tuple[int, ...]]
AxesAndLayer = tuple[Matrix | None, str | None]

_UNDECIDED: AxesAndLayer = None, None
_ATTENTION = ("query", "key", "value", "out")


def describe(
    name: str, shapes: Shapes, dtype: str, role: str | None, trainable: bool, facts: Facts
) -> Param:
    """Describes one parameter of the model that `shapes` holds."""
    layout, layer = _read(name, shapes)
    if role == names.EMBEDDING and len(shapes[name]) == 2:
        layout = IN_OUT
    inputs_first = not _is_weight(name)
    return Param(name, shapes[name], dtype, layout, layer, role, inputs_first, (), trainable, facts)


def roles_by_type(model: Any) -> dict[str, str]:
    """Finds Equinox's embeddings and norms, whose paths look like any linear layer's."""

    def role(node: Any) -> str | None:
        kinds = [k.__name__ for k in type(node).__mro__ if k.__module__.startswith("equinox.nn")]
        if "Embedding" in kinds:
            return names.EMBEDDING
        return names.GAIN if {"LayerNorm", "RMSNorm", "GroupNorm"} & {*kinds} else None

    def label(node: Any) -> Any:
        return role(node) and jax.tree.map(lambda _: role(node), node)

    labels = jax.tree.map(
        label, model, is_leaf=lambda node: bool(role(node)) or tree.is_sparse(node)
    )
    return {name: found for name, found in tree.leaves(labels).items() if isinstance(found, str)}


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _read(name: str, shapes: Shapes) -> AxesAndLayer:
    shape, leaf = shapes[name], name.rpartition(".")[2]
    layer = names.parent(name)
    bias = shapes.get(names.child(layer, "bias"))
    if len(shape) == 2:
        kind = {"kernel": "dense", "weight": "linear", "embedding": "embedding"}.get(leaf)
        return OUT_IN if _is_weight(name) else IN_OUT, kind
    if len(shape) > 2 and leaf == "kernel":
        return _read_attention(layer, shapes) or _read_kernel(layer, shape, bias)
    if len(shape) > 2 and _is_weight(name):
        broadcasts = bias == (shape[0],) + (1,) * (len(shape) - 2)  # Equinox's convolutions.
        if broadcasts or (bias is None and names.is_image_convolution(layer, shape[2:])):
            return Matrix(tuple(range(1, len(shape))), 0), "convolution"
    return _UNDECIDED


def _read_kernel(layer: str, shape: tuple[int, ...], bias: tuple[int, ...] | None) -> AxesAndLayer:
    # A stack of layers or experts has a stack of biases, so a lone bias vector rules it out.
    lone_bias = bias == shape[-1:] and "expert" not in layer.lower()
    if lone_bias or (bias is None and names.is_image_convolution(layer, shape[:-2])):
        last = len(shape) - 1
        return Matrix(tuple(range(last)), last), "convolution"
    return _UNDECIDED


def _read_attention(layer: str, shapes: Shapes) -> AxesAndLayer | None:
    """Recognises Flax's attention by its four kernels, scanned or not."""
    module, _, projection = layer.rpartition(".")
    kernels = [shapes.get(names.child(module, f"{part}.kernel"), ()) for part in _ATTENTION]
    rank = len(kernels[0])
    if projection not in _ATTENTION or rank not in (3, 4) or {*map(len, kernels)} != {rank}:
        return None
    if len(shapes.get(names.child(module, "out.bias"), (0,) * (rank - 2))) != rank - 2:
        return None

    fits = []
    for scan in range(4) if rank == 4 else [None]:
        axes = [axis for axis in range(rank) if axis != scan]
        query, key, value, out = ([kernel[axis] for axis in axes] for kernel in kernels)
        if scan is not None and len({kernel[scan] for kernel in kernels}) > 1:
            continue
        if query[1:] != [out[0], key[2]] or value[1:] != [key[1], out[1]]:
            continue
        # Kernels that are all cubes could as well be scanned dense layers.
        if math.prod(query) != query[0] ** 3 or query != out:
            fits.append(axes)
    if len(fits) != 1:
        return None
    first, middle, last = fits[0]
    if projection == "out":
        return Matrix((first, middle), last), "attention"
    return Matrix(first, (middle, last)), "attention"
