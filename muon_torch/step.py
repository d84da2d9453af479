"""The pipeline. `muon_jax/step.py` has the same stages.

```text
on the shards   momentum -> variants: before
on the owner    exchange -> Newton-Schulz -> exchange back
on the shards   variants: sums -> one small reduce -> variants: after -> apply
```

Slabs go through it a batch at a time, so that the memory does not grow with the model. A reduce for
each batch would stall the exchange, so the owner takes the sums that need only the direction, and
they come back with it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from muon_torch import adamw, backends, offload, private, variants
from muon_torch.backends import encoding
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.newton_schulz import orthogonalize_batches
from muon_torch.distributed import exchange, lines, neurons, plan
from muon_torch.distributed.buckets import Tensors
from muon_torch.params.batch import Batch, Update
from muon_torch.params.shard import ParamShard
from muon_torch.variants.hooks import Hooks

_MOMENTS = "momentum", "adam_mu", "adam_nu"


@dataclasses.dataclass(frozen=True)
class Step:
    """A step that is ready to run.

    Attributes:
        muon: The shards that Muon trains.
        sent: What the exchange sees of each of those.
        adamw: Those that AdamW trains.
        idle: Those that have no gradient, but that a variant changes all the same.
        groups: Who orthogonalizes which slabs of `sent`.
        hooks: The variants that are on.
        bucket_bytes: The cap of an exchange.
    """

    muon: list[ParamShard]
    sent: list[ParamShard]
    adamw: list[ParamShard]
    idle: list[ParamShard]
    groups: list[plan.ExchangeGroup | plan.LocalGroup]
    hooks: list[Hooks]
    bucket_bytes: int

    def run(self) -> None:
        """Changes the state and the weights."""
        _count([shard.step for shard in self.muon])
        for group in self.groups:
            exchange.round_trip(Stages(), group, self.sent, self.bucket_bytes)
        neurons.share(self.muon)

        fused = [shard for shard in self.adamw if adamw.can_fuse(shard)]
        adamw.fused_step(fused)
        for shard in self.adamw:
            if not adamw.can_fuse(shard):
                _unfused_adamw(shard)
        for shard in (*fused, *self.idle):
            if shard.variants:  # Only their factors are left to apply.
                with offload.on_device(batch := Batch.of(shard), unused=_MOMENTS):
                    _apply(batch, Update([torch.zeros_like(shard.grad)], 1.0, 0.0))
        for hooks in self.hooks:
            hooks.end()
        offload.wait([*self.muon, *self.adamw, *self.idle])


class Stages:
    """Muon's stages for one batch, in their order."""

    def __init__(self) -> None:
        self._blocks, self._packer = Blocks(), lines.Packer()

    def advance(self, batch: Batch, places: Tensors | None) -> None:
        """Moves the momentum, and writes what is to be orthogonalized to `places`."""
        backend, origin = backends.of(batch.first.traits.backend), batch.origin
        with offload.on_device(origin, unused=("master",)):
            if not variants.have_before(batch):
                backend.advance(batch, places)
                return
            if (x := variants.advance(origin)) is None:
                x = torch.empty_like(batch.grad)
                backend.advance(batch, batch.divide(x))
            x = variants.before(origin, x)
        x = x if origin is batch else self._packer.pack(batch, x)
        encoding.copy(batch.divide(x), places or ())

    def orthogonalize(self, batch: Batch, slabs: Any) -> tuple[torch.Tensor, Tensors]:
        """Returns the direction of whole slabs, and the variants' sums over it."""

        def iterate(matrices: Tensors) -> Tensors:
            iteration = batch.first.settings.iteration
            return orthogonalize_batches(matrices, batch.options.eps, iteration, self._blocks)

        backend = backends.of(batch.first.traits.backend)
        direction = backend.orthogonalize(batch, slabs, lines.only_chosen(iterate, batch))
        return direction, variants.direction_sums(batch, direction)

    def update(self, batch: Batch, directions: Tensors, sums: Tensors) -> None:
        """Changes the weights by our part of each direction."""
        if batch.first.origin is not None:
            batch, directions = batch.origin, self._packer.unpack(batch, directions)
        update = Update(directions, batch.first.traits.scale, batch.first.decay)
        with offload.on_device(batch, unused=() if batch.options.diagnostics else _MOMENTS):
            more = neurons.reduce(batch, variants.shard_sums(batch, directions))
            _apply(batch, update, sums, more)


def _unfused_adamw(shard: ParamShard) -> None:
    chunks = Batch.chunks(shard)
    for batch in chunks:
        with offload.on_device(batch):
            _apply(batch, Update([adamw.direction(batch)], 1.0, shard.decay))
    if chunks[0].rows:
        _count([shard.step])


def _apply(batch: Batch, update: Update, *sums: Tensors) -> None:
    backends.of(batch.first.traits.backend).apply(batch, variants.after(batch, update, *sums))


def _count(steps: Sequence[torch.Tensor]) -> None:
    if steps and steps[0].is_cpu:
        # It would wrap a Python number once for each counter, so pass it one tensor.
        private.foreach_add_(list(steps), steps[0].new_ones(()), alpha=1)
    elif steps:
        private.foreach_add_(list(steps), 1)
