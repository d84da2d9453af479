"""The plan of the AdamW half, whose parameters need no other rank."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.backends import TRITON
from muon_core.grouping import positions_by
from muon_torch import devices
from muon_torch.placement.boxes import Box, Window
from muon_torch.plan.batches import BatchPlan, Kind, Run
from muon_torch.plan.member import GRAD, STEP, WEIGHT, Member
from muon_torch.plan.tiling import Tiling
from muon_torch.ranks.grid import ALONE

CHUNK = 2**24  # Entries: few launches, and copies of half a GB at most.

_ARRAYS = WEIGHT, GRAD, "adam_mu", "adam_nu"


class Fused(NamedTuple):
    """Chunks that one call of torch's kernel updates."""

    first: BatchPlan  # One of them, whose options hold for all.
    # Where their `_ARRAYS` and counters are, as in `BatchPlan.stored`. None is the whole tensor.
    places: list[tuple[tuple[int, Window | None], ...]]


def of(member: Member) -> Iterator[BatchPlan]:
    """Cuts our boxes of a parameter into runs of rows, which bounds the copies of a stage."""
    for box in member.placement.ours:
        parts: list[Any] = [box]
        if (size := math.prod(box.shape)) > CHUNK:
            top, height = box.start[0], max(1, CHUNK * box.shape[0] // size)
            tops = range(top, top + box.shape[0], height)
            parts = [box.within({0: (at, at + height)}) for at in tops]
        for part in parts:
            tiling = Tiling(member.view, ALONE, ((0, (Box(part.start, part.shape, ()),)),))
            yield BatchPlan(Kind(tiling, member.likeness, member), [Run(member)])


def by_kernel(
    members: Sequence[Member], tensors: Sequence[torch.Tensor]
) -> tuple[list[BatchPlan], list[BatchPlan], list[BatchPlan]]:
    """Returns the chunks for torch's fused kernel, for Triton's, and for plain operations."""
    fused, launched, plain = [], [], []
    for member in members:
        may_launch = member.iteration.backend is TRITON and has_kernel(member)
        # With `adam_eps_root`, torch's kernel gives way to its slower operations.
        is_fused = _can_fuse(member, tensors) and not (may_launch and member.options.adam_eps_root)
        for chunk in of(member):
            if is_fused:
                fused.append(chunk)
            elif may_launch and _can_launch(chunk, tensors):
                launched.append(chunk)
            else:
                plain.append(chunk)
    return fused, launched, plain


def has_kernel(member: Member) -> bool:
    """Says whether Triton's kernel covers a parameter of AdamW that torch's does not."""
    options, hooks = member.options, {hooks.variant.name for hooks in member.hooks}
    dtypes = {member.route.param.dtype, options.adam_dtype or "float32"}
    return (
        member.is_plain_tensor
        and not member.has_layers
        and member.home.type in ("meta", "cpu" if devices.interprets_triton() else "cuda")
        and not (options.offload_state or options.reproducible or "float64" in dtypes)
        and hooks <= {"cautious", "stochastic"}
        and bool(hooks or dtypes != {"float32"} or options.adam_eps_root)
    )


def launched(
    chunks: Sequence[BatchPlan], tensors: Sequence[torch.Tensor]
) -> Iterator[list[BatchPlan]]:
    """Gathers the chunks that have one rate, one decay and the same types."""
    keys = ((x.first.likeness, tensors[x.first.positions[GRAD]].dtype) for x in chunks)
    for same in positions_by(keys).values():
        yield [chunks[i] for i in same]


def index_runs(chunk: BatchPlan) -> list[tuple[int, int]]:
    """Returns the lengths and strides of a chunk's flat indices, innermost first and merged."""
    _, shape, strides = chunk.indices[0]
    axes = [(1, 1)]
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if stride == math.prod(axes[-1]):
            axes[-1] = length * axes[-1][0], axes[-1][1]
        elif length > 1:
            axes.append((length, stride))
    return axes


def fused(chunks: Sequence[BatchPlan], tensors: Sequence[torch.Tensor]) -> Iterator[Fused]:
    """Gathers the chunks that have one rate and decay, and memory that the kernel can walk."""
    stored = [[chunk.stored(slot, tensors)[0] for slot in _ARRAYS] for chunk in chunks]
    dense = (_is_dense(chunk, tensors) for chunk in chunks)
    keys = zip((chunk.first.likeness[:3] for chunk in chunks), dense, strict=True)
    for same in positions_by(keys).values():
        places = []
        for chunk, found in ((chunks[i], stored[i]) for i in same):
            is_all = all(tensors[at].numel() == math.prod(chunk.shape) for at, _ in found)
            arrays = ((at, None if is_all else window) for at, window in found)
            places.append((*arrays, (chunk.first.positions[STEP], None)))
        yield Fused(chunks[same[0]], [*zip(*places, strict=True)])


def _can_fuse(member: Member, tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether torch's kernel can do all of a parameter's update but for any factors."""
    has_one_type = all(tensors[member.positions[x]].dtype == member.dtype for x in _ARRAYS)
    in_place = has_one_type and not (member.options.offload_state or member.has_layers)
    return in_place and all(hooks.variant.only_rescales for hooks in member.hooks)


def _can_launch(chunk: BatchPlan, tensors: Sequence[torch.Tensor]) -> bool:
    grad = tensors[chunk.first.positions[GRAD]]
    is_readable = type(grad) is torch.Tensor and grad.itemsize <= 4
    is_simple = len(index_runs(chunk)) <= 2 and math.prod(chunk.shape) < 2**30
    return is_readable and is_simple and _is_dense(chunk, tensors)


def _is_dense(chunk: BatchPlan, tensors: Sequence[torch.Tensor]) -> bool:
    slots = (slot for slot in (*_ARRAYS, "master") if slot in chunk.first.positions)
    places = (chunk.stored(slot, tensors)[0] for slot in slots)
    return all(window.of(tensors[at]).is_contiguous() for at, window in places)
