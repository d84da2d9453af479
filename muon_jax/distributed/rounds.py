"""The collectives that bring each slab to one owner and take the result back."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_core.distributed.planner import DeviceBranch
from muon_jax.params.layout import Axes

# What comes back for a stack: its directions, and then any figures, which have another type.
Results = tuple[jax.Array, ...]
# Takes (shards, slabs, rows, columns) for some stacks by index, and returns their results.
Work = Callable[[dict[int, jax.Array]], dict[int, Results]]


class Form(NamedTuple):
    """One of the results: its type, and for each stack the shape of one shard of one slab."""

    dtype: Any
    shapes: Sequence[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class ExchangeGroup:
    """The devices that share some slabs: `shards` hold the pieces, and `replicas` repeat them."""

    shards: Axes
    replicas: Axes

    @property
    def size(self) -> int:
        """The number of devices."""
        return _size(self.replicas + self.shards)

    def gather(self, x: jax.Array) -> jax.Array:
        """Turns this device's shard for each owner into each shard for this owner."""
        if _size(self.replicas) > 1:
            shards = _size(self.shards)
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(self.replicas) * shards, shards)
        return self._all_to_all(x)

    def scatter(self, x: jax.Array) -> jax.Array:
        """Undoes `gather`."""
        x = self._all_to_all(x)
        if _size(self.replicas) > 1:
            x = lax.all_gather(x, self._split_replicas, tiled=True, to="invarying")
        return x

    @property
    def index(self) -> jax.Array:
        """Which owner this device is."""
        return lax.axis_index(self._split_replicas + self.shards)

    @property
    def _split_replicas(self) -> Axes:
        return self.replicas if _size(self.replicas) > 1 else ()

    def _all_to_all(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.shards, 0, 0, tiled=True) if _size(self.shards) > 1 else x


def even_round(group: ExchangeGroup, stacks: Sequence[jax.Array], work: Work) -> list[Results]:
    """Processes stacks whose slabs each divide evenly among the group."""
    received = (group.gather(x.reshape(group.size, -1, *x.shape[1:])) for x in stacks)
    done = work(dict(enumerate(received))).values()
    return [tuple(lax.collapse(group.scatter(x), 0, 2) for x in results) for results in done]


def mixed_round(
    group: ExchangeGroup,
    branches: Sequence[DeviceBranch],
    stacks: Sequence[jax.Array],
    forms: Sequence[Form],
    work: Work,
) -> list[Results]:
    """Processes short stacks side by side: one exchange, then each branch runs its own program."""
    shapes = [stack.shape[1:] for stack in stacks]

    def program(branch: DeviceBranch, received: jax.Array) -> list[jax.Array]:
        results = work(_unpack(received, branch, shapes))
        return [
            _pack(
                [results[i][n] for i in sorted(results)] or [received[:, :0].astype(form.dtype)],
                _width(branches, form.shapes),
            )
            for n, form in enumerate(forms)
        ]

    rows, taken = [], [0] * len(stacks)
    for branch in branches:
        pieces = []
        for i, slabs in enumerate(branch.slabs):
            start, taken[i] = taken[i], taken[i] + branch.devices * slabs
            pieces.append(stacks[i][start : taken[i]].reshape(branch.devices, slabs, *shapes[i]))
        rows.append(_pack(pieces, _width(branches, shapes)))

    devices = [branch.devices for branch in branches]
    which = (group.index >= np.cumsum(devices, dtype=np.int32)).sum()
    programs = [functools.partial(program, branch) for branch in branches]
    done = lax.switch(which, programs, group.gather(jnp.concatenate(rows)))

    def by_stack(returned: jax.Array, form: Form) -> list[jax.Array]:
        pairs = zip(lax.split(returned, devices), branches, strict=True)
        found = [_unpack(x, branch, form.shapes) for x, branch in pairs]
        return [
            jnp.concatenate([lax.collapse(results[i], 0, 2) for results in found if i in results])
            for i in range(len(stacks))
        ]

    return [*zip(*map(by_stack, map(group.scatter, done), forms), strict=True)]


def _size(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, axes))


def _width(branches: Sequence[DeviceBranch], shapes: Sequence[tuple[int, ...]]) -> int:
    """Returns the most elements that any device exchanges with one peer."""
    return max(
        sum(slabs * math.prod(shape) for slabs, shape in zip(branch.slabs, shapes, strict=True))
        for branch in branches
    )


def _pack(pieces: Sequence[jax.Array], width: int) -> jax.Array:
    flat = jnp.concatenate([lax.collapse(piece, 1) for piece in pieces], 1)
    return jnp.pad(flat, ((0, 0), (0, width - flat.shape[1])))


def _unpack(
    x: jax.Array, branch: DeviceBranch, shapes: Sequence[tuple[int, ...]]
) -> dict[int, jax.Array]:
    pieces, stop = {}, 0
    for i, (slabs, shape) in enumerate(zip(branch.slabs, shapes, strict=True)):
        if slabs:
            start, stop = stop, stop + slabs * math.prod(shape)
            pieces[i] = x[:, start:stop].reshape(len(x), slabs, *shape)
    return pieces
