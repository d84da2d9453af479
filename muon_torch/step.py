"""The step. `muon_jax/step.py` has the same stages.

```text
on the shards   momentum -> variants: before
on the owner    exchange -> Newton-Schulz -> exchange back
on the shards   variants: sums -> one small reduce -> variants: after -> apply
```

Slabs go through it a batch at a time, so that the memory does not grow with the model. A reduce for
each batch would stall the exchange, so the owner takes the sums that need only the direction, and
they come back with it. `plan/schedule.py` has decided what happens when.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_core.arithmetic import lines as chosen_lines
from muon_core.grouping import positions_by
from muon_torch import adamw, backends, devices, offload, private, variants
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.newton_schulz import orthogonalize_batches
from muon_torch.batch import Batch, Operands, Pieces, Update
from muon_torch.exchange import lines, neurons, wire
from muon_torch.ops import Ops
from muon_torch.plan import schedule
from muon_torch.plan.owners import Exchange
from muon_torch.plan.parcels import Format, Parcels
from muon_torch.plan.schedule import Message, Plan
from muon_torch.variants.hooks import Hooks

Tensors = Sequence[torch.Tensor]

_MOMENTS = "momentum", "adam_mu", "adam_nu"


class _Flight(NamedTuple):
    """A message under way. Holding `sent` keeps its memory from reuse until it has arrived."""

    received: torch.Tensor
    work: Any = None
    sent: torch.Tensor | None = None


class _Owned(NamedTuple):
    """Whole slabs in a buffer, and their view of it if they are in one piece."""

    batch: Batch
    parcels: Parcels
    buffer: torch.Tensor
    slabs: torch.Tensor | None = None


class Step:
    """One run of a plan."""

    def __init__(self, plan: Plan, operands: Operands, hooks: Sequence[Hooks]) -> None:
        self._plan, self._operands, self._hooks = plan, operands, hooks
        self._flights: dict[Message, _Flight] = {}
        self._blocks = Blocks()
        self._spare: dict[Any, list[torch.Tensor]] = {}

    def run(self) -> None:
        """Changes the state and the weights."""
        plan, operands = self._plan, self._operands
        _count([operands.tensors[at] for at in plan.counters])
        for hooks in self._hooks:
            hooks.begin(operands, plan.members)
        with contextlib.ExitStack() as stack, private.without_view_tracking():
            for device in plan.devices:
                stack.enter_context(devices.full_precision(device))
            for action in plan.actions:
                self._act(action)
        self._spare.clear()
        neurons.share(plan.scattered, operands.tensors, operands.ordering)

        for fused in plan.by_torch:
            adamw.fused_step(Batch(fused.first, operands), fused)
        for alike in plan.by_triton:
            backends.with_kernels().adamw(Batch(alike[0], operands), alike)
        for batch in (Batch(chunk, operands) for chunk in plan.plain):
            with offload.on_device(batch):
                _apply(batch, Update(batch.divide(adamw.direction(batch)), 1.0, batch.decay))
        for batch in (Batch(chunk, operands) for chunk in plan.rescaled):
            with offload.on_device(batch, unused=_MOMENTS):
                _apply(batch, Update(batch.divide(batch.blank().zero_()), 1.0, 0.0))
        for hooks in self._hooks:
            hooks.end(operands)
        offload.wait(plan.members, operands)

    def _act(self, action: schedule.Action) -> None:
        match action:
            case schedule.Local():
                self._local(action)
            case schedule.Advance():
                _advance(Batch(action.batch, self._operands))
            case schedule.Gather():
                self._gather(action)
            case schedule.Compute():
                self._compute(action)
            case schedule.Wait():
                self._flights[action.message] = _Flight(self._arrived(action.message))
            case schedule.Broadcast():
                self._broadcast(action)
            case schedule.Apply():
                self._spread(action)

    def _local(self, action: schedule.Local) -> None:
        """Batches go through all stages while they are in cache."""
        # Reusing the last buffers saves a CPU its page faults.
        if (key := tuple([stay.buffer for stay in action.stays])) not in self._spare:
            self._spare.clear()
            self._spare[key] = [torch.empty(n, dtype=dtype, device=at) for n, dtype, at in key]
        batches, owned = [Batch(stay.load.batch, self._operands) for stay in action.stays], []
        for batch, stay, buffer in zip(batches, action.stays, self._spare[key], strict=True):
            _advance(batch, stay.load.parcels, buffer)
            owned.append(_Owned(batch.sent, stay.load.parcels, buffer, stay.whole.of(buffer)))
        for batch, (direction, sums) in zip(batches, self._orthogonalize(owned), strict=True):
            _update(batch, batch.sent.divide(direction), sums)

    def _gather(self, action: schedule.Gather) -> None:
        message, exchange = action.message, action.message.exchange
        self._spare.clear()
        sent = torch.empty(message.sent.size, dtype=exchange.dtype, device=exchange.home)
        for plan, parcels, _ in action.loads:
            _advance(Batch(plan, self._operands), parcels, sent)
        self._all_to_all(message, sent.to(exchange.device))

    def _compute(self, action: schedule.Compute) -> None:
        received, exchange = self._arrived(action.gather), action.scatter.exchange
        batches = [Batch(load.batch.sent, self._operands) for load in action.arriving]
        pairs = zip(batches, action.arriving, strict=True)
        results = self._orthogonalize([_Owned(x, load.parcels, received) for x, load in pairs])
        del received
        sent = _empty(action.scatter.sent.size, exchange)
        for batch, load in zip(batches, action.leaving, strict=True):
            direction, sums = results.pop(0)
            wire.write(batch, direction, load.parcels, sent, is_whole=True)
            if load.sums:
                wire.write_sums(sums, load.sums, sent)
            del direction
        self._all_to_all(action.scatter, sent)

    def _broadcast(self, action: schedule.Broadcast) -> None:
        message, exchange = action.message, action.message.exchange
        if message in self._flights:
            buffer = self._arrived(message)
        else:
            buffer = _empty(message.received.size, exchange)
        start, group = self._operands.ordering.start, exchange.replicas.group
        work = start(dist.broadcast, buffer, action.source, group=group) if len(buffer) else None
        self._flights[message] = _Flight(buffer, work)

    def _spread(self, action: schedule.Apply) -> None:
        buffer = self._arrived(action.message).to(action.message.exchange.home)
        for plan, parcels, sums in action.loads:
            batch = Batch(plan, self._operands)
            direction = Pieces(buffer, parcels.windows)
            if parcels.format is Format.SCALED:
                direction = batch.sent.divide(wire.read(parcels, buffer, batch.sent.blank()))
            _update(batch, direction, wire.read_sums(batch, sums, buffer) if sums else ())

    def _orthogonalize(self, owned: Sequence[_Owned]) -> list[tuple[torch.Tensor, Tensors]]:
        """Returns each batch's direction, and the variants' sums over it. It may overwrite them."""
        results: list[Any] = [None] * len(owned)
        for same in positions_by(map(_company, owned)).values():
            done = self._iterate([owned[i] for i in same])
            for i, batch in ((i, owned[i].batch) for i in same):
                parts, done = done[: len(batch.view.parts)], done[len(batch.view.parts) :]
                direction = batch.view.join(parts, torch.cat).reshape(batch.view.shape)
                results[i] = direction, variants.owner_sums(batch, direction)
        return results

    def _iterate(self, owned: Sequence[_Owned]) -> Tensors:
        """Returns the orthogonalized matrices of each part of each batch."""
        batch, parcels, buffer, _ = owned[0]
        eps, iteration = batch.options.eps, batch.first.iteration
        if parcels.format is Format.ENCODED:
            triton = backends.with_kernels()
            return triton.iterate([x for one in owned for x in triton.normalized(*one)], iteration)

        def iterate(matrices: Tensors) -> Tensors:
            return orthogonalize_batches(matrices, eps, iteration, self._blocks)

        parts = [x for one in owned for x in _matrices(*one)]
        if kept := [count for one in owned for count in one.batch.plan.kind.kept or ()]:
            return chosen_lines.on_chosen(iterate, parts, kept, Ops(buffer.device))
        return iterate(parts)

    def _all_to_all(self, message: Message, sent: torch.Tensor) -> None:
        if (group := message.exchange.shards.group) is None:
            self._flights[message] = _Flight(sent)
            return
        received = _empty(message.received.size, message.exchange)
        buffers = received, sent, message.received.sizes, message.sent.sizes
        work = self._operands.ordering.start(dist.all_to_all_single, *buffers, group=group)
        self._flights[message] = _Flight(received, work, sent)

    def _arrived(self, message: Message) -> torch.Tensor:
        flight = self._flights.pop(message)
        if flight.work is not None:
            self._operands.ordering.finish(flight.work)
        return flight.received


def _advance(batch: Batch, parcels: Parcels | None = None, buffer: Any = None) -> None:
    """Moves the momentum, and writes what is to be orthogonalized, unless another replica does."""
    backend = backends.of(batch.first.backend)
    with offload.on_device(batch, unused=("master",)):
        if not (variants.have_before(batch) or (parcels and parcels.format is Format.SCALED)):
            backend.advance(batch, Pieces(buffer, parcels.windows) if parcels else None)
            return
        if (x := variants.advance(batch)) is None:
            backend.advance(batch, batch.divide(x := batch.blank()))
        x = variants.before(batch, x)
    x = lines.pack(batch, x)
    if parcels:
        wire.write(batch.sent, x, parcels, buffer)


def _company(owned: _Owned) -> Any:
    """Returns what batches have in common that iterate together. Without Triton none do."""
    batch, member = owned.batch, owned.batch.first
    if not member.iteration.backend.shares:
        return batch
    return member.iteration, member.dtype, batch.options.eps, not batch.plan.kind.kept


def _matrices(batch: Batch, parcels: Parcels, buffer: torch.Tensor, slabs: Any) -> Tensors:
    view = batch.view
    if slabs is None:
        slabs = wire.read(parcels, buffer, buffer.new_empty(view.shape, dtype=batch.first.dtype))
    return view.cut(slabs.reshape(-1, view.fan_out, view.fan_in))


def _update(batch: Batch, direction: Pieces, owner_sums: Tensors) -> None:
    """Changes the weights by our part of Muon's direction."""
    direction, scale = lines.unpack(batch, direction), batch.first.scale
    gain = scale if isinstance(scale, float) else batch.local(scale)
    with offload.on_device(batch, unused=() if batch.options.diagnostics else _MOMENTS):
        sums = owner_sums, variants.shard_sums(batch, direction)
        _apply(batch, Update(direction, gain, batch.decay), *sums)


def _apply(batch: Batch, update: Update, *sums: Tensors) -> None:
    update = variants.after(batch, update, *sums)
    if batch.plan.corners:
        backends.of(batch.first.backend).apply(batch, update)


def _empty(size: int, exchange: Exchange) -> torch.Tensor:
    return torch.empty(size, dtype=exchange.dtype, device=exchange.device)


def _count(steps: list[torch.Tensor]) -> None:
    if steps and steps[0].is_cpu:
        # It would wrap a Python number once for each counter, so pass it one tensor.
        private.foreach_add_(steps, steps[0].new_ones(()), alpha=1)
    elif steps:
        private.foreach_add_(steps, 1)
