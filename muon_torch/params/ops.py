"""Torch's side of `muon_core.arithmetic.ops`."""

import math
from typing import Any

import torch
import torch.distributed as dist

from muon_core.arithmetic import rounding
from muon_core.arithmetic.ops import exponents
from muon_core.options import dtype_name
from muon_torch.params.batch import Batch, Dice, slab_box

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
        super().__init__(batch.first.param.device)
        self._batch = batch

    def local(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns our part of a tensor that broadcasts to the whole slabs."""
        return self._batch.local(whole)

    def masked(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns x with zeros outside the mask."""
        return x.where(mask, 0)

    def whole_sum(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns all sums of the whole slabs."""
        return self._completed(x.sum(over, keepdim=True, dtype=x.dtype), over, dist.ReduceOp.SUM)

    def whole_exponents(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns all the largest exponents of the whole slabs."""
        return self._completed(self.exponents(x, over), over, dist.ReduceOp.MAX)

    def line_exponents(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """Returns the largest exponents of our rows or columns of (slabs, rows, columns)."""
        view, ours = self._batch.first.route.matrix_view, self.exponents(x, (axis,))
        group = self._group((view.outputs, view.inputs)[axis - 1])
        if group is not None and ours.numel():
            dist.all_reduce(ours, dist.ReduceOp.MAX, group=group)
        return ours

    def exponents(self, x: torch.Tensor, over: tuple[int, ...]) -> torch.Tensor:
        """Returns the largest exponents of x alone."""
        if not x.numel():
            return x.sum(over, keepdim=True).to(torch.uint8)
        peaks = torch.linalg.vector_norm(x, math.inf, over, keepdim=True)
        return exponents(peaks, self).contiguous()

    def dither(self) -> torch.Tensor:
        """Returns each slab's threshold for int8 rounding, as (slabs, 1, 1)."""
        pairs = zip(self._batch.pieces, self._batch.ranges, strict=True)
        steps = torch.cat([piece.step.expand(r.slabs) for piece, r in pairs])
        return rounding.dither(steps, self)[:, None, None]

    def _completed(self, ours: torch.Tensor, over: tuple[int, ...], op: Any) -> torch.Tensor:
        batch, view = self._batch, self._batch.first.route.matrix_view
        if (group := self._group(view.outputs + view.inputs)) is None:
            return ours
        whole = ours.new_zeros([1 if i in over else n for i, n in enumerate(batch.view.shape)])
        box = enumerate(slab_box(batch.first, batch.slabs))
        whole[tuple(slice(None) if i in over else side for i, side in box)] = ours
        dist.all_reduce(whole, op, group=group)
        return whole

    def _group(self, tensor_axes: tuple[int, ...]) -> Any:
        layout = self._batch.first.layout
        return layout.grid.peers(layout.along(tensor_axes)).group if layout.grid else None


def store_at_random(out: torch.Tensor, x: torch.Tensor, dice: Dice) -> None:
    """Rounds x at random into a half-precision tensor of its shape, with bounded copies."""
    ops = Ops(x.device)
    key = rounding.key(dice.seed, dice.step, ops)
    _store_blocks(out, x, key + rounding.wrapped(dice.start), dice.strides, ops)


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
