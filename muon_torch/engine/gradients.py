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
from muon_torch.engine.reader import ABSENT
from muon_torch.placement import dtensor
from muon_torch.plan.member import GRAD, WEIGHT, Member
from muon_torch.ranks.agreement import Flags, Gradients


def describe(members: Sequence[Member], grads: Sequence[torch.Tensor]) -> Gradients:
    """Returns what the other ranks must know of our gradients, or raises if one is wrong."""
    rows, unsure = [], []
    for member in members:
        source, grad = member.source, grads[member.positions[GRAD]]
        held, form = source.held, 0
        # A slice is no matrix without the others, and replicas would drift apart.
        is_fragile = bool(source.slice or member.placement.replica_axes)
        if grad is ABSENT:
            is_fragile = is_fragile or not held.requires_grad
        else:
            _check(member, grad)
            is_moved = not dtensor.same_sharding(grad, held)
            is_fragile = is_fragile or is_moved  # Moving it takes a collective.
            if is_moved or grad.dtype != held.dtype:
                words = f"{grad.dtype} {getattr(grad, 'placements', ())}"
                form = zlib.crc32(words.encode()) % (2**20 - 1) + 1
        lacks = grad is ABSENT and not (source.slice and not source.slice.length)
        rows.append((grad is not ABSENT, lacks, is_fragile, form, form**2))
        unsure.append(grad is ABSENT and held.requires_grad)
    return Gradients(np.array(rows, dtype=np.int64).reshape(-1, 5), np.array(unsure, dtype=bool))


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


def unready(members: Sequence[Member], grads: Sequence[torch.Tensor]) -> list[Member]:
    """Returns one member for each gradient that a step has to `mend`."""
    found = {}
    for member in members:
        grad = grads[member.positions[GRAD]]
        is_moved = grad is ABSENT or not dtensor.same_sharding(grad, member.source.held)
        if is_moved or not _is_readable(member, private.local(grad)):
            found[member.positions[GRAD]] = member
    return [*found.values()]


def mend(
    members: Sequence[Member], grads: Sequence[torch.Tensor], tensors: list[torch.Tensor]
) -> None:
    """Replaces their gradients among a step's tensors. One that only we lack counts as zeros."""
    for member in members:
        at, weights = member.positions[GRAD], tensors[member.positions[WEIGHT]]
        if grads[at] is ABSENT:
            tensors[at] = torch.zeros_like(weights)
        elif not dtensor.same_sharding(grads[at], member.source.held):
            tensors[at] = dtensor.moved(member.name, grads[at], member.source.held).contiguous()
        if not _is_readable(member, tensors[at]):
            tensors[at] = torch.empty_like(weights, dtype=torch.float32).copy_(tensors[at])


def _is_readable(member: Member, grad: torch.Tensor) -> bool:
    """Triton's kernel cannot read a tensor subclass, nor float64."""
    return member.backend is not TRITON or (type(grad) is torch.Tensor and grad.itemsize <= 4)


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
