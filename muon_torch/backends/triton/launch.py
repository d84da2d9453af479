"""Launches kernels on torch tensors, and builds the tables through which they find them."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from muon_kernels import stages
from muon_torch import devices
from muon_torch.batch import Operands

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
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
    """Runs a kernel on the device of its first argument."""
    if programs:
        with devices.made_current(arguments[0].device):
            # Triton's default for fusing multiplications with additions differs between versions.
            kernel[(programs,)](*arguments, **options, enable_fp_fusion=True)


def table(entries: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns the entries as int64 on the device, without a copy from the host."""
    made = torch.empty(-(-len(entries) // _MOST) * _MOST, dtype=torch.int64, device=device)
    for start in range(0, len(entries), _MOST):
        _fill(made[start:], entries[start : start + _MOST])
    return made


class Addresses:
    """Where the tensors of a step are. It lasts as long as the plan, and writes only what moved.

    Attributes:
        table: Their addresses, on the device.
        odd: The positions of those that are not multiples of 16 bytes.
    """

    def __init__(self, entries: list[int], device: torch.device) -> None:
        self.table, self._entries = table(entries, device), entries
        self.odd = _odd(entries)

    @classmethod
    def of(cls, operands: Operands, device: torch.device) -> "Addresses":
        """Returns those of this step."""
        key = cls, device
        if key not in operands.scratch:
            entries = [*map(torch.Tensor.data_ptr, operands.tensors)]
            if key in operands.cache:
                operands.cache[key]._move_to(entries)
            else:
                operands.cache[key] = cls(entries, device)
            operands.scratch[key] = operands.cache[key]
        return operands.scratch[key]

    def _move_to(self, entries: list[int]) -> None:
        for start in range(0, len(entries), _MOST):
            if (part := entries[start : start + _MOST]) != self._entries[start : start + _MOST]:
                _fill(self.table[start:], part)
        self._entries, self.odd = entries, _odd(entries)


def _odd(addresses: Sequence[int]) -> set[int]:
    return {at for at, address in enumerate(addresses) if address % 16}


def _fill(out: torch.Tensor, entries: Sequence[int]) -> None:
    count = next(size for size in TABLE_SIZES if size >= len(entries))
    arguments = stages.as_arguments([*entries, *[0] * (count - len(entries))])
    launch(stages.fill, 1, out, arguments, count, num_warps=1)
