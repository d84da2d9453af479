"""Launches `muon_kernels.adamw` on the chunks of the AdamW half that the plan has given it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from muon_core import tuning
from muon_kernels import adamw
from muon_torch import devices
from muon_torch.backends.triton import launch
from muon_torch.batch import Batch
from muon_torch.plan.batches import BatchPlan
from muon_torch.plan.chunks import index_runs
from muon_torch.plan.member import GRAD, STEP, WEIGHT

_SLOTS = GRAD, WEIGHT, "adam_mu", "adam_nu", "master"


class _Launch(NamedTuple):
    programs: int
    table: torch.Tensor
    is_aligned: bool  # Whether the kernel may be told so, if ...
    positions: frozenset[int]  # ... these tensors of the step begin at multiples of 16 bytes.


def step(batch: Batch, chunks: Sequence[BatchPlan]) -> None:
    """Updates the moments and the weights of chunks that are like `batch`, the first of them."""
    member, options, tensors = batch.first, batch.options, batch.operands.tensors
    _, block, warps, _ = tuning.stage(devices.architecture(member.home), "adamw")
    if "adamw" not in batch.plan.cache:
        batch.plan.cache["adamw"] = [*_planned(chunks, tensors, block)]
    addresses = launch.Addresses.of(batch.operands, member.home)
    hooks, decays = [x.variant.name for x in member.hooks], (options.adam_b1, options.adam_b2)
    # To the nearest bfloat16, a moment's decay by 0.999 would never show.
    is_narrow = options.adam_dtype == "bfloat16"
    at_random = {WEIGHT: "stochastic" in hooks, "adam_mu": is_narrow, "adam_nu": is_narrow}
    constants = [launch.random_constants(slot) if at_random[slot] else None for slot in at_random]
    for x in batch.plan.cache["adamw"]:
        launch.launch(
            adamw.adamw,
            x.programs,
            *(x.table, addresses.table, float(options.adam_b2)),
            tuple([1.0 - b for b in decays]),
            tuple([math.log(b) if b else -math.inf for b in decays]),
            *(
                float(options.adam_eps),
                options.adam_eps_root,
                *launch.rate(batch),
                float(batch.decay),
            ),
            *constants,
            *(launch.TYPES[tensors[member.positions[slot]].dtype] for slot in _SLOTS[:3]),
            has_masters="master" in member.positions,
            cautious="cautious" in hooks,
            aligned=x.is_aligned and not x.positions & addresses.odd,
            block=block,
            num_warps=warps,
        )


def _planned(
    chunks: Sequence[BatchPlan], tensors: Sequence[torch.Tensor], block: int
) -> Iterator[_Launch]:
    """Ragged chunks get launches of their own, so that the others keep their wide loads."""
    rows: dict[bool, list[list[int]]] = {True: [], False: []}
    for chunk in chunks:
        positions, size = chunk.first.positions, math.prod(chunk.shape)
        (run, _), (_, stride) = [*index_runs(chunk), (1, 0)][:2]
        places = [chunk.stored(x if x in positions else WEIGHT, tensors)[0] for x in _SLOTS]
        row = [size, run, chunk.indices[0].offset, stride, positions[STEP]]
        row += (n for at, window in places for n in (at, window.offset))
        rows[all(n % 8 == 0 for n in (size, *row[6::2]))].append(row)
    most = int(adamw.MOST_PIECES)
    for is_aligned, alike in rows.items():
        for some in (alike[i : i + most] for i in range(0, len(alike), most)):
            starts = [*itertools.accumulate((-(-row[0] // block) for row in some), initial=0)]
            entries = itertools.chain(starts[:-1], [starts[-1]] * (most - len(some)), *some)
            table = launch.table([*entries], chunks[0].first.home)
            tensors_read = frozenset(at for row in some for at in row[5::2])
            yield _Launch(starts[-1], table, is_aligned, tensors_read)
