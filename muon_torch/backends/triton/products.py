"""The products of Newton-Schulz, with `muon_kernels.symmetric` for all but Q X."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muon_kernels import symmetric
from muon_torch.backends.products import Products
from muon_torch.backends.triton import launch


class _Shifted(NamedTuple):
    """z + shift I, which the next product adds up, so that it needs no pass of its own."""

    z: Tensor
    shift: float


class KernelProducts(Products):
    """Leaves float64 and tensor subclasses, which the kernel cannot read, to the plain products."""

    def gram(self, x: Tensor) -> Tensor:
        """Returns x x^T."""
        return symmetric_product(x, x) if _can_read(x) else super().gram(x)

    def symmetric(
        self, a: Any, b: Tensor, alpha: float, beta: float, exactly: bool = False
    ) -> Tensor:
        """Returns alpha a b + beta a, always symmetric to the last bit."""
        if type(a) is _Shifted:
            return symmetric_product(a.z, b, a.z, alpha, beta, alpha * a.shift, beta * a.shift)
        if _can_read(a):
            return symmetric_product(a, b, a, alpha, beta)
        return super().symmetric(a, b, alpha, beta, exactly)

    def add_identity(self, z: Tensor, a: float) -> Any:
        """Returns z + a I, for `symmetric` alone."""
        return _Shifted(z, a) if _can_read(z) else super().add_identity(z, a)

    def product(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        """Returns q x + beta x, and may overwrite q."""
        if beta and q.dtype == torch.float16:  # That spares a copy of x. bfloat16 lacks the digits.
            q.diagonal(dim1=-2, dim2=-1).add_(beta)
            beta = 0.0
        return super().product(q, x, beta)


class NormalizedProducts(KernelProducts):
    """For matrices that `muon_kernels.stages` has normalized."""

    def normalize(self, x: Tensor, eps: float, add_eps: bool) -> Any:
        """Returns x as it is. Only a preconditioner would need the divisor."""
        return x, None


def _can_read(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in launch.TYPES


def symmetric_product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    gamma: float | None = None,
    delta: float | None = None,
) -> Tensor:
    """Returns `alpha a b^T + beta c + gamma b + delta I`, which the caller knows to be symmetric.

    The lower triangle is accumulated in float32, without TF32, rounded once and mirrored, so the
    result is symmetric to the bit. The batches may have any strides. A zero `beta` ignores `c`.
    """
    c = c if beta else None
    batch, size, inner = a.shape
    out = torch.empty(batch, size, size, dtype=a.dtype, device=a.device)
    tiles, options = _tiling(size, a.itemsize)
    strides = a.stride(), b.stride(), (0, 0, 0) if c is None else c.stride()
    numbers = size, inner, alpha, beta, gamma, delta
    launch.launch(symmetric.kernel, batch * tiles, a, b, c, out, *strides, *numbers, **options)
    return out


@functools.cache
def _tiling(size: int, itemsize: int) -> tuple[int, dict[str, Any]]:
    tiling = symmetric.choose_tiling(size, itemsize)
    return symmetric.tile_count(size, tiling), tiling._asdict() | {"dense": 0, "by_columns": False}
