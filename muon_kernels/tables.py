"""The tables through which one launch finds many tensors.

For each piece of work and each operand, a table has two numbers: which tensor the piece is in, and
its offset there. The operand itself is either the int64 addresses of all tensors, or the only one.
"""

import triton
import triton.language as tl


def as_arguments(values: list[int]) -> tuple[int, ...]:
    """Returns a table's entries in a form that Triton gives one type, and never recompiles for."""
    return tuple([2**62 + 16 * value for value in values])


@triton.jit
def fill(table: tl.tensor, arguments: tl.tuple, count: tl.constexpr) -> None:
    """Writes a table from a launch's arguments. A CUDA graph keeps those with it."""
    for i in tl.static_range(count):
        tl.store(table + i, (arguments[i] - 2**62) >> 4)


@triton.jit
def pointer(
    source: tl.tensor, entry: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    """Returns where an entry's piece begins, which is a multiple of 16 bytes if it is `aligned`."""
    offset = tl.load(entry + 1)
    if aligned:
        offset = tl.multiple_of(offset, 128 // dtype.primitive_bitwidth)
    if source.dtype.element_ty == tl.int64:
        first = tl.load(source + tl.load(entry)).to(tl.pointer_type(dtype))
        if aligned:
            first = tl.multiple_of(first, 16)
    else:
        first = source
    return first + offset


@triton.jit
def step(addresses: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Returns the step counter whose position among the addresses is at `entry`."""
    return tl.load(tl.load(addresses + tl.load(entry)).to(tl.pointer_type(tl.float32)))
