"""`offload_state`: the state lives in pinned host memory, and visits the device in batches."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch

from muon_core.grouping import positions_by
from muon_torch.batch import Batch, Operands
from muon_torch.plan.member import GRAD, STEP, WEIGHT, Member

_NOTHING = contextlib.nullcontext()


def pin(tensors: Sequence[torch.Tensor]) -> None:
    """Moves host tensors into pinned memory, in place.

    Torch rounds each pinned allocation up to a power of two, so they share blocks of such sizes.
    """
    for dtype, same in positions_by(x.dtype for x in tensors).items():
        left = sorted((tensors[i] for i in same), key=torch.Tensor.numel, reverse=True)
        while left:
            sizes = [-(-x.numel() // 64) * 64 for x in left]  # Each stays aligned.
            room = 2 ** max((sizes[0] - 1).bit_length(), sum(sizes).bit_length() - 1)
            block, used, rest = torch.empty(room, dtype=dtype, device="cpu", pin_memory=True), 0, []
            for x, size in zip(left, sizes, strict=True):
                if used + size > room:
                    rest.append(x)
                    continue
                x.data = block[used : used + x.numel()].view(x.shape).copy_(x)
                used += size
            left = rest


def on_device(batch: Batch, unused: Collection[str] = ()) -> contextlib.AbstractContextManager:
    """Puts copies on the device in place of the batch's state, but for the `unused` slots."""
    return _visiting(batch, unused) if batch.options.offload_state else _NOTHING


@contextlib.contextmanager
def _visiting(batch: Batch, unused: Collection[str]) -> Iterator[None]:
    member = batch.first
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for slot in member.positions.keys() - {GRAD, WEIGHT, STEP, *member.starts, *unused}:
        homes, dtype = batch.pieces(slot), batch.operands.tensors[member.positions[slot]].dtype
        batch.visiting[slot] = batch.divide(batch.blank(dtype))
        pairs += zip(homes, batch.pieces(slot), strict=True)
    for home, visitor in pairs:
        visitor.copy_(home, non_blocking=True)
    yield
    batch.visiting.clear()
    for home, visitor in pairs:
        home.copy_(visitor, non_blocking=True)


def wait(members: Sequence[Member], operands: Operands) -> None:
    """Returns once the state has arrived, since the host may read it at any time."""
    if any(options.offload_state for options in operands.options):
        for device in {member.home for member in members}:
            if device.type not in ("cpu", "meta"):
                torch.accelerator.current_stream(device).synchronize()
