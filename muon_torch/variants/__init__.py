"""Runs the variants that `muon_core.variants` declares, each from the file of its name here."""

import functools
import importlib
from collections.abc import Sequence

import torch

from muon_core.variants import Variant
from muon_torch.batch import Batch, Pieces, Update
from muon_torch.ops import ShardOps
from muon_torch.plan.member import Member
from muon_torch.variants.hooks import Context, Hooks


def load(variants: Sequence[Variant], dtypes: set[str], model: Context) -> list[Hooks]:
    """Returns the hooks of these variants, but for those that suit none of the model's types."""
    wanted = [v for v in variants if v.has_hooks and dtypes & {*v.param_dtypes}]
    files = {v: importlib.import_module(f"{__name__}.{v.name}") for v in wanted}
    return [file.Hooks(variant, model) for variant, file in files.items()]


def acting_on(
    member: Member, enabled: Sequence[Variant], loaded: Sequence[Hooks]
) -> tuple[Hooks, ...]:
    """Returns those of the hooks that act on a parameter whose group has these variants."""
    return tuple(
        hooks
        for hooks in loaded
        if hooks.variant in enabled and (member.is_muon or hooks.variant.for_adamw)
        if member.route.param.dtype in hooks.variant.param_dtypes and hooks.applies_to(member)
    )


def have_before(batch: Batch) -> bool:
    """Says whether any of the batch's variants acts before the exchange, outside its back end."""
    if not (hooks := batch.first.hooks):
        return False
    acting = [x for x in hooks if x.variant.name not in batch.first.backend.built_in]
    return bool([x for x in acting if x.variant.advances or type(x).before is not Hooks.before])


def advance(batch: Batch) -> torch.Tensor | None:
    """Moves the momentum and returns what to orthogonalize, if a variant has a say in that."""
    acting, options = batch.first.hooks, batch.options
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
    for hooks in batch.first.hooks:
        x = hooks.before(batch, x)
    return x


def owner_sums(batch: Batch, direction: torch.Tensor) -> list[torch.Tensor]:
    """Returns the sums that the owner can take, in the order of the variants."""
    for hooks in batch.first.hooks:
        hooks.on_owner(batch, direction)
    if not (acting := batch.first.hooks and batch.first.summing(on_owner=True)):
        return []
    direction = direction.to(batch.first.dtype)
    return [x for hooks in acting for x in hooks.sums(batch, direction, None)]


def shard_sums(batch: Batch, direction: Pieces) -> Sequence[torch.Tensor]:
    """Returns the other sums, which one reduce completes."""
    if not (acting := batch.first.hooks and batch.first.summing(on_owner=False)):
        return []
    x, w = batch.stack(direction.views()), None
    if any(hooks.variant.sums_read_weights for hooks in acting):
        w = batch.stack(batch.weights())
    ours = torch.stack([part for hooks in acting for part in hooks.sums(batch, x, w)])
    return ShardOps(batch).completed(ours, batch.view.inputs).unbind()


def after(
    batch: Batch,
    update: Update,
    of_owner: Sequence[torch.Tensor] = (),
    of_shards: Sequence[torch.Tensor] = (),
) -> Update:
    """Passes the update through each variant, with its own sums. AdamW's parameters have none."""
    if not batch.first.hooks:
        return update
    left = {True: list(of_owner), False: list(of_shards)}
    for hooks in batch.first.hooks:
        where, count = hooks in batch.first.summing(on_owner=True), hooks.variant.sums
        update = hooks.after(batch, update, left[where][:count])
        left[where] = left[where][count:]
    if update.neuron_gain is not None:
        gain = update.gain * batch.local(update.neuron_gain)
        update = update._replace(gain=gain, neuron_gain=None)
    for hooks in batch.first.hooks:
        hooks.measure(batch, update, functools.partial(_momentum, batch))
    return update


def _momentum(batch: Batch) -> torch.Tensor:
    momentum = batch.state["momentum"]
    for hooks in batch.first.hooks:
        momentum = hooks.load_momentum(batch, momentum)
    return momentum
