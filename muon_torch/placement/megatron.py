"""Megatron-Core's tensor- and expert-parallel layers. The package is not imported.

A layer's type comes before the attributes of its parameters. Megatron leaves those unset with
`perform_initialization=False`, and Transformer Engine sets them on layers that it does not cut.
"""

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
    dense = None
    for module in model.modules():
        kind = kinds(module)
        group = getattr(module, "tp_group", None) or getattr(module, "_tp_group", None)
        is_column = "ColumnParallel" in kind or " VocabParallelEmbedding " in kind
        if grid.size(group) == 1 and (is_column or "RowParallel" in kind):
            found |= dict.fromkeys(module.parameters(recurse=False), Shard())
            continue
        for name, param in private.own_parameters(module):
            if is_column and name.startswith(("weight", "bias")):
                stride = 2 if module in gated else getattr(param, "partition_stride", 1)
                found[param] = _cut(param.shape, group, 0, stride)
            elif "RowParallel" in kind and name.startswith("weight"):
                found[param] = _cut(param.shape, group, 1, getattr(param, "partition_stride", 1))
            elif " GroupedMLP " in kind:  # It lays all of its experts side by side.
                found[param] = Shard(None, UNKNOWN)
            elif " TELinear " in kind:
                found[param] = Shard(group)
        if is_column and dense is None and not getattr(module, "is_expert", False):
            dense = None if hasattr(module, "num_gemms") else group  # Those are experts too.
    for param in model.parameters() if found else ():
        if param not in found:
            is_ours = private.is_local_expert(vars(param))
            found[param] = marked(vars(param), param.shape) or Shard(None if is_ours else dense)
    return found


def marked(attributes: Attributes, shape: tuple[int, ...]) -> Shard | None:
    """Reads the attributes of a parameter whose layer is not known, if they say that it is cut."""
    if not (attributes.get("tensor_model_parallel") or attributes.get("model_parallel")):
        return None
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return Shard(None, UNKNOWN)
    group = state.get_tensor_model_parallel_group()
    if attributes.get("expert_tp") or private.is_local_expert(attributes):
        group = state.get_expert_tensor_parallel_group()
    dim = attributes.get("partition_dim", UNKNOWN)
    if grid.size(group) == 1:
        return None
    if dim == UNKNOWN:
        return Shard(group, UNKNOWN)
    return _cut(shape, group, dim, attributes.get("partition_stride", 1))


def gradient(param: torch.Tensor) -> torch.Tensor | None:
    """Returns a parameter's `grad`, or else the `main_grad` in which Megatron's DDP gathers it."""
    if param.grad is not None or not param.requires_grad:
        return param.grad
    return getattr(param, "main_grad", None)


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


def _cut(shape: tuple[int, ...], group: Any, dim: int, stride: int) -> Shard:
    return Shard(group, dim, ((shape[dim] // stride,) * grid.size(group),) * stride)
