"""What several kernels do to each entry. The roundings are `muon_core.arithmetic.rounding`'s."""

import triton
import triton.language as tl

_TOP = tl.constexpr(127)
_UNIT = tl.constexpr(127**2 / 2)


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Sets out from the nearer end, as torch does, so that a large far one cannot swamp it."""
    return tl.where(
        weight < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start)
    )


@triton.jit
def current(w: tl.tensor, master: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the master weights, but where something else has changed the weights."""
    return tl.where(narrow(master, dtype).to(tl.float32) == w, master, w)


@triton.jit
def stepped(
    w: tl.tensor, x: tl.tensor, rate: tl.tensor, decay: tl.tensor, cautious: tl.constexpr
) -> tl.tensor:
    """Returns the weights after a step against the direction x."""
    decayed = w
    if cautious:
        decayed = tl.where((x > 0) & (w < 0) | (x < 0) & (w > 0), 0.0, w)
    return w - rate * (x + decay * decayed)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest. The interpreter would truncate to bfloat16, unless told how."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def at_random(
    x: tl.tensor, step: tl.tensor, indices: tl.tensor, constants: tl.tuple, dtype: tl.constexpr
) -> tl.tensor:
    """Rounds at random. The constants are the slot's seed, `GOLDEN` and the `MULTIPLIERS`."""
    key = _hash(_word(step.to(tl.int32)) * _word(constants[1]) + _word(constants[0]), constants)
    bits, noise = x.to(tl.int32, bitcast=True), _hash(key + _word(indices), constants)
    if dtype == tl.bfloat16:
        rounded = (bits + (noise >> 16).to(tl.int32)) >> 16 << 16
    else:
        exponent = tl.maximum(bits >> 23 & 255, 127 - 14) - 10
        spacings = tl.abs(x) * power(254 - exponent)
        below = tl.floor(spacings)
        is_up = spacings - below >= 1 - (noise >> 8).to(tl.float32) * 2.0**-24
        size = tl.where(is_up, below + 1, below) * power(exponent)
        rounded = size.to(tl.int32, bitcast=True) | bits >> 31 << 31
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def to_int8(x: tl.tensor, scales: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Returns the codes. A row that is not finite has an infinite scale, and gets zeros."""
    inverses = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)  # Of powers of two.
    size = tl.floor(tl.sqrt_rn(tl.abs(x) * inverses * _UNIT) + threshold)
    size = tl.where(size == size, tl.minimum(size, _TOP), 0.0)
    return tl.where(x < 0, -size, size).to(tl.int8)


@triton.jit
def from_int8(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Returns the values of codes that have been cast to float32."""
    return codes * tl.abs(codes) / _UNIT * scales


@triton.jit
def exponents(x: tl.tensor) -> tl.tensor:
    """Returns biased float32 exponents, whose maximum keeps a NaN."""
    return x.to(tl.int32, bitcast=True) >> 23 & 255


@triton.jit
def power(exponent: tl.tensor) -> tl.tensor:
    """Returns the power of two that a biased exponent stands for."""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _word(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.uint32)


@triton.jit
def _hash(x: tl.tensor, constants: tl.tuple) -> tl.tensor:
    x = (x ^ x >> 16) * _word(constants[2])
    x = (x ^ x >> 15) * _word(constants[3])
    return x ^ x >> 16
