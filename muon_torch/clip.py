"""Gradient clipping by the global norm, however the parameters are sharded."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, zeros
from torch.nn import functional

from muon_core.grouping import positions_by
from muon_torch import private
from muon_torch.placement import dtensor, megatron, sources, stand_ins, zero
from muon_torch.ranks import grid

# A float32 norm of a large matrix is off by 1e-4 on CPU and overflows near 1e19, so norms are
# taken in float64. That copies its input, hence at most this many elements at a time.
_CHUNK = 1 << 22

# Ranks exchange one sum for each mesh, in a vector padded to a multiple of this.
_SLOTS = 64


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Scales gradients in place so that their global norm is at most `max_norm`.

    Unlike `torch.nn.utils.clip_grad_norm_`, this takes DTensors of different meshes, the shards of
    Megatron and FSDP1, and plain tensors together. Each element counts once however it is sharded
    or replicated, and a `Partial` gradient counts as its sum. Other plain tensors are taken to be
    replicated. Every rank must call it with the same parameters in the same order, those of
    submeshes that it is not in too: submeshes in the same place of two ranks' lists count as
    replicas. A rank waits for its device only if one of its trainable DTensors has no gradient, or
    with `error_if_nonfinite`.

    Args:
        parameters: A module, or the parameters whose gradients to clip. FSDP1 and Megatron's tensor
            parallelism need the module. A missing `grad` is `main_grad`, or else counts as zeros.
        max_norm: The largest norm to let through. `math.inf` only measures.
        norm_type: The order of the norm: positive, or `math.inf`.
        error_if_nonfinite: Whether to raise, before scaling anything, if the norm is not finite.
        pipeline_group: A group with one rank of each pipeline stage, to include all stages.

    Returns:
        The norm before clipping, as a plain scalar tensor that is the same on every rank.

    Raises:
        ValueError: If an argument is out of range or used up, or a parameter cannot be measured.
        RuntimeError: As torch's own function does, for `error_if_nonfinite`.
    """
    model = parameters if isinstance(parameters, nn.Module) else None
    listed: Any = parameters if model is None else model.parameters()
    params = [listed] if isinstance(listed, Tensor) else list(dict.fromkeys(listed))
    max_norm, norm_type = float(max_norm), float(norm_type)
    _check(params, max_norm, norm_type)
    # Megatron marks the last stage's copy of a tied embedding.
    counted = [x for x in params if pipeline_group is None or not getattr(x, "shared", False)]
    plain = _by_groups(counted, model)
    if not params and isinstance(parameters, Iterator) and pipeline_group is None:
        raise ValueError(
            "parameters is an iterator that yields nothing, so no gradient would be clipped. Call "
            "model.parameters() again for each clip, or keep a list."
        )

    norm = _global_norm(counted, plain, norm_type, pipeline_group)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The global gradient norm is non-finite ({norm.item()}), so it cannot be clipped. "
            "Skip this step, or pass error_if_nonfinite=False."
        )

    if max_norm < math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        grads = [*map(private.local, _present(params))]
        for (device, dtype), same in positions_by((x.device, x.dtype) for x in grads).items():
            wide = torch.promote_types(dtype, torch.float32)
            private.foreach_mul_([grads[i] for i in same], factor.to(device, wide))
    return norm if any(p.dtype == torch.float64 for p in params) else norm.float()


def _check(params: list[Tensor], max_norm: float, norm_type: float) -> None:
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}. Pass a number that is at least 0.")
    if not norm_type > 0:
        raise ValueError(f"norm_type is {norm_type}. Pass a positive number or math.inf.")
    for index, param in enumerate(params):
        if zero.has_records(vars(param)):
            raise ValueError(
                f"Parameter {index} belongs to DeepSpeed ZeRO, which keeps its gradient elsewhere. "
                "Set gradient_clipping in DeepSpeed's configuration."
            )
        if param.grad is not None and (param.grad.is_complex() or param.grad.is_sparse):
            kind = "complex" if param.grad.is_complex() else "sparse"
            raise ValueError(
                f"Parameter {index} has a {kind} gradient. Clip only real, dense gradients."
            )


def _by_groups(params: list[Tensor], model: nn.Module | None) -> dict[Any, list[Tensor]]:
    """Sorts the plain tensors by the process groups that hold their other parts."""
    whole = nn.Module() if model is None else stand_ins.unflattened(model)
    shards = megatron.shards(whole)
    flat = {x.source.held: x.source for x in whole.parameters() if isinstance(x, stand_ins.StandIn)}
    is_flat_and_cut = bool(flat) and any(x.dim is not None for x in shards.values())
    found: dict[Any, list[Tensor]] = {}
    for index, param in enumerate(params):
        is_unread = model is None and megatron.is_marked(param)
        is_unread = is_unread and grid.size(megatron.tensor_group(vars(param))) > 1
        if is_unread or (private.is_flat(param) and param not in flat):
            raise ValueError(
                f"Parameter {index} is a shard of FSDP1 or Megatron, and only its module knows the "
                "other ranks. Pass the module itself, as it is wrapped. FSDP2 needs none."
            )
        shard = shards.get(param) or sources.marked(vars(param), param.shape)
        groups = [shard.group] if shard and shard.dim is not None else []
        if private.is_local_expert(vars(param)):
            groups.append(megatron.expert_group())
        is_mixed = isinstance(param, DTensor) and any(grid.size(x) > 1 for x in groups)
        if param.requires_grad and (is_mixed or is_flat_and_cut or None in groups):
            raise ValueError(
                f"Parameter {index} is a tensor- or expert-parallel shard whose other parts Muon "
                "cannot find. Use the clipping of the library that has cut it."
            )
        if not isinstance(param, DTensor):
            spec = private.spec_before_ddp(param)
            cut = (a for a, x in enumerate(spec.placements if spec else ()) if not x.is_replicate())
            groups += [spec.mesh.get_group(axis) for axis in cut]
            groups += flat[param].cutting if param in flat else ()
            found.setdefault(tuple(x for x in groups if grid.size(x) > 1), []).append(param)
    return found


def _present(params: Iterable[Tensor]) -> list[Tensor]:
    """Lists the gradients that there are."""
    return [grad for grad in map(megatron.gradient, params) if grad is not None]


def _global_norm(
    params: list[Tensor],
    plain: dict[Any, list[Tensor]],
    order: float,
    pipeline_group: dist.ProcessGroup | None,
) -> Tensor:
    device = _collective_device(params, pipeline_group)
    by_mesh: dict[DeviceMesh, list[DTensor]] = {}
    for param in params:
        if isinstance(param, DTensor):
            by_mesh.setdefault(param.device_mesh, []).append(param)

    parts = [_power_sum((), order, device)]
    for groups, alike in plain.items():
        parts.append(_power_sum(_present(alike), order, device))
        _all_reduce(parts[-1], groups, maximum=order == math.inf)
    # One slot for the plain tensors, then one for each mesh, the largest first.
    meshes = sorted(by_mesh, key=lambda mesh: -mesh.size())
    sums = (torch.max if order == math.inf else torch.sum)(torch.stack(parts)).reshape(1)
    sums = functional.pad(sums, (0, len(meshes) // _SLOTS * _SLOTS + _SLOTS - 1))
    for slot, mesh in reversed([*enumerate(meshes, start=1)]):
        if mesh.get_coordinate() is not None:
            own = _power_sum(_own_shards(mesh, by_mesh[mesh], device), order, device)
            _all_reduce(own, _axis_groups(mesh), maximum=order == math.inf)
            sums[slot] = own
            # Ranks learn the sums of submeshes that they are not in. As integers, NaN is largest.
            _all_reduce(sums.abs_().view(torch.int64), _axis_groups(mesh), maximum=True)
    total = sums.max() if order == math.inf else sums.sum()
    if pipeline_group is not None:
        _all_reduce(total, [pipeline_group], maximum=order == math.inf)
    return total if order == math.inf else total ** (1 / order)


def _power_sum(tensors: Iterable[Tensor], order: float, device: torch.device) -> Tensor:
    """Returns the sum of |x| ** order over all elements, or the largest |x| for the inf norm."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    norms = [torch.zeros((), dtype=dtype, device=device)]
    for tensor in tensors:
        if tensor.numel():
            for chunk in tensor.reshape(-1).split(_CHUNK):
                norms.append(torch.linalg.vector_norm(chunk, order, dtype=dtype).to(device))
    if order == math.inf:  # A maximum over ranks may drop a NaN, but never an infinity.
        return torch.stack(norms).max().nan_to_num(nan=math.inf, posinf=math.inf)
    return torch.stack(norms).pow(order).sum()


def _own_shards(mesh: DeviceMesh, params: list[DTensor], device: torch.device) -> Iterator[Tensor]:
    """Yields the reduced gradient shards that this rank is the first to hold."""
    coordinate = mesh.get_coordinate() or ()
    for grad in _gradients(mesh, params, device):
        reduced = [Replicate() if p.is_partial() else p for p in grad.placements]
        if reduced != list(grad.placements):
            grad = grad.redistribute(placements=reduced)
        if not any(p.is_replicate() and i for p, i in zip(reduced, coordinate, strict=True)):
            yield grad.to_local()


def _gradients(mesh: DeviceMesh, params: list[DTensor], device: torch.device) -> Iterator[DTensor]:
    """Yields the gradients, with zeros for a missing one that other ranks are about to sum."""
    placed = (getattr(param.grad, "placements", [Replicate()] * mesh.ndim) for param in params)
    rows = [[x.is_partial() for x in placements] for placements in placed]
    partial_axes = torch.tensor(rows, dtype=torch.int32).to(device, non_blocking=True)
    _all_reduce(partial_axes, _axis_groups(mesh), maximum=True)

    # Reading the answer waits for the device, so only a rank that lacks a gradient does.
    lacking = [param.grad is None and param.requires_grad for param in params]
    answers = partial_axes.tolist() if any(lacking) else []
    for index, param in enumerate(params):
        if isinstance(param.grad, DTensor):
            yield param.grad
        elif lacking[index] and any(answers[index]):
            pairs = zip(answers[index], param.placements, strict=True)
            placements = [Partial() if partial else p for partial, p in pairs]
            yield zeros(param.shape, dtype=param.dtype, device_mesh=mesh, placements=placements)


def _all_reduce(value: Tensor, groups: list[dist.ProcessGroup], *, maximum: bool) -> None:
    for group in groups:
        dist.all_reduce(value, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group)


def _axis_groups(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    return [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]


def _collective_device(params: list[Tensor], group: dist.ProcessGroup | None) -> torch.device:
    if params:  # An offloaded DTensor is not on its mesh's device.
        first = next((x for x in params if isinstance(x, DTensor)), params[0])
        return dtensor.source_of(first).device
    if group is not None and "gloo" not in dist.get_backend(group):
        return torch.accelerator.current_accelerator() or torch.device("cpu")
    return torch.device("cpu")
