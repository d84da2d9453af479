"""Writes stacked tensors into a buffer's parcels, and reads them back.

Float16 and int8 parcels have the format of `muon_core.distributed.wire`.
"""

import math
from collections.abc import Sequence

import torch

from muon_core.arithmetic import rounding
from muon_core.arithmetic.ops import powers
from muon_core.distributed.wire import EXPONENT_RANGE, FLOAT16_TOP, MANTISSA_BITS
from muon_torch.batch import Batch, copy
from muon_torch.ops import Ops, ShardOps
from muon_torch.plan.parcels import Format, Parcels

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def write(
    batch: Batch, x: torch.Tensor, parcels: Parcels, buffer: torch.Tensor, is_whole: bool = False
) -> None:
    """Writes our tiles, or the whole slabs, and may overwrite x."""
    stacked: Sequence[torch.Tensor] = (x,)
    if buffer.dtype == torch.int8:  # By the exponents of whole rows, so the mesh has no say.
        ops = ShardOps(batch)
        exponents = ops.exponents(x, batch.view.inputs) if is_whole else ops.row_exponents(x)
        codes = rounding.to_int8(x, powers(exponents, x.dtype, ops), ops.dither().to(x.device), ops)
        stacked = codes, exponents.view(torch.int8)
    elif parcels.format is Format.SCALED and parcels.each:
        x = x.float()
        peak = torch.linalg.vector_norm(x, math.inf, batch.view.inputs, keepdim=True)
        exponents = (peak.view(torch.int32) >> MANTISSA_BITS) - FLOAT16_TOP
        stacked = x.div_(_power(exponents.clamp_(*EXPONENT_RANGE))), exponents
    if parcels.each:
        views = parcels.views(buffer, *stacked)
        for sources, places in zip(views[: len(stacked)], views[len(stacked) :], strict=True):
            copy(sources, places)


def read(parcels: Parcels, buffer: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
    """Undoes `write` into `stacked`, and returns that."""
    views = parcels.views(buffer, stacked) if parcels.each else [[], []]
    if parcels.format is Format.VALUES:
        copy(views[1], views[0])
        return stacked
    ops = Ops(buffer.device)
    for place, values, exponents in zip(*views, strict=True):
        if buffer.dtype == torch.int8:
            scales = powers(exponents.view(torch.uint8), stacked.dtype, ops)
            place.copy_(rounding.from_int8(values, scales, ops))
        else:
            torch.mul(values, _power(exponents.int()), out=place)
    return stacked


def write_sums(sums: Sequence[torch.Tensor], parcels: Parcels, buffer: torch.Tensor) -> None:
    """Gives every peer each slab's sums, as integers, whose bits no copy can change."""
    bits = _INTEGERS[buffer.itemsize]
    rows = torch.cat([x.flatten(1) for x in sums], 1).view(bits)
    copy(*parcels.views(buffer.view(bits), rows))


def read_sums(batch: Batch, parcels: Parcels, buffer: torch.Tensor) -> list[torch.Tensor]:
    """Undoes `write_sums`."""
    buffer, shape = buffer.view(_INTEGERS[buffer.itemsize]), batch.view.neuron_shape
    rows = read(parcels, buffer, buffer.new_empty(shape[0], parcels.windows[0].shape[1]))
    return [x.reshape(shape) for x in rows.view(batch.first.dtype).split(batch.view.fan_out, 1)]


def _power(biased_exponent: torch.Tensor) -> torch.Tensor:
    return (biased_exponent << MANTISSA_BITS).view(torch.float32)
