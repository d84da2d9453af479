"""Momentum as 8-bit codes, with a scale for each output neuron of the whole matrix."""

import torch

from muon_core.arithmetic import rounding
from muon_core.arithmetic.ops import powers
from muon_torch.batch import Batch
from muon_torch.ops import ShardOps
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Decodes and encodes the momentum."""

    def load_momentum(self, batch: Batch, momentum: torch.Tensor) -> torch.Tensor:
        """Returns the values of the codes."""
        scales = batch.local(batch.state["momentum_scale"])
        return rounding.from_int8(momentum, scales, ShardOps(batch))

    def store_momentum(self, batch: Batch, momentum: torch.Tensor) -> torch.Tensor:
        """Stores new scales, and returns the codes."""
        ops = ShardOps(batch)
        scales = powers(ops.whole_exponents(momentum, batch.view.inputs), momentum.dtype, ops)
        batch.state["momentum_scale"] = scales
        return rounding.to_int8(momentum, ops.local(scales), ops.dither(), ops)
