"""Newton-Schulz on whole slabs on one device: batches by shape, in chunks of bounded memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_core.newton_schulz import newton_schulz
from muon_core.options import Iteration, working_dtype
from muon_core.schedule import Schedule, schedule
from muon_jax import exact
from muon_jax.products import Products


def orthogonalize_slabs(
    slabs: Sequence[jax.Array], views: Sequence[View], eps: Any, iteration: Iteration, platform: str
) -> list[jax.Array]:
    """Orthogonalizes every matrix in each (slabs, fan_out, fan_in) array, keeping its type."""
    cuts = [view.cut(x) for x, view in zip(slabs, views, strict=True)]
    pieces = [piece for cut in cuts for piece in cut]
    wide = [x.mT if x.shape[1] > x.shape[2] else x for x in pieces]
    for same in positions_by((x.shape[1:], x.dtype) for x in wide).values():
        batch = _in_chunks(jnp.concatenate([wide[i] for i in same]), eps, iteration, platform)
        for i, x in zip(same, split_like(batch, [wide[i] for i in same]), strict=True):
            pieces[i] = x.mT if pieces[i].shape != x.shape else x
    done = iter(pieces)
    return [
        view.join(list(itertools.islice(done, len(cut))), jnp.concatenate)
        for view, cut in zip(views, cuts, strict=True)
    ]


def split_like(x: jax.Array, parts: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Undoes `jnp.concatenate(parts)`."""
    return lax.split(x, [len(part) for part in parts])


@functools.partial(jax.jit, static_argnames=("iteration", "platform"))
def _in_chunks(batch: jax.Array, eps: Any, iteration: Iteration, platform: str) -> jax.Array:
    """Overwrites one chunk after another, so neither program nor workspace grows with the batch."""
    count, n, m = batch.shape
    plan = schedule(n, m, iteration, platform, batch.dtype.name)
    if count <= plan.chunk:
        return _iterate(batch, eps, iteration, plan)
    # A chunk size that divides the batch spares compiling the iteration again for the rest.
    size = next((s for s in range(plan.chunk, plan.chunk // 2, -1) if count % s == 0), plan.chunk)

    def overwrite(batch: jax.Array, start: Any, length: int) -> jax.Array:
        chunk = lax.dynamic_slice_in_dim(batch, start, length)
        return lax.dynamic_update_slice_in_dim(
            batch, _iterate(chunk, eps, iteration, plan), start, 0
        )

    batch = lax.fori_loop(0, count // size, lambda i, x: overwrite(x, i * size, size), batch)
    return overwrite(batch, count - count % size, count % size) if count % size else batch


def _iterate(u: jax.Array, eps: Any, iteration: Iteration, plan: Schedule) -> jax.Array:
    if iteration.reproducible:

        @sequential_vmap  # A batched product would be made outside the float64 context.
        def exactly(u: jax.Array, eps: Any) -> jax.Array:
            with exact.arithmetic() as ops:
                return newton_schulz(u, eps, iteration, plan, ops)

        return exactly(u, eps)
    wide = u.astype("float64" if plan.dtype == "float64" else working_dtype(u.dtype.name))
    return newton_schulz(wide, eps, iteration, plan, Products(plan.edges)).astype(u.dtype)
