"""NorMuon (arXiv 2510.05491): evens out the output neurons, keeping each matrix's norm."""

from collections.abc import Sequence
from typing import Any

import torch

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
        mean_square = old.lerp(squares / view.fan_in, 1 - options.normuon_b2)
        if options.dion_fraction:  # Dion3: a neuron that was not chosen keeps its mean square.
            mean_square = old.where(squares == 0, mean_square)
        batch.state["normuon"] = mean_square
        gain = 1 / (mean_square.sqrt() + options.normuon_eps)
        before, after = (view.matrix_sums(x, torch) for x in (squares, squares * gain * gain))
        gain *= (before / after.clamp(min=torch.finfo(gain.dtype).tiny)).sqrt()
        return update.by_neuron(gain)
