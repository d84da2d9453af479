"""Boxes against NumPy's own slicing, on seeded random shards."""

import math

import numpy as np
import pytest
import torch

from muon_torch.placement.boxes import Cut, boxes_of, shard_spans
from muon_torch.plan.parcels import Buffer, Format, Parcels


def random_shard(rng):
    """Returns the flat indices of a tensor and of a shard of it, and the cuts that make that."""
    shape = tuple(rng.integers(1, 4, rng.integers(0, 4)) * 6)
    whole = shard = np.arange(math.prod(shape)).reshape(shape)
    cuts = []
    for _ in range(rng.integers(0, 3) if shape else 0):
        dim, ranks = int(rng.integers(len(shape))), int(rng.integers(2, 5))
        rank, length = int(rng.integers(ranks)), shard.shape[dim]
        if rng.random() < 0.5:
            chunk = -(-length // ranks)
            kept, widths = np.arange(length)[rank * chunk :][:chunk], None
        else:
            widths = rng.multinomial(length, np.full(2 * ranks, 0.5 / ranks))
            kept = np.flatnonzero(np.repeat(np.arange(2 * ranks) % ranks, widths) == rank)
            widths = tuple(map(tuple, widths.reshape(2, ranks).tolist()))
        shard = shard.take(kept, dim)
        cuts.append(Cut(dim, rank, ranks, widths))
    return whole, shard, cuts


def test_the_boxes_of_a_slice_hold_just_its_entries_and_say_where():
    rng = np.random.default_rng(0)
    for _ in range(500):
        whole, shard, cuts = random_shard(rng)
        start, stop = sorted(rng.integers(0, shard.size + 1, 2).tolist())
        boxes = boxes_of(shard_spans(whole.shape, cuts), (start, stop))
        found = [x for box in boxes for x in np.ravel(whole[box.slices])]
        assert sorted(found) == sorted(shard.ravel()[start:stop])
        for box in boxes:
            here = box._replace(start=box.local).slices
            np.testing.assert_array_equal(shard[here], whole[box.slices])
        assert cuts or len(boxes) <= max(1, 2 * whole.ndim - 1)


@pytest.mark.parametrize("rows, columns", [(64, 1), (8, 8), (1, 64)])
def test_even_shards_are_joined_by_one_copy_however_many_they_are(rows, columns):
    whole, buffer = torch.arange(2 * 64 * 64.0).reshape(2, 64, 64), Buffer(64)
    shape, places = (2, 64 // rows, 64 // columns), list(np.ndindex(rows, columns))
    corners = [(0, i * shape[1], j * shape[2]) for i, j in places]
    each = [buffer.add(peer, at, shape, Format.VALUES) for peer, at in enumerate(corners)]
    flat = torch.zeros(buffer.size)
    sources, targets = Parcels(Format.VALUES, each).views(flat, whole)
    assert len(targets) == 1
    targets[0].copy_(sources[0])
    parts = [x for row in whole.chunk(rows, 1) for x in row.chunk(columns, 2)]
    assert torch.equal(flat, torch.cat([x.flatten() for x in parts]))
