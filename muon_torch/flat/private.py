"""Every use of a name that DeepSpeed or FSDP1 does not promise to keep. Neither is imported.

DeepSpeed leaves its records in the attributes of the model's parameters, so its functions here take
`vars(parameter)`.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from muon_torch.flat.slices import Slice

Attributes = Mapping[str, Any]

_TESTED = {"DeepSpeed": "deepspeed==0.20.4", "FSDP1": "torch==2.13"}


class Flattened(NamedTuple):
    """A parameter that FSDP1 has flattened, and each module and name that had it."""

    places: list[tuple[nn.Module, str]]
    shape: tuple[int, ...]
    slice: Slice


class Caller(NamedTuple):
    """The DeepSpeed engine that is calling `step`.

    Attributes:
        is_starting: Whether it is still being built.
        scheduler: Its `scheduler` section, if it uses one.
    """

    is_starting: bool
    scheduler: dict[str, Any] | None


@contextlib.contextmanager
def _reading(engine: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise ValueError(
            f"This version of {engine} lacks a record that tells Muon where the matrices lie in "
            f"its flat parameters ({error}). Install {_TESTED[engine]}, or use FSDP2."
        ) from error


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


def is_fsdp1(module: nn.Module) -> bool:
    """Says whether a module is FSDP1's wrapper."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def fsdp1_parameters(wrapper: Any) -> list[Flattened]:
    """Lists the parameters that one wrapper has flattened, without those of nested wrappers."""
    with _reading("FSDP1"):
        if wrapper._handle is None:
            return []
        flat, strategy = wrapper._handle.flat_param, wrapper.sharding_strategy.name
        groups = wrapper.process_group, wrapper._inter_node_pg if "HYBRID" in strategy else None
        if strategy == "NO_SHARD":
            groups = None, wrapper.process_group
        found = []
        for i, (info, part) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            if flat._param_extensions[i] is not None:
                raise ValueError(
                    f"{flat._fqns[i]!r} is a tensor-parallel shard that FSDP1 has flattened, so "
                    "its slices do not make a whole matrix. Use FSDP2 with tensor parallelism."
                )
            places = [(info.module, info.param_name)]
            places += [
                (tied.module, tied.param_name)
                for tied in flat._shared_param_infos
                if (tied.prim_module, tied.prim_param_name) == places[0]
            ]
            run = part.offset_in_shard, part.intra_param_start_idx, part.numel_in_shard
            offset, start, length = run if part.in_shard else (0, 0, 0)
            held, offset = (flat, offset) if flat._params is None else (flat._params[i], 0)
            whole = torch.empty_strided(flat._shapes[i], flat._strides[i], device="meta")
            ours = Slice(held, offset, start, length, *groups, whole.is_contiguous())
            found.append(Flattened(places, tuple(whole.shape), ours))
        return found


def is_fsdp1_buffer(tensor: torch.Tensor) -> bool:
    """Says whether this is a `FlatParameter`, and not a view of one."""
    return getattr(tensor, "_is_flat_param", False)


def sharded_shape(ours: Slice) -> torch.Size:
    """Returns the shape of the held tensor while FSDP1 has not gathered it."""
    held: Any = ours.held
    if is_fsdp1_buffer(held):
        with _reading("FSDP1"):
            return torch.Size(held._sharded_size)
    return ours.held.shape if held.numel() == ours.length else torch.Size([ours.length])


def is_gathered(ours: Slice) -> bool:
    """Says whether FSDP1 has put a whole parameter where our slice belongs."""
    return ours.held.shape != sharded_shape(ours)


def deepspeed_caller() -> Caller | None:
    """Finds the engine on the call stack, since it gives the optimizer no reference to itself."""
    frame = inspect.currentframe() if "deepspeed" in sys.modules else None
    found = None
    while frame is not None:
        if frame.f_globals.get("__name__") == "deepspeed.runtime.engine":
            if frame.f_code.co_name == "__init__":
                return Caller(True, None)
            found = frame.f_locals.get("self", found)
        frame = frame.f_back
    if found is None:
        return None
    with _reading("DeepSpeed"):
        section = {"type": found.scheduler_name(), "params": found.scheduler_params()}
        return Caller(False, None if found.client_lr_scheduler else section)


def zero3_shape(param: Any) -> tuple[int, ...] | None:
    """Returns the whole shape of a parameter that ZeRO-3 has partitioned, or else None."""
    with _reading("DeepSpeed"):
        return tuple(param.ds_shape) if hasattr(param, "ds_id") else None


def has_zero_records(attributes: Attributes) -> bool:
    """Says whether any stage of ZeRO has taken this parameter over."""
    return "_hp_mapping" in attributes or "ds_id" in attributes


def is_zero3(attributes: Attributes) -> bool:
    """Says whether that stage is the third."""
    return "ds_id" in attributes


def zero2_slices(known: Sequence[Attributes], held: torch.Tensor) -> list[Slice] | None:
    """Returns the slices of a group under ZeRO-1 or ZeRO-2, or None if they are in another tensor.

    The parameters are views of one buffer, and each rank holds a copy of an equal part of it. Their
    places in memory are the truth: `_hp_mapping` ignores `round_robin_gradients`.
    """
    with _reading("DeepSpeed"):
        if any(x["_hp_mapping"] and x["_hp_mapping"].hp_fragment._base is not held for x in known):
            return None
        params, group = [*map(_parameter, known)], known[0]["_dp_group"]
    first = min(x.storage_offset() for x in params) + dist.get_rank(group) * held.numel()
    found = []
    for param in params:
        at = int(param.storage_offset() - first)
        low, high = (min(max(x, 0), held.numel()) for x in (at, at + param.numel()))
        found.append(Slice(held, low, low - at if high > low else 0, high - low, group))
    return found


def zero_weights(attributes: Attributes, ours: Slice) -> torch.Tensor | None:
    """Returns the model's own values of a slice, or None while DeepSpeed has them on NVMe."""
    with _reading("DeepSpeed"):
        if not is_zero3(attributes):
            return _parameter(attributes).detach().flatten()[ours.start :][: ours.length]
        part = attributes["ds_tensor"].detach().flatten()
        return part[: ours.length] if len(part) >= ours.length else None


def _parameter(attributes: Attributes) -> torch.Tensor:
    return attributes["get_full_hp_param"].__self__


def zero3_slices(known: list[Attributes], held: torch.Tensor) -> list[tuple[Attributes, Slice]]:
    """Lists the parameters in one of ZeRO-3's flat tensors, each with its slice."""
    with _reading("DeepSpeed"):
        engines = [x["_z3_optimizer"] for x in known if x.get("_z3_optimizer")]
        zero = engines[0] if engines else known[0]["_z3_optimizer"]
        if zero.swap_optimizer:
            raise ValueError(
                "With offload_optimizer on NVMe, DeepSpeed moves the state to files by the layout "
                "of Adam's, which Muon's does not have. Set its device to 'cpu'."
            )
        if zero.offload_optimizer and zero.partial_offload != 1:
            raise ValueError(
                "With a ratio under 1 in offload_optimizer, DeepSpeed trains some of the matrices "
                "with an AdamW of its own. Set the ratio to 1."
            )
        pairs = zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
        found: list[tuple[Attributes, Slice]] = []
        offset = 0
        for param in next((params for flat, params in pairs if flat is held), ()):
            group, size = param.ds_process_group or dist.group.WORLD, param.partition_numel()
            start = min(dist.get_rank(group) * size, param.ds_numel)
            length = min(size, param.ds_numel - start)
            found.append((vars(param), Slice(held, offset, start, length, group)))
            offset += size
        return found
