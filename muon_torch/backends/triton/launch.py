"""Launches kernels on torch tensors, and builds the tables through which they find them."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from muon_kernels import stages
from muon_torch import devices

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
TABLE_SIZES = (16, 64, 256)  # `fill` is compiled once for each. 256 arguments are half the limit.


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


def launch(
    kernel: Any, programs: int, first: torch.Tensor, *arguments: Any, **options: Any
) -> None:
    """Runs a kernel on the device of its first argument."""
    if programs:
        with devices.made_current(first.device):
            # Triton's default for fusing multiplications with additions differs between versions.
            kernel[(programs,)](first, *arguments, **options, enable_fp_fusion=True)


def table(entries: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns the entries as int64 on the device, without a copy from the host."""
    most = TABLE_SIZES[-1]
    made = torch.empty(triton.cdiv(len(entries), most) * most, dtype=torch.int64, device=device)
    for start in range(0, len(entries), most):
        part = entries[start : start + most]
        count = next(size for size in TABLE_SIZES if size >= len(part))
        arguments = tuple(map(stages.as_argument, (*part, *[0] * (count - len(part)))))
        launch(stages.fill, 1, made[start:], arguments, count, num_warps=1)
    return made


def addresses(x: torch.Tensor, slabs: int) -> list[int]:
    """Returns where each slab begins. A tensor of one slab need not have an axis for slabs."""
    first, step = x.data_ptr(), x.stride(0) * x.element_size()
    return [first + slab * step for slab in range(slabs)]
