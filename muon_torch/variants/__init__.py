"""Runs the variants that `muon_core.variants` declares, each from the file of its name here."""

import functools
import importlib
from collections.abc import Sequence

import torch

from muon_core.options import dtype_name
from muon_core.routing import MUON
from muon_core.variants import Variant
from muon_torch.params import weights
from muon_torch.params.batch import Batch, Update
from muon_torch.params.shard import ParamShard
from muon_torch.variants.hooks import Hooks, Model


def load(variants: Sequence[Variant], model: Model) -> list[Hooks]:
    """Returns the hooks of these variants, but for those that suit none of the model's types."""
    dtypes = {route.param.dtype for route in model.routes.values()}
    wanted = [v for v in variants if v.has_hooks and dtypes & {*v.param_dtypes}]
    files = {v: importlib.import_module(f"{__name__}.{v.name}") for v in wanted}
    return [file.Hooks(variant, model) for variant, file in files.items()]


def acting_on(shard: ParamShard, loaded: Sequence[Hooks]) -> tuple[Hooks, ...]:
    """Returns those of the hooks that act on this parameter."""
    is_muon, enabled = shard.route.rule == MUON, shard.settings.variants
    return tuple(
        hooks
        for hooks in loaded
        if hooks.variant in enabled and (is_muon or hooks.variant.for_adamw)
        if dtype_name(shard.param.dtype) in hooks.variant.param_dtypes and hooks.applies_to(shard)
    )


def have_before(batch: Batch) -> bool:
    """Says whether any of the batch's variants acts before the exchange."""
    return any(
        h.variant.advances or type(h).before is not Hooks.before for h in batch.first.variants
    )


def advance(batch: Batch) -> torch.Tensor | None:
    """Moves the momentum and returns what to orthogonalize, if a variant has a say in that."""
    acting, options = batch.first.variants, batch.options
    if not any(hooks.variant.advances for hooks in acting):
        return None
    old = _momentum(batch)
    if moved := next(filter(None, (hooks.advance(batch, old) for hooks in acting)), None):
        new, x = moved
    else:
        grad, weight = batch.grad, 1 - options.momentum
        new = old.lerp_(grad, weight)
        x = new.lerp(grad, weight) if options.nesterov else new
    for hooks in reversed(acting):
        new = hooks.store_momentum(batch, new)
    batch.state["momentum"] = new
    return x


def before(batch: Batch, x: torch.Tensor) -> torch.Tensor:
    """Passes what is to be orthogonalized through each variant."""
    for hooks in batch.first.variants:
        x = hooks.before(batch, x)
    return x


def communicate(shard: ParamShard) -> bool:
    """Says whether a parameter's variants may make small reduces between the exchanges."""
    return shard.changes_exchange or any(
        hooks.variant.advances or hooks.variant.sums_read_weights for hooks in shard.variants
    )


def direction_sum_bytes(shard: ParamShard) -> int:
    """Returns the size of what `direction_sums` gives for one slab of this parameter."""
    count = sum(hooks.variant.sums for hooks in _summing(shard, on_owner=True))
    return count * shard.route.matrix_view.fan_out * shard.traits.dtype.itemsize


def direction_sums(batch: Batch, direction: torch.Tensor) -> list[torch.Tensor]:
    """Returns the sums that the owner can take, in the order of the variants."""
    for hooks in batch.first.variants:
        hooks.on_owner(batch, direction)
    acting = _summing(batch.first, on_owner=True)
    direction = direction.to(batch.first.traits.dtype) if acting else direction
    return [x for hooks in acting for x in hooks.sums(batch, direction, None)]


def shard_sums(batch: Batch, directions: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns our part of the other sums."""
    if not (acting := _summing(batch.first, on_owner=False)):
        return []
    direction, w = batch.stack(directions), None
    if any(hooks.variant.sums_read_weights for hooks in acting):
        w = batch.stack([*map(weights.load, batch.pieces)])
    return [x for hooks in acting for x in hooks.sums(batch, direction, w)]


def after(
    batch: Batch,
    update: Update,
    of_owner: Sequence[torch.Tensor] = (),
    of_shards: Sequence[torch.Tensor] = (),
) -> Update:
    """Passes the update through each variant, with its own sums. AdamW's parameters have none."""
    left = {True: list(of_owner), False: list(of_shards)}
    for hooks in batch.first.variants:
        where, count = _sums_on_owner(hooks, batch.first), hooks.variant.sums
        update = hooks.after(batch, update, left[where][:count])
        left[where] = left[where][count:]
    if update.neuron_gain is not None:
        gain = update.gain * batch.local(update.neuron_gain)
        update = update._replace(gain=gain, neuron_gain=None)
    for hooks in batch.first.variants:
        hooks.measure(batch, update, functools.partial(_momentum, batch))
    return update


def _summing(shard: ParamShard, on_owner: bool) -> list[Hooks]:
    return [h for h in shard.variants if h.variant.sums and _sums_on_owner(h, shard) == on_owner]


def _sums_on_owner(hooks: Hooks, shard: ParamShard) -> bool:
    """The owner has no weights, and its result may yet be rounded or spread out."""
    return not (hooks.variant.sums_read_weights or shard.changes_exchange)


def _momentum(batch: Batch) -> torch.Tensor:
    momentum = batch.state["momentum"]
    for hooks in batch.first.variants:
        momentum = hooks.load_momentum(batch, momentum)
    return momentum
