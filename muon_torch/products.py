"""The arithmetic of Newton-Schulz in torch operations."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Products:
    """Implements `muon_core.newton_schulz.Products`, with symmetric products in block rows."""

    edges: tuple[int, ...]
    kernel: str | None = None

    def normalize(
        self, x: torch.Tensor, eps: float, add_eps: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Divides by the largest entry first, so that no square overflows or underflows."""
        limits, matrix = torch.finfo(x.dtype), (-2, -1)
        peak = torch.maximum(x.amax(matrix, keepdim=True), -x.amin(matrix, keepdim=True))
        peak = peak.clamp_(limits.tiny**0.8, limits.max**0.8)
        scaled = x / peak
        # On CPU, torch's own norms lose four digits on a large matrix.
        norm, floor = scaled.square_().sum(matrix, keepdim=True).sqrt_(), eps / peak
        norm = (norm + floor if add_eps else torch.maximum(norm, floor)).clamp_(min=limits.tiny)
        return torch.div(x, peak, out=scaled).div_(norm), norm * peak

    def cast(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        """Returns x in the type of that name."""
        return x.to(getattr(torch, dtype))

    def symmetric(
        self, a: torch.Tensor, b: torch.Tensor, c: Any = None, alpha: float = 1.0, beta: float = 0.0
    ) -> torch.Tensor:
        """Returns alpha a b^T + beta c from its lower block triangle."""
        if self.kernel:
            from muon_torch.triton_kernel import symmetric_product

            return symmetric_product(a, b, c, alpha, beta)
        if _is_emulated(a):
            wide = c if c is None else c.float()
            return self.symmetric(a.float(), b.float(), wide, alpha, beta).to(a.dtype)
        out = a.new_empty(len(a), a.shape[1], a.shape[1])
        for start, stop in itertools.pairwise(self.edges):
            row, left, right = out[:, start:stop, :stop], a[:, start:stop], b[:, :stop].mT
            added = row if c is None else c[:, start:stop, :stop]
            torch.baddbmm(added, left, right, alpha=alpha, beta=beta, out=row)
            if a is not b:
                half = row[:, :, start:] * 0.5
                torch.add(half, half.mT, out=row[:, :, start:])
            if start:
                out[:, :start, start:stop] = row[:, :, :start].mT
        return out

    def product(self, q: torch.Tensor, x: torch.Tensor, beta: float = 0.0) -> torch.Tensor:
        """Returns q x + beta x, laid out in memory like x, so that nothing is ever transposed."""
        if _is_emulated(x):
            return self.product(q.float(), x.float(), beta).to(x.dtype)
        if x.stride(-1) != 1 and x.stride(-2) == 1:
            return (torch.baddbmm(x.mT, x.mT, q.mT, beta=beta) if beta else x.mT @ q.mT).mT
        return torch.baddbmm(x, q, x, beta=beta) if beta else q @ x

    def add_identity(self, z: torch.Tensor, a: float) -> torch.Tensor:
        """Returns z + a I."""
        out = z.clone()
        out.diagonal(dim1=-2, dim2=-1).add_(a)
        return out


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keeps autocast, TF32 and half-precision accumulation, set for the model, out of the step."""
    backends: Any = torch.backends
    by_device: dict[str, list[tuple[Any, str, Any]]] = {
        "cpu": [(backends.mkldnn.matmul, "fp32_precision", "ieee")],
        "cuda": [
            (backends.cuda.matmul, "fp32_precision", "ieee"),
            (backends.cuda.matmul, "allow_fp16_accumulation", False),
            (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
            (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
        ],
    }
    with contextlib.ExitStack() as stack:
        for owner, name, value in by_device.get(device.type, []):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _is_emulated(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype.itemsize == 2 and not _cpu_multiplies(x.dtype)


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without hardware for a half type, float32 gives the same products many times faster."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    return (
        ops._is_mkldnn_fp16_supported()
        if dtype == torch.float16
        else ops._is_mkldnn_bf16_supported()
    )
