"""Orthogonalizes sharded parameters under `shard_map`: each matrix once, on one owner."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from muon_core import planner
from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_core.options import HALF_DTYPES, Iteration
from muon_core.schedule import slab_flops
from muon_jax import exact, wire
from muon_jax.mesh import Axes, Layout
from muon_jax.newton_schulz import orthogonalize_slabs
from muon_jax.rounds import Team, even_round, mixed_round


class Leaf(NamedTuple):
    """What a parameter's matrices are, and where they lie."""

    view: View
    layout: Layout


def orthogonalize_leaves(
    arrays: Sequence[jax.Array],
    leaves: Sequence[Leaf],
    eps: Any,
    iteration: Iteration,
    share_replicas: bool = True,
) -> list[jax.Array]:
    """Orthogonalizes the matrices of float32 or float64 arrays, keeping shapes and shardings."""
    results = list(arrays)
    # Stacking arrays of unknown layouts would make the compiler reshard them, so those go alone.
    keys = [(leaf.layout.mesh, i if leaf.layout.hidden else None) for i, leaf in enumerate(leaves)]
    for same in positions_by(keys).values():
        plan = _Plan(tuple(leaves[i] for i in same), iteration, share_replicas)
        for i, x in zip(same, _on_mesh([arrays[i] for i in same], eps, plan), strict=True):
            results[i] = x
    return results


@dataclasses.dataclass(frozen=True)
class _Plan:
    leaves: tuple[Leaf, ...]
    iteration: Iteration
    share_replicas: bool


@functools.partial(jax.jit, static_argnames="plan")
def _on_mesh(arrays: list[jax.Array], eps: Any, plan: _Plan) -> list[jax.Array]:
    layout = plan.leaves[0].layout
    if layout.hidden:
        (x,), (leaf,) = arrays, plan.leaves
        alone = (Leaf(leaf.view, Layout(None, ((),) * x.ndim)),)
        whole = layout.replicated(x.ndim).constrain(x)
        (y,) = _on_target([whole], eps, dataclasses.replace(plan, leaves=alone))
        return [jnp.where(False, x, layout.constrain(y))]  # The unused x passes its sharding on.
    rest = [axis for axis in layout.mesh_axes if axis not in layout.manual]
    specs = [leaf.layout.spec(rest) for leaf in plan.leaves]
    body = functools.partial(_on_target, plan=plan)
    return layout.shard_map(body, (specs, jax.P()), specs)(arrays, eps)


def _on_target(arrays: list[jax.Array], eps: Any, plan: _Plan) -> list[jax.Array]:
    """Lets the platform being compiled for, not the host's, choose the dtype and the blocks."""
    cpu, gpu, tpu = (functools.partial(_on_device, plan, name) for name in ("cpu", "gpu", "tpu"))
    if plan.iteration.reproducible:
        tpu = exact.refuse_tpu  # type: ignore[assignment]
    return lax.platform_dependent(arrays, eps, cpu=cpu, tpu=tpu, default=gpu)


def _on_device(plan: _Plan, platform: str, arrays: list[jax.Array], eps: Any) -> list[jax.Array]:
    """The per-device body: matrix view, exchange, Newton-Schulz, and all the way back."""
    leaves = plan.leaves
    ordered = [x.transpose(leaf.view.order) for x, leaf in zip(arrays, leaves, strict=True)]
    slabs = [_as_slabs(x, leaf.view) for x, leaf in zip(ordered, leaves, strict=True)]
    keys = [
        (*_team(leaf, plan.share_replicas), x.dtype) for x, leaf in zip(arrays, leaves, strict=True)
    ]
    for (team, *_), same in positions_by(keys).items():
        mine, views = [slabs[i] for i in same], [leaves[i].view for i in same]
        if team.size == 1:
            mine = orthogonalize_slabs(mine, views, eps, plan.iteration, platform)
        else:
            kinds = [_kind(leaves[i], team.shards) for i in same]
            mine = _share(team, mine, kinds, eps, plan.iteration, platform)
        for i, x in zip(same, mine, strict=True):
            slabs[i] = x
    return [
        x.reshape(like.shape).transpose(leaf.view.inverse)
        for x, like, leaf in zip(slabs, ordered, leaves, strict=True)
    ]


def _share(
    team: Team,
    slabs: list[jax.Array],
    kind_of: list[wire.Kind],
    eps: Any,
    iteration: Iteration,
    platform: str,
) -> list[jax.Array]:
    """Divides the slabs of each kind evenly, then runs what is left of all kinds side by side."""
    dtype = slabs[0].dtype.name
    iteration = dataclasses.replace(iteration, dtype=iteration.dtype_on(platform, dtype))
    wire_dtype = iteration.dtype if iteration.dtype in HALF_DTYPES else dtype
    members = positions_by(kind_of)

    def work(kinds: Sequence[wire.Kind], received: dict[int, jax.Array]) -> dict[int, jax.Array]:
        whole = [kinds[i].assemble(wire.decode(x)) for i, x in received.items()]
        done = orthogonalize_slabs(
            whole, [kinds[i].view for i in received], eps, iteration, platform
        )
        return {
            i: kinds[i].disassemble(x.astype(wire_dtype))
            for i, x in zip(received, done, strict=True)
        }

    results: dict[wire.Kind, list[jax.Array]] = {kind: [] for kind in members}
    left: dict[wire.Kind, jax.Array] = {}
    for kind, same in members.items():
        stack = jnp.concatenate([wire.encode(slabs[i], wire_dtype) for i in same])
        even = len(stack) - len(stack) % team.size
        if even:
            results[kind].append(even_round(team, stack[:even], functools.partial(work, [kind])))
        if even < len(stack):
            left[kind] = stack[even:]
    if left:
        costs = [
            planner.Stack(len(x), slab_flops(kind.view, iteration, platform, dtype))
            for kind, x in left.items()
        ]
        crews = planner.side_by_side(costs, team.size)
        shapes = [kind.shard_shape for kind in left]
        done = mixed_round(team, crews, [*left.values()], shapes, functools.partial(work, [*left]))
        for kind, x in zip(left, done, strict=True):
            results[kind].append(x)

    out = list(slabs)
    for kind, same in members.items():
        pieces = lax.split(jnp.concatenate(results[kind]), [len(slabs[i]) for i in same])
        for i, x in zip(same, pieces, strict=True):
            out[i] = x.astype(dtype)
    return out


def _as_slabs(ordered: jax.Array, view: View) -> jax.Array:
    """Merges the batch, output and input axes of a shard."""
    columns = math.prod(ordered.shape[-len(view.inputs) :])
    return ordered.reshape(math.prod(ordered.shape[: len(view.batch)]), -1, columns)


def _team(leaf: Leaf, share_replicas: bool) -> tuple[Team, Axes]:
    """Returns who shares this leaf's slabs, and the mesh axes along which the slabs differ."""
    view, layout = leaf
    shards, batch = layout.along(view.outputs + view.inputs), layout.along(view.batch)
    replicas = tuple(axis for axis in layout.mesh_axes if axis not in shards + batch)
    return Team(shards, replicas if share_replicas else ()), batch


def _kind(leaf: Leaf, shards: Axes) -> wire.Kind:
    view, layout = leaf
    axes = tuple(tuple(map(shards.index, layout.axes[i])) for i in view.outputs + view.inputs)
    return wire.Kind(view.slab, tuple(layout.size([axis]) for axis in shards), axes)
