"""Symmetric products from ordinary ones: a triangle of blocks is computed, then mirrored."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

Spans = Sequence[tuple[int, int]]

# Kept buffers raise the peak memory, so only a CPU keeps them, and only up to this side.
_LARGEST_KEPT = 2048


class Blocks:
    """Makes the n x n matrices of the iteration. Each method may overwrite its own last result.

    On a CPU it keeps its buffers and their views for as long as the batches are alike, since making
    them afresh would cost a sixth of the time.
    """

    def __init__(self) -> None:
        self.edges: tuple[int, ...] = ()  # Where the blocks of the next products begin and end.
        self._kind: Hashable = None
        self._kept: _Workspace | None = None

    def gram(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x x^T, from block rows, which are the faster way for this product."""
        if len(self.edges) == 2:
            return torch.bmm(x, x.mT)
        space = self._workspace(x)
        result = space.buffer("gram")
        for i, (start, stop) in enumerate(space.spans):
            row = torch.bmm(x[:, start:stop], x[:, :stop].mT, out=space.panels[i].row)
            result.lower[i].copy_(row[:, :, :start])
            result.upper[i].copy_(row.mT)
        return result.whole

    def symmetric(
        self, a: torch.Tensor, b: torch.Tensor, alpha: float, beta: float, exactly: bool
    ) -> torch.Tensor:
        """Does `muon_core.newton_schulz.products.Products.symmetric`, as alpha b a + beta a.

        In that order, a block column of the result needs only that of a, and can replace it.
        """
        if not alpha:  # On some CPUs, a bfloat16 baddbmm would then ignore beta.
            return a * beta
        if len(self.edges) == 2:
            whole = torch.baddbmm(a, b, a, alpha=alpha, beta=beta)
            return whole.lerp(whole.mT, 0.5) if exactly else whole
        space = self._workspace(a)
        left, right = space.views(b), space.views(a)
        result = space.buffer("square") if a is b else right
        for i, panel in enumerate(space.panels):
            operands = right.upper[i], left.top[i], right.columns[i]
            torch.baddbmm(*operands, alpha=alpha, beta=beta, out=panel.column)
            result.upper[i].copy_(panel.column)
            if i:
                result.lower[i].copy_(panel.mirrored)
            if exactly:
                torch.lerp(panel.diagonal, panel.diagonal.mT, 0.5, out=result.diagonal[i])
        return result.whole

    def copy(self, z: torch.Tensor) -> torch.Tensor:
        """Returns a copy of z."""
        if len(self.edges) == 2:
            return z.clone()
        return self._workspace(z).buffer("copy").whole.copy_(z)

    def _workspace(self, like: torch.Tensor) -> "_Workspace":
        kind = self.edges, len(like), like.dtype, like.device
        space = self._kept if self._kept and kind == self._kind else _Workspace(like, self.edges)
        keeps = like.is_cpu and self.edges[-1] <= _LARGEST_KEPT
        self._kind, self._kept = kind, space if keeps else None
        return space


class _Workspace:
    """Buffers for one kind of batch, made on first use."""

    def __init__(self, like: torch.Tensor, edges: tuple[int, ...]) -> None:
        self.spans = list(itertools.pairwise(edges))
        self._shape = len(like), edges[-1], edges[-1]
        self._empty = like.new_empty(0).new_empty  # Does not keep `like` alive.
        self._buffers: dict[str, _Views] = {}

    def buffer(self, name: str) -> "_Views":
        """Returns a batch of n x n matrices, and the same one for the same name."""
        if name not in self._buffers:
            self._buffers[name] = _Views(self._empty(self._shape), self.spans)
        return self._buffers[name]

    def views(self, x: torch.Tensor) -> "_Views":
        known = (views for views in self._buffers.values() if views.whole is x)
        return next(known, None) or _Views(x, self.spans)

    @functools.cached_property
    def panels(self) -> list["_Panel"]:
        """One for each block. They share their memory, so that it stays in cache."""
        count = self._shape[0]
        sizes = [count * stop * (stop - start) for start, stop in self.spans]
        memory, panels = self._empty(max(sizes)), []
        for size, (start, stop) in zip(sizes, self.spans, strict=True):
            row, column = memory[:size].view(count, -1, stop), memory[:size].view(count, stop, -1)
            panels.append(_Panel(row, column, column[:, :start].mT, column[:, start:]))
        return panels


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
    """A buffer for one product, apart from its place: a CPU batches only contiguous results."""

    row: torch.Tensor  # The memory as a block row that ends at the diagonal.
    column: torch.Tensor  # The same as a block column.
    mirrored: torch.Tensor  # The transpose of the column's blocks above the diagonal.
    diagonal: torch.Tensor  # The column's last block.
