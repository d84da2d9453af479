"""Shows routing a flattened model as it was: the same modules, with whole parameters on "meta"."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from muon_torch import private
from muon_torch.placement import fsdp1, zero
from muon_torch.placement.source import Source

Group = dict[str, Any]


class StandIn(nn.Parameter):
    """A parameter's shape and type, without its values, and the `source` that has those."""

    source: Source

    @classmethod
    def of(cls, source: Source) -> "StandIn":
        """Returns one for the part of a flat tensor that `source` describes."""
        held = source.held
        made = cls(torch.empty(source.shape, dtype=held.dtype, device="meta"), held.requires_grad)
        made.source = source
        return made


def held(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that the optimizer is to hold for a parameter or a stand-in."""
    return tensor.source.held if isinstance(tensor, StandIn) else tensor


def unflattened(model: nn.Module) -> nn.Module:
    """Returns a copy with stand-ins and no FSDP1 wrappers, or the model if nothing is flat."""
    return _Copier().source(model)


def unflattened_groups(groups: Iterable[Group]) -> list[Group]:
    """Returns the user's groups with stand-ins for whatever is flat."""
    copier = _Copier()
    return [
        group | {"params": copier.source(group["params"])}
        if isinstance(group, dict) and "params" in group
        else group
        for group in groups
    ]


class _Copier:
    """Makes one copy of each module and one stand-in for each parameter, so that ties remain."""

    def __init__(self) -> None:
        self._modules: dict[nn.Module, nn.Module] = {}
        self._partitions: dict[torch.Tensor, StandIn] = {}
        self._flattened: dict[nn.Module, dict[str, StandIn]] = {}

    def source(self, source: Any) -> Any:
        """Translates anything that a group may have as its "params"."""
        if isinstance(source, nn.Module):
            is_flat = any(map(fsdp1.is_wrapper, source.modules()))
            is_flat = is_flat or any(zero.is_partitioned(vars(x)) for x in source.parameters())
            return self._module(source) if is_flat else source
        if isinstance(source, torch.Tensor | set) or not isinstance(source, Iterable):
            return self._tensor(source)
        return [
            (*item[:-1], self._tensor(item[-1])) if isinstance(item, tuple) else self._tensor(item)
            for item in (source.items() if isinstance(source, Mapping) else source)
        ]

    def _tensor(self, tensor: Any) -> Any:
        if not zero.is_partitioned(getattr(tensor, "__dict__", {})):
            return tensor
        if tensor not in self._partitions:
            self._partitions[tensor] = StandIn.of(Source(tensor, zero.shape(vars(tensor))))
        return self._partitions[tensor]

    def _module(self, module: Any) -> nn.Module:
        if module in self._modules:
            return self._modules[module]
        if fsdp1.is_wrapper(module):
            for places, source in fsdp1.parameters(module):
                stand_in = StandIn.of(source)
                for owner, name in places:
                    self._flattened.setdefault(owner, {})[name] = stand_in
                if fsdp1.is_buffer(source.held):
                    self._flattened.setdefault(module.module, {})
            copy = self._module(module.module)
        else:
            own = {
                name: self._tensor(x)
                for name, x in private.own_parameters(module)
                if not (module in self._flattened and fsdp1.is_buffer(x))
            }
            copy = private.copy_module(module, own | self._flattened.get(module, {}), self._module)
        self._modules[module] = copy
        return copy
