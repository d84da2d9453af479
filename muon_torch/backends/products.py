"""The arithmetic of Newton-Schulz in torch operations."""

import dataclasses
import functools
from typing import Any

import torch

from muon_torch import private
from muon_torch.backends.blocks import Blocks

_RUN = 512


@dataclasses.dataclass(frozen=True)
class Products:
    """Implements `muon_core.newton_schulz.products.Products`, with symmetric ones in blocks."""

    blocks: Blocks

    def normalize(
        self, x: torch.Tensor, eps: float, add_eps: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Works in place. Divides by the peak first where squares could overflow or underflow."""
        limits = torch.finfo(x.dtype)
        if can_look := x.is_cpu and type(x) is torch.Tensor:  # Not at a GPU's or a fake's values.
            norm = _frobenius(x)
            # Within these bounds, where NaN is not, no square overflowed or was lost that matters.
            safe = norm.clamp(limits.tiny**0.3, limits.max) == norm
        peak: Any = 1.0
        if not (can_look and safe.all()):
            peak = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True))
            # The bounds keep the reciprocal a normal number.
            peak = peak.clamp_(limits.tiny**0.8, limits.max**0.8)
            if can_look:
                peak.masked_fill_(safe, 1.0)
            norm = _frobenius(x.mul_(1 / peak))
        norm = norm + eps / peak if add_eps else norm.clamp(min=eps / peak)
        return x.mul_(norm.clamp_(min=limits.tiny).reciprocal()), norm * peak

    def cast(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        """Returns x in the type of that name."""
        return x.to(getattr(torch, dtype))

    def gram(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x x^T."""
        return self.blocks.gram(_operand(x)).to(x.dtype)

    def symmetric(
        self, a: torch.Tensor, b: torch.Tensor, alpha: float, beta: float, exactly: bool = False
    ) -> torch.Tensor:
        """Returns alpha a b + beta a. Unless a is b, it may overwrite a."""
        return self.blocks.symmetric(_operand(a), _operand(b), alpha, beta, exactly).to(a.dtype)

    def product(self, q: torch.Tensor, x: torch.Tensor, beta: float = 0.0) -> torch.Tensor:
        """Returns q x + beta x, laid out in memory like x, so that nothing is ever transposed."""
        if _is_emulated(x):
            return self.product(q.float(), x.float(), beta).to(x.dtype)
        if by_columns(x) and q.shape[1] > 1:  # A single row is fast only on the left.
            return _multiply_add(x.mT, q.mT, beta, x.mT).mT
        return _multiply_add(q, x, beta, x)

    def add_identity(self, z: torch.Tensor, a: float) -> torch.Tensor:
        """Returns z + a I."""
        out = self.blocks.copy(_operand(z))
        out.diagonal(dim1=-2, dim2=-1).add_(a)
        return out.to(z.dtype)

    def add_outer(self, x: torch.Tensor, column: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        """Adds column * row to x, in place."""
        return x.addcmul_(column, row)

    @staticmethod
    def ramp(like: torch.Tensor) -> torch.Tensor:
        """Returns the row 1, 2, ..., n, once for each (n, m) matrix of `like`."""
        count, n, _ = like.shape
        return torch.arange(1, n + 1, dtype=like.dtype, device=like.device).expand(count, 1, n)

    @staticmethod
    def best_column(x: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Returns, as a row, the first column of x that has the highest score."""
        return x.gather(2, scores.argmax(2, keepdim=True).expand(-1, x.shape[1], 1)).mT


def by_columns(x: torch.Tensor) -> bool:
    """Says whether the last two axes lie transposed in memory."""
    return x.stride(-1) != 1 and x.stride(-2) == 1


def concatenate(batches: list[torch.Tensor]) -> torch.Tensor:
    """Copies only when it must, and keeps the layout in memory."""
    if len(batches) == 1:
        return batches[0]
    if by_columns(batches[0]):
        return torch.cat([x.mT for x in batches]).mT
    return torch.cat(batches)


def _multiply_add(a: torch.Tensor, b: torch.Tensor, beta: float, c: torch.Tensor) -> torch.Tensor:
    return torch.baddbmm(c, a, b, beta=beta) if beta else torch.bmm(a, b)


def _frobenius(x: torch.Tensor) -> torch.Tensor:
    """Sums in short runs, since on a CPU torch's own norm loses four digits on a large matrix."""
    flat = (x.mT if by_columns(x) else x).flatten(1)
    whole, rest = divmod(flat.shape[1], _RUN)
    runs = flat[:, : whole * _RUN].unflatten(1, (whole, _RUN))
    total = torch.linalg.vector_norm(runs, dim=2).square_().sum(1)
    if rest:
        total += flat[:, -rest:].square().sum(1)
    return total.sqrt_().view(-1, 1, 1)


def _operand(x: torch.Tensor) -> torch.Tensor:
    return x.float() if _is_emulated(x) else x


def _is_emulated(x: torch.Tensor) -> bool:
    """Without hardware for a half type, float32 gives the same products many times faster."""
    return x.is_cpu and x.dtype.itemsize == 2 and not _cpu_multiplies(x.dtype)


_cpu_multiplies = functools.cache(private.cpu_multiplies)
