"""The pipeline. `muon_torch/step.py` has the same stages.

```text
on the shards   momentum -> variants: before
on the owner    exchange -> Newton-Schulz -> exchange back
on the shards   variants: sums -> one small reduce -> variants: after -> apply
```
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.backends import PLAIN
from muon_core.options import Iteration, Options
from muon_core.routing import MUON
from muon_core.scalings import is_traced
from muon_jax import adamw, backends, scalars, variants
from muon_jax.backends.newton_schulz import orthogonalize_slabs
from muon_jax.distributed import exchange
from muon_jax.distributed.transit import Transit
from muon_jax.params.layout import Matrices
from muon_jax.params.shard import ParamShard, Update
from muon_jax.variants.hooks import Hooks

# The owner's stage, between the two exchanges. Without a mesh every device is its own owner.
orthogonalize = functools.partial(exchange.round_trip, orthogonalize_slabs)


def run(
    shards: Mapping[str, ParamShard],
    options: Options,
    iteration: Iteration,
    enabled: Sequence[Hooks],
    count: jax.Array,
) -> dict[str, jax.Array]:
    """Returns each parameter's update in step number `count`, and moves its shard's state."""
    backend = backends.of(iteration.backend)
    acting = {name: variants.acting_on(shard, enabled) for name, shard in shards.items()}
    muon = {name: shard for name, shard in shards.items() if shard.route.rule == MUON}

    ahead = [_advance(backend, acting[name], shard) for name, shard in muon.items()]

    matrices = [Matrices(shard.view, shard.layout) for shard in muon.values()]
    transit = Transit(options.dion_fraction, options.wire_dtype == "int8", options.diagnostics)
    done = orthogonalize(
        ahead, matrices, options.eps, iteration, options.share_replicas, transit, count
    )

    updates = {}
    for (name, shard), (x, deviation) in zip(muon.items(), done, strict=True):
        update = Update(x, _scale(shard, x), _decay(shard), deviation=deviation)
        updates[name] = _update(backend, acting[name], shard, update)
    for name, shard in shards.items():
        if name not in muon:
            update = Update(adamw.direction(shard), 1.0, _decay(shard))
            updates[name] = _update(backends.of(PLAIN), acting[name], shard, update)
    return updates


def _scale(shard: ParamShard, x: jax.Array) -> jax.Array:
    if is_traced(scaling := shard.options.scaling):  # The scale is proportional to a number.
        return scalars.like(scaling, x) * shard.local(jnp.asarray(shard.view.scale(1.0), x.dtype))
    return shard.local(jnp.asarray(shard.view.scale(scaling), x.dtype))


def _decay(shard: ParamShard) -> Any:
    route, options = shard.route, shard.options
    if not route.decay:
        return 0.0
    decay = options.weight_decay if route.rule == MUON else options.adam_weight_decay
    return shard.local(scalars.scaled(decay, route.decay_scale, options, shard.layout))


def _advance(backend: backends.Plain, acting: Sequence[Hooks], shard: ParamShard) -> jax.Array:
    x = variants.advance(acting, shard)
    return variants.before(acting, shard, backend.advance(shard) if x is None else x)


def _update(
    backend: backends.Plain, acting: Sequence[Hooks], shard: ParamShard, update: Update
) -> jax.Array:
    totals = variants.sums(acting, shard, update.direction)
    return backend.apply(shard, variants.after(acting, shard, update, totals))
