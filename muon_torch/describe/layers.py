"""What module types and names say about the layer that a parameter belongs to."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from muon_core.matrix import Matrix
from muon_core.options import dtype_name
from muon_core.routing import IN_OUT, OUT_IN, Param, names
from muon_torch import private
from muon_torch.placement import dtensor, sources

WEIGHTS = ("weight", "weight_orig", "weight_v")
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_bare(name: str) -> bool:
    """Says whether `describe` made this name up."""
    return re.fullmatch(r"param\d+", name) is not None


def describe(source: Any, first: int = 0) -> dict[torch.Tensor, Param]:
    """Describes a module's parameters, named ones, or bare ones, which count up from `first`."""
    if isinstance(source, set):
        raise TypeError("Parameters in a set have no fixed order. Give them as a list.")
    found = list(walk(source) if isinstance(source, nn.Module) else _listed(source, first))
    if lazy := next((name for name, tensor, _ in found if nn.parameter.is_lazy(tensor)), None):
        raise ValueError(
            f"{lazy!r} belongs to a lazy layer, and has no shape yet. Call the model once, and "
            "then build the optimizer."
        )
    shapes = {name: dtensor.source_of(tensor).shape for name, tensor, _ in found}
    described: dict[torch.Tensor, Param] = {}
    for name, tensor, module in found:
        sources.check_not_flat(name, tensor)
        layout, layer, role = _read(name, shapes, module)
        if tied := described.get(tensor):
            aliases = (*tied.aliases, name)
            described[tensor] = dataclasses.replace(tied, role=tied.role or role, aliases=aliases)
        else:
            fields = name, shapes[name], dtype_name(tensor.dtype), layout, layer, role
            described[tensor] = Param(*fields, trainable=tensor.requires_grad)
    return described


def walk(
    module: nn.Module, prefix: str = "", owner: nn.Module | None = None
) -> Iterable[tuple[str, torch.Tensor, nn.Module]]:
    """Yields parameters in `named_parameters` order, tied ones under each of their names."""
    for name, tensor in private.own_parameters(module):
        yield names.child(prefix, name), tensor, module if owner is None else owner
    wraps = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in private.children(module):
        path = prefix if wraps or name in private.WRAPPED_MODULES else names.child(prefix, name)
        # What a parametrization holds is still the weight of the layer around it.
        yield from walk(child, path, module if name == "parametrizations" else owner)


def _listed(source: Any, first: int) -> Iterable[tuple[str, torch.Tensor, None]]:
    if isinstance(source, torch.Tensor | Mapping):
        source = [source] if isinstance(source, torch.Tensor) else source.items()
    for index, item in enumerate(source, start=first):
        name, tensor = item if isinstance(item, tuple) else (f"param{index}", item)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name!r} is a {type(tensor).__name__}. Give Muon a module, tensors, "
                "(name, tensor) pairs, or parameter groups."
            )
        yield private.clean_name(name), tensor, None


def _read(
    name: str, shapes: Mapping[str, tuple[int, ...]], module: nn.Module | None
) -> tuple[Matrix | None, str | None, str | None]:
    """Returns the usual layout, the kind of layer and the role, as far as each is known."""
    shape, (layer, _, leaf) = shapes[name], names.unparametrized(name).rpartition(".")
    kind, window = type(module).__name__, tuple(range(2, len(shape)))
    if leaf in WEIGHTS and len(shape) >= 2:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return IN_OUT, kind, names.EMBEDDING
        if re.search(r"Norm(\dd)?$", kind):
            return None, kind, names.GAIN
        if isinstance(module, TRANSPOSED_CONVOLUTIONS):
            return Matrix((0, *window), 1), kind, None
        if isinstance(module, CONVOLUTIONS) or (module is None and _is_convolution(layer, shapes)):
            return Matrix((1, *window), 0), "convolution", None
        if len(shape) == 2 and kind == "Conv1D":  # GPT-2's linear layer.
            return IN_OUT, kind, None
    if len(shape) != 2:
        return None, None, None
    known = isinstance(module, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase)
    return OUT_IN, kind if known else None, None


def _is_convolution(layer: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Without a module, takes a weight for a convolution if it is named one, not transposed."""
    shape = shapes.get(names.child(layer, "weight"), ())
    transposed = re.search("transpose|deconv|upconv", layer.lower())
    fits = shapes.get(names.child(layer, "bias"), shape[:1]) == shape[:1]
    return names.is_image_convolution(layer, shape[2:]) and fits and not transposed
