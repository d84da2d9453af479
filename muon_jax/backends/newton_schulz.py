"""Newton-Schulz on whole slabs on one device: batches by shape, in chunks of bounded memory."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_core.newton_schulz.plan import NSPlan, ns_plan, shared_launches
from muon_core.options import Iteration
from muon_jax import backends
from muon_jax.backends.products import Products
from muon_jax.backends.stacking import FEW, LARGE, end_to_end, stack, unstack

# For many small matrices on a CPU: up to this many elements of one shape do better in one batch.
_CACHE = 2**16
# The elements that are worth a lane, and a batch of their own.
_LANE, _LEAST_BATCH = 2**18, 2**15
# The batches of a lane. More need less memory, but each is an iteration to compile.
_TURNS = 6
# The elements that iterate at once, unless they fill all lanes. JAX 0.12 wakes threads for a
# batch of products, at a loss.
_SMALL_CHUNK = 2**14 if jax.__version_info__ < (0, 12) else 2**12


def orthogonalize_slabs(
    slabs: Sequence[jax.Array], views: Sequence[View], eps: Any, iteration: Iteration, platform: str
) -> list[jax.Array]:
    """Orthogonalizes every matrix in each (slabs, fan_out, fan_in) array, keeping its type."""
    backend: Any = backends.of(iteration.backend)
    backend.check(platform)
    cuts = [view.cut(x) for x, view in zip(slabs, views, strict=True)]
    pieces = [piece for cut in cuts for piece in cut]
    forms = [
        _form(piece.shape, view, iteration)
        for cut, view in zip(cuts, views, strict=True)
        for piece in cut
    ]
    stored = [x.mT if form.transposed else x for x, form in zip(pieces, forms, strict=True)]
    keys = [(x.shape[1:], x.dtype, form.by_columns) for x, form in zip(stored, forms, strict=True)]
    groups: list[_Group] = []
    small: list[_Group] = []
    for (shape, dtype, by_columns), same in positions_by(keys).items():
        plan = ns_plan(*shape, iteration, platform, dtype.name)
        sizes = [stored[i].size for i in same]
        is_small = plan.lanes > 1 and len(same) > FEW and max(sizes) < LARGE and sum(sizes) > _CACHE
        found = _groups(same, [len(stored[i]) for i in same], plan, by_columns)
        (small if is_small else groups).extend(found)

    def keep(places: list[int], results: Sequence[jax.Array]) -> None:
        for i, x in zip(places, results, strict=True):
            pieces[i] = (x.mT if forms[i].transposed else x).astype(stored[i].dtype)

    for turns in _lanes(small, stored):
        batch = None
        for same, _, plan, by_columns in turns:
            xs = [stored[i] for i in same]
            batch = stack(xs, platform, batch, singly=True)
            batch = _in_chunks(batch, eps, iteration, plan, platform, by_columns)
            keep(same, unstack(batch, xs, platform, singly=True))

    batches: Sequence[Any] = [None]
    for launch in shared_launches([(x.matrices / x.plan.chunk, x.plan) for x in groups]):
        places, _, (plan, *_), turned = zip(*(groups[at] for at in launch), strict=True)
        parts = [[stored[i] for i in same] for same in places]
        if plan.shares:  # Each is normalized as it is read, so only half precision is stacked.
            parts = [[backend.normalized(x, eps, iteration, plan) for x in xs] for xs in parts]
            batches = [*map(end_to_end, parts)]
        else:
            batches = [stack(parts[0], platform, batches[0])]
        if len(batches) == 1:
            batches = [_in_chunks(batches[0], eps, iteration, plan, platform, turned[0])]
        else:
            batches = _together(batches, iteration, plan, turned)
        for same, batch, xs in zip(places, batches, parts, strict=True):
            keep(same, unstack(batch, xs, platform))
    done = iter(pieces)
    return [
        view.join(list(itertools.islice(done, len(cut))), jnp.concatenate)
        for view, cut in zip(views, cuts, strict=True)
    ]


class _Group(NamedTuple):
    """The positions of arrays that are stacked into one batch."""

    places: list[int]
    matrices: int
    plan: NSPlan
    by_columns: bool


def _groups(places: list[int], counts: list[int], plan: NSPlan, by_columns: bool) -> list[_Group]:
    """Stacks alike arrays: all of them, or in shared launches only as many as fill a chunk.

    A loop over a larger stack would hold all of it at once, and copy each result into it.
    """
    groups: list[_Group] = []
    for place, count in zip(places, counts, strict=True):
        if not groups or (plan.shares and groups[-1].matrices + count > plan.chunk):
            groups.append(_Group([], 0, plan, by_columns))
        groups[-1].places.append(place)
        groups[-1] = groups[-1]._replace(matrices=groups[-1].matrices + count)
    return groups


def _lanes(groups: Sequence[_Group], arrays: Sequence[jax.Array]) -> list[list[_Group]]:
    """Deals many small matrices to a CPU's cores, each of which takes its batches in turn.

    One batch for each shape would hold all of them several times over, and outgrow the cache.
    """
    total = sum(arrays[i].size for group in groups for i in group.places)
    count = min(max(2, total // _LANE), max((x.plan.lanes for x in groups), default=0))
    lanes: list[list[_Group]] = [[] for _ in range(count)]
    for places, matrices, plan, by_columns in groups:
        size = math.prod(arrays[places[0]].shape[1:])
        chunk = plan.chunk if total >= plan.lanes * _LANE else max(1, _SMALL_CHUNK // size)
        plan = dataclasses.replace(plan, lanes=1, chunk=chunk)
        batches = math.ceil(matrices * size / max(_LEAST_BATCH, total / (count * _TURNS)))
        for same in np.array_split(places, min(batches, len(places))):
            idlest = min(lanes, key=lambda lane: sum(x.matrices * x.plan.flops for x in lane))
            idlest.append(
                _Group(same.tolist(), sum(len(arrays[i]) for i in same), plan, by_columns)
            )
    return lanes


class _Form(NamedTuple):
    """Matrices are stacked as they lie in memory, since a transpose would copy all of them.

    Attributes:
        transposed: Whether they lie as (fan_in, fan_out).
        by_columns: Whether the iteration must see the transpose of what lies there.
    """

    transposed: bool
    by_columns: bool


def _form(shape: tuple[int, ...], view: View, iteration: Iteration) -> _Form:
    _, fan_out, fan_in = shape
    transposed = max(view.outputs) > max(view.inputs)
    if (
        fan_out == fan_in
        and iteration.preconditioning != "aol"
        and not iteration.backend.fixed_order
    ):
        return _Form(transposed, False)  # Either way round gives the same update.
    sees_transpose = fan_out > fan_in  # The iteration wants the short side first.
    return _Form(transposed, by_columns=transposed != sees_transpose)


@jax.jit(static_argnames=("iteration", "plan", "by_columns"))
def _together(
    batches: Sequence[jax.Array], iteration: Iteration, plan: NSPlan, by_columns: tuple[bool, ...]
) -> list[jax.Array]:
    """Iterates on normalized batches that have one short side, and fit one chunk."""

    def turned(xs: Sequence[jax.Array]) -> list[jax.Array]:
        return [x.mT if turns else x for x, turns in zip(xs, by_columns, strict=True)]

    backend: Any = backends.of(iteration.backend)
    return turned(backend.together(turned(batches), by_columns, iteration, plan))


@jax.jit(static_argnames=("iteration", "plan", "platform", "by_columns"))
def _in_chunks(
    batch: jax.Array, eps: Any, iteration: Iteration, plan: NSPlan, platform: str, by_columns: bool
) -> jax.Array:
    """Overwrites one chunk after another, so neither program nor workspace grows with the batch."""
    count = len(batch)
    ops = Products(plan.edges, by_columns, on_cpu=platform == "cpu")
    iterate = backends.of(iteration.backend).iterate

    def lane(u: jax.Array) -> jax.Array:
        if plan.shares:
            return _together([u], iteration, plan, (by_columns,))[0]
        x = iterate(u.mT if by_columns else u, eps, iteration, plan, ops)
        return x.mT if by_columns else x

    def in_lanes(chunk: jax.Array) -> jax.Array:
        lanes = math.ceil(plan.lanes * len(chunk) / plan.chunk)
        if lanes == 1:
            return lane(chunk)
        return jnp.concatenate([*map(lane, jnp.array_split(chunk, lanes))])

    if count <= plan.chunk:
        return in_lanes(batch)
    # A chunk size that divides the batch spares compiling the iteration again for the rest.
    size = next((s for s in range(plan.chunk, plan.chunk // 2, -1) if count % s == 0), plan.chunk)

    def overwrite(batch: jax.Array, start: Any, length: int) -> jax.Array:
        chunk = in_lanes(lax.dynamic_slice_in_dim(batch, start, length))
        return lax.dynamic_update_slice_in_dim(batch, chunk, start, 0)

    batch = lax.fori_loop(0, count // size, lambda i, x: overwrite(x, i * size, size), batch)
    return overwrite(batch, count - count % size, count % size) if count % size else batch
