"""Shards on their way between ranks: flat buffers, and the encoding that float16 needs."""

import math
from collections.abc import Sequence

import torch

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


def encode(x: torch.Tensor, out: torch.Tensor) -> None:
    """Writes a shard to its place in a buffer. See `muon_core.wire` for the float16 format."""
    if out.dtype != torch.float16:
        out.copy_(x)
        return
    x = x.reshape(*out.shape[:-1], -1).float()
    peak = torch.linalg.vector_norm(x, math.inf, dim=-1, keepdim=True)
    exponent = ((peak.view(torch.int32) >> MANTISSA_BITS) - FLOAT16_TOP).clamp_(*EXPONENT_RANGE)
    torch.div(x, _power(exponent), out=out[..., :-1])
    out[..., -1:] = exponent


def decode(x: torch.Tensor, out: torch.Tensor) -> None:
    """Undoes `encode`, into the shard's place in the whole slabs."""
    if x.dtype == torch.float16:
        x = (x[..., :-1] * _power(x[..., -1:].int())).reshape(out.shape)
    out.copy_(x)


def _power(biased_exponent: torch.Tensor) -> torch.Tensor:
    return (biased_exponent << MANTISSA_BITS).view(torch.float32)
