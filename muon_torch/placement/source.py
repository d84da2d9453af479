"""What one rank can tell by itself of where a parameter lies."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_core.routing import Route
from muon_torch.placement.boxes import (
    Box,
    Cut,
    Shape,
    Span,
    Widths,
    Window,
    boxes_of,
    contiguous,
    dot,
    extent,
    shard_spans,
)
from muon_torch.ranks import grid

UNKNOWN = -1


class Shard(NamedTuple):
    """A plain tensor's part in the tensor parallelism of Megatron or DeepSpeed.

    Attributes:
        group: The ranks.
        dim: The axis that they cut: `UNKNOWN`, or None if they all hold the same.
        widths: How they cut it.
    """

    group: Any = None
    dim: int | None = None
    widths: Widths = ()

    @property
    def is_cut(self) -> bool:
        """Whether it is known which part of the whole tensor this is."""
        return bool(self.widths)

    def whole(self, shape: Shape) -> Shape:
        """Returns the shape of the tensor that a shard of this shape is a part of."""
        length = sum(map(sum, self.widths))
        return tuple(length if self.is_cut and a == self.dim else n for a, n in enumerate(shape))


class Slice(NamedTuple):
    """The run of a shard's entries that ZeRO or FSDP1 has given to this rank.

    Attributes:
        group: The ranks that hold the other runs, or None.
        offset: Where it begins in the flat tensor.
        start: Where it begins in the shard.
        length: Its number of entries, which may be zero.
        records: Under ZeRO, the attributes of the model's own parameter.
    """

    group: Any
    offset: int
    start: int
    length: int
    records: Any = None


class Source(NamedTuple):
    """The ways in which a parameter is sharded. They apply in the order of these fields.

    Attributes:
        held: The tensor in the optimizer's groups. It has the gradient, and is the state's key.
        shape: The shape of the whole parameter.
        shard: Its part in tensor parallelism.
        spec: Its mesh and placements, if it is a DTensor or was one before DDP took it.
        slice: Its part of a flat tensor.
        replicas: The process groups along which ranks hold the same.
    """

    held: torch.Tensor
    shape: Shape
    shard: Shard = Shard()
    spec: Any = None
    slice: Slice | None = None
    replicas: tuple[Any, ...] = ()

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

    def boxes(self) -> tuple[Box, ...]:
        """Returns this rank's boxes of a parameter that has no mesh."""
        run = self.slice and (self.slice.start, self.slice.start + self.slice.length)
        return boxes_of(self._spans(), run)

    def window(self, box: Box, tensor: torch.Tensor) -> Window:
        """Returns where one of this rank's boxes lies in a local tensor that is like `held`."""
        strides, offset = tensor.stride(), 0
        if self.slice and tensor.ndim == 1:
            shape = [*map(extent, self._spans())]
            offset = (self.slice.offset - self.slice.start) * strides[0]
            strides = tuple(stride * strides[0] for stride in contiguous(shape))
        return Window(offset + dot(box.local, strides), box.shape, strides)

    def entries(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this parameter's entries of such a tensor."""
        if self.slice is None or tensor.ndim != 1:
            return tensor
        return tensor.narrow(0, self.slice.offset, self.slice.length)

    def _spans(self) -> list[list[Span]]:
        group, dim, widths = self.shard
        cuts = [Cut(dim or 0, dist.get_rank(group), grid.size(group), widths)] if widths else []
        return shard_spans(self.shape, cuts)


class Held(NamedTuple):
    """A parameter as the groups hold it now. Its route has the type of the held tensor."""

    source: Source
    route: Route
    group: int
