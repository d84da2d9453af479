"""The collectives that bring each slab to one owner and take the result back."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_core.planner import Crew
from muon_jax.mesh import Axes

# Takes (shards, slabs, rows, columns) for some stacks by index, and returns their results.
Work = Callable[[dict[int, jax.Array]], dict[int, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Team:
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


def even_round(team: Team, stack: jax.Array, work: Work) -> jax.Array:
    """Processes a stack whose slabs divide evenly among the team."""
    received = team.gather(stack.reshape(team.size, -1, *stack.shape[1:]))
    return lax.collapse(team.scatter(work({0: received})[0]), 0, 2)


def mixed_round(
    team: Team,
    crews: Sequence[Crew],
    stacks: Sequence[jax.Array],
    result_shapes: Sequence[tuple[int, int]],
    work: Work,
) -> list[jax.Array]:
    """Processes short stacks side by side: one exchange, then each crew runs its own branch."""
    shapes = [stack.shape[1:] for stack in stacks]
    result_width = _width(crews, result_shapes)

    def branch(crew: Crew, received: jax.Array) -> jax.Array:
        results = work(_unpack(received, crew, shapes))
        return _pack([results[i] for i in sorted(results)] or [received[:, :0]], result_width)

    rows, taken = [], [0] * len(stacks)
    for crew in crews:
        pieces = []
        for i, slabs in enumerate(crew.slabs):
            start, taken[i] = taken[i], taken[i] + crew.devices * slabs
            pieces.append(stacks[i][start : taken[i]].reshape(crew.devices, slabs, *shapes[i]))
        rows.append(_pack(pieces, _width(crews, shapes)))

    devices = [crew.devices for crew in crews]
    which = (team.index >= np.cumsum(devices, dtype=np.int32)).sum()
    branches = [functools.partial(branch, crew) for crew in crews]
    returned = team.scatter(lax.switch(which, branches, team.gather(jnp.concatenate(rows))))

    by_crew = [
        _unpack(x, crew, result_shapes)
        for x, crew in zip(lax.split(returned, devices), crews, strict=True)
    ]
    return [
        jnp.concatenate([lax.collapse(results[i], 0, 2) for results in by_crew if i in results])
        for i in range(len(stacks))
    ]


def _size(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, axes))


def _width(crews: Sequence[Crew], shapes: Sequence[tuple[int, ...]]) -> int:
    """Returns the most elements that any device exchanges with one peer."""
    return max(
        sum(slabs * math.prod(shape) for slabs, shape in zip(crew.slabs, shapes, strict=True))
        for crew in crews
    )


def _pack(pieces: Sequence[jax.Array], width: int) -> jax.Array:
    flat = jnp.concatenate([lax.collapse(piece, 1) for piece in pieces], 1)
    return jnp.pad(flat, ((0, 0), (0, width - flat.shape[1])))


def _unpack(x: jax.Array, crew: Crew, shapes: Sequence[tuple[int, ...]]) -> dict[int, jax.Array]:
    pieces, stop = {}, 0
    for i, (slabs, shape) in enumerate(zip(crew.slabs, shapes, strict=True)):
        if slabs:
            start, stop = stop, stop + slabs * math.prod(shape)
            pieces[i] = x[:, start:stop].reshape(len(x), slabs, *shape)
    return pieces
