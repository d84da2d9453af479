"""The list of actions that a step runs.

While a bucket computes, the next one's gather and the last one's scatter are in flight. Those are
all-to-alls among the shards. Each replica then broadcasts what its owners computed: an all-gather
would need memory for every replica's bucket at once. All ranks issue the same collectives in the
same order, as NCCL requires.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.backends import TRITON
from muon_torch.placement.boxes import Window
from muon_torch.plan import chunks, owners
from muon_torch.plan.batches import BatchPlan, Kind, Run
from muon_torch.plan.member import STEP, WEIGHT, Member
from muon_torch.plan.owners import Bucket, Exchange, Job
from muon_torch.plan.parcels import Buffer, Format, Parcel, Parcels


class Load(NamedTuple):
    """A batch, its parcels in one buffer, and those of the sums that ride back with it."""

    batch: BatchPlan
    parcels: Parcels
    sums: Parcels | None = None


@dataclasses.dataclass(eq=False)
class Message:
    """An all-to-all, or a broadcast that fills `received`. A step keeps its buffers under this."""

    exchange: Exchange
    sent: Buffer
    received: Buffer


class Stay(NamedTuple):
    """Slabs that need not travel, in a buffer of their own that is `whole` to them."""

    load: Load
    whole: Window
    buffer: tuple[int, torch.dtype, torch.device]


class Local(NamedTuple):
    """Takes slabs that need not travel through all stages."""

    stays: list[Stay]


class Advance(NamedTuple):
    """Moves the momentum of slabs that another replica sends."""

    batch: BatchPlan


class Gather(NamedTuple):
    """Moves the momentum, and starts sending our part of each slab to its owner."""

    message: Message
    loads: list[Load]


class Compute(NamedTuple):
    """Orthogonalizes our own slabs, and starts sending each rank its part of the result."""

    gather: Message
    arriving: list[Load]
    scatter: Message
    leaving: list[Load]


class Wait(NamedTuple):
    """Waits for a message, and frees what was sent."""

    message: Message


class Broadcast(NamedTuple):
    """Starts passing the results of one replica, whose rank is `source`, to the others."""

    message: Message
    source: int


class Apply(NamedTuple):
    """Changes the weights by the results in a message."""

    message: Message
    loads: list[Load]


Action = Local | Advance | Gather | Compute | Wait | Broadcast | Apply


class Plan(NamedTuple):
    """All that a step does."""

    members: Sequence[Member]  # The parameters that step.
    devices: list[torch.device]  # One of each kind on which their products run.
    actions: list[Action]  # Muon's half.
    scattered: list[Member]  # Those whose neuron state the ranks then have parts of.
    by_torch: list[chunks.Fused]  # The part of AdamW's half that torch's kernel does.
    by_triton: list[list[BatchPlan]]  # The part that ours does, in alike chunks.
    plain: list[BatchPlan]  # The rest of it, a chunk at a time.
    rescaled: list[BatchPlan]  # The chunks to which only a variant's factors are left to apply.
    counters: list[int]  # The positions of the step counters that advance.
    written: list[torch.Tensor]  # The groups' tensors that change.
    cache: dict[Any, Any]  # What a back end has derived from this plan.


def make(
    members: Sequence[Member], idle: Sequence[Member], tensors: Sequence[torch.Tensor], cap: int
) -> Plan:
    """Plans a step, for tensors that are laid out like these. `cap` is `bucket_bytes`.

    The `idle` parameters have no gradient, but a variant changes them all the same.
    """
    actions: list[Action] = []
    loads: dict[object, collections.Counter[int]] = {}
    for exchange, jobs in owners.exchanges([x for x in members if x.is_muon]).items():
        if exchange.is_local:
            for batches in owners.local_batches(exchange, jobs, cap):
                actions.append(Local([_stay(batch, exchange, tensors) for batch in batches]))
        else:
            # Buffer sizes differ by rank, so if the stages communicate, each broadcast is applied
            # at once. All ranks then keep one order.
            in_flight = 0 if any(kind.first.has_reduces for kind, _ in jobs) else 2 * cap
            actions += _pipeline(exchange, owners.buckets(exchange, jobs, cap, loads), in_flight)
    fused, launched, plain = chunks.by_kernel([x for x in members if not x.is_muon], tensors)
    return Plan(
        members,
        [*{x.device.type: x.device for x in members if x.is_muon}.values()],
        actions,
        [x for x in members if x.starts and not x.source.slice and x.placement.along(x.view.batch)],
        [*chunks.fused(fused, tensors)],
        [*chunks.launched(launched, tensors)],
        plain,
        [x for x in fused if x.first.hooks] + [chunk for x in idle for chunk in chunks.of(x)],
        [*dict.fromkeys(x.positions[STEP] for x in members)],
        [*dict.fromkeys(x.source.held for x in (*members, *idle))],
        {},
    )


def _stay(batch: BatchPlan, exchange: Exchange, tensors: Sequence[torch.Tensor]) -> Stay:
    """The buffer is laid out like the weights, so that nothing is ever transposed."""
    member, buffer = batch.first, Buffer(1)
    form = Format.ENCODED if member.backend is TRITON else Format.VALUES
    whole = buffer.add(0, (), batch.sent.shape, form, batch.kind.width).values
    *_, across, along = batch.stored(WEIGHT, tensors)[0][1].strides
    if form is Format.VALUES and along != 1 and across == 1:
        whole = whole._replace(strides=(*whole.strides[:-2], 1, whole.shape[-2]))
    parcels = Parcels(form, [*map(Parcel, batch.sent.corners, batch.sent.stacked(whole.strides))])
    dtype = exchange.dtype if form is Format.ENCODED else member.dtype
    return Stay(Load(batch, parcels), whole, (buffer.size, dtype, member.home))


def _pipeline(exchange: Exchange, buckets: Sequence[Bucket], in_flight: int) -> Iterator[Action]:
    """`in_flight` is how many bytes of broadcasts may wait, beside the newest, to be applied."""
    rounds = [_Round(exchange, bucket) for bucket in buckets]
    flying: collections.deque[Apply] = collections.deque()
    room = in_flight // exchange.dtype.itemsize if exchange.replicas.group else 0
    for i in range(-1, len(rounds) + 1):
        if i + 1 < len(rounds):
            yield from rounds[i + 1].gather
        if 0 <= i < len(rounds):
            yield from rounds[i].compute
        if i <= 0:
            continue
        yield from (Wait(compute.scatter) for compute in rounds[i - 1].compute)
        for source, apply in rounds[i - 1].results:
            if exchange.replicas.group:
                yield Broadcast(apply.message, source)
            flying.append(apply)
            while flying and (not room or (len(flying) > 1 and _size(flying) > room)):
                yield flying.popleft()
    yield from flying


def _size(flying: Sequence[Apply]) -> int:
    return sum(apply.message.received.size for apply in flying)


class _Round:
    """The actions of one bucket. A replica that owns none of it sends nothing."""

    def __init__(self, exchange: Exchange, bucket: Bucket) -> None:
        self._exchange, replicas = exchange, exchange.replicas
        ours, mine = bucket[replicas.me], bucket[replicas.me][exchange.shards.me]
        others = [job for jobs in bucket if jobs is not ours for owned in jobs for job in owned]
        self.gather: list[Action] = [*map(Advance, filter(_has_work, owners.by_kind(others)))]
        self.compute: list[Compute] = []
        self.results: list[tuple[int, Apply]] = []
        for source, jobs in zip(replicas.ranks, bucket, strict=True):
            if not any(jobs):
                continue
            received, results = self._as_holder(jobs, is_back=True)
            scatter = Message(exchange, Buffer(0), received)
            self.results.append((source, Apply(scatter, results)))
            if jobs is ours:
                sent, loads = self._as_holder(jobs, is_back=False)
                received, arriving = self._as_owner(mine, is_back=False)
                scatter.sent, leaving = self._as_owner(mine, is_back=True)
                gather = Message(exchange, sent, received)
                self.gather.append(Gather(gather, loads))
                self.compute.append(Compute(gather, arriving, scatter, leaving))

    def _as_holder(self, by_owner: list[list[Job]], is_back: bool) -> tuple[Buffer, list[Load]]:
        """Lays out our boxes of each owner's slabs."""
        batches = owners.by_kind([job for jobs in by_owner for job in jobs])
        boxes = {id(x.kind): [(y.local, y) for y in x.sent.tiling.tile.boxes] for x in batches}
        buffer, loads = self._lay_out(batches, [(jobs, boxes) for jobs in by_owner], is_back)
        return buffer, [load for load in loads if _has_work(load.batch)]

    def _as_owner(self, jobs: list[Job], is_back: bool) -> tuple[Buffer, list[Load]]:
        """Lays out each peer's boxes of our own slabs."""
        batches = owners.by_kind(jobs)
        boxes: list[dict[int, Any]] = [{} for _ in self._exchange.shards.ranks]
        for batch in batches:
            for peer, held in batch.sent.tiling.boxes:
                boxes[peer][id(batch.kind)] = [(box.start, box) for box in held]
        return self._lay_out(batches, [(jobs, theirs) for theirs in boxes], is_back)

    def _lay_out(
        self, batches: list[BatchPlan], by_peer: list[tuple[list[Job], Any]], is_back: bool
    ) -> tuple[Buffer, list[Load]]:
        """For each peer come the boxes of its runs, and on the way back the sums of those.

        A peer has its jobs, and for the `id` of each kind its boxes, each with its corner.
        """
        buffer, dtype = Buffer(len(by_peer)), self._exchange.dtype
        firsts = {run: at for x in batches for run, at in zip(x.runs, x.firsts, strict=True)}
        values: dict[Run, list[tuple[int, Parcel]]] = {run: [] for run in firsts}
        sums: dict[Run, list[Parcel]] = {run: [] for run in firsts}
        forms = {id(x.kind): _format(x.kind, dtype, is_back) for x in batches}
        widths = {id(x.kind): is_back * _sum_bytes(x.first) // dtype.itemsize for x in batches}
        for peer, (jobs, boxes) in enumerate(by_peer):
            for kind, run in jobs:
                for number, (corner, box) in enumerate(boxes.get(id(kind), ())):
                    place = (firsts[run], *corner), (run.slabs, *box.shape)
                    values[run].append((number, buffer.add(peer, *place, *forms[id(kind)])))
            for kind, run in jobs:
                if width := widths[id(kind)]:
                    place = (firsts[run], 0), (run.slabs, width)
                    sums[run].append(buffer.add(peer, *place, Format.VALUES))
        loads = []
        for batch in batches:
            # Every peer's first box comes before any second one, since those lie evenly.
            each = [x for run in batch.runs for _, x in sorted(values[run], key=lambda x: x[0])]
            more = [x for run in batch.runs for x in sums[run]]
            parcels = Parcels(forms[id(batch.kind)][0], each)
            loads.append(Load(batch, parcels, Parcels(Format.VALUES, more) if more else None))
        return buffer, loads


def _format(kind: Kind, dtype: torch.dtype, is_back: bool) -> tuple[Format, int]:
    """Returns the last arguments of `Buffer.add`. A result is near 1, and fits float16 as it is."""
    if kind.first.backend is TRITON and not is_back:
        return Format.ENCODED, kind.width
    is_scaled = dtype == torch.int8 or (dtype == torch.float16 and not is_back)
    return Format.SCALED if is_scaled else Format.VALUES, len(kind.packed[1].slab.inputs)


def _sum_bytes(member: Member) -> int:
    count = sum(hooks.variant.sums for hooks in member.summing(on_owner=True))
    return count * member.view.fan_out * member.dtype.itemsize


def _has_work(batch: BatchPlan) -> bool:
    """A rank that holds nothing of a batch still has its part in the variants' reduces."""
    return bool(batch.corners or batch.first.hooks or batch.first.changes_exchange)
