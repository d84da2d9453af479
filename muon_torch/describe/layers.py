"""Lists parameters with their names and shapes, and the modules around them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from muon_core.options import dtype_name
from muon_core.routing import Param, names
from muon_torch import private
from muon_torch.placement import dtensor, sources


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
    described: dict[torch.Tensor, Param] = {}
    for name, tensor, _ in found:
        sources.check_not_flat(name, tensor)
        if tied := described.get(tensor):
            described[tensor] = dataclasses.replace(tied, aliases=(*tied.aliases, name))
        else:
            fields = name, dtensor.source_of(tensor).shape, dtype_name(tensor.dtype)
            described[tensor] = Param(*fields, trainable=tensor.requires_grad)
    return described


def walk(
    module: nn.Module, prefix: str = "", outer: tuple[nn.Module, ...] = ()
) -> Iterable[tuple[str, torch.Tensor, tuple[nn.Module, ...]]]:
    """Yields parameters in `named_parameters` order, tied ones under each of their names.

    Each comes with the module that holds each step of its name.
    """
    for name, tensor in private.own_parameters(module):
        yield names.child(prefix, name), tensor, (*outer, module)
    wraps = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in private.children(module):
        if wraps or name in private.WRAPPED_MODULES:
            yield from walk(child, prefix, outer)
        else:
            yield from walk(child, names.child(prefix, name), (*outer, module))


def class_of(module: nn.Module) -> type:
    """Returns a module's class, or the one that it had before TorchScript replaced it."""
    if not isinstance(module, torch.jit.ScriptModule):
        return type(module)
    name = module.original_name
    return private.scripted_class(module) or getattr(nn, name, None) or type(name, (), {})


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
