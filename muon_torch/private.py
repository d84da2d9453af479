"""The private names of torch that we use. A test pins each of them."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
fused_adamw_ = torch._fused_adamw_
StridedShard = _StridedShard
DispatchMode = TorchDispatchMode
FAKE_LOG = logging.getLogger(FakeTensor.__module__)
HigherOrderOperator = torch._ops.HigherOrderOperator
leaves = _pytree.tree_leaves
map_leaves = _pytree.tree_map
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
without_dispatch_modes = _disable_current_modes
_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)  # It slows each view.
without_view_tracking = functools.partial(torch._C._ExcludeDispatchKeyGuard, _TRACKING)

# The attributes under which `torch.compile`, activation checkpointing and FSDP1 keep a module.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The attribute in which a model lists the parameters that DDP is to leave alone.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


@contextlib.contextmanager
def reading(library: str, tested: str) -> Iterator[None]:
    """Explains a library's missing record, where that tells where its parameters lie."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise ValueError(
            f"This version of {library} lacks a record that tells Muon where the matrices lie in "
            f"its flat parameters ({error}). Install {tested}, or use FSDP2."
        ) from error


def clean_name(name: str) -> str:
    """Drops what DDP, `torch.compile` and the checkpoint wrapper add to a name."""
    return ".".join(w for w in name.split(".") if w not in WRAPPED_MODULES).removeprefix("module.")


def uncompiled(module: Any) -> Any:
    """Returns the module that `torch.compile` has wrapped, or else the argument."""
    return getattr(module, "_orig_mod", module)


def own_parameters(module: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    """Yields a module's own parameters, whatever a wrapper has made of `named_parameters`."""
    return ((name, tensor) for name, tensor in module._parameters.items() if tensor is not None)


def children(module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """Yields a module's children. Unlike `named_children`, it repeats one that has two names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def child_slots(module: nn.Module) -> list[nn.Module | None]:
    """Lists a module's children, with None for each that was removed."""
    return [child for _, child in module._modules.items()]


def tensor_stores(module: nn.Module) -> tuple[Any, Any]:
    """Returns the mappings that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the hooks that run before a module's forward pass, and after it."""
    return module._forward_pre_hooks, module._forward_hooks


def fake_mode() -> FakeTensorMode:
    """Returns a mode whose tensors raise if a kernel asks for their address, which is null."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    return mode


def pin(module: nn.Module) -> None:
    """Makes `module.to` do nothing. It cannot convert a fake tensor that is being watched."""
    vars(module)["_apply"] = lambda *_, **__: module


def bind(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Returns an operator's arguments by name, and the names of those that it writes."""
    if not hasattr(operator, "_schema"):  # It takes functions, as flex attention does.
        return {str(i): x for i, x in enumerate(args)}, []
    declared = operator._schema.arguments
    named = {x.name: kwargs.get(x.name, x.default_value) for x in declared}
    written = [x.name for x in declared if x.alias_info and x.alias_info.is_write]
    return named | dict(zip(named, args, strict=False)), written


def skipped_collective(operator: Any, args: Sequence[Any]) -> Any:
    """Returns what an operator of c10d returns, as if it had finished and changed nothing."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    found = [args[0] if "Tensor" in str(x.type) else work for x in operator._schema.returns]
    return tuple(found) if len(found) > 1 else next(iter(found), None)


def is_in_backward() -> bool:
    """Says whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() != -1


def scripted_class(module: nn.Module) -> type | None:
    """Returns the class that `torch.jit.script` compiled. A module from a file has lost it."""
    return getattr(getattr(module, "_concrete_type", None), "py_class", None)


def copy_module(
    module: nn.Module,
    parameters: Mapping[str, torch.Tensor],
    copy_child: Callable[[nn.Module], nn.Module],
) -> nn.Module:
    """Returns a shallow copy of a module, with other parameters and children."""
    copy = object.__new__(type(module))
    # Without `use_orig_params`, FSDP1 leaves a plain tensor where a parameter was.
    vars(copy).update({k: x for k, x in vars(module).items() if k not in parameters})
    absent = {name: None for name, x in module._parameters.items() if x is None}
    children = {name: x if x is None else copy_child(x) for name, x in module._modules.items()}
    vars(copy).update(_parameters={**absent, **parameters}, _modules=children)
    return copy


def is_flat(tensor: torch.Tensor) -> bool:
    """Says whether FSDP1 has flattened this parameter."""
    return getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)


def is_local_expert(attributes: Mapping[str, Any]) -> bool:
    """Says from `vars(parameter)` whether Megatron or DeepSpeed gave other ranks other experts."""
    return not attributes.get("allreduce", True)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's shard, or else the tensor. `to_local` takes ten times as long."""
    return getattr(tensor, "_local_tensor", tensor)


def spec(tensor: torch.Tensor) -> Any:
    """Returns the mesh, the placements and the shape of a DTensor, or else None."""
    return getattr(tensor, "_spec", None)


def shards(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
    """Returns the `local` tensors, and all meshes and placements, with no Python for each."""
    repeat = itertools.repeat
    specs = [*map(getattr, tensors, repeat("_spec"), repeat(None))]
    meshes, placements = (map(getattr, specs, repeat(x), specs) for x in ("mesh", "placements"))
    return [*map(getattr, tensors, repeat("_local_tensor"), tensors)], [*meshes, *placements]


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a quick test of whether as many tensors have these types, devices and layouts."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def spec_before_ddp(tensor: torch.Tensor) -> Any:
    """Returns the spec of a DTensor that DDP has turned into a plain tensor, or None."""
    return getattr(tensor, "_st_info", None)


def is_joining(wrapper: Any) -> bool:
    """Says whether a DDP wrapper allows uneven inputs, so that some ranks take fewer steps."""
    return wrapper._join_config.enable


def has_values(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is a real one, and not a meta or a fake one."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def write_count(tensor: torch.Tensor) -> int:
    """Returns how often a tensor was written in place. Writes through `.data` do not count."""
    return tensor._version


def new_group(ranks: Sequence[int]) -> Any:
    """Makes a process group among its members alone, which name it after themselves.

    Torch's own function needs all ranks of the job, or members that are in equally many groups.
    Other pipeline stages may never get here.
    """
    c10d: Any = dist.distributed_c10d
    world: Any = dist.group.WORLD
    (backend, store), me = c10d._world.pg_map[world], ranks.index(dist.get_rank())
    name = "muon_" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:32]
    timeout = c10d._get_default_timeout(backend)
    # With a bound device NCCL would split the default group, which takes all of its ranks.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        made = len(ranks), me, [*ranks], backend, store, name
        group, _ = c10d._new_process_group_helper(*made, timeout=timeout)
    finally:
        world.bound_device_id = device
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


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


def megatron_groups(chunks: Any, config: Any, overrides: Any) -> list[dict[str, Any]]:
    """Returns the parameter groups that Megatron would give Adam."""
    module = importlib.import_module("megatron.core.optimizer")
    return module._get_param_groups(chunks, config, overrides)
