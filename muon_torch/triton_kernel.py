"""A Triton kernel for batched matrix products that are known to be symmetric.

Each program computes one tile on or below the diagonal and writes it twice, which nearly halves
the arithmetic. Only `ns_kernel="triton"` imports this module, so Triton stays optional.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Tiling(NamedTuple):
    """How a product is cut up, under the names that the kernel's launch takes."""

    tile: int
    depth: int
    num_warps: int
    num_stages: int


def choose_tiling(size: int, dtype: torch.dtype) -> Tiling:
    """Returns the tiling of a (size, size) result.

    Nothing is timed, so every rank and every run sums in the same order. All choices fit in 99 KiB
    of shared memory, the least that a GPU from Ampere on gives a block.
    """
    if size <= 32:
        return Tiling(tile=32, depth=32, num_warps=2, num_stages=2)
    if dtype == torch.float32:
        return Tiling(tile=64, depth=32, num_warps=4, num_stages=2)
    if size < 512:
        return Tiling(tile=64, depth=64, num_warps=4, num_stages=3)
    return Tiling(tile=128, depth=64, num_warps=8, num_stages=3)


def check_supported(device: torch.device, dtype: torch.dtype) -> None:
    """Raises ValueError unless the kernel gives right results on this device in this dtype."""
    interpreted = triton.knobs.runtime.interpret
    if dtype not in _DTYPES:
        raise ValueError(
            f'ns_kernel="triton" computes in float16, bfloat16 or float32, not in {dtype}. '
            "Set ns_dtype to one of these, or use ns_kernel=None."
        )
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        raise ValueError(
            f'ns_kernel="triton" needs a CUDA device, but the tensors are on {device}. '
            "Use ns_kernel=None, or set TRITON_INTERPRET=1 to try the kernel, slowly, on a CPU."
        )
    if interpreted and dtype == torch.bfloat16:
        raise ValueError(
            'ns_kernel="triton" cannot use bfloat16 under TRITON_INTERPRET=1, because the '
            'interpreter gets bfloat16 products wrong. Set ns_dtype to "float16" or "float32".'
        )


def symmetric_product(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """Returns `alpha * a @ b.mT + beta * c`, which the caller knows to be symmetric.

    The lower triangle is accumulated in float32, without TF32, rounded once and mirrored, so the
    result is symmetric to the bit. The operands may have any strides. There is no derivative.

    Args:
        a: A tensor of shape (batch, n, k).
        b: A tensor of the same shape, dtype and device.
        c: A tensor of shape (batch, n, n), or None. It is not read when `beta` is zero.
        alpha: The factor of the product.
        beta: The factor of `c`.
    """
    return _symmetric_product(a, b, c if beta != 0 else None, alpha, beta)


# An opaque operator: torch.compile keeps it in one graph and leaves its tiling alone.
@torch.library.custom_op("muon_torch::symmetric_product", mutates_args=())
def _symmetric_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    check_supported(a.device, a.dtype)
    out = _allocate_result(a, b, c, alpha, beta)
    if out.numel() == 0:
        return out
    batch, size, inner = a.shape
    tiling = choose_tiling(size, a.dtype)
    side = triton.cdiv(size, tiling.tile)
    launch = _jitted(triton.knobs.runtime.interpret)[(batch * side * (side + 1) // 2,)]
    strides = a.stride(), b.stride(), (0, 0, 0) if c is None else c.stride()
    # Triton's default for fusing multiplications with additions differs between its versions.
    options = tiling._asdict() | {"enable_fp_fusion": True}
    with torch.cuda.device_of(a):
        launch(a, b, c, out, *strides, size, inner, alpha, beta, **options)
    return out


@_symmetric_product.register_fake
def _allocate_result(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """Checks the operands, since the kernel trusts them with raw pointers, and allocates."""
    if a.ndim != 3:
        raise ValueError(f"a must have the shape (batch, n, k), not {tuple(a.shape)}.")
    result_shape = (a.shape[0], a.shape[1], a.shape[1])
    for name, x, shape in (("b", b, tuple(a.shape)), ("c", c, result_shape)):
        if x is not None and (tuple(x.shape), x.dtype, x.device) != (shape, a.dtype, a.device):
            raise ValueError(
                f"{name} must be {shape} {a.dtype} on {a.device} to go with a, "
                f"not {tuple(x.shape)} {x.dtype} on {x.device}."
            )
    return a.new_empty(result_shape)


@functools.cache
def _jitted(interpreted: bool) -> Any:
    """Wraps the kernel once per mode, because `triton.jit` reads TRITON_INTERPRET only once."""
    return triton.jit(_kernel)


def _kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    c_strides: tl.tuple,
    size: tl.tensor,
    inner: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    tile: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    # The p-th longest and the p-th shortest row of the triangle hold side + 1 tiles together, so
    # one integer division finds a program's tile.
    side = (size + tile - 1) // tile
    tiles = side * (side + 1) // 2
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    pair = tl.program_id(0) % tiles // (side + 1)
    place = tl.program_id(0) % tiles % (side + 1)
    in_long_row = place < side - pair
    tile_row = tl.where(in_long_row, side - 1 - pair, pair)
    tile_column = tl.where(in_long_row, place, place - (side - pair))

    # Every index that meets a stride is 64 bits wide.
    rows = (tile_row * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tile_column * tile + tl.arange(0, tile)).to(tl.int64)[None, :]
    terms = tl.arange(0, depth)
    advance = tl.full((), depth, tl.int64)
    a += matrix * a_strides[0] + rows * a_strides[1] + terms.to(tl.int64)[None, :] * a_strides[2]
    b += matrix * b_strides[0] + columns * b_strides[1] + terms.to(tl.int64)[:, None] * b_strides[2]

    total = tl.full((tile, tile), 0.0, tl.float32)
    for start in range(0, inner, depth):
        left = tl.load(a, mask=(rows < size) & (terms[None, :] < inner - start), other=0.0)
        right = tl.load(b, mask=(columns < size) & (terms[:, None] < inner - start), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += advance * a_strides[2]
        b += advance * b_strides[2]

    inside = (rows < size) & (columns < size)
    total *= alpha
    if c is not None:
        c += matrix * c_strides[0] + rows * c_strides[1] + columns * c_strides[2]
        total += beta * tl.load(c, mask=inside, other=0.0).to(tl.float32)
    result = total.to(out.dtype.element_ty)

    out += matrix * size * size
    if tile_row == tile_column:
        result = tl.where(rows >= columns, result, tl.trans(result))
    else:
        tl.store(out + columns * size + rows, result, mask=inside)
    tl.store(out + rows * size + columns, result, mask=inside)
