"""MuonH (arXiv 2606.16899): each matrix keeps the Frobenius norm that it had at its first step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_core.arithmetic import hyperball
from muon_torch import private
from muon_torch.batch import Batch, Update
from muon_torch.plan.member import Member
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Replaces scale and decay by a step along the sphere."""

    def inspect(self, members: Sequence[Member]) -> None:
        """Raises for a matrix of zeros, once it has made all its reduces."""
        names = [member.name for member in members if _has_matrix_of_zeros(member)]
        if names:
            raise hyperball.starts_at_zero(names[0])

    def sums(self, batch: Batch, direction: torch.Tensor, weights: Any) -> list[torch.Tensor]:
        """Returns each neuron's part of the three inner products."""
        pairs = (direction, direction), (direction, weights), (weights, weights)
        return [(a * b).sum(batch.view.inputs, keepdim=True) for a, b in pairs]

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Gives the direction the length of the weights, and the result their first norm."""
        gain = 1.0 if update.neuron_gain is None else update.neuron_gain
        rate = batch.rate
        rate = rate.reshape(()) if isinstance(rate, torch.Tensor) and rate.numel() == 1 else rate
        sphere = hyperball.step(sums, batch.state["radius"], gain, rate, batch.view, torch)
        batch.state["radius"] = sphere.radius
        factor = batch.local(sphere.factor)
        return update._replace(gain=1.0, neuron_gain=sphere.gain, decay=0.0, factor=factor)


def _has_matrix_of_zeros(member: Member) -> bool:
    weights, view = private.local(member.source.held).detach(), member.view
    if not private.has_values(weights):
        return False
    alive = torch.zeros(view.neuron_shape, dtype=torch.int32, device=member.device)
    for box in member.placement.ours:
        rows = tuple(slice(None) if a in view.inputs else at for a, at in enumerate(box.slices))
        ours = member.source.window(box, weights).of(weights).any(view.inputs, keepdim=True)
        alive[rows] += ours.to(member.device)
    if group := member.placement.peers().group:
        dist.all_reduce(alive, group=group)
    return bool((view.matrix_sums(alive, torch) == 0).any())
