"""The exchange under Auto axes, where only the compiler knows the shardings.

The exchange needs a spec for each array, and the compiler moves an array that lies otherwise. So
any spec gives the right values, and a good one saves the move. Barriers on both sides keep the spec
from spreading to the state and the updates.

An array that has a hint goes by it. The others are stacked by family, so that the compiler moves
all layers at once, and `guess.py` says where to.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_jax.backends import stacking
from muon_jax.distributed import barrier
from muon_jax.distributed.guess import guess
from muon_jax.params.layout import Layout, Matrices, sharded_like

Arrays = list[jax.Array]
# Orthogonalizes arrays of known layouts. Those without a mesh are left to the compiler. Any
# figures of each slab follow the directions.
Exchange = Callable[[Arrays, Sequence[Matrices]], Arrays]


class _Trip(NamedTuple):
    """An array for the exchange, its layout there, and what turns its result into the members'."""

    array: jax.Array
    matrices: Matrices
    back: Callable[[jax.Array], Arrays]


def around(
    exchange: Exchange,
    arrays: Arrays,
    params: Sequence[Matrices],
    mesh: Mesh | AbstractMesh,
    share_replicas: bool,
    platform: str,
) -> Arrays:
    """Returns what `exchange` makes of the arrays, each sharded as its array is, and any figures.

    Args:
        exchange: The exchange.
        arrays: The arrays.
        params: Their views, and what is known of their layouts.
        mesh: The mesh that they lie on.
        share_replicas: The keyword of that name.
        platform: The platform that the program is compiled for.
    """
    results = list(arrays)
    figures: dict[int, jax.Array] = {}
    trips: dict[tuple[int, ...], _Trip] = {}  # By the positions of their members.
    unknown: dict[int, Matrices] = {}
    for i, (x, (view, layout)) in enumerate(zip(arrays, params, strict=True)):
        on_mesh = dataclasses.replace(layout, mesh=mesh)
        hinted = on_mesh.as_hinted(x.shape)
        # A guess would send matrices along every mesh axis, those of replicas too.
        if not barrier.is_supported() or not (hinted or share_replicas):
            y, *measured = exchange([x], [Matrices(view, Layout(None, ((),) * x.ndim))])
            results[i] = layout.constrain(y)
            figures |= zip([i], measured, strict=False)
        elif hinted:
            trips[i,] = _Trip(barrier.closed(x), Matrices(view, hinted), _alone)
        else:
            unknown[i] = Matrices(view, dataclasses.replace(on_mesh, hidden=False, hints=()))

    positions = list(unknown)
    for same in positions_by((unknown[i], arrays[i].dtype) for i in positions).values():
        members = tuple(positions[i] for i in same)
        trips[members] = _stacked([arrays[i] for i in members], unknown[members[0]], mesh, platform)

    if trips:
        done = exchange([t.array for t in trips.values()], [t.matrices for t in trips.values()])
        for (members, trip), y in zip(trips.items(), done, strict=False):
            for i, part in zip(members, trip.back(y), strict=True):
                results[i] = barrier.closed(part)
        for (members, trip), y in zip(trips.items(), done[len(trips) :], strict=False):
            shape = by_slab(arrays[members[0]], params[members[0]].view).shape
            sums = by_slab(y, trip.matrices.view).reshape(len(members), *shape)
            figures |= zip(members, jnp.unstack(sums), strict=True)
    directions = [sharded_like(x, y) for x, y in zip(arrays, results, strict=True)]
    return directions + [figures[i] for i in sorted(figures)]


def by_slab(x: jax.Array, view: View) -> jax.Array:
    """Sums each slab, keeping the axes."""
    return x.sum(view.outputs + view.inputs, keepdims=True)


def _alone(result: jax.Array) -> Arrays:
    return [result]


def _stacked(arrays: Arrays, member: Matrices, mesh: Mesh | AbstractMesh, platform: str) -> _Trip:
    """Stacks a family and moves it in stages. The result goes back through the same shardings."""
    matrices, specs = guess(member, len(arrays))
    stack = jnp.stack([barrier.one_way(x) for x in arrays])
    stages = [stack.reshape(matrices.view.shape)]
    for spec in specs:
        sharding = NamedSharding(mesh, spec)
        stages.append(lax.with_sharding_constraint(barrier.one_way(stages[-1]), sharding))

    def back(result: jax.Array) -> Arrays:
        for stage in reversed(stages):
            result = sharded_like(stage, barrier.closed(result))
        return stacking.members(sharded_like(stack, result.reshape(stack.shape)), platform)

    return _Trip(barrier.closed(stages[-1]), matrices, back)
