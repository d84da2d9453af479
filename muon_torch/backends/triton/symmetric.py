"""Launches `muon_kernels.symmetric` in the form that `muon_core.tuning` has for the operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from muon_core import tuning
from muon_core.newton_schulz.products import Factors
from muon_kernels import symmetric
from muon_torch import devices
from muon_torch.backends.triton import launch

GRAM = Factors()


def symmetric_product(
    a: Tensor,
    b: Tensor,
    factors: Factors = GRAM,
    tried: tuning.Tiles | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `alpha a b^T + beta a + gamma b + delta I`, which the caller knows to be symmetric.

    The lower triangle is accumulated in float32, without TF32, rounded once and mirrored, so the
    result is symmetric to the bit. The batches may have any strides, but `out` is contiguous.
    """
    if factors[1:] != GRAM[1:]:
        a, b = a.contiguous(), b.contiguous()
    (count, size, _), card = a.shape, devices.architecture(a.device)
    out = a.new_empty(count, size, size) if out is None else out
    strides, is_even = (a.stride(), b.stride()), not (a.data_ptr() | b.data_ptr()) % 16
    chosen = prepared(card, a.itemsize, a.shape, factors, tried, strides, is_even)
    if chosen.is_dense and a is b:
        return torch.bmm(a, a.mT, out=out)
    return chosen.run(a, b, out)


class _Described(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skips checks that `prepared` has made once, which would slow every launch."""


class Prepared(NamedTuple):
    """All of a launch but its tensors."""

    programs: int
    copies: list[tuple[Any, ...]]  # The shape, strides and block of each operand's descriptor.
    adds: tuple[bool, bool]  # Whether a and b are also terms of the result.
    rest: tuple[Any, ...]
    options: dict[str, Any]
    is_dense: bool  # Whether torch's product is better, if this is X X^T.

    def run(self, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        """Returns `out`, with the product in it."""
        programs, copies, adds, rest, options, _ = self
        x, y = (_Described(a, *copies[0]), _Described(b, *copies[1])) if copies else (a, b)
        terms = a if adds[0] else None, b if adds[1] else None
        launch.launch(symmetric.kernel, programs, x, y, *terms, out, *rest, **options)
        return out


@functools.lru_cache(maxsize=4096)
def prepared(
    card: str,
    itemsize: int,
    shape: tuple[int, ...],
    factors: Factors,
    tried: tuning.Tiles | None,
    strides: Sequence[tuple[int, ...]] = (),
    is_even: bool = True,
) -> Prepared:
    """Takes both operands' strides unless they are contiguous, and if 16 divides both addresses."""
    count, size, inner = shape
    strides = strides or [(size * inner, inner, 1)] * 2
    by_columns = strides[0][2] != 1
    sides, *stored = ([x[0], x[2], x[1]] if by_columns else [*x] for x in (shape, *strides))
    is_aligned = is_even and 0 not in shape
    for across, down, along in stored:
        is_aligned &= along == 1 and all(n > 0 and n * itemsize % 16 == 0 for n in (across, down))
    entry = tuning.product(card, count, size, 8 * itemsize, is_aligned, tried)
    tiling, copies = entry.tiling, []
    if tiling.tma:
        copies = [(sides, *x) for x in zip(stored, tiling.blocks(by_columns), strict=True)]
    return Prepared(
        count * tiling.programs(size),
        copies,
        (bool(factors.beta), any(factors[2:])),
        (*((None, None) if tiling.tma else strides), size, inner, *map(float, factors)),
        tiling._asdict() | {"dense": 0, "by_columns": tiling.tma and by_columns},
        entry.dense_gram and factors == GRAM,
    )
