"""Runs the variants that `muon_core.variants` declares, each from the file of its name here."""

import functools
import importlib
from collections.abc import Sequence

import jax

from muon_core.routing import MUON
from muon_core.variants import Variant
from muon_jax.params import weights
from muon_jax.params.shard import ParamShard, Update
from muon_jax.scalars import like
from muon_jax.variants.hooks import Context, Hooks

Sums = list[Sequence[jax.Array]]


def load(variants: Sequence[Variant], model: Context) -> list[Hooks]:
    """Returns the hooks of these variants."""
    files = {v: importlib.import_module(f"{__name__}.{v.name}") for v in variants if v.has_hooks}
    return [file.Hooks(variant, model) for variant, file in files.items()]


def acting_on(shard: ParamShard, enabled: Sequence[Hooks]) -> list[Hooks]:
    """Returns those of the hooks that act on this parameter."""
    is_muon, dtype = shard.route.rule == MUON, shard.route.param.dtype
    return [
        hooks
        for hooks in enabled
        if (is_muon or hooks.variant.for_adamw)
        and dtype in hooks.variant.param_dtypes
        and hooks.applies_to(shard)
    ]


def advance(acting: Sequence[Hooks], shard: ParamShard) -> jax.Array | None:
    """Moves the momentum and returns what to orthogonalize, if a variant has a say in that."""
    if not any(hooks.variant.advances for hooks in acting):
        return None
    old, options = _momentum(acting, shard), shard.options
    if moved := next(filter(None, (hooks.advance(shard, old) for hooks in acting)), None):
        new, x = moved
    else:
        decay = like(options.momentum, old)
        new = decay * old + (1 - decay) * shard.grad
        x = decay * new + (1 - decay) * shard.grad if options.nesterov else new
    for hooks in reversed(acting):
        new = hooks.store_momentum(shard, new)
    shard.state["momentum"] = new.astype(shard.state["momentum"].dtype)
    return x


def before(acting: Sequence[Hooks], shard: ParamShard, x: jax.Array) -> jax.Array:
    """Passes what is to be orthogonalized through each variant."""
    for hooks in acting:
        x = hooks.before(shard, x)
    return x


def sums(acting: Sequence[Hooks], shard: ParamShard, direction: jax.Array) -> Sums:
    """Returns each variant's sums, reduced over the mesh. AdamW's parameters have none."""
    found: Sums = []
    for hooks in acting:
        parts: Sequence[jax.Array] = ()
        if shard.route.rule == MUON:
            w = weights.load(shard) if hooks.variant.sums_read_weights else None
            parts = hooks.sums(shard, direction, w)
        found.append([shard.layout.whole_sum(x, shard.view.inputs) for x in parts])
    return found


def after(acting: Sequence[Hooks], shard: ParamShard, update: Update, totals: Sums) -> Update:
    """Passes the update through each variant."""
    for hooks, own in zip(acting, totals, strict=True):
        update = hooks.after(shard, update, own)
    if update.neuron_gain is not None:
        gain = update.gain * shard.local(update.neuron_gain)
        update = update._replace(gain=gain, neuron_gain=None)
    for hooks in acting:
        hooks.measure(shard, update, functools.partial(_momentum, acting, shard))
    return update


def _momentum(acting: Sequence[Hooks], shard: ParamShard) -> jax.Array:
    momentum = shard.state["momentum"]
    for hooks in acting:
        momentum = hooks.load_momentum(shard, momentum)
    return momentum.astype(shard.grad.dtype)
