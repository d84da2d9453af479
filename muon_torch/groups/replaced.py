"""Notices that a model has replaced the parameters that its optimizer was built on."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from muon_torch import private
from muon_torch.describe import owners


class Watch:
    """Looks for the cause when a parameter has no gradient."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] = []
        # By `id`, since torch cannot swap the contents of a tensor that has a weak reference.
        self._names: dict[int, str] = {}
        self._cleared: list[int] = []

    def add(self, source: Any, names: dict[torch.Tensor, str]) -> None:
        """Takes note of what the user gave as a group's parameters, and of their names."""
        if isinstance(source, nn.Module):
            self._models.append(weakref.ref(source))
        self._names |= {id(x): name for x, name in names.items() if isinstance(x, nn.Parameter)}

    def check(self, params: Sequence[torch.Tensor], frozen: Iterable[torch.Tensor]) -> None:
        """Raises if parameters that nobody trains get the gradients that `params` should."""
        idle = [x for x in params if x.grad is None and x.requires_grad and id(x) in self._names]
        if not idle or [*map(id, idle)] == self._cleared:
            return
        models = [model for ref in self._models if (model := ref()) is not None]
        if not models and self._cleared and any(x.grad is not None for x in params):
            return  # Finding the models takes too long to repeat whenever a layer goes unused.
        now = {param for model in models or owners.modules() for param in model.parameters()}
        gone = [x for x in idle if x not in now]
        others: Any = [x for x in now.difference(params, frozen) if x.grad is not None]
        if gone and others:
            others = owners.in_no_optimizer(others)
            shapes, is_flat = {x.shape for x in others}, any(map(private.is_flat, others))
            if replaced := [x for x in gone if x.shape in shapes or is_flat or (models and others)]:
                raise ValueError(
                    f"{self._names[id(replaced[0])]!r} is no longer a parameter of its model, so "
                    "this optimizer would not train it. FSDP1, fully_shard and load_state_dict("
                    "assign=True) replace parameters: build the optimizer afterwards."
                )
        if not gone or any(x.grad is not None for x in (*now, *params)):  # Else it is too early.
            self._cleared = [*map(id, idle)]
