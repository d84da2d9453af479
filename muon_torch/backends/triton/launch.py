"""Launches kernels on torch tensors, and builds the tables through which they find them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from muon_core.arithmetic import rounding
from muon_kernels import tables
from muon_torch import devices
from muon_torch.batch import Batch, Operands

TYPES = {getattr(torch, x): getattr(tl, x) for x in ("int8", "float16", "bfloat16", "float32")}
TABLE_SIZES = (16, 64, 256)  # `fill` is compiled once for each. 256 arguments are half the limit.
_MOST = TABLE_SIZES[-1]


def check_supported(device: torch.device, dtype: torch.dtype) -> None:
    """Raises ValueError unless the kernels give right results on this device in this dtype."""
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        raise ValueError(
            f'ns_kernel="triton" needs a CUDA device, but the tensors are on {device}. '
            "Use ns_kernel=None, or set TRITON_INTERPRET=1 to try the kernels, slowly, on a CPU."
        )
    if interpreted and dtype == torch.bfloat16:
        raise ValueError(
            'ns_kernel="triton" cannot use bfloat16 under TRITON_INTERPRET=1, because the '
            'interpreter gets bfloat16 products wrong. Set ns_dtype to "float16" or "float32".'
        )


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Runs a kernel on the device of its first argument, a tensor or a descriptor of one."""
    if programs:
        with devices.made_current(getattr(arguments[0], "base", arguments[0]).device):
            # Triton's default for fusing multiplications with additions differs between versions.
            kernel[(programs,)](*arguments, **options, enable_fp_fusion=True)


def rate(batch: Batch) -> tuple[torch.Tensor | None, float]:
    """Returns the learning rate as the kernels take it: on their device, or else as a number."""
    x = batch.rate
    return (x, 0.0) if torch.is_tensor(x) and x.device == batch.first.home else (None, float(x))


@functools.cache
def random_constants(slot: str) -> tuple[int, ...]:
    """Returns what the kernels need to round a slot at random."""
    return rounding.seed(slot), rounding.GOLDEN, *rounding.MULTIPLIERS


def table(entries: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns the entries as int64 on the device, without a copy from the host."""
    made = torch.empty(-(-len(entries) // _MOST) * _MOST, dtype=torch.int64, device=device)
    for start in range(0, len(entries), _MOST):
        _fill(made[start:], entries[start : start + _MOST])
    return made


class Addresses:
    """A table of where a step's tensors are. It lasts as long as the plan."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.table = torch.empty(count + _MOST, dtype=torch.int64, device=device)
        self.odd: set[int] = set()  # The positions of those that are no multiples of 16 bytes.
        self._entries: list[int] = []

    @classmethod
    def of(cls, operands: Operands, device: torch.device) -> "Addresses":
        """Returns those of this step, for which it writes only the parts that have changed."""
        if (key := (cls, device)) not in operands.scratch:
            if key not in operands.cache:
                operands.cache[key] = cls(len(operands.tensors), device)
            ours = operands.scratch[key] = operands.cache[key]
            entries = [*map(torch.Tensor.data_ptr, operands.tensors)]
            for at in range(0, len(entries), _MOST):
                if entries[at : at + _MOST] != ours._entries[at : at + _MOST]:
                    _fill(ours.table[at:], entries[at : at + _MOST])
            ours._entries, ours.odd = entries, {at for at, x in enumerate(entries) if x % 16}
        return operands.scratch[key]


def _fill(out: torch.Tensor, entries: Sequence[int]) -> None:
    count = next(size for size in TABLE_SIZES if size >= len(entries))
    arguments = tables.as_arguments([*entries, *[0] * (count - len(entries))])
    launch(tables.fill, 1, out, arguments, count, num_warps=1)
