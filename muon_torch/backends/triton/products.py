"""The products of Newton-Schulz, with `muon_kernels.symmetric` for all but Q X."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from muon_core import tuning
from muon_core.newton_schulz.iteration import together
from muon_core.newton_schulz.plan import NSPlan, ns_plan, shared_launches
from muon_core.newton_schulz.products import Shifted, unshifted
from muon_core.options import Iteration, dtype_name
from muon_torch import devices
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.products import Products, concatenate
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.symmetric import GRAM, prepared, symmetric_product


class KernelProducts(Products):
    """Leaves float64 and tensor subclasses, which the kernel cannot read, to the plain products."""

    def gram(self, x: Tensor) -> Tensor:
        """Returns x x^T."""
        return symmetric_product(x, x) if _can_read(x) else super().gram(x)

    def symmetric(
        self, a: Any, b: Tensor, alpha: float, beta: float, exactly: bool = False
    ) -> Tensor:
        """Returns alpha a b + beta a, always symmetric to the last bit."""
        if not _can_read(b):
            return super().symmetric(a, b, alpha, beta, exactly)
        a, factors = unshifted(a, alpha, beta)
        return symmetric_product(a, b, factors)

    def add_identity(self, z: Tensor, a: float) -> Any:
        """Returns z + a I, for `symmetric` alone."""
        return Shifted(z, a) if _can_read(z) else super().add_identity(z, a)

    def product(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        """Returns q x + beta x, and may overwrite q."""
        if beta and q.dtype == torch.float16:  # That spares a copy of x. bfloat16 lacks the digits.
            q.diagonal(dim1=-2, dim2=-1).add_(beta)
            beta = 0.0
        return super().product(q, x, beta)


@dataclasses.dataclass(frozen=True)
class _SharedProducts(KernelProducts):
    """Makes every n x n matrix itself, so it need not look at how they lie in memory."""

    tried: tuning.Tiles | None
    card: str

    def grams(self, xs: Sequence[Tensor]) -> Tensor:
        counts, side = [x.shape[0] for x in xs], xs[0].shape[1]
        out = xs[0].new_empty(sum(counts), side, side)
        for x, part in zip(xs, out.split_with_sizes(counts), strict=True):
            symmetric_product(x, x, GRAM, self.tried, part)
        return out

    def symmetric(
        self, a: Any, b: Tensor, alpha: float, beta: float, exactly: bool = False
    ) -> Tensor:
        a, factors = unshifted(a, alpha, beta)
        out = torch.empty(*b.shape, dtype=b.dtype, device=b.device)
        return prepared(self.card, b.itemsize, b.shape, factors, self.tried).run(a, b, out)


def iterate(batches: Sequence[Tensor], iteration: Iteration) -> list[Tensor]:
    """Orthogonalizes normalized batches of any shapes, which have the type of the products."""
    where = iteration, devices.platform(batches[0].device), dtype_name(batches[0].dtype)
    chunks: list[tuple[int, Tensor, NSPlan]] = []
    for i, x in enumerate(batches):
        count, rows, columns = x.shape
        plan, wide = ns_plan(rows, columns, *where), x.mT if rows > columns else x
        chunks += [(i, y, plan) for y in (wide.split(plan.chunk) if count > plan.chunk else [wide])]
    ops = _SharedProducts(Blocks(), iteration.tried, devices.architecture(batches[0].device))
    done: dict[int, Tensor] = {}
    for same in shared_launches([(x.shape[0] / plan.chunk, plan) for _, x, plan in chunks]):
        xs = together(
            [chunks[i][1] for i in same], chunks[same[0]][2], [ops] * len(same), ops.grams
        )
        done.update(zip(same, xs, strict=True))
    parts: list[list[Tensor]] = [[] for _ in batches]
    for at, (i, _, _) in enumerate(chunks):
        parts[i].append(done[at].mT if batches[i].shape[1] > batches[i].shape[2] else done[at])
    return [*map(concatenate, parts)]


def _can_read(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in launch.TYPES
