"""The reproducible arithmetic of `muon_core.exact`, in torch."""

from typing import Any

import torch

from muon_core import exact
from muon_torch.products import Products


class Exact(exact.Exact):
    """Use the instance `EXACT`."""

    xp = torch
    ramp = staticmethod(Products.ramp)
    best_column = staticmethod(Products.best_column)

    def to_float64(self, x: Any) -> torch.Tensor:
        """Converts a tensor or a Python number."""
        return torch.as_tensor(x, dtype=torch.float64)

    def to_float32(self, x: torch.Tensor) -> torch.Tensor:
        """Rounds to the nearest float32."""
        return x.float()

    def power_below(self, x: torch.Tensor) -> torch.Tensor:
        """Clears the mantissas."""
        return (x.view(torch.int64) & exact.EXPONENT_MASK).view(torch.float64)

    def identity(self, like: torch.Tensor) -> torch.Tensor:
        """Returns the identity matrix that can be added to `like`."""
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


EXACT = Exact()
