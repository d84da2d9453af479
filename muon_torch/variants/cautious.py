"""Cautious weight decay (arXiv 2510.12402): decay never opposes the direction."""

from collections.abc import Sequence

import torch

from muon_torch.batch import Batch, Update
from muon_torch.plan.member import Member
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Masks the decay."""

    def applies_to(self, member: Member) -> bool:
        """Leaves out what does not decay, so that AdamW can use its fused kernel there."""
        route = member.route
        return route.decay and member.options.weight_decay > 0 and route.decay_scale != 0

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Lets a weight decay only where the direction has its sign."""
        return update._replace(decay_mask=agrees)


def agrees(direction: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Says where decay does not oppose the direction. The Triton back end has this built in."""
    return direction.sign() * weights.sign() >= 0
