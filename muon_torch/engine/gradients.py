"""Checks the gradients, and makes those that are not ready to use."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from muon_core.backends import TRITON
from muon_core.errors import check_array
from muon_core.options import dtype_name
from muon_torch import private
from muon_torch.engine.reader import ABSENT, gradient
from muon_torch.placement import dtensor
from muon_torch.plan.member import GRAD, WEIGHT, Member
from muon_torch.ranks.agreement import Flags, Gradients


def describe(members: Sequence[Member]) -> Gradients:
    """Returns what the other ranks must know of our gradients, or raises if one is wrong."""
    rows = []
    for member in members:
        source, grad = member.source, gradient(member.source.held)
        held, form = source.held, 0
        # A slice is no matrix without the others, and replicas would drift apart.
        is_fragile = bool(source.slice or member.placement.replica_axes)
        if not (has := grad is not ABSENT):
            is_fragile = is_fragile or not held.requires_grad
        else:
            _check(member, grad)
            is_moved = not dtensor.same_sharding(grad, held)
            is_fragile = is_fragile or is_moved  # Moving it takes a collective.
            if is_moved or grad.dtype != held.dtype:
                words = f"{grad.dtype} {getattr(grad, 'placements', ())}"
                form = zlib.crc32(words.encode()) % (2**20 - 1) + 1
        lacks = not (has or (source.slice and not source.slice.length))
        rows.append((has, lacks, is_fragile, form, held.requires_grad and not has))
    return Gradients(*np.array(rows, dtype=np.int64).reshape(-1, 5).T)


def stepping(members: Sequence[Member], flags: Flags) -> list[int]:
    """Returns the members that have a gradient on some rank, or raises if they cannot step."""
    if not flags.failed:
        return np.flatnonzero(flags.having).tolist()
    names = ", ".join(repr(members[i].name) for i in flags.unreduced or flags.unlike)
    if any(members[i].placement.slice_axis is not None for i in flags.unreduced):
        raise ValueError(
            f"{names} has a gradient for only some of its slices, so its matrices are not whole. "
            "Keep the gradient on all ranks, or set it to None on all of them."
        )
    if flags.unreduced:
        raise ValueError(
            f"{names} has no gradient on some of its ranks, so the gradient was not reduced over "
            "them and replicas would drift apart. Reduce it (DDP does with "
            "find_unused_parameters=True), or set it to None on all ranks."
        )
    if flags.unlike:
        raise ValueError(
            f"The gradient of {names} does not have the same dtype and placements on all of its "
            "ranks. Convert or redistribute it on all of them, or on none."
        )
    raise ValueError(
        "On another mesh, a parameter has no gradient on some of its ranks, or its gradients "
        "differ in dtype or placements. The error on those ranks names it."
    )


def mend(members: Sequence[Member], tensors: list[torch.Tensor]) -> list[Member]:
    """Replaces the gradients that a step cannot use as they are, and returns whose those were.

    One that only this rank lacks counts as zeros.
    """
    mended = []
    for member in members:
        at, held = member.positions[GRAD], member.source.held
        before, weights = tensors[at], tensors[member.positions[WEIGHT]]
        if (grad := gradient(held)) is ABSENT and not member.placement.ours:
            continue
        if grad is ABSENT:
            tensors[at] = torch.zeros_like(weights)
        elif not dtensor.same_sharding(grad, held):
            tensors[at] = dtensor.moved(member.name, grad, held).contiguous()
        # Triton's kernel cannot read a tensor subclass, nor float64.
        is_odd = type(tensors[at]) is not torch.Tensor or tensors[at].itemsize > 4
        if is_odd and member.backend is TRITON:
            tensors[at] = torch.empty_like(weights, dtype=torch.float32).copy_(tensors[at])
        if tensors[at] is not before or not dtensor.same_sharding(grad, held):
            mended.append(member)
    return mended


def _check(member: Member, grad: torch.Tensor) -> None:
    what, held = f"The gradient of {member.name!r}", member.source.held
    check_array(what, dtype_name(grad.dtype), grad.layout != torch.strided)
    if getattr(grad, "device_mesh", None) != getattr(held, "device_mesh", None):
        raise ValueError(
            f"{what} is not on its parameter's mesh. Make both DTensors on one mesh, or both plain "
            "tensors."
        )
    ours, weights = private.local(grad), private.local(held)
    if ours.device != weights.device:
        raise ValueError(f"{what} is on {ours.device}, not on {weights.device}. Move it back.")
    is_alike = ours.shape == weights.shape or 0 == ours.numel() == weights.numel()
    if is_alike or (isinstance(grad, DTensor) and not dtensor.same_sharding(grad, held)):
        return
    if member.source.slice:
        raise ValueError(
            f"{what} has not been reduced to this rank's slice. Run the last backward pass of a "
            "step outside no_sync."
        )
    raise ValueError(
        f"{what} has a shard of shape {tuple(ours.shape)}, and the parameter one of "
        f"{tuple(weights.shape)}. Shard both alike."
    )
