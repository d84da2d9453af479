"""DTensors, as FSDP2 and torch's tensor and expert parallelism make them."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from muon_torch import private
from muon_torch.placement.boxes import Cut
from muon_torch.placement.source import Source


def source_of(tensor: torch.Tensor) -> Source:
    """Reads a tensor that may be a DTensor, or one that DDP has turned into its local shard."""
    if (spec := private.spec_before_ddp(tensor)) and spec.is_replicated():  # Its state stays plain.
        return Source(tensor, tuple(tensor.shape), replicas=tuple(spec.mesh.get_all_groups()))
    spec = spec or private.spec(tensor)
    cuts = _cuts(spec) if spec else ()
    return Source(tensor, tuple((spec or tensor).shape), spec=spec, mesh_cuts=cuts)


def as_sharded(source: Source) -> torch.Tensor:
    """Returns the held tensor, or the DTensor that it was before DDP. The state is like that."""
    held, spec = source.held, source.spec
    if spec is None or isinstance(held, DTensor):
        return held
    where = {"run_check": False, "shape": spec.shape, "stride": spec.stride}
    return DTensor.from_local(held.detach(), spec.mesh, spec.placements, **where)


def same_sharding(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Says whether two tensors are both plain, or have one mesh and the same placements."""
    if isinstance(a, DTensor) and isinstance(b, DTensor):
        return a.placements == b.placements and a.device_mesh == b.device_mesh
    return not (isinstance(a, DTensor) or isinstance(b, DTensor))


def like(value: torch.Tensor, param: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns a copy of `value`, whole or sharded in any way, that is sharded like `param`."""
    made = torch.empty_like(param, dtype=dtype, requires_grad=False)
    if isinstance(value, DTensor) and not same_sharding(value, param):
        value = value.to(param.device).full_tensor()  # type: ignore[attr-defined]
    if not isinstance(made, DTensor) or isinstance(value, DTensor):
        return made.copy_(value)
    (source := source_of(param)).check(name)
    for box in source.boxes():
        private.local(made).copy_(value[box.slices])
    return made


def moved(name: str, grad: Any, param: Any) -> torch.Tensor:
    """Returns our shard of a gradient that is still partial, or is placed unlike its parameter."""
    mesh, placements = param.device_mesh, param.placements
    dims = [cut.dim for _, cut in source_of(param).cuts]
    if len(set(dims)) == len(dims):
        return grad.redistribute(mesh, placements).to_local()
    # Torch would cut an axis that is sharded twice in its own way, so only let it sum and gather.
    pairs = list(zip(grad.placements, placements, strict=True))
    if any(g != p and not (g.is_partial() and p.is_replicate()) for g, p in pairs):
        return private.local(like(grad.full_tensor(), param, grad.dtype, name))
    shard = grad.to_local()
    for axis, (placement, _) in enumerate(pairs):
        if placement.is_partial():
            shard = private.all_reduce(shard.contiguous(), placement.reduce_op, mesh, axis)
    return shard


def _cuts(spec: Any) -> tuple[tuple[int, Cut], ...] | None:
    """Returns `Source.mesh_cuts`, or None for placements that do not give each rank one box.

    A strided shard says that mesh axes to its right, of `split_factor` ranks in all, cut first.
    Torch's own offset helpers read that differently from `fully_shard` when shards are uneven.
    """
    sizes, here = spec.mesh.shape, spec.mesh.get_coordinate() or [0] * spec.mesh.ndim
    order: list[list[int]] = [[] for _ in spec.shape]
    strided = set()
    for axis, placement in reversed([*enumerate(spec.placements)]):
        if placement.is_replicate() or sizes[axis] == 1:
            continue
        if type(placement) not in (Shard, private.StridedShard):
            return None
        axes, factor = order[placement.dim], getattr(placement, "split_factor", 1)
        before = [math.prod(sizes[a] for a in axes[:n]) for n in range(len(axes) + 1)]
        if factor not in before or (factor > 1 and placement.dim in strided):
            return None
        if factor > 1:
            strided.add(placement.dim)
        axes.insert(before.index(factor), axis)
    return tuple((a, Cut(dim, here[a], sizes[a])) for dim, axes in enumerate(order) for a in axes)
