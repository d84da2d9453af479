"""Symmetric products from ordinary ones: a triangle of blocks is computed, then mirrored."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

Spans = Sequence[tuple[int, int]]


class Blocks:
    """The n x n matrices of a batch, and the products that fill them.

    It keeps its buffers and their views from product to product, and for as long as the batches are
    alike. Making them afresh would cost a CPU a sixth of the time.
    """

    def __init__(self) -> None:
        """Holds no memory until it is used."""
        self._kind: Hashable = None
        self._spans: Spans = ()
        self._rooms: dict[str, _Views] = {}
        self._panels: list[_Panel] = []

    def begin(self, edges: tuple[int, ...], batch: torch.Tensor, dtype: str) -> None:
        """Gets ready to multiply in `dtype`, with block i between edges[i] and edges[i + 1]."""
        if (kind := (edges, len(batch), batch.device, dtype)) != self._kind:
            self._kind, self._spans = kind, list(itertools.pairwise(edges))
            self._rooms, self._panels = {}, []

    def room(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Returns an n x n matrix for each one of `like`, and the same ones for the same name."""
        if name not in self._rooms:
            count, n, _ = like.shape
            self._rooms[name] = _Views(like.new_empty(count, n, n), self._spans)
        return self._rooms[name].whole

    def gram(self, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Writes x x^T to `out`, in block rows, which are the faster way for this product."""
        if len(self._spans) == 1:
            return torch.bmm(x, x.mT, out=out)
        result = self._views(out)
        self._panels = self._panels or _panels(x, self._spans)
        for i, (start, stop) in enumerate(self._spans):
            row = torch.bmm(x[:, start:stop], x[:, :stop].mT, out=self._panels[i].row)
            result.lower[i].copy_(row[:, :, :start])
            result.upper[i].copy_(row.mT)
        return out

    def multiply(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        alpha: float,
        beta: float,
        exactly: bool,
        out: torch.Tensor,
    ) -> torch.Tensor:
        """Returns alpha a b + beta b, which must be symmetric, in `out` if that costs no copy.

        `out` may be b, since each block column overwrites only columns that have been read. With
        `exactly`, the diagonal blocks are made symmetric too.
        """
        if len(self._spans) == 1:
            free = None if out is b or exactly else out
            whole = torch.baddbmm(b, a, b, alpha=alpha, beta=beta, out=free)
            return torch.lerp(whole, whole.mT, 0.5, out=out) if exactly else whole
        left, right, result = map(self._views, (a, b, out))
        self._panels = self._panels or _panels(a, self._spans)
        for i, panel in enumerate(self._panels):
            operands = right.upper[i], left.top[i], right.columns[i]
            result.upper[i].copy_(
                torch.baddbmm(*operands, alpha=alpha, beta=beta, out=panel.column)
            )
            if i:
                result.lower[i].copy_(panel.mirrored)
            if exactly:
                torch.lerp(panel.diagonal, panel.diagonal.mT, 0.5, out=result.diagonal[i])
        return out

    def _views(self, x: torch.Tensor) -> "_Views":
        known = (views for views in self._rooms.values() if views.whole is x)
        return next(known, None) or _Views(x, self._spans)


class _Views:
    """The parts of a batch of n x n matrices that go with each block, made on first use."""

    def __init__(self, whole: torch.Tensor, spans: Spans) -> None:
        self.whole, self._spans = whole, spans

    @functools.cached_property
    def top(self) -> list[torch.Tensor]:
        return [self.whole[:, :stop] for _, stop in self._spans]

    @functools.cached_property
    def columns(self) -> list[torch.Tensor]:
        return [self.whole[:, :, start:stop] for start, stop in self._spans]

    @functools.cached_property
    def upper(self) -> list[torch.Tensor]:
        return [self.whole[:, :stop, start:stop] for start, stop in self._spans]

    @functools.cached_property
    def lower(self) -> list[torch.Tensor]:
        return [self.whole[:, start:stop, :start] for start, stop in self._spans]

    @functools.cached_property
    def diagonal(self) -> list[torch.Tensor]:
        return [self.whole[:, start:stop, start:stop] for start, stop in self._spans]


class _Panel(NamedTuple):
    """Room for one product, apart from its destination: a CPU batches only contiguous results.

    Attributes:
        row: The memory as a block row that ends at the diagonal.
        column: The memory as a block column that ends at the diagonal.
        mirrored: The transpose of the column's blocks above the diagonal.
        diagonal: The column's last block.
    """

    row: torch.Tensor
    column: torch.Tensor
    mirrored: torch.Tensor
    diagonal: torch.Tensor


def _panels(like: torch.Tensor, spans: Spans) -> list[_Panel]:
    """Returns a panel for each block. They share their memory, so that it stays in cache."""
    count = len(like)
    memory = like.new_empty(count * max(stop * (stop - start) for start, stop in spans))

    def panel(start: int, stop: int) -> _Panel:
        flat = memory[: count * stop * (stop - start)]
        column = flat.view(count, stop, -1)
        return _Panel(flat.view(count, -1, stop), column, column[:, :start].mT, column[:, start:])

    return list(itertools.starmap(panel, spans))
