"""Megatron-Core's tensor- and expert-parallel layers. The package is not imported.

A layer's type comes before the attributes of its parameters. Megatron leaves those unset with
`perform_initialization=False`, and Transformer Engine sets them on layers that it does not cut.
"""

import string
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from muon_torch import private
from muon_torch.placement.source import UNKNOWN, Shard
from muon_torch.ranks import grid

Attributes = Mapping[str, Any]

# Grouped layers number these names, or put an axis of experts first.
_CUT_AXES = {"column": {"weight": -2, "bias": -1}, "row": {"weight": -1}}


def kinds(module: Any) -> str:
    """Returns the names of a module's class and bases that are Megatron's, between spaces."""
    ours = (x.__name__ for x in type(module).__mro__ if x.__module__.startswith("megatron."))
    return f" {' '.join(ours)} "


def is_marked(tensor: torch.Tensor) -> bool:
    """Says whether a parameter seems to be from one of Megatron's layers."""
    has_marks = hasattr(tensor, "tensor_model_parallel") or hasattr(tensor, "allreduce")
    return has_marks and "megatron.core" in sys.modules


def is_gated(module: Any) -> bool:
    """Says whether a module's `linear_fc1` holds a gate and then an up projection."""
    return "MLP " in kinds(module) and module.config.gated_linear_unit


def shards(model: nn.Module) -> dict[torch.Tensor, Shard]:
    """Reads a model that has Megatron's layers. What those do not cut, their ranks all hold."""
    if "megatron.core" not in sys.modules:
        return {}
    gated = {getattr(x, "linear_fc1", None) for x in model.modules() if is_gated(x)}
    found: dict[torch.Tensor, Shard] = {}
    whole: set[torch.Tensor] = set()
    dense = None
    for module in model.modules():
        kind, own = kinds(module), dict(private.own_parameters(module))
        group = getattr(module, "tp_group", None) or getattr(module, "_tp_group", None)
        if " GroupedMLP " in kind:  # It lays all of its experts side by side.
            found |= dict.fromkeys(own.values(), Shard(group, UNKNOWN))
        elif (mode := _parallel_mode(module)) in _CUT_AXES:
            for name, param in own.items():
                stride = 2 if module in gated else getattr(param, "partition_stride", 1)
                axis = _CUT_AXES[mode].get(name.rstrip(string.digits))
                found[param] = _cut(param.shape, group, axis, stride) if axis else Shard(group)
            is_expert = getattr(module, "is_expert", False) or "Grouped" in kind
            dense = group if dense is None and not is_expert else dense
        elif getattr(module, "tp_size", None) == 1:
            whole.update(own.values())
    for param in model.parameters() if found else ():
        if param not in found:
            shard = None if param in whole else marked(vars(param), param.shape)
            found[param] = shard or Shard(None if private.is_local_expert(vars(param)) else dense)
    return found


def marked(attributes: Attributes, shape: tuple[int, ...]) -> Shard | None:
    """Reads the attributes of a parameter whose layer is not known, if they say that it is cut."""
    if not (attributes.get("tensor_model_parallel") or attributes.get("model_parallel")):
        return None
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    group, dim = tensor_group(attributes), attributes.get("partition_dim", UNKNOWN)
    if group is None or (dim == UNKNOWN and grid.size(group) > 1):
        return Shard(group, UNKNOWN)
    return _cut(shape, group, dim, attributes.get("partition_stride", 1))


def gradient(param: torch.Tensor) -> torch.Tensor | None:
    """Returns a parameter's `grad`, or else the `main_grad` in which Megatron's DDP gathers it."""
    if param.grad is not None or not param.requires_grad:
        return param.grad
    return getattr(param, "main_grad", None)


def tensor_group(attributes: Attributes) -> Any:
    """Returns the ranks that cut such a parameter by default, or None if there is no such group."""
    state = sys.modules.get("megatron.core.parallel_state")
    if attributes.get("expert_tp") or private.is_local_expert(attributes):
        return state and state.get_expert_tensor_parallel_group(check_initialized=False)
    return state and state.get_tensor_model_parallel_group(check_initialized=False)


def expert_group() -> Any:
    """Returns the ranks that hold other experts, or None if Megatron has made no such group."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state and state.get_expert_model_parallel_group(check_initialized=False)


def data_parallel_groups(module: Any) -> tuple[Any, Any] | None:
    """Returns the ranks over which Megatron's DDP averages the dense layers, and the experts."""
    if " DistributedDataParallel " not in kinds(module):
        return None
    if module.ddp_config.use_distributed_optimizer:
        raise ValueError(
            "With use_distributed_optimizer, Megatron reduces only a slice of each gradient, for "
            "an optimizer that must be Adam. Turn it off. To divide the state among the "
            "data-parallel ranks, use muon_torch.megatron.optimizer(..., layer_wise=True)."
        )
    return module.dp_cp_group, module.expt_dp_group


def _parallel_mode(module: Any) -> str | None:
    """Transformer Engine is not told the mode of experts, so the type comes first."""
    kind = kinds(module)
    if "ColumnParallel" in kind or " VocabParallelEmbedding " in kind:
        return "column"
    return "row" if "RowParallel" in kind else getattr(module, "parallel_mode", None)


def _cut(shape: tuple[int, ...], group: Any, dim: int, stride: int) -> Shard:
    if grid.size(group) == 1:
        return Shard()
    return Shard(group, dim % len(shape), ((shape[dim] // stride,) * grid.size(group),) * stride)
