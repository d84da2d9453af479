"""Ranks laid out along axes, and the process groups along those."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from muon_torch import private

Coordinate = tuple[int, ...]

# For each default group, the groups that we had to make, by their ranks.
_made: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Peers(NamedTuple):
    """The ranks that differ from this one only along some axes of a grid."""

    group: Any  # None if this rank is alone.
    ranks: tuple[int, ...]  # Their global ranks, in the order of the grid and of the group.
    me: int  # This rank's position among them.


ALONE = Peers(None, (0,), 0)


class Grid:
    """An array of ranks that includes this one."""

    def __init__(self, ranks: np.ndarray, groups: Sequence[Any]) -> None:
        """Takes the process groups that exist already, to use them where they fit."""
        self.ranks = ranks
        self.here: Coordinate = tuple(map(int, np.argwhere(ranks == dist.get_rank())[0]))
        self.axes = tuple(axis for axis, size in enumerate(ranks.shape) if size > 1)
        self._groups = {tuple(ranks_of(x).tolist()): x for x in (dist.group.WORLD, *groups)}
        self.peers = functools.cache(self._peers)

    def coordinates(self, axes: Sequence[int]) -> list[Coordinate]:
        """Lists the places that differ from ours only along `axes`, the first one slowest."""
        found = []
        for values in itertools.product(*(range(self.ranks.shape[axis]) for axis in axes)):
            moved = dict(zip(axes, values, strict=True))
            found.append(tuple(moved.get(axis, at) for axis, at in enumerate(self.here)))
        return found

    @property
    def everyone(self) -> Peers:
        """All ranks of the grid."""
        return self.peers(self.axes)

    def _peers(self, axes: tuple[int, ...]) -> Peers:
        ranks = tuple(int(self.ranks[at]) for at in self.coordinates(axes))
        if len(ranks) == 1:
            return ALONE
        if ranks not in self._groups:
            made = _made.setdefault(dist.group.WORLD, {})
            self._groups[ranks] = made[ranks] = made.get(ranks) or private.new_group(ranks)
        return Peers(self._groups[ranks], ranks, ranks.index(dist.get_rank()))


class Grids(dict[tuple[Any, ...], Grid | None]):
    """The grid that some process groups span, one axis each. A device mesh may come last.

    Looking up several for the first time is collective. A rank that is alone has None.
    """

    def __missing__(self, factors: tuple[Any, ...]) -> Grid | None:
        if not factors or factors[0] is None:
            return None
        *groups, last = factors
        ranks = ranks_of(last)
        for group in reversed(groups):
            everyone: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(everyone, ranks, group)
            ranks = np.stack(everyone)
        groups += last.get_all_groups() if isinstance(last, DeviceMesh) else [last]
        self[factors] = Grid(ranks, groups) if ranks.size > 1 else None
        return self[factors]


def ranks_of(factor: Any) -> np.ndarray:
    """Returns the global ranks of a process group or a device mesh."""
    is_mesh = isinstance(factor, DeviceMesh)
    return np.array(factor.mesh.tolist() if is_mesh else dist.get_process_group_ranks(factor))


def size(group: Any) -> int:
    """Returns the number of ranks in a process group, where None is this rank alone."""
    return 1 if group is None else dist.get_world_size(group)
