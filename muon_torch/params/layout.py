"""Where a parameter lies: which ranks hold it, and which part of it each one has."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from muon_torch import private

Box = tuple[slice, ...]
Coordinate = tuple[int, ...]

# For each default group, the groups that we had to make, by their ranks.
_made: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Peers(NamedTuple):
    """The ranks that differ from this one only along some mesh axes, in the mesh's order.

    Attributes:
        group: Their process group, or None if this rank is alone.
        ranks: Their global ranks.
        coordinates: Their places in the mesh.
        me: This rank's position in those lists.
    """

    group: Any
    ranks: tuple[int, ...]
    coordinates: tuple[Coordinate, ...]
    me: int


class Grid:
    """A mesh of ranks that includes this one, with the process groups that exist along it."""

    def __init__(self, ranks: np.ndarray, groups: Sequence[Any]) -> None:
        self.ranks = ranks
        self.here: Coordinate = tuple(map(int, np.argwhere(ranks == dist.get_rank())[0]))
        self.axes = tuple(axis for axis, size in enumerate(ranks.shape) if size > 1)
        self._groups = {
            tuple(sorted(dist.get_process_group_ranks(group))): group
            for group in (dist.group.WORLD, *groups)
        }
        self.peers = functools.cache(self._peers)

    def members(self, axes: Sequence[int]) -> list[Coordinate]:
        """Lists the coordinates that differ from ours only along `axes`, the first one slowest."""
        found = []
        for values in itertools.product(*(range(self.ranks.shape[axis]) for axis in axes)):
            moved = dict(zip(axes, values, strict=True))
            found.append(tuple(moved.get(axis, at) for axis, at in enumerate(self.here)))
        return found

    @property
    def everyone(self) -> Peers:
        """All ranks of the mesh."""
        return self.peers(self.axes)

    def _peers(self, axes: tuple[int, ...]) -> Peers:
        coordinates = tuple(self.members(axes))
        ranks = tuple(int(self.ranks[at]) for at in coordinates)
        key, group = tuple(sorted(ranks)), None
        if len(ranks) > 1 and (group := self._groups.get(key)) is None:
            made = _made.setdefault(dist.group.WORLD, {})
            if key not in made:
                made[key] = self._new_group(list(key), axes)
            group = made[key]
        return Peers(group, ranks, coordinates, coordinates.index(self.here))

    def _new_group(self, ranks: list[int], axes: tuple[int, ...]) -> Any:
        """Makes a group among its members alone, since other pipeline stages may never get here.

        Torch names such a group after the number of groups that a rank has, and members that differ
        in it would wait for each other for ever. So those with fewer first make groups of one.
        """
        most = private.process_group_count()
        for axis in axes:
            counts = [0] * self.ranks.shape[axis]
            dist.all_gather_object(counts, most, group=self.peers((axis,)).group)
            most = max(most, *counts)
        # With a bound device NCCL would split the default group, which takes all of its ranks.
        world: Any = dist.group.WORLD
        device, world.bound_device_id = world.bound_device_id, None
        try:
            while private.process_group_count() < most:
                dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
            return dist.new_group(ranks, use_local_synchronization=True)
        finally:
            world.bound_device_id = device


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one tensor is sharded.

    Attributes:
        shape: Its global shape.
        grid: Its mesh, or None if this rank works on it alone.
        axes: For each tensor axis, the mesh axes that shard it, in the order in which they cut.
    """

    shape: tuple[int, ...]
    grid: Grid | None
    axes: tuple[tuple[int, ...], ...]
    _boxes: dict[Coordinate | None, Box] = dataclasses.field(default_factory=dict, compare=False)

    def box(self, at: Coordinate | None = None) -> Box:
        """Returns the part of the tensor that the rank at `at`, or else this one, holds."""
        if at not in self._boxes:
            self._boxes[at] = self._find_box(at)
        return self._boxes[at]

    def _find_box(self, at: Coordinate | None) -> Box:
        box = []
        for length, axes in zip(self.shape, self.axes, strict=True):
            start, stop = 0, length
            for axis in axes:
                assert self.grid is not None
                chunk = -((start - stop) // self.grid.ranks.shape[axis])
                start = min(start + chunk * (at or self.grid.here)[axis], stop)
                stop = min(start + chunk, stop)
            box.append(slice(start, stop))
        return tuple(box)

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard."""
        return extent(self.box())

    def along(self, tensor_axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the mesh axes that shard these tensor axes."""
        return tuple(sorted(axis for i in tensor_axes for axis in self.axes[i]))

    @property
    def replica_axes(self) -> tuple[int, ...]:
        """The mesh axes along which ranks hold the same shard."""
        sharded = self.along(range(len(self.shape)))
        return tuple(axis for axis in self.grid.axes if axis not in sharded) if self.grid else ()

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this rank's shard of a tensor that is laid out like this, sharing its memory."""
        if not isinstance(tensor, DTensor):
            return tensor
        shard = tensor.to_local()
        return shard if shard.numel() else shard.reshape(self.local_shape)


class Meshes:
    """Reads layouts, making one `Grid` for each mesh. Plain tensors are replicas in `group`."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self._grids: dict[Any, Grid] = {}
        self.replicas: Grid | None = None
        if group is not None and dist.get_world_size(group) > 1:
            self.replicas = Grid(np.array(dist.get_process_group_ranks(group)), [group])

    def grid(self, tensor: torch.Tensor, shared: bool = True) -> Grid | None:
        """Returns the ranks that hold `tensor`; a plain one that is not `shared` is ours alone."""
        if not isinstance(tensor, DTensor):
            return self.replicas if shared else None
        mesh = tensor.device_mesh
        if mesh not in self._grids:
            groups = [*mesh.get_all_groups(), *([self.group] if self.replicas else [])]
            self._grids[mesh] = Grid(np.array(mesh.mesh.tolist()), groups)
        return self._grids[mesh] if self._grids[mesh].axes else None

    def layout(self, name: str, tensor: torch.Tensor, shared: bool = True) -> Layout:
        """Returns the layout of `tensor`, or raises if it cannot be known for sure."""
        shape, grid = tuple(tensor.shape), self.grid(tensor, shared)
        if grid is None or not isinstance(tensor, DTensor):
            return Layout(shape, grid, ((),) * len(shape))
        axes = _cutting_order(tensor, grid)
        if axes is not None:
            layout, found = Layout(shape, grid, axes), tuple(tensor.to_local().shape)
            if found == layout.local_shape or 0 == math.prod(found) == math.prod(
                layout.local_shape
            ):
                return layout
        raise ValueError(
            f"{name!r} of shape {shape} has placements {tensor.placements} and a shard of shape "
            f"{tuple(tensor.to_local().shape)} on rank {dist.get_rank()}, from which Muon cannot "
            "be sure which elements the shard holds. Use Shard and Replicate, or the placements "
            "that fully_shard makes."
        )


def is_here(tensor: torch.Tensor) -> bool:
    """Says whether this rank belongs to the tensor's mesh, if it has one."""
    return not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is not None


def extent(box: Box) -> tuple[int, ...]:
    """Returns the shape of a box."""
    return tuple(side.stop - side.start for side in box)


def _cutting_order(tensor: DTensor, grid: Grid) -> tuple[tuple[int, ...], ...] | None:
    """Returns `Layout.axes`, or None for placements that do not give each rank one box.

    A strided shard says that mesh axes to its right, of `split_factor` ranks in all, cut first.
    Torch's own offset helpers read that differently from `fully_shard` when shards are uneven.
    """
    sizes = grid.ranks.shape
    order: list[list[int]] = [[] for _ in tensor.shape]
    strided = set()
    for axis in reversed(grid.axes):
        placement: Any = tensor.placements[axis]
        if placement.is_replicate():
            continue
        if type(placement) not in (Shard, private.StridedShard):
            return None
        cuts, factor = order[placement.dim], getattr(placement, "split_factor", 1)
        before = [math.prod(sizes[a] for a in cuts[:n]) for n in range(len(cuts) + 1)]
        if factor not in before or (factor > 1 and placement.dim in strided):
            return None
        if factor > 1:
            strided.add(placement.dim)
        cuts.insert(before.index(factor), axis)
    return tuple(map(tuple, order))
