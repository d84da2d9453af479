"""Stochastic rounding: a half-precision weight now and then takes a step that is too small."""

from collections.abc import Sequence

import torch

from muon_torch.batch import Batch, Update
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Has the last stage round at random."""

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Asks for it."""
        return update._replace(at_random=True)
