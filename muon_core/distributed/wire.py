"""The format in which float16 and int8 shards travel.

Gradients underflow in float16, so each row is divided by a power of two, whose biased float32
exponent follows the row as one more column. One factor for a whole shard would not do: the matrices
of a split may differ in size by any amount.

Int8 codes have such a column too, in both directions. Their exponent is that of the whole row, so
that the mesh has no say in the rounding.
"""

MANTISSA_BITS = 23

# A row's largest entry travels between 2^14 and 2^15.
FLOAT16_TOP = 14

# Both the power and its reciprocal are normal float32 numbers, even for a row of zeros or NaNs.
EXPONENT_RANGE = (1, 254 - FLOAT16_TOP)


def encoded_sizes(rows: int, columns: int, width: int) -> tuple[int, int]:
    """Returns where the scales begin and end in a box that `muon_kernels.stages` has encoded."""
    start = -(-rows * columns // 8) * 8
    return start, start + -(-rows * -(-columns // width) // 2) * 8
