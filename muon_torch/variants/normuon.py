"""NorMuon's hooks. Its arithmetic is in the core."""

from collections.abc import Sequence
from typing import Any

import torch

from muon_core.arithmetic import normuon
from muon_torch.batch import Batch, Update
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Divides each neuron by the root of its running mean square."""

    def sums(self, batch: Batch, direction: torch.Tensor, weights: Any) -> list[torch.Tensor]:
        """Returns each neuron's sum of squares."""
        return [direction.square().sum(batch.view.inputs, keepdim=True)]

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Moves the mean squares, and gives each neuron its gain."""
        (squares,), view, options = sums, batch.view, batch.options
        old = batch.state["normuon"]
        moved = old.lerp(squares / view.fan_in, 1 - options.normuon_b2)
        new = batch.state["normuon"] = normuon.mean_square(old, moved, squares, options, torch)
        return update.by_neuron(normuon.gain(new, squares, options.normuon_eps, view, torch))
