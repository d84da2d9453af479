"""Finds the objects that hold a parameter, where a trainer hands over nothing but the tensor.

A tensor does not know its module. The garbage collector lists every live object, so we ask it. That
needs no global hook and no order of imports.
"""

import gc
from collections.abc import Collection, Iterable
from typing import TypeVar

import torch
from torch import nn

from muon_torch.describe import layers

_T = TypeVar("_T")


def alive(kind: type[_T]) -> list[_T]:
    """Lists the objects of a kind. Every rank collects first, so that all find the same."""
    gc.collect()
    return [x for x in gc.get_objects() if issubclass(type(x), kind)]


def modules() -> list[nn.Module]:
    """Lists the live modules that no other one holds."""
    every = [module for module in alive(nn.Module) if _is_built(module)]
    inner = {id(child) for module in every for child in module.children()}
    return [module for module in every if id(module) not in inner]


def in_no_optimizer(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Leaves out the parameters that an optimizer trains, or that a Muon has a scaler unscale."""
    held = [*map(vars, alive(torch.optim.Optimizer))]
    taken = {x for fields in held for g in fields.get("param_groups", ()) for x in g["params"]}
    taken.update(x for fields in held for x in fields.get("_only_ours") or ())
    return [param for param in params if param not in taken]


def models(tensors: Collection[torch.Tensor], is_first: bool) -> list[nn.Module]:
    """Returns the modules that hold some of `tensors`, those with the most first.

    If they are all of a model's parameters and the first ones that an optimizer gets, that is
    the model, whatever is around it. A part of a model is read in the outermost module.
    """
    wanted = set(tensors)

    def rank(model: nn.Module) -> tuple[int, int, list[str]]:
        names = sorted(name for name, _, _ in layers.walk(model))
        return -len(wanted.intersection(model.parameters())), -len(names), names

    roots = (x for x in modules() if not wanted.isdisjoint(x.parameters()))
    outermost = sorted(roots, key=rank)
    whole = (x for root in outermost[:1] for x in root.modules() if _holds_just(x, wanted))
    *_, innermost = None, *whole
    return [innermost] if is_first and innermost is not None else outermost


def is_a_model(tensors: Collection[torch.Tensor]) -> bool:
    """Says whether these are all of some model's parameters, and not a choice among them."""
    return any(_holds_just(model, set(tensors)) for model in models(tensors, is_first=True))


def _holds_just(module: nn.Module, tensors: set[torch.Tensor]) -> bool:
    """A single layer is no model."""
    if next(module.parameters(), None) not in tensors or next(module.children(), None) is None:
        return False
    return set(module.parameters()) == tensors


def _is_built(module: nn.Module) -> bool:
    """Leaves out a module whose `__init__` has yet to call torch's."""
    return "training" in vars(module)
