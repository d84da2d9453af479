"""Updates slabs that need no other rank: a batch goes through all stages while it is in cache."""

import math
from collections.abc import Sequence

import torch

from muon_torch import apply, momentum, owner
from muon_torch.blocks import Blocks
from muon_torch.entry import Entry
from muon_torch.plan import Local, Run
from muon_torch.products import by_columns


def run(work: Local, entries: Sequence[Entry]) -> None:
    """Updates the momentum and the weights."""
    batch, blocks = None, Blocks()
    for runs in work.batches:
        # A plain matrix stays as it is, since views of a small one cost more than its sums.
        is_plain = entries[runs[0].entry].route.matrix_view.order == (0, 1)
        pieces = [entries[r.entry] if is_plain else r.piece(entries) for r in runs]
        batch = _workspace(pieces[0], sum(r.slabs for r in runs), batch)

        momentum.advance(pieces)
        for piece, place in zip(pieces, _divide(batch, runs, is_plain), strict=True):
            momentum.look_ahead_into(piece, place)
        (directions,) = owner.directions(entries, [owner.Task(runs, batch)], blocks)
        apply.step(pieces, _divide(directions, runs, is_plain))
        del directions  # Or they would stay beside those of the next batch.


def _workspace(like: Entry, slabs: int, last: torch.Tensor | None) -> torch.Tensor:
    """Returns room for slabs laid out like these. Reusing the last saves a CPU its page faults."""
    shape = [slabs, *like.route.matrix_view.slab.shape]
    if transposed := by_columns(like.param):
        shape[-2:] = shape[-1], shape[-2]
    reusable = None if torch.compiler.is_compiling() else (math.prod(shape), like.dtype)
    if last is not None and (last.numel(), last.dtype) == reusable:
        room = (last if last.is_contiguous() else last.mT).view(shape)
    else:
        room = like.param.new_empty(shape, dtype=like.dtype)
    return room.mT if transposed else room


def _divide(batch: torch.Tensor, runs: Sequence[Run], is_plain: bool) -> Sequence[torch.Tensor]:
    return batch.unbind() if is_plain else batch.split([r.slabs for r in runs])
