"""What one rank can tell by itself of where a parameter lies."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_core.routing import Route
from muon_torch import private
from muon_torch.placement import boxes as geometry
from muon_torch.placement.boxes import Box, Cut, Shape, Widths, Window
from muon_torch.ranks import grid

UNKNOWN = -1


class Shard(NamedTuple):
    """A plain tensor's part in the tensor parallelism of Megatron or DeepSpeed."""

    group: Any = None
    dim: int | None = None  # The axis that the group cuts: `UNKNOWN`, or None if all hold the same.
    widths: Widths = ()  # How they cut it, if that is known.

    @property
    def is_cut(self) -> bool:
        """Whether it is known which part of the whole tensor this is."""
        return bool(self.widths)

    def whole(self, shape: Shape) -> Shape:
        """Returns the shape of the tensor that a shard of this shape is a part of."""
        length = sum(map(sum, self.widths))
        return tuple(length if self.is_cut and a == self.dim else n for a, n in enumerate(shape))


class Slice(NamedTuple):
    """The run of a shard's entries that ZeRO or FSDP1 has given to this rank. It may be empty."""

    group: Any  # The ranks that hold the other runs, or None.
    offset: int  # Where it begins in the flat tensor.
    start: int  # Where it begins in the shard.
    length: int
    records: Any = None  # Under ZeRO, the attributes of the model's own parameter.


class Source(NamedTuple):
    """The ways in which a parameter is sharded. They apply in the order of these fields."""

    held: torch.Tensor  # The tensor in the groups. It has the gradient, and is the state's key.
    shape: Shape  # That of the whole parameter.
    shard: Shard = Shard()
    spec: Any = None  # Its mesh and placements, if it is a DTensor or was one before DDP took it.
    mesh_cuts: tuple[tuple[int, Cut], ...] | None = ()  # By mesh axis; None if they are unclear.
    slice: Slice | None = None
    replicas: tuple[Any, ...] = ()  # The process groups along which ranks hold the same.

    @property
    def is_here(self) -> bool:
        """Whether this rank belongs to its mesh, if it has one."""
        return self.spec is None or self.spec.mesh.get_coordinate() is not None

    @property
    def cutting(self) -> tuple[Any, ...]:
        """The process groups that hold its other parts, and then its mesh."""
        groups = self.slice and self.slice.group, self.shard.group if self.shard.is_cut else None
        return *(x for x in groups if grid.size(x) > 1), *([self.spec.mesh] if self.spec else [])

    @property
    def factors(self) -> tuple[Any, ...]:
        """What its grid is made of: the replicas that overlap nothing else, and then `cutting`."""
        factors = self.cutting
        for group in reversed([x for x in self.replicas if grid.size(x) > 1]):
            taken = {rank for factor in factors for rank in grid.ranks_of(factor).flat}
            if len(taken.intersection(grid.ranks_of(group))) <= 1:
                factors = group, *factors
        return factors if self.is_here else ()

    @property
    def device(self) -> torch.device:
        """Where it is exchanged and orthogonalized: on the accelerator, even if it is offloaded."""
        home, kind = self.held.device, "cpu"
        if self.spec:
            kind = self.spec.mesh.device_type
        elif self.slice and self.slice.group and torch.accelerator.is_available():
            accelerator = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
            pairs = dist.get_backend_config(self.slice.group).split(",")
            if dict(pair.split(":") for pair in pairs).get(accelerator, "gloo") != "gloo":
                kind = accelerator
        if home.type != "cpu" or kind == "cpu":
            return home
        return torch.device(kind, torch.accelerator.current_device_index())

    @property
    def cuts(self) -> list[tuple[int, Cut]]:
        """This rank's part of each cut, in their order, each with its axis of the grid."""
        (group, dim, widths), factors = self.shard, self.factors
        found = [(len(factors) - 1 + axis, cut) for axis, cut in self.mesh_cuts or ()]
        if dim is None or not widths:
            return found
        return [(factors.index(group), Cut(dim, group.rank(), group.size(), widths)), *found]

    @property
    def shard_shape(self) -> Shape:
        """The shape of this rank's shard, before any slicing."""
        return tuple(map(geometry.extent, self._spans()))

    def check(self, name: str) -> None:
        """Raises unless its placements say for sure which entries its local tensor has."""
        found, expected = private.local(self.held).shape, self.shard_shape
        is_right = found == expected or 0 == found.numel() == math.prod(expected)
        if self.spec and self.is_here and not (is_right and self.mesh_cuts is not None):
            raise ValueError(
                f"{name!r} of shape {self.shape} has placements {self.spec.placements} and a shard "
                f"of shape {tuple(found)} on rank {dist.get_rank()}, from which Muon cannot be "
                "sure which elements the shard holds. Use Shard and Replicate, or the placements "
                "that fully_shard makes."
            )

    def boxes(self) -> tuple[Box, ...]:
        """Returns this rank's boxes."""
        run = self.slice and (self.slice.start, self.slice.start + self.slice.length)
        return geometry.boxes_of(self._spans(), run) if self.is_here else ()

    def window(self, box: Box, tensor: torch.Tensor) -> Window:
        """Returns where one of this rank's boxes lies in a local tensor that is like `held`."""
        strides, offset = tensor.stride(), 0
        if self.slice and tensor.ndim == 1:
            offset = (self.slice.offset - self.slice.start) * strides[0]
            strides = tuple(stride * strides[0] for stride in geometry.contiguous(self.shard_shape))
        return Window(offset + geometry.dot(box.local, strides), box.shape, strides)

    def entries(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this parameter's entries of such a tensor."""
        if self.slice is None or tensor.ndim != 1:
            return tensor
        return tensor.narrow(0, self.slice.offset, self.slice.length)

    def _spans(self) -> list[list[geometry.Span]]:
        return geometry.shard_spans(self.shape, (cut for _, cut in self.cuts))


class Held(NamedTuple):
    """A parameter as the groups hold it now. Its route has the type of the held tensor."""

    source: Source
    route: Route
    group: int
