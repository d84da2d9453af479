"""Dion2 (arXiv 2512.16928): orthogonalizes only the largest lines of the momentum."""

import torch

from muon_core.arithmetic import dion
from muon_torch.batch import Batch
from muon_torch.ops import ShardOps
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Zeroes the other lines. The exchange then leaves those out."""

    def advance(self, batch: Batch, momentum: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds the gradient to every line, and lets only the chosen ones decay."""
        decay, fraction = batch.options.momentum, batch.options.dion_fraction
        assert fraction is not None
        # A fused multiply-add might round the ends of a shard unlike the rest, and break a tie.
        momentum += batch.grad.mul_(1 - decay)
        mask = dion.chosen(momentum, batch.view, fraction, ShardOps(batch))
        x = momentum.where(mask, 0)
        return momentum.mul_(momentum.new_full((), decay).where(mask, 1)), x
