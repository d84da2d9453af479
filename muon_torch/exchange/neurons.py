"""Completes the state that has one value for each neuron, of which every rank keeps all."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch.batch import copy
from muon_torch.placement.boxes import Window, contiguous
from muon_torch.plan.member import Member
from muon_torch.ranks.ordering import Ordering


def share(members: Sequence[Member], tensors: Sequence[torch.Tensor], ordering: Ordering) -> None:
    """Gives every rank the neuron state of slabs that others hold, such as sharded experts.

    In a slab that it holds a part of, a rank must have either the right values or zeros.
    """
    held = [(member, slot) for member in members for slot in member.starts]
    places = ((x.placement.peers(x.placement.along()), x.dtype, x.home) for x, _ in held)
    for (peers, _, _), same in positions_by(places).items():
        stored = [_neurons(*held[i], tensors) for i in same]
        sizes = [x.numel() for x in stored]
        flat = stored[0].new_zeros(sum(sizes))
        for i, x, ours in zip(same, stored, flat.split(sizes), strict=True):
            member = held[i][0]
            for box in member.placement.ours:
                sides = enumerate(box.slices)
                slabs = tuple(at if a in member.view.batch else slice(None) for a, at in sides)
                ours.view_as(x)[slabs] = x[slabs]
        # The largest byte is the holder's own, and unlike a sum it suits several holders.
        whole = ordering.all_reduce(flat.view(torch.uint8), peers.group, dist.ReduceOp.MAX)
        parts = whole.view(flat.dtype).split(sizes)
        copy([*map(torch.Tensor.view_as, parts, stored)], stored)


def _neurons(member: Member, slot: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    shape = member.view.neuron_shape
    return Window(member.starts[slot], shape, contiguous(shape)).of(tensors[member.positions[slot]])
