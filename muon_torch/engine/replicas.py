"""The check that replicas, which divide their matrices, have the same gradients."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from muon_core.grouping import positions_by
from muon_torch import private
from muon_torch.plan.member import GRAD, Member

_SAMPLE = 256
# Ranks that repeat a backward pass, as under tensor parallelism, may round it differently.
_TOLERANCE = 0.05


def compare(
    members: Sequence[Member], tensors: Sequence[torch.Tensor]
) -> tuple[ValueError | None, bool]:
    """Returns any error, and whether a gradient was not zero and could show one. The host waits."""
    sharing = (x for x in members if x.placement.replica_axes and x.options.share_replicas)
    grads = ((x, x.source.entries(tensors[x.positions[GRAD]])) for x in sharing if x.placement.ours)
    shared = [(member, grad) for member, grad in grads if private.has_values(grad)]
    matrices = [pair for pair in shared if pair[0].is_muon]
    names, is_shown = _differing(matrices)
    if matrices and not is_shown:  # A head of zeros passes no gradient on at first.
        names, is_shown = _differing(shared)
    if not names:
        return None, is_shown or not matrices
    return ValueError(
        f"The replicas of {names[0]!r} have different gradients, so Muon cannot divide the work "
        "among them. Average the gradients over those ranks before the step, as DDP does. If the "
        "ranks are meant to differ, as in local SGD, pass share_replicas=False."
    ), True


def _differing(shared: Sequence[tuple[Member, torch.Tensor]]) -> tuple[list[str], bool]:
    """Takes one small all-reduce for each set of replicas. Also says if any is not zero."""
    names, is_shown = [], False
    places = ((x.placement.peers(x.placement.replica_axes), x.device) for x, _ in shared)
    for (peers, device), same in positions_by(places).items():
        ours = torch.stack([_fingerprint(shared[i][1]) for i in same])
        extremes = torch.stack([ours, -ours]).to(device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=peers.group)
        extremes = extremes.cpu().double()
        spread, size = extremes.sum(0), extremes.abs().amax(0)
        differ = spread[:, 0] > _TOLERANCE * size[:, 0]
        differ |= spread[:, 1:].norm(dim=1) > _TOLERANCE * size[:, 1:].norm(dim=1)
        names += [shared[i][0].name for i, x in zip(same, differ, strict=True) if x]
        is_shown = is_shown or bool(size.any())
    return names, is_shown


def _fingerprint(grad: torch.Tensor) -> torch.Tensor:
    """Returns the mean magnitude, and entries from all over the gradient."""
    flat = grad.flatten()
    sample = flat[:: -(-len(flat) // _SAMPLE) | 1].float()
    size = torch.linalg.vector_norm(flat, 1, dtype=torch.promote_types(flat.dtype, torch.float32))
    both = torch.cat([size.float().reshape(1) / len(flat), sample])
    return nn.functional.pad(both, (0, _SAMPLE - len(sample))).nan_to_num(0, 0, 0)
