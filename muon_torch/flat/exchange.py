"""Takes the slices of each matrix to its owner and the result back, between `step`'s stages."""

import dataclasses
import operator
from collections.abc import Sequence

import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch import devices, step
from muon_torch.backends import encoding
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.newton_schulz import orthogonalize_batches
from muon_torch.distributed import wire
from muon_torch.flat.plan import Exchange, Placed, Run, rank, size
from muon_torch.params.batch import Batch
from muon_torch.params.shard import ParamShard

_ByOwner = Sequence[Sequence[Run]]


@dataclasses.dataclass(frozen=True)
class FlatStep:
    """A step on flat parameters that is ready to run.

    Attributes:
        muon: The parameters that Muon trains, also those of which this rank holds nothing.
        adamw: The slices that AdamW trains, each with a copy of its tensor's counter.
        exchanges: Who orthogonalizes which runs of `muon`.
        counters: The step counter of each flat tensor.
    """

    muon: list[Placed]
    adamw: list[ParamShard]
    exchanges: list[Exchange]
    counters: list[torch.Tensor]

    def run(self) -> None:
        """Changes the state and the weights."""
        for counter in self.counters:
            counter.add_(1)
        for exchange in self.exchanges:
            rounds = _Rounds(exchange, self.muon)
            with devices.made_current(exchange.device):
                for bucket in exchange.buckets:
                    rounds.run(bucket)
        step.Step([], [], self.adamw, [], [], [], 0).run()


class _Rounds:
    """Two all-to-alls among the shards for each bucket. Each replica then broadcasts its part."""

    def __init__(self, exchange: Exchange, params: Sequence[Placed]) -> None:
        self._exchange, self._params = exchange, params
        self._shard, self._replica = rank(exchange.shards), rank(exchange.replicas)
        self._stages, self._blocks = step.Stages(), Blocks()

    def run(self, bucket: Sequence[_ByOwner]) -> None:
        """Takes one bucket through the stages."""
        exchange, ours = self._exchange, bucket[self._replica]
        slices = self._by_owner(ours, exchange.home)
        for owners in bucket:
            places = iter(slices.pieces())
            for run in (run for runs in owners for run in runs):
                place = [next(places)] if owners is ours else None
                if self._length(run, self._shard):
                    self._stages.advance(self._batch(run), place)

        mine = ours[self._shard]
        shapes = [[(self._length(run, peer),) for run in mine] for peer in range(len(ours))]
        gathered = wire.Buffer(shapes, exchange.dtype, exchange.device)
        slices.flat = slices.flat.to(exchange.device)
        self._all_to_all(slices, gathered)
        pieces = gathered.pieces()
        self._orthogonalize(mine, [pieces[i :: len(mine)] for i in range(len(mine))])
        self._all_to_all(gathered, slices)

        for replica, owners in enumerate(bucket):
            arrived = slices if owners is ours else self._by_owner(owners, exchange.device)
            if len(bucket) > 1 and arrived.flat.numel():
                source = dist.get_global_rank(exchange.replicas, replica)
                dist.broadcast(arrived.flat, source, group=exchange.replicas)
            arrived.flat = arrived.flat.to(exchange.home)
            runs = [run for runs in owners for run in runs]
            for run, direction in zip(runs, arrived.pieces(), strict=True):
                if direction.numel():
                    self._stages.update(self._batch(run), [direction], ())

    def _orthogonalize(self, runs: Sequence[Run], pieces: Sequence[list[torch.Tensor]]) -> None:
        """Overwrites the pieces of each run with those of its direction."""
        params = [self._params[run.param] for run in runs]
        kinds = ((p.shard.route.matrix_view, p.inner, p.shard.settings.group) for p in params)
        for (view, inner, _), same in positions_by(kinds).items():
            shard, parts = params[same[0]].shard, [x for i in same for x in pieces[i]]
            flat, settings = torch.cat(parts), shard.settings
            axes = [1 + inner.index(axis) for axis in view.order if axis in inner]
            slabs = flat.view(-1, *view.sizes(inner)).permute(0, *axes)
            matrices = view.cut(slabs.reshape(-1, view.fan_out, view.fan_in))
            found = orthogonalize_batches(
                matrices, settings.options.eps, settings.iteration, self._blocks
            )
            # A slice does not know its rows, so the scales of a split are applied here.
            if len(set(scales := view.scales(settings.options.scaling))) > 1:
                found = [*map(operator.mul, found, scales)]
            slabs.copy_(view.join(found, torch.cat).reshape(slabs.shape))
            encoding.copy(flat.split([len(x) for x in parts]), parts)

    def _all_to_all(self, sent: wire.Buffer, received: wire.Buffer) -> None:
        if size(group := self._exchange.shards) == 1:
            received.flat = sent.flat
        else:
            dist.all_to_all_single(received.flat, sent.flat, received.sizes, sent.sizes, group)

    def _by_owner(self, owners: _ByOwner, device: torch.device) -> wire.Buffer:
        """Returns a buffer for our part of each owner's runs."""
        shapes = [[(self._length(run, self._shard),) for run in runs] for runs in owners]
        return wire.Buffer(shapes, self._exchange.dtype, device)

    def _length(self, run: Run, peer: int) -> int:
        bounds = self._params[run.param].bounds
        return max(0, min(run.stop, bounds[peer + 1]) - max(run.start, bounds[peer]))

    def _batch(self, run: Run) -> Batch:
        """Returns our part of a run."""
        shard, ours, _ = self._params[run.param]
        start, length = max(0, run.start - ours.start), self._length(run, self._shard)
        part = shard.map(lambda x: x.narrow(0, start, length))
        return Batch.of(part._replace(traits=part.traits._replace(offset=ours.start + start)))
