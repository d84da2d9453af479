"""Notices that a model has replaced the parameters that its optimizer was built on."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from muon_core.routing import Route
from muon_torch.params import owners


class Watch:
    """Looks for the cause when a parameter has no gradient."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] = []
        # By `id`, since torch cannot swap the contents of a tensor that has a weak reference.
        self._routes: dict[int, Route] = {}
        self._cleared: list[int] = []

    def add(self, source: Any, routes: dict[torch.Tensor, Route]) -> None:
        """Takes note of what the user gave as a group's parameters, and of their routes."""
        if isinstance(source, nn.Module):
            self._models.append(weakref.ref(source))
        self._routes |= {id(x): route for x, route in routes.items() if isinstance(x, nn.Parameter)}

    def check(self, params: Sequence[torch.Tensor], frozen: Iterable[torch.Tensor]) -> None:
        """Raises if others get the gradients that `params` should."""
        idle = [x for x in params if x.grad is None and x.requires_grad and id(x) in self._routes]
        if not idle or [*map(id, idle)] == self._cleared:
            return
        if models := [model for ref in self._models if (model := ref()) is not None]:
            now = {param for model in models for param in model.parameters()}
            gone = [x for x in idle if x not in now]
            is_replaced = gone and any(x.grad is not None for x in now - {*params, *frozen})
        else:
            gone = self._in_no_module(idle) if all(x.grad is None for x in params) else []
            is_replaced = bool(gone)
        if is_replaced:
            raise ValueError(
                f"{self._routes[id(gone[0])].param.name!r} is no longer a parameter of its model, "
                "so this optimizer would not train it. FSDP1, fully_shard and "
                "load_state_dict(assign=True) replace parameters: build the optimizer afterwards."
            )
        self._cleared = [] if gone else [*map(id, idle)]

    def _in_no_module(self, idle: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those that came from a module, which we were not given, if none has them now."""
        described = [(x, self._routes[id(x)].param) for x in idle]
        named = [x for x, param in described if param.facts.looked_up or "." in param.name]
        return named if named and not owners.models(named, is_first=False) else []
