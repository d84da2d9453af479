"""Orthogonalizes sharded parameters: each matrix once, on one owner, in a pipeline of buckets."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_torch import apply, momentum, owner, wire
from muon_torch.entry import Entry
from muon_torch.mesh import Box, Coordinate, extent
from muon_torch.plan import Bucket, Run, Team


def run(team: Team, entries: Sequence[Entry], bucket_bytes: int) -> None:
    """Updates the momentum and the weights of a team's slabs."""
    momentum.advance([entries[i] for i in team.entries])
    _Pipeline(team, entries, bucket_bytes).run()


class _Flight(NamedTuple):
    """A collective under way. Holding `sent` keeps its memory from reuse until it has ended."""

    work: Any
    sent: wire.Buffer
    received: wire.Buffer

    def wait(self) -> wire.Buffer:
        if self.work is not None:
            self.work.wait()  # With NCCL this orders two streams; the host goes on.
        return self.received


class _Pipeline:
    """While a bucket computes, the next one's gather and the last one's scatter are in flight.

    Gather and scatter are all-to-alls inside the shard group. Each replica then broadcasts what its
    owners computed: an all-gather would need room for every replica's bucket at once.
    All ranks issue the same collectives in the same order, as NCCL requires.
    """

    def __init__(self, team: Team, entries: Sequence[Entry], bucket_bytes: int) -> None:
        self._team, self._entries, self._bucket_bytes = team, entries, bucket_bytes
        self._broadcasts: collections.deque[tuple[_Flight, list[Run]]] = collections.deque()
        # An all-to-all's buffers go by rank in the group, which need not be the mesh's order.
        shards = team.shards
        ranks = dist.get_process_group_ranks(shards.group) if shards.group else shards.ranks
        position = {rank: i for i, rank in enumerate(shards.ranks)}
        self._order = [position[rank] for rank in ranks]

    def run(self) -> None:
        buckets = self._team.buckets
        gather, scatter = self._gather(buckets[0]) if buckets else None, None
        for i, bucket in enumerate(buckets):
            assert gather is not None
            arriving, gather = (
                gather,
                self._gather(buckets[i + 1]) if i + 1 < len(buckets) else None,
            )
            directions = self._compute(bucket, arriving.wait())
            del arriving
            previous, scatter = scatter, self._scatter(bucket, directions)
            del directions
            if previous is not None:
                self._spread(buckets[i - 1], previous.wait())
            del previous
        if scatter is not None:
            self._spread(buckets[-1], scatter.wait())
        self._land(keep_bytes=0)

    def _gather(self, bucket: Bucket) -> _Flight:
        """Starts sending our shard of each slab to its owner in our replica."""
        theirs, mine = self._runs(bucket, self._team.replicas.me), self._mine(bucket)
        sent = self._buffer([[self._encoded(run, None) for run in runs] for runs in theirs])
        pieces = (run.piece(self._entries) for runs in theirs for run in runs)
        wire.encode(map(momentum.look_ahead, pieces), sent.pieces())
        return self._all_to_all(
            sent, [[self._encoded(run, s) for run in mine] for s in self._order]
        )

    def _compute(self, bucket: Bucket, received: wire.Buffer) -> list[torch.Tensor]:
        """Joins the shards of our own slabs, and returns their directions."""
        tasks = []
        for run in self._mine(bucket):
            entry = self._entries[run.entry]
            shape = run.slabs, *entry.route.matrix_view.slab.shape
            tasks.append(owner.Task([run], entry.param.new_empty(shape, dtype=entry.dtype)))
        places = [task.slabs[self._box(task.runs[0], s)] for s in self._order for task in tasks]
        wire.decode(received.pieces(), places)
        return owner.directions(self._entries, tasks)

    def _scatter(self, bucket: Bucket, directions: list[torch.Tensor]) -> _Flight:
        """Starts sending each rank of our replica its shard of our directions."""
        pairs = list(zip(self._mine(bucket), directions, strict=True))
        shards = [[x[self._box(run, s)] for run, x in pairs] for s in self._order]
        sent = self._buffer([[tuple(x.shape) for x in pieces] for pieces in shards])
        wire.copy([x for pieces in shards for x in pieces], sent.pieces())
        return self._all_to_all(sent, self._local_shapes(bucket, self._team.replicas.me))

    def _spread(self, bucket: Bucket, ours: wire.Buffer) -> None:
        """Passes each replica's directions to the others, and applies those that have arrived."""
        replicas = self._team.replicas
        for replica, rank in enumerate(replicas.ranks):
            if not any(bucket[replica]):
                continue
            buffer = (
                ours
                if replica == replicas.me
                else self._buffer(self._local_shapes(bucket, replica))
            )
            work = None
            if replicas.group and buffer.flat.numel():
                work = dist.broadcast(buffer.flat, rank, group=replicas.group, async_op=True)
            runs = [run for runs in self._runs(bucket, replica) for run in runs]
            self._broadcasts.append((_Flight(work, buffer, buffer), runs))
            self._land(keep_bytes=2 * self._bucket_bytes if replicas.group else 0)

    def _land(self, keep_bytes: int) -> None:
        """Applies the oldest broadcasts until the rest, bar the newest, fit in `keep_bytes`."""
        flying = self._broadcasts
        while len(flying) > bool(keep_bytes):
            if keep_bytes and sum(flight.sent.flat.nbytes for flight, _ in flying) <= keep_bytes:
                return
            flight, runs = flying.popleft()
            apply.step([run.piece(self._entries) for run in runs], flight.wait().pieces())

    def _all_to_all(self, sent: wire.Buffer, shapes: list[list[wire.Shape]]) -> _Flight:
        group = self._team.shards.group
        if group is None:
            return _Flight(None, sent, sent)
        received = self._buffer(shapes)
        work = dist.all_to_all_single(
            received.flat, sent.flat, received.sizes, sent.sizes, group=group, async_op=True
        )
        return _Flight(work, sent, received)

    def _buffer(self, shapes: list[list[wire.Shape]]) -> wire.Buffer:
        return wire.Buffer(shapes, self._team.dtype, self._team.device)

    def _mine(self, bucket: Bucket) -> list[Run]:
        return bucket[self._team.replicas.me][self._team.shards.me]

    def _runs(self, bucket: Bucket, replica: int) -> list[list[Run]]:
        return [bucket[replica][shard] for shard in self._order]

    def _local_shapes(self, bucket: Bucket, replica: int) -> list[list[wire.Shape]]:
        return [
            [extent(self._box(run, None)) for run in runs] for runs in self._runs(bucket, replica)
        ]

    def _encoded(self, run: Run, shard: int | None) -> wire.Shape:
        inputs = len(self._entries[run.entry].route.matrix_view.inputs)
        return wire.encoded_shape(extent(self._box(run, shard)), inputs, self._team.dtype)

    def _box(self, run: Run, shard: int | None) -> Box:
        """Returns the part of a run's whole slabs that a member of the shard group, or we, hold."""
        entry = self._entries[run.entry]
        view, layout = entry.route.matrix_view, entry.layout
        at: Coordinate | None = None
        if shard is not None and layout.grid:
            at = layout.grid.peers(layout.along(view.outputs + view.inputs)).coordinates[shard]
        box = layout.box(at)
        return slice(0, run.slabs), *(box[axis] for axis in view.outputs + view.inputs)
