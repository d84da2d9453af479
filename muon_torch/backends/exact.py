"""The exact back end, for `reproducible=True`: `muon_core.newton_schulz.exact` in torch."""

from typing import Any

import torch

from muon_core.newton_schulz import exact, products
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.plain import Plain
from muon_torch.backends.products import Products
from muon_torch.batch import Batch, Update


class Exact(Plain):
    """The plain stages, with each operation replaced by one that every framework rounds alike."""

    def check(self, device: torch.device, ns_dtype: str) -> None:
        """Raises on a device without float64."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(exact.no_float64(device.type))

    def products(self, blocks: Blocks) -> products.Products:
        """Returns the exact products."""
        return _ARITHMETIC

    def apply(self, batch: Batch, update: Update) -> None:
        """Changes the weights, rounding wherever the JAX twin does."""
        ops, mask = _ARITHMETIC, update.decay_mask
        numbers = (_by_piece(batch, x) for x in (update.gain, update.decay, batch.rate))
        pieces = zip(batch.weights(), update.direction.views(), *numbers, strict=True)
        for w, x, gain, decay, rate in pieces:
            x = ops.times(gain, x)
            if isinstance(decay, torch.Tensor) or decay:
                x = ops.combine(1.0, x, decay, w.where(mask(x, w), 0) if mask else w)
            w.copy_(ops.flush(ops.flush(w) + ops.times(-rate, x)))

    def _moves_in_place(self, tensors: list[torch.Tensor], dtype: torch.dtype) -> bool:
        return False

    def _average(self, old: torch.Tensor, new: torch.Tensor, decay: float) -> torch.Tensor:
        return _ARITHMETIC.average(old, new, decay)


def _by_piece(batch: Batch, x: Any) -> list[Any]:
    varies = isinstance(x, torch.Tensor) and x.numel() > 1
    return batch.divide(x).views() if varies else [x] * len(batch.plan.corners)


class _Arithmetic(exact.Exact):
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


_ARITHMETIC = _Arithmetic()
