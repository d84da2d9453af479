"""Rounding that is right on average, and the same on every mesh and after a resume.

Integers here are int32 that wrap around, since torch has little arithmetic for unsigned ones.
"""

import zlib

from muon_core.arithmetic.ops import Array, Ops


def wrapped(n: int) -> int:
    """Returns the int32 that has the low 32 bits of n."""
    return (n + 2**31) % 2**32 - 2**31


GOLDEN = wrapped(0x9E3779B9)  # 2^32 times the fractional part of the golden ratio.
MULTIPLIERS = 0x7FEB352D, wrapped(0x846CA68B)  # Those of Chris Wellons's hash "lowbias32".

_TOP = 127
_UNIT = _TOP**2 / 2  # A row's entries are below twice its scale.


def seed(slot: str) -> int:
    """Returns what sets the random bits of "weight", "adam_mu" and "adam_nu" apart.

    The parameter's name has no part in it, so that copies of a tied weight stay equal.
    """
    return wrapped(zlib.crc32(slot.encode()))


def key(seed: int, step: Array, ops: Ops) -> Array:
    """Returns where an array's run of random numbers begins in this step."""
    return _hash(ops.cast(step, ops.xp.int32) * GOLDEN + seed)


def at_random(x: Array, counters: Array, dtype: str, ops: Ops) -> Array:
    """Rounds to either neighbour in a half-precision type, the nearer one being the likelier.

    Args:
        x: Float32 values. The result is float32 too, and converts exactly.
        counters: For each entry, the `key` plus its flat index in the whole array.
        dtype: "bfloat16" or "float16".
        ops: The framework.
    """
    xp, bits, noise = ops.xp, x.view(ops.xp.int32), _hash(counters)
    if dtype == "bfloat16":  # The upper half of a float32, so a carry into it rounds up.
        return xp.where(x == x, (bits + _shifted(noise, 16) & -(2**16)).view(xp.float32), x)
    # All subnormal float16 numbers have the spacing of the least normal ones. Each step is exact.
    exponent = (bits >> 23 & 255).clip(min=127 - 14) - 10
    spacings = abs(x) * (254 - exponent << 23).view(xp.float32)
    below = xp.floor(spacings)
    is_up = spacings - below >= 1 - ops.cast(_shifted(noise, 8), xp.float32) * 2.0**-24
    return xp.copysign(xp.where(is_up, below + 1, below) * (exponent << 23).view(xp.float32), x)


def dither(step: Array, ops: Ops) -> Array:
    """Returns the threshold of this step's int8 rounding, a float32 from 0 up to 1.

    The multiples of the golden ratio cover that range more evenly than random numbers do, so the
    errors of successive steps cancel. All entries share it, which costs no pass over them.
    """
    return ops.cast(_shifted(ops.cast(step, ops.xp.int32) * GOLDEN, 16), ops.xp.float32) / 2**16


def to_int8(x: Array, scales: Array, threshold: Array, ops: Ops) -> Array:
    """Returns codes that follow the square root of each entry, which keeps outliers harmless.

    Args:
        x: The values.
        scales: For each row, the largest power of two that is not above its largest entry.
        threshold: This step's `dither`.
        ops: The framework.
    """
    xp = ops.xp
    size = xp.floor(xp.sqrt(abs(x) / scales * _UNIT) + threshold).clip(max=_TOP)
    # A row that is not finite has an infinite scale, which is all that `from_int8` needs.
    return ops.cast(xp.nan_to_num(xp.copysign(size, x)), xp.int8)


def from_int8(codes: Array, scales: Array, ops: Ops) -> Array:
    """Undoes `to_int8`, in the type of the scales."""
    x = ops.cast(codes, scales.dtype)
    return x * abs(x) / _UNIT * scales


def _hash(x: Array) -> Array:
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        x = (x ^ _shifted(x, shift)) * multiplier
    return x ^ _shifted(x, 16)


def _shifted(x: Array, bits: int) -> Array:
    """Shifts right as if x were unsigned."""
    return x >> bits & 2 ** (32 - bits) - 1
