"""DeepSpeed's ZeRO and tensor parallelism. The package is not imported.

DeepSpeed leaves private records in the attributes of the model's parameters, and only this file
reads them. Its functions take `vars(parameter)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_torch import private
from muon_torch.placement.source import UNKNOWN, Shard, Slice, Source
from muon_torch.ranks import grid

Attributes = Mapping[str, Any]

VERSION = "DeepSpeed", "deepspeed==0.20.4"


def has_records(attributes: Attributes) -> bool:
    """Says whether any stage of ZeRO has taken this parameter over."""
    return "_hp_mapping" in attributes or is_partitioned(attributes)


def is_partitioned(attributes: Attributes) -> bool:
    """Says whether that stage is the third, which leaves an empty tensor in the model."""
    return "ds_id" in attributes


def shape(attributes: Attributes) -> tuple[int, ...]:
    """Returns the shape that a parameter had when ZeRO took it."""
    with private.reading(*VERSION):
        is_whole = not is_partitioned(attributes)
        return tuple(_parameter(attributes).shape if is_whole else attributes["ds_shape"])


def check_uncut(name: str, attributes: Attributes) -> None:
    """Raises if DeepSpeed's tensor parallelism has replaced a parameter's layer already."""
    if attributes.get("ds_is_replaced_module"):
        raise ValueError(
            f"DeepSpeed's tensor parallelism has replaced the layer of {name!r}, which hides the "
            "matrices that it may fuse. Build Muon first, and give it to deepspeed.initialize."
        )


def auto_shard(attributes: Attributes, shape: tuple[int, ...]) -> Shard | None:
    """Reads a parameter of a layer that DeepSpeed's own tensor parallelism has replaced."""
    if not attributes.get("ds_is_replaced_module"):
        return None
    with private.reading(*VERSION):
        group = attributes["gather_params"].__self__.mp_group
    record = attributes.get("ds_autotp_universal_checkpoint_meta", {})
    if grid.size(group) == 1 or record.get("replicated"):
        return Shard()
    blocks = record.get("sub_param_shard_widths") or [record.get("partition_sizes") or ()]
    shard = Shard(group, record.get("partition_dim"), tuple(map(tuple, blocks)))
    if shard.dim is not None and all(blocks) and shard.whole(shape) == record["logical_shape"]:
        ours = sum(block[dist.get_rank(group)] for block in blocks)
        if shape[shard.dim] == ours or shape == shard.whole(shape):
            return shard
    return Shard(group, UNKNOWN)


def slices(known: Sequence[Attributes], held: torch.Tensor) -> list[Slice]:
    """Lists the slices in one of ZeRO's flat tensors, or none if it has other parameters."""
    with private.reading(*VERSION):
        taken = [x for x in known if has_records(x)]  # It leaves out what is not trainable.
        if taken and is_partitioned(taken[0]):
            return _third_stage(taken, held)
        memory = held.untyped_storage().data_ptr()
        fragments = (x["_hp_mapping"].hp_fragment for x in taken if x["_hp_mapping"])
        if not taken or any(x.untyped_storage().data_ptr() != memory for x in fragments):
            return []
        params, group = [*map(_parameter, taken)], taken[0]["_dp_group"]
    # The parameters are views of one buffer, and each rank holds a copy of an equal part of it.
    # Their places in memory are the truth: `_hp_mapping` ignores `round_robin_gradients`.
    first = min(x.storage_offset() for x in params) + dist.get_rank(group) * held.numel()
    found = []
    for attributes, param in zip(taken, params, strict=True):
        at = int(param.storage_offset() - first)
        low, high = (min(max(x, 0), held.numel()) for x in (at, at + param.numel()))
        found.append(Slice(group, low, low - at if high > low else 0, high - low, attributes))
    return found


def check_copy(name: str, source: Source) -> None:
    """Raises if DeepSpeed's copy of a matrix is not where we take it to be."""
    ours: Any = source.slice
    attributes = ours.records
    with private.reading(*VERSION):
        if is_partitioned(attributes):
            real = attributes["ds_tensor"].detach().flatten()[: ours.length]
        else:
            real = _parameter(attributes).detach().flatten()[ours.start :][: ours.length]
    if len(real) < ours.length:  # DeepSpeed has it on NVMe.
        return
    copy = source.entries(source.held.detach()).to(real)
    differs = ~copy.isclose(real, torch.finfo(real.dtype).eps, 0, equal_nan=True)
    # A model may clamp some of its weights, which DeepSpeed's copy does not follow.
    if 2 * differs.sum() > ours.length:
        raise ValueError(
            f"DeepSpeed's flat copy of {name!r} does not have the model's values. If you changed "
            "them after deepspeed.initialize, this step would undo that: change them before, or "
            "use engine.load_checkpoint. Otherwise DeepSpeed lays them out in a way that Muon does "
            "not know: use FSDP2."
        )


def _parameter(attributes: Attributes) -> torch.Tensor:
    return attributes["get_full_hp_param"].__self__


def _third_stage(known: Sequence[Attributes], held: torch.Tensor) -> list[Slice]:
    zero = next((x for x in known if x.get("_z3_optimizer")), known[0])["_z3_optimizer"]
    pairs = zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
    found: list[Slice] = []
    offset = 0
    for param in next((params for flat, params in pairs if flat is held), ()):
        group, size = param.ds_process_group or dist.group.WORLD, param.partition_numel()
        start = min(dist.get_rank(group) * size, param.ds_numel)
        found.append(Slice(group, offset, start, min(size, param.ds_numel - start), vars(param)))
        offset += size
    return found
