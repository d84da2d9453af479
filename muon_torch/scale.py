"""The stages after the iteration: NorMuon, and the scale that the shape calls for."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_core.options import Options
from muon_torch.entry import Entry
from muon_torch.exact import EXACT


def by_shape(x: torch.Tensor, scale: float, options: Options) -> torch.Tensor:
    """Multiplies x by `scale`, in place if it can."""
    return EXACT.times(scale, x) if options.reproducible else x.mul_(scale)


def by_neuron(
    x: torch.Tensor, mean_square: torch.Tensor, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    """NorMuon (arXiv 2510.05491): evens out the output neurons, keeping each matrix's norm.

    Returns:
        The direction, and the new running mean square of each neuron.
    """
    squares = x.square().sum(-1, keepdim=True)
    mean_square = mean_square.lerp(squares / x.shape[-1], 1 - options.normuon_b2)
    gain = 1 / (mean_square.sqrt() + options.normuon_eps)
    before, after = squares.sum(-2, keepdim=True), (squares * gain * gain).sum(-2, keepdim=True)
    return x.mul_(gain * (before / after.clamp(min=torch.finfo(x.dtype).tiny)).sqrt()), mean_square


def share_neurons(entries: Sequence[Entry]) -> None:
    """Gives all ranks the mean squares that the owners wrote, in one all-reduce for each mesh."""
    shared = [(e.layout.grid, e.neurons) for e in entries if e.neurons and e.layout.grid]
    for (grid, _), same in positions_by((grid, n.stored.dtype) for grid, n in shared).items():
        stored, written = zip(*(shared[i][1] for i in same), strict=True)
        flat = torch.cat([x.reshape(-1) for x in written])
        dist.all_reduce(flat, group=grid.everyone.group)
        for old, new in zip(stored, flat.split([x.numel() for x in stored]), strict=True):
            old.copy_(new.view_as(old))
