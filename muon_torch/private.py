"""Every use of a private name of torch or of its wrappers. A test pins each of them."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch._subclasses import FakeTensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _disable_current_modes

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
StridedShard = _StridedShard
without_dispatch_modes = _disable_current_modes

# The attributes under which `torch.compile`, activation checkpointing and FSDP1 keep a module.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The attribute in which a model lists the parameters that DDP is to leave alone.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


def uncompiled(module: Any) -> Any:
    """Returns the module that `torch.compile` has wrapped, or else the argument."""
    return getattr(module, "_orig_mod", module)


def own_parameters(module: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    """Yields a module's own parameters, whatever a wrapper has made of `named_parameters`."""
    return ((name, tensor) for name, tensor in module._parameters.items() if tensor is not None)


def children(module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """Yields a module's children. Unlike `named_children`, it repeats one that has two names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def is_flat(tensor: torch.Tensor) -> bool:
    """Says whether FSDP1 has flattened this parameter."""
    return getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)


def is_deepspeed_partition(tensor: torch.Tensor) -> bool:
    """Says whether DeepSpeed's ZeRO-3 has taken this parameter over."""
    return hasattr(tensor, "ds_id")


def is_deepspeed_copied(tensor: torch.Tensor) -> bool:
    """Says whether any stage of ZeRO keeps this parameter's gradient in a flat tensor."""
    return hasattr(tensor, "_hp_mapping") or is_deepspeed_partition(tensor)


def is_tensor_parallel(attributes: Mapping[str, Any], layer: nn.Module | None = None) -> bool:
    """Says from `vars(parameter)` whether Megatron's or DeepSpeed's tensor parallelism has cut it.

    Megatron marks a parameter even if its group has one rank, so this asks for that group's size.
    """
    if not (attributes.get("tensor_model_parallel") or attributes.get("model_parallel")):
        return False
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return False
    if group := getattr(layer, "tp_group", None) or getattr(layer, "_tp_group", None):
        return dist.get_world_size(group) > 1
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is None or not megatron.model_parallel_is_initialized():
        return True
    dense = megatron.get_tensor_model_parallel_world_size()
    return max(dense, megatron.get_expert_tensor_parallel_world_size() or 1) > 1


def is_local_expert(tensor: torch.Tensor) -> bool:
    """Says whether Megatron or DeepSpeed has given other ranks other experts in its place."""
    return not getattr(tensor, "allreduce", True)


def spec_before_ddp(tensor: torch.Tensor) -> Any:
    """Returns the spec of a sharded DTensor that DDP has turned into a plain tensor, or None."""
    spec = getattr(tensor, "_st_info", None)
    return None if spec is None or all(x.is_replicate() for x in spec.placements) else spec


def is_joining(wrapper: Any) -> bool:
    """Says whether a DDP wrapper allows uneven inputs, so that some ranks take fewer steps."""
    return wrapper._join_config.enable


def has_values(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is a real one, and not a meta or a fake one."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def write_count(tensor: torch.Tensor) -> int:
    """Returns how often a tensor was written in place. Writes through `.data` do not count."""
    return tensor._version


def process_group_count() -> int:
    """Returns how many groups this rank is in, which torch uses to name the next one."""
    return len(dist.distributed_c10d._world.pg_names)


def all_reduce(tensor: torch.Tensor, op: str, mesh: Any, axis: int) -> torch.Tensor:
    """Returns the reduction along a mesh axis. Unlike the public one, it can average on gloo."""
    return funcol.wait_tensor(funcol.all_reduce(tensor, op, (mesh, axis)))


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Says whether this CPU has instructions for products of a half-precision type."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
