"""Completes the state that has one value for each neuron, of which every rank keeps all."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch.placement.boxes import Window, contiguous
from muon_torch.plan.member import STEP, Member
from muon_torch.ranks.ordering import Ordering


def share(members: Sequence[Member], tensors: Sequence[torch.Tensor], ordering: Ordering) -> None:
    """Gives every rank the neuron state of slabs that others hold, such as sharded experts.

    In a slab that it holds a part of, a rank must have either the right values or zeros. An empty
    flat slice also gets its step counter in this way.
    """
    held = [(x, slot) for x in members for slot in x.starts]
    held += [(x, STEP) for x in members if x.source.slice]
    stored = [_array(*pair, tensors) for pair in held]
    groups = (member.placement.peers(member.placement.along()).group for member, _ in held)
    places = ((group, x.dtype, x.device) for group, x in zip(groups, stored, strict=True))
    for (group, _, _), same in positions_by(places).items():
        flat = stored[same[0]].new_zeros(sum(sizes := [stored[i].numel() for i in same]))
        for i, ours in zip(same, flat.split(sizes), strict=True):
            member, slot = held[i]
            batch = () if slot == STEP else member.view.batch
            for box in member.placement.ours:
                slabs = [x if a in batch else slice(None) for a, x in enumerate(box.slices)]
                where = tuple(slabs[: stored[i].ndim])
                ours.view_as(stored[i])[where] = stored[i][where]
        # The largest byte is the holder's own, and unlike a sum it suits several holders.
        whole = ordering.all_reduce(flat.view(torch.uint8), group, dist.ReduceOp.MAX)
        for i, x in zip(same, whole.view(flat.dtype).split(sizes), strict=True):
            stored[i].copy_(x.view_as(stored[i]))


def _array(member: Member, slot: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    shape = () if slot == STEP else member.view.neuron_shape
    window = Window(member.starts.get(slot, 0), shape, contiguous(shape))
    return window.of(tensors[member.positions[slot]])
