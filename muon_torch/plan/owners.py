"""Finds who shares which slabs, and has the core's planner deal them out."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from muon_core.distributed import planner
from muon_core.grouping import positions_by
from muon_core.newton_schulz.plan import ns_plan, shared_launches
from muon_torch.plan.batches import BatchPlan, Kind, Run
from muon_torch.plan.member import Member
from muon_torch.plan.tiling import tilings
from muon_torch.ranks.grid import Peers

Job = tuple[Kind, Run]
# The slabs of one round, by the owner's replica and then by its place among the shards.
Bucket = list[list[list[Job]]]


class Exchange(NamedTuple):
    """Ranks that divide some slabs among them."""

    shards: Peers  # Those that hold the other parts of our slabs.
    replicas: Peers  # Those that hold the same parts, if they share the work.
    dtype: torch.dtype  # The type on the wire.
    home: torch.device  # That of the weights.
    device: torch.device  # The one that exchanges and orthogonalizes.
    backend: object
    # The replicas, if each does all the work. They get the same bits only from the same batches,
    # so nothing that one of them lacks may join those, or sway their owners.
    copies: tuple[int, ...]

    @property
    def is_local(self) -> bool:
        """Whether nothing travels. The rounding to int8 is the same without a mesh."""
        is_alone = not (self.shards.group or self.replicas.group)
        return is_alone and self.dtype != torch.int8 and self.home == self.device


def exchanges(members: Sequence[Member]) -> dict[Exchange, list[Job]]:
    """Returns the slabs of each exchange. All of its ranks find the same, in the same order."""
    found: dict[Exchange, list[Job]] = {}
    kinds: dict[Kind, Kind] = {}
    for member in members:
        placement, view = member.placement, member.view
        sharing = placement.replica_axes if member.options.share_replicas else ()
        copies = () if sharing else placement.copies
        where = _wire_dtype(member), member.home, member.device, member.backend, copies
        for block, tiling in tilings(placement, view):
            kind = Kind(tiling, (member.likeness, view.order), member)
            kind, (*leading, (start, stop)) = kinds.setdefault(kind, kind), block or [(0, 1)]
            jobs = found.setdefault(Exchange(tiling.peers, placement.peers(sharing), *where), [])
            for lead in itertools.product(*itertools.starmap(range, leading)):
                jobs.append((kind, Run(member, lead, start, stop - start)))
    return found


def local_batches(exchange: Exchange, jobs: Sequence[Job], cap: int) -> list[list[BatchPlan]]:
    """Returns batches of one chunk each, and together those that can share their launches."""
    batches, shares = [], []
    for whole in by_kind(jobs):
        kind, alike = whole.kind, [(whole.kind, run) for run in whole.runs]
        stacks = [_stack(job, exchange.dtype) for job in alike]
        slabs = _slabs_at_once(kind, stacks[0].size, cap)
        _, *sides = max(kind.tiling.slab.matrices, key=math.prod)
        everything = [planner.Job(i, 0, stack.slabs) for i, stack in enumerate(stacks)]
        for bucket in planner.buckets(stacks, everything, max(1, int(slabs)) * stacks[0].size):
            batches.append(BatchPlan(kind, [run for _, run in _jobs(bucket, alike)]))
            shares.append((batches[-1].shape[0] / slabs, ns_plan(*sides, *kind.first.products)))
    return [[batches[i] for i in same] for same in shared_launches(shares)]


def _slabs_at_once(kind: Kind, size: int, cap: int) -> float:
    """Returns how many slabs of `size` bytes fill the work space."""
    member, slab = kind.first, kind.tiling.slab
    chunks = [ns_plan(n, m, *member.products).chunk / count for count, n, m in slab.matrices]
    if not (workspace := member.backend.workspace):
        return min(cap / size, math.ceil(min(chunks)))
    # The parts of a split are copied out of their slab before they iterate.
    return 1 / (sum(1 / x for x in chunks) + (len(slab.split) > 1) * size / workspace) + 1e-9


def buckets(
    exchange: Exchange, jobs: Sequence[Job], cap: int, loads: dict[object, collections.Counter[int]]
) -> list[Bucket]:
    """Gives each slab an owner, and cuts each owner's slabs into rounds of `cap` bytes.

    What one rank alone holds stays there, and the rest evens out the loads. `loads` has the FLOPs
    that earlier exchanges of the same ranks, such as another type on one mesh, have given out.
    """
    width, replicas = len(exchange.shards.ranks), exchange.replicas
    placement, view = jobs[0][1].member.placement, jobs[0][1].member.view
    grid, axes = placement.grid, placement.along(view.outputs + view.inputs)
    axes = placement.replica_axes + axes if replicas.group else axes
    owners = [grid.ranks[at] for at in grid.coordinates(axes)] if grid else [0]
    load = loads.setdefault((frozenset(owners), exchange.copies), collections.Counter())

    stacks = [_stack(job, exchange.dtype) for job in jobs]
    kept: list[list[planner.Job]] = [[] for _ in owners]
    free = list(stacks)
    for i, (kind, run) in enumerate(jobs):
        if len(kind.tiling.boxes) == 1 and not replicas.group:
            kept[kind.tiling.boxes[0][0]].append(planner.Job(i, 0, run.slabs))
            free[i] = stacks[i]._replace(slabs=0)
    before = [load[owner] + planner.load(stacks, x) for owner, x in zip(owners, kept, strict=True)]
    rounds = []
    for owner, dealt, own in zip(owners, planner.assign(free, before), kept, strict=True):
        load[owner] += planner.load(stacks, dealt + own)
        rounds.append([_jobs(x, jobs) for x in planner.buckets(stacks, dealt + own, cap)])
    return [
        [list(bucket[i : i + width]) for i in range(0, len(owners), width)]
        for bucket in itertools.zip_longest(*rounds, fillvalue=[])
    ]


def by_kind(jobs: Sequence[Job]) -> list[BatchPlan]:
    """Returns one batch for each kind. Equal kinds are one object, which is quicker to hash."""
    alike = positions_by(id(kind) for kind, _ in jobs).values()
    return [BatchPlan(jobs[same[0]][0], [jobs[i][1] for i in same]) for same in alike]


def _jobs(dealt: Sequence[planner.Job], jobs: Sequence[Job]) -> list[Job]:
    picked = ((jobs[stack], start, stop) for stack, start, stop in dealt)
    return [(k, run._replace(start=run.start + a, slabs=b - a)) for (k, run), a, b in picked]


def _wire_dtype(member: Member) -> torch.dtype:
    if member.options.wire_dtype == "int8":
        return torch.int8
    return member.ns_dtype if member.ns_dtype.itemsize == 2 else member.dtype


def _stack(job: Job, dtype: torch.dtype) -> planner.Stack:
    kind, run = job
    # The stages work on all lines, in floating point, however little of that is sent.
    entries = math.prod(kind.tiling.slab.shape)
    return planner.Stack(run.slabs, kind.flops, entries * max(2, dtype.itemsize))
