"""The plan of the AdamW half, whose parameters need no other rank."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.grouping import positions_by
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


def can_fuse(member: Member, tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether torch's kernel can do all of a parameter's update but for any factors."""
    has_one_type = all(tensors[member.positions[x]].dtype == member.dtype for x in _ARRAYS)
    in_place = has_one_type and not member.options.offload_state
    return in_place and all(hooks.variant.only_rescales for hooks in member.hooks)


def fused(chunks: Sequence[BatchPlan], tensors: Sequence[torch.Tensor]) -> Iterator[Fused]:
    """Gathers the chunks that have one rate and decay, and memory that the kernel can walk."""
    stored = [[chunk.stored(slot, tensors)[0] for slot in _ARRAYS] for chunk in chunks]
    dense = (all(x.of(tensors[at]).is_contiguous() for at, x in found) for found in stored)
    keys = zip((chunk.first.likeness[:3] for chunk in chunks), dense, strict=True)
    for same in positions_by(keys).values():
        places = []
        for chunk, found in ((chunks[i], stored[i]) for i in same):
            is_all = all(tensors[at].numel() == math.prod(chunk.shape) for at, _ in found)
            arrays = ((at, None if is_all else window) for at, window in found)
            places.append((*arrays, (chunk.first.positions[STEP], None)))
        yield Fused(chunks[same[0]], [*zip(*places, strict=True)])
