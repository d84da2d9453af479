"""FSDP1's flat parameters. It keeps where they lie in private records, which only this reads."""

import sys
from typing import Any

import torch
from torch import nn

from muon_torch import private
from muon_torch.placement.source import Slice, Source

_VERSION = "FSDP1", "torch==2.13"


def is_wrapper(module: nn.Module) -> bool:
    """Says whether a module is FSDP1's wrapper."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def parameters(wrapper: Any) -> list[tuple[list[tuple[nn.Module, str]], Source]]:
    """Lists what one wrapper has flattened: each module and name that had it, and where it is."""
    with private.reading(*_VERSION):
        if wrapper._handle is None:
            return []
        flat, strategy = wrapper._handle.flat_param, wrapper.sharding_strategy.name
        shards = wrapper.process_group
        replicas = (wrapper._inter_node_pg,) if "HYBRID" in strategy else ()
        if strategy == "NO_SHARD":
            shards, replicas = None, (shards,)
        found, shared = [], flat._shared_param_infos
        for i, info in enumerate(flat._param_infos):
            held = flat if flat._params is None else flat._params[i]
            _check(flat, i, held)
            first, part = (info.module, info.param_name), flat._shard_param_infos[i]
            ties = (x for x in shared if (x.prim_module, x.prim_param_name) == first)
            ours = Slice(shards, 0, 0, 0)
            if part.in_shard:
                offset = part.offset_in_shard if held is flat else 0
                ours = Slice(shards, offset, part.intra_param_start_idx, part.numel_in_shard)
            source = Source(held, tuple(flat._shapes[i]), slice=ours, replicas=replicas)
            found.append(([first, *((x.module, x.param_name) for x in ties)], source))
        return found


def is_buffer(tensor: torch.Tensor) -> bool:
    """Says whether this is a `FlatParameter`, and not a view of one."""
    return getattr(tensor, "_is_flat_param", False)


def sharded_shape(source: Source) -> torch.Size:
    """Returns the shape of the held tensor while FSDP1 has not gathered it."""
    held: Any = source.held
    if is_buffer(held):
        with private.reading(*_VERSION):
            return torch.Size(held._sharded_size)
    if source.slice and private.is_flat(held) and held.numel() != source.slice.length:
        return torch.Size([source.slice.length])
    return held.shape


def check_sharded(name: str, source: Source) -> None:
    """Raises if FSDP1 has put a whole parameter where our slice belongs."""
    if source.held.shape != sharded_shape(source):
        raise ValueError(
            f"FSDP1 has gathered {name!r}, so Muon cannot reach its slice. Step after the backward "
            "pass, and outside no_sync and summon_full_params."
        )


def _check(flat: Any, index: int, held: torch.Tensor) -> None:
    name = flat._fqns[index]
    if flat._param_extensions[index] is not None:
        raise ValueError(
            f"{name!r} is a DTensor that FSDP1 has flattened, and FSDP1's checkpoints of those do "
            "not keep Muon's state. Use FSDP2 with tensor parallelism."
        )
    whole = torch.empty_strided(flat._shapes[index], flat._strides[index], device="meta")
    if held.requires_grad and not whole.is_contiguous():
        raise ValueError(
            f"{name!r} is not contiguous, as with channels_last, and FSDP1's checkpoints would put "
            "its state in another order. Make it contiguous before wrapping."
        )
