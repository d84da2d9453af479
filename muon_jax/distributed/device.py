"""What each device does in the exchange: it sends shards, owns some slabs, and gets results."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from muon_core.arithmetic import lines
from muon_core.arithmetic.ops import exponents
from muon_core.distributed import planner
from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_core.newton_schulz.plan import slab_flops
from muon_core.options import HALF_DTYPES, Iteration
from muon_jax.backends import stacking
from muon_jax.backends.target import Target
from muon_jax.distributed import transit, wire
from muon_jax.distributed.rounds import ExchangeGroup, Form, Results, even_round, mixed_round
from muon_jax.distributed.transit import Transit
from muon_jax.params.layout import Axes, Matrices
from muon_jax.params.ops import Ops

Arrays = list[jax.Array]
# What an owner does with whole slabs. It also takes their views, eps, iteration and platform.
OnOwner = Callable[[Sequence[jax.Array], Sequence[View], Any, Iteration, str], list[jax.Array]]

# The elements of a device's shards that a CPU sends at once. Each load is an iteration to compile.
_CPU_LOAD, _MOST_LOADS = 2**27, 4


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that shapes the program of one exchange."""

    on_owner: OnOwner
    params: tuple[Matrices, ...]
    iteration: Iteration
    share_replicas: bool
    transit: Transit


def on_device(plan: Plan, target: Target, arrays: Arrays, scalars: Sequence[Any]) -> Arrays:
    """The per-device body: matrix view, exchange, the owner's work, and all the way back."""
    platform = target.platform
    iteration = dataclasses.replace(plan.iteration, backend=plan.iteration.backend.on(platform))
    plan = dataclasses.replace(plan, iteration=iteration)
    params = plan.params
    ordered = [x.transpose(param.view.order) for x, param in zip(arrays, params, strict=False)]
    keys = [
        (*_exchange_group(param, plan.share_replicas), x.dtype)
        for x, param in zip(ordered, params, strict=True)
    ]
    results: dict[int, jax.Array] = {}
    for (group, *_), same in positions_by(keys).items():
        parcels = [_parcel(ordered[i], params[i], group, plan.transit) for i in same]
        mine, kinds = [x.slabs for x in parcels], [x.kind for x in parcels]
        if group.size > 1 or plan.transit.int8:  # The rounding is the same without a mesh.
            done = _share(group, mine, kinds, scalars, plan, platform)
        else:  # A parameter's own view tells how its matrices lie in memory.
            if not plan.transit.fraction:
                kinds = [wire.Kind(params[i].view, (), ()) for i in same]
            done = _own(mine, kinds, scalars[0], plan, platform)
        for i, parcel, (x, *figures) in zip(same, parcels, done, strict=True):
            view, shape = params[i].view, ordered[i].shape
            results[i] = parcel.unpack(x).reshape(shape).transpose(view.inverse)
            for x in figures:  # Each shard holds its share.
                x = x.reshape(shape[: len(view.batch)] + (1,) * len(view.slab.shape))
                results[len(params) + i] = x.transpose(view.inverse) / math.prod(parcel.kind.sizes)
    return [results[i] for i in range(len(results))]


def _parcel(x: jax.Array, param: Matrices, group: ExchangeGroup, how: Transit) -> transit.Parcel:
    kind = _kind(param, group.shards)
    return transit.pack(_as_slabs(x, param.view), param, kind, group.shards, how.fraction)


def _own(
    slabs: Arrays, kinds: Sequence[wire.Kind], eps: Any, plan: Plan, platform: str
) -> list[Results]:
    def iterate(slabs: Sequence[jax.Array], views: Sequence[View]) -> Arrays:
        return plan.on_owner(slabs, views, eps, plan.iteration, platform)

    ns_dtype = plan.iteration.dtype_on(platform, slabs[0].dtype.name)
    return transit.own(iterate, slabs, kinds, plan.transit, ns_dtype)


def _share(
    group: ExchangeGroup,
    slabs: Arrays,
    kind_of: list[wire.Kind],
    scalars: Sequence[Any],
    plan: Plan,
    platform: str,
) -> list[Results]:
    """Divides the slabs of each kind evenly, then runs what is left of all kinds side by side."""
    dtype = slabs[0].dtype.name
    iteration = dataclasses.replace(plan.iteration, dtype=plan.iteration.dtype_on(platform, dtype))
    plan = dataclasses.replace(plan, iteration=iteration)
    wire_dtype = iteration.dtype if iteration.dtype in HALF_DTYPES else dtype
    members, is_int8 = _loads(slabs, kind_of, group.size, platform), plan.transit.int8

    def outward(kind: wire.Kind, parts: Arrays, previous: jax.Array | None) -> jax.Array:
        if not is_int8:
            return _join([wire.encode(x, wire_dtype) for x in parts], group, platform, previous)
        x = _join(parts, group, platform, previous)
        return wire.encode_int8(x, transit.peaks(kind, group.shards, x, lines.COLUMNS), scalars[1])

    def homeward(kind: wire.Kind, x: jax.Array, *figures: jax.Array) -> Results:
        if is_int8:
            peaks = jnp.broadcast_to(exponents(x, Ops()).max(-1, keepdims=True), x.shape)
            x = wire.encode_int8(kind.disassemble(x), kind.disassemble(peaks)[..., :1], scalars[1])
        else:
            x = kind.disassemble(x.astype(wire_dtype))
        return x, *(lax.broadcast(figure, (len(x),)) for figure in figures)

    def work(kinds: Sequence[wire.Kind], received: dict[int, jax.Array]) -> dict[int, Results]:
        if not received:
            return {}
        whole = [kinds[i].assemble(wire.decode(x, dtype)) for i, x in received.items()]
        done = _own(whole, [kinds[i] for i in received], scalars[0], plan, platform)
        return {i: homeward(kinds[i], *x) for i, x in zip(received, done, strict=True)}

    results: dict[_Load, list[Results]] = {load: [] for load in members}
    left: dict[_Load, jax.Array] = {}
    previous = None
    # An owner takes all kinds at once only if they may share launches.
    shares = iteration.shares_on(platform, dtype)
    for loads in [[*members]] if shares else [[load] for load in members]:
        even: dict[_Load, jax.Array] = {}
        for load in loads:
            stack = outward(load.kind, [slabs[i] for i in members[load]], previous)
            if count := len(stack) - len(stack) % group.size:
                even[load] = stack[:count]
            if count < len(stack):
                left[load] = stack[count:]
        kinds = [load.kind for load in even]
        done = even_round(group, [*even.values()], functools.partial(work, kinds))
        for load, x in zip(even, done, strict=True):
            results[load].append(x)
            previous = x[0]
    if left:
        kinds, stacks = [load.kind for load in left], [*left.values()]
        pairs = [*zip(kinds, stacks, strict=True)]
        costs = [
            planner.Stack(len(x), slab_flops(kind.view, iteration, platform, dtype, kind.kept))
            for kind, x in pairs
        ]
        branches = planner.side_by_side(costs, group.size)
        shapes = [x.shape[1:] if is_int8 else kind.shard_shape for kind, x in pairs]
        forms = [Form("int8" if is_int8 else wire_dtype, shapes)]
        forms += [Form("float32", [(1, 1)] * len(left))] * plan.transit.measures
        done = mixed_round(group, branches, stacks, forms, functools.partial(work, kinds))
        for load, x in zip(left, done, strict=True):
            results[load].append(x)

    out: dict[int, Results] = {}
    for load, same in members.items():
        parts = [slabs[i] for i in same]
        joined = map(jnp.concatenate, zip(*results[load], strict=True))
        pieces = zip(*(_divide(x, parts, platform) for x in joined), strict=True)
        for i, (x, *figures) in zip(same, pieces, strict=True):
            out[i] = wire.decode(x, dtype) if is_int8 else x.astype(dtype), *figures
    return [out[i] for i in range(len(slabs))]


class _Load(NamedTuple):
    """The slabs of one kind that travel together."""

    kind: wire.Kind
    number: int


def _loads(
    slabs: Arrays, kind_of: Sequence[wire.Kind], devices: int, platform: str
) -> dict[_Load, list[int]]:
    """Returns the positions in each load. Only a kind's last one leaves slabs over.

    A CPU keeps three copies of what travels at once, so there a large kind goes in a few loads.
    """
    found: dict[_Load, list[int]] = {}
    for kind, same in positions_by(kind_of).items():
        wanted = math.ceil(sum(slabs[i].size for i in same) / _CPU_LOAD) if platform == "cpu" else 1
        share = sum(len(slabs[i]) for i in same) / min(wanted, _MOST_LOADS)
        number, count = 0, 0
        for i in same:
            found.setdefault(_Load(kind, number), []).append(i)
            count += len(slabs[i])
            if count >= share and count % devices == 0:
                number, count = number + 1, 0
    return found


def _join(
    parts: Arrays, group: ExchangeGroup, platform: str, previous: jax.Array | None
) -> jax.Array:
    """Concatenates. A CPU has large stacks wait for the `previous` one, and reuse its memory."""
    # With one slab each, XLA would move a reshape past one copy in each pass, and log an error.
    if parts[0].size < stacking.LARGE or sum(map(len, parts)) == group.size:
        return jnp.concatenate(parts)
    return stacking.stack(parts, platform, previous)


def _divide(joined: jax.Array, parts: Arrays, platform: str) -> Sequence[jax.Array]:
    if len(parts) > stacking.MANY:
        return stacking.unstack(joined, parts, platform)
    return lax.split(joined, [len(part) for part in parts])


def _as_slabs(ordered: jax.Array, view: View) -> jax.Array:
    """Merges the batch, output and input axes of a shard."""
    columns = math.prod(ordered.shape[-len(view.inputs) :])
    return ordered.reshape(math.prod(ordered.shape[: len(view.batch)]), -1, columns)


def _exchange_group(param: Matrices, share_replicas: bool) -> tuple[ExchangeGroup, Axes]:
    """Returns who shares this param's slabs, and the mesh axes along which the slabs differ."""
    view, layout = param
    shards, batch = layout.along(view.outputs + view.inputs), layout.along(view.batch)
    replicas = tuple(axis for axis in layout.mesh_axes if axis not in shards + batch)
    return ExchangeGroup(shards, replicas if share_replicas else ()), batch


def _kind(param: Matrices, shards: Axes) -> wire.Kind:
    view, layout = param
    axes = tuple(tuple(map(shards.index, layout.axes[i])) for i in view.outputs + view.inputs)
    return wire.Kind(view.slab, tuple(layout.size([axis]) for axis in shards), axes)
