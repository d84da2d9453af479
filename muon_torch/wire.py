"""Shards on their way between ranks: flat buffers, and the encoding that float16 needs."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from muon_core.grouping import positions_by
from muon_core.wire import EXPONENT_RANGE, FLOAT16_TOP, MANTISSA_BITS

Shape = tuple[int, ...]


class Buffer:
    """One flat tensor that holds, for each peer in turn, some pieces of the given shapes."""

    def __init__(
        self, shapes: Sequence[Sequence[Shape]], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shapes = shapes
        self.sizes = [sum(map(math.prod, pieces)) for pieces in shapes]
        self.flat = torch.empty(sum(self.sizes), dtype=dtype, device=device)

    def pieces(self) -> list[torch.Tensor]:
        """Returns a view of each piece, all of the first peer's first."""
        shapes = [shape for pieces in self._shapes for shape in pieces]
        flats = self.flat.split([math.prod(shape) for shape in shapes]) if shapes else ()
        return [flat.view(shape) for flat, shape in zip(flats, shapes, strict=True)]


def encoded_shape(shape: Shape, inputs: int, dtype: torch.dtype) -> Shape:
    """Returns the shape in which a shard goes to its owner; its last `inputs` axes are columns."""
    if dtype != torch.float16 or 0 in shape:
        return shape
    return *shape[:-inputs], math.prod(shape[-inputs:]) + 1


def encode(shards: Iterable[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
    """Writes shards to their places in a buffer. See `muon_core.wire` for the float16 format."""
    if not places or places[0].dtype != torch.float16:
        for shard, place in zip(shards, places, strict=True):
            place.copy_(shard)
        return
    for x, outs in _stacked(list(shards), places):
        x = x.reshape(len(x), *outs[0].shape[:-1], -1).float()
        peak = torch.linalg.vector_norm(x, math.inf, dim=-1, keepdim=True)
        exponent = ((peak.view(torch.int32) >> MANTISSA_BITS) - FLOAT16_TOP).clamp_(*EXPONENT_RANGE)
        rows = torch.cat([x.div_(_power(exponent)).half(), exponent.half()], -1)
        torch._foreach_copy_(outs, rows.unbind())


def decode(pieces: Sequence[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
    """Undoes `encode`, into the shards' places in the whole slabs."""
    if not pieces or pieces[0].dtype != torch.float16:
        copy(pieces, places)
        return
    for x, outs in _stacked(pieces, places):
        x = x[..., :-1] * _power(x[..., -1:].int())
        torch._foreach_copy_(outs, x.reshape(len(x), *outs[0].shape).unbind())


def copy(sources: Sequence[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
    """Copies many tensors, in as few kernels as their strides allow."""
    if places:
        torch._foreach_copy_(list(places), list(sources))


def _stacked(
    sources: Sequence[torch.Tensor], places: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Stacks alike shards, of which there are thousands, so that they share kernel launches."""
    keys = ((x.shape, x.dtype, place.shape) for x, place in zip(sources, places, strict=True))
    for (shape, _, _), same in positions_by(keys).items():
        if shape.numel():
            yield torch.stack([sources[i] for i in same]), [places[i] for i in same]


def _power(biased_exponent: torch.Tensor) -> torch.Tensor:
    return (biased_exponent << MANTISSA_BITS).view(torch.float32)
