"""Sends only the lines that Dion2 has chosen, as if they were a smaller slab."""

import torch

from muon_core.arithmetic import dion, lines
from muon_torch.batch import Batch, Pieces, as_matrices
from muon_torch.ops import ShardOps


def pack(batch: Batch, x: torch.Tensor) -> torch.Tensor:
    """Returns our stacked tiles in the shape in which they travel, and notes the way back."""
    if batch.plan.sent is batch.plan:
        return x
    ops, packing, numbers = _context(batch)
    x, order = lines.pack(as_matrices(batch, x), packing, numbers, ops.line_exponents, ops)
    batch.operands.scratch.update(zip(batch.plan.runs, order.split(batch.plan.sizes), strict=True))
    return x.reshape(batch.plan.sent.shape)


def unpack(batch: Batch, direction: Pieces) -> Pieces:
    """Undoes `pack`."""
    if batch.plan.sent is batch.plan:
        return direction
    ops, packing, numbers = _context(batch)
    order = torch.cat([batch.operands.scratch.pop(run) for run in batch.plan.runs])
    x = as_matrices(batch.sent, batch.sent.stack(direction.views()))
    return batch.divide(lines.unpack(x, packing, numbers, order, ops).reshape(batch.plan.shape))


def _context(batch: Batch) -> tuple[ShardOps, lines.Packing, torch.Tensor]:
    ops, packing = ShardOps(batch), batch.plan.kind.packed[0]
    assert packing is not None
    numbers = dion.matrix_numbers(batch.view, ops).expand(1, *batch.view.neuron_shape[1:])
    return ops, packing, batch.local(numbers).reshape(1, -1, 1)
