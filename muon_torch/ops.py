"""Torch's side of `muon_core.arithmetic.ops`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_core.arithmetic import rounding
from muon_core.arithmetic.ops import exponents
from muon_core.options import dtype_name
from muon_torch.batch import Batch, as_matrices
from muon_torch.plan.member import STEP

# The entries that are rounded at once. A CPU keeps them in cache, and others need few launches.
_CPU_BLOCK, _BLOCK = 2**16, 2**22


class Ops:
    """The operations on tensors that are whole, or are one rank's."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def cast(self, x: torch.Tensor, dtype: Any) -> torch.Tensor:
        """Converts."""
        return x.to(dtype)

    def arange(self, n: int) -> torch.Tensor:
        """Returns the int32 numbers below n."""
        return torch.arange(n, dtype=torch.int32, device=self._device)

    def take(self, x: torch.Tensor, index: torch.Tensor, axis: int) -> torch.Tensor:
        """Gathers along an axis."""
        shape = [-1 if i == axis else n for i, n in enumerate(x.shape)]
        return x.gather(axis, index.expand(shape))


class ShardOps(Ops):
    """The operations on a batch's stacked tensors. All ranks of its slabs must make each reduce."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.first.home)
        self._batch = batch

    def local(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns our part of a tensor that broadcasts to the whole slabs."""
        return self._batch.local(whole)

    def masked(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns x with zeros outside the mask."""
        return x.where(mask, 0)

    def whole_sum(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns all sums of the whole slabs."""
        return self.completed(x.sum(over, keepdim=True, dtype=x.dtype), over)

    def whole_exponents(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns all the largest exponents of the whole slabs."""
        return self.completed(self.exponents(x, over), over, dist.ReduceOp.MAX)

    def row_exponents(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the largest exponent in each of our rows of a stacked tensor."""
        return self._line_exponents(x, self._batch.view.inputs)

    def line_exponents(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """Returns the largest exponents of our rows or columns of (slabs, rows, columns)."""
        batch = self._batch
        over = (batch.view.outputs, batch.view.inputs)[axis - 1]
        return as_matrices(batch, self._line_exponents(x.reshape(batch.plan.shape), over))

    def exponents(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns the largest exponents of x alone."""
        if not x.numel():
            return x.sum(over, keepdim=True).to(torch.uint8)
        peaks = torch.linalg.vector_norm(x, math.inf, over, keepdim=True)
        return exponents(peaks, self).contiguous()

    def dither(self) -> torch.Tensor:
        """Returns each slab's threshold for int8 rounding, which broadcasts to a stacked tensor."""
        tensors, runs = self._batch.operands.tensors, self._batch.plan.runs
        steps = torch.cat([tensors[run.member.positions[STEP]].expand(run.slabs) for run in runs])
        return rounding.dither(steps, self).reshape(-1, *[1] * len(self._batch.view.shape[1:]))

    def completed(
        self, ours: torch.Tensor, over: tuple[int, ...], op: Any = dist.ReduceOp.SUM
    ) -> torch.Tensor:
        """Completes what each rank has reduced `over` some axes of its tiles, for the whole slabs.

        Any axes before those of a stacked tensor stay as they are.
        """
        batch = self._batch
        tiling, shape = batch.plan.tiling, batch.view.shape
        if tiling.peers.group is None:
            return ours
        reduced = [1 if axis in over else n for axis, n in enumerate(shape)]
        whole = ours.new_zeros(*ours.shape[: -len(shape)], *reduced)
        sides = [
            [(slice(None), slice(None))] if axis in over else _slices(spans)
            for axis, spans in enumerate(tiling.tile.spans, start=1)
        ]
        for block in itertools.product(*sides):
            there, here = zip(*block, strict=True)
            whole[..., *there] = ours[..., *here]
        return batch.operands.ordering.all_reduce(whole, tiling.peers.group, op)

    def _line_exponents(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        if self._batch.plan.tiling.cut_axes.isdisjoint(axis - 1 for axis in over):
            return self.exponents(x, over)
        return self.local(self.whole_exponents(x, over))


def store_at_random(batch: Batch, slot: str, values: Sequence[torch.Tensor]) -> None:
    """Rounds each piece's values at random into a half-precision slot, with bounded copies."""
    places = zip(batch.pieces(slot), batch.counters(), batch.plan.indices, strict=True)
    for x, (out, step, (first, _, strides)) in zip(values, places, strict=True):
        ops = Ops(x.device)
        key = rounding.key(rounding.seed(slot), step, ops)
        _store_blocks(out, x, key + rounding.wrapped(first), strides, ops)


def _slices(spans: Sequence[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Returns each span, and where it lies when they are laid end to end."""
    starts = itertools.accumulate((stop - start for start, stop in spans), initial=0)
    return [(slice(a, b), slice(at, at + b - a)) for (a, b), at in zip(spans, starts, strict=False)]


def _store_blocks(
    out: torch.Tensor, x: torch.Tensor, first: torch.Tensor, strides: tuple[int, ...], ops: Ops
) -> None:
    """`first` is the counter of the first entry."""
    if (blocks := math.ceil(x.numel() / (_CPU_BLOCK if x.is_cpu else _BLOCK))) > 1:
        axis = next(axis for axis, length in enumerate(x.shape) if length > 1)
        size = max(1, x.shape[axis] // blocks)
        for i, pair in enumerate(zip(out.split(size, axis), x.split(size, axis), strict=True)):
            _store_blocks(*pair, first + rounding.wrapped(i * size * strides[axis]), strides, ops)
        return
    counters = first
    for length, stride in zip(x.shape, strides, strict=True):
        counters = counters[..., None] + ops.arange(length) * rounding.wrapped(stride)
    out.copy_(rounding.at_random(x.float(), counters, dtype_name(out.dtype), ops))
