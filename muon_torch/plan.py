"""Turns layouts into teams, and has `muon_core.planner` deal their matrices into buckets."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from muon_core import planner
from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_core.options import HALF_DTYPES, working_dtype
from muon_core.schedule import schedule, slab_flops
from muon_torch.entry import Entry
from muon_torch.mesh import Grid, Peers
from muon_torch.newton_schulz import platform

_ALONE = Peers(None, (0,), ((),), 0)


class Run(NamedTuple):
    """Adjacent slabs of this rank's shard of one entry.

    Attributes:
        entry: The entry's position in the step.
        lead: The position on all batch axes but the last.
        start: The first slab on the last batch axis.
        stop: The slab after the last.
    """

    entry: int
    lead: tuple[int, ...]
    start: int
    stop: int

    @property
    def slabs(self) -> int:
        """How many slabs there are."""
        return self.stop - self.start

    def piece(self, entries: Sequence[Entry]) -> Entry:
        """Returns the part of the entry that holds these slabs."""
        entry = entries[self.entry]
        return entry.map(lambda tensor: self.pick(tensor, entry.route.matrix_view))

    def pick(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        """Returns these slabs as (slabs, *outputs, *inputs), sharing the tensor's memory."""
        ordered = tensor if view.order == (0, 1) else tensor.permute(view.order)
        if not view.batch:
            return ordered.unsqueeze(0)
        return ordered[self.lead][self.start : self.stop]


# The runs of one round, by the owner's replica and then by its shard.
Bucket = list[list[list[Run]]]


@dataclasses.dataclass(frozen=True)
class Team:
    """Ranks that divide some slabs among them, and the buckets in which they do it.

    Attributes:
        shards: The ranks that hold the other parts of our slabs.
        replicas: The ranks that hold the same parts, if they share the work.
        dtype: The type on the wire.
        device: Where the slabs are.
        entries: The positions in the step of the entries that the slabs belong to.
        buckets: The rounds of the pipeline.
    """

    shards: Peers
    replicas: Peers
    dtype: torch.dtype
    device: torch.device
    entries: Sequence[int]
    buckets: list[Bucket]


class Local(NamedTuple):
    """Slabs that need not travel, in batches of one view, one group and one type."""

    batches: list[list[Run]]


def teams(entries: Sequence[Entry], bucket_bytes: int) -> list[Team | Local]:
    """Plans a step. Every rank of a team finds the same plan, and the teams in the same order."""
    place = functools.cache(_place)
    places = [place(entry.layout.grid, *_team_axes(entry)) for entry in entries]
    keys = [
        (shards.ranks, replicas.ranks, _wire_dtype(entry), entry.param.device)
        for entry, (shards, replicas, _) in zip(entries, places, strict=True)
    ]
    # Teams of the same ranks, such as two dtypes on one mesh, are balanced together.
    loads: dict[frozenset[int], collections.Counter[int]] = {}
    planned: list[Team | Local] = []
    for (_, _, dtype, device), same in positions_by(keys).items():
        shards, replicas, owners = places[same[0]]
        if len(owners) == 1:
            planned.append(Local([*_batches(entries, same, dtype, bucket_bytes)]))
            continue
        found = [x for i in same for x in _stacks(entries[i], i, dtype)]
        runs, stacks = [run for run, _ in found], [stack for _, stack in found]

        load = loads.setdefault(frozenset(owners), collections.Counter())
        rounds = []
        for owner, jobs in zip(
            owners, planner.assign(stacks, [load[o] for o in owners]), strict=True
        ):
            load[owner] += planner.load(stacks, jobs)
            rounds.append([_runs(b, runs) for b in planner.buckets(stacks, jobs, bucket_bytes)])
        width = len(shards.ranks)
        buckets = [
            [list(bucket[i : i + width]) for i in range(0, len(owners), width)]
            for bucket in itertools.zip_longest(*rounds, fillvalue=[])
        ]
        planned.append(Team(shards, replicas, dtype, device, same, buckets))
    return planned


def _batches(
    entries: Sequence[Entry], chosen: Sequence[int], dtype: torch.dtype, bucket_bytes: int
) -> Iterator[list[Run]]:
    """Yields batches of one chunk each. A batch takes all its options from its first entry."""
    views = [entries[i].route.matrix_view for i in chosen]
    kinds = [
        (view.slab, view.order, entries[i].settings.group, entries[i].dtype)
        for i, view in zip(chosen, views, strict=True)
    ]
    for (slab, *_), same in positions_by(kinds).items():
        first = entries[chosen[same[0]]]
        where = first.settings.iteration, platform(first.param.device), first.route.param.dtype
        slabs = min(-(-schedule(n, m, *where).chunk // count) for count, n, m in slab.matrices)
        found = [x for i in same for x in _stacks(entries[chosen[i]], chosen[i], dtype)]
        runs, stacks = zip(*found, strict=True)
        jobs = [planner.Job(i, 0, stack.slabs) for i, stack in enumerate(stacks)]
        for bucket in planner.buckets(stacks, jobs, min(bucket_bytes, slabs * stacks[0].size)):
            yield _runs(bucket, runs)


def _runs(jobs: Sequence[planner.Job], stacks: Sequence[Run]) -> list[Run]:
    return [stacks[job.stack]._replace(start=job.start, stop=job.stop) for job in jobs]


def _team_axes(entry: Entry) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the mesh axes that cut the entry's matrices, and those whose replicas share them."""
    layout, view = entry.layout, entry.route.matrix_view
    replicas = layout.replica_axes if entry.settings.options.share_replicas else ()
    return layout.along(view.outputs + view.inputs), replicas


def _place(
    grid: Grid | None, shards: tuple[int, ...], replicas: tuple[int, ...]
) -> tuple[Peers, Peers, list[int]]:
    """Returns who holds the other shards, who the same one, and all those that could own a slab."""
    if grid is None or not shards + replicas:
        return _ALONE, _ALONE, [0]
    owners = [int(grid.ranks[at]) for at in grid.members(replicas + shards)]
    return grid.peers(shards), grid.peers(replicas), owners


def _wire_dtype(entry: Entry) -> torch.dtype:
    dtype = entry.route.param.dtype
    ns_dtype = entry.settings.iteration.dtype_on(platform(entry.param.device), dtype)
    return getattr(torch, ns_dtype if ns_dtype in HALF_DTYPES else working_dtype(dtype))


def _stacks(entry: Entry, index: int, dtype: torch.dtype) -> list[tuple[Run, planner.Stack]]:
    view, where = entry.route.matrix_view, platform(entry.param.device)
    *lead, slabs = [entry.layout.local_shape[axis] for axis in view.batch] or [1]
    flops = slab_flops(view, entry.settings.iteration, where, entry.route.param.dtype)
    stack = planner.Stack(slabs, flops, math.prod(view.slab.shape) * dtype.itemsize)
    return [(Run(index, at, 0, slabs), stack) for at in itertools.product(*map(range, lead))]
