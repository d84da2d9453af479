"""The oracle's roundings, from their definitions.

docs/variants.md defines the int8 code. Its threshold is

    u = floor((step * 0x9E3779B9 mod 2^32) / 2^16) / 2^16

Stochastic rounding goes away from zero if a value's distance from the neighbour nearer zero, as a
share of their spacing, and a random fraction add up to 1. The fraction is the top 24 bits of

    hash(hash(step * 0x9E3779B9 + crc32(slot)) + flat index in the whole tensor)

where `hash` is Chris Wellons's lowbias32, and the slot is "weight", "adam_mu" or "adam_nu".
"""

import zlib

import numpy as np

_GOLDEN, _WORD = 0x9E3779B9, 2**32
_FORMATS = {"bfloat16": (8, 2.0**-133), "float16": (11, 2.0**-24)}  # Digits, and least spacing.


def int8(matrix: np.ndarray, step: int) -> np.ndarray:
    """Returns the values that a (fan_out, fan_in) matrix has after 8-bit rounding in this step."""
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan)
    _, exponents = np.frexp(abs(matrix).max(axis=1, keepdims=True).astype(np.float32))
    bound = 2.0 ** exponents.astype(float)  # The next power of two above each row's peak.
    threshold = step * _GOLDEN % _WORD // 2**16 / 2**16
    codes = np.minimum(np.floor(127 * np.sqrt(abs(matrix) / bound) + threshold), 127)
    return np.sign(matrix) * bound * (codes / 127) ** 2


def at_random(x: np.ndarray, slot: str, step: int, dtype: str = "bfloat16") -> np.ndarray:
    """Rounds away from zero where a random fraction and the distance from below add up to 1."""
    start = _hash(np.array([(step * _GOLDEN + zlib.crc32(slot.encode())) % _WORD], np.uint64))
    counters = (start + np.arange(x.size, dtype=np.uint64)) % _WORD
    chance = (_hash(counters) // 2**8 / 2**24).reshape(x.shape)
    digits, least_spacing = _FORMATS[dtype]
    x = x.astype(np.float32).astype(float)
    spacing = np.maximum(2.0 ** (np.frexp(x)[1] - digits), least_spacing)
    return np.sign(x) * np.floor(abs(x) / spacing + chance) * spacing


def _hash(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> np.uint64(16)) * np.uint64(0x7FEB352D) % _WORD
    x = (x ^ x >> np.uint64(15)) * np.uint64(0x846CA68B) % _WORD
    return x ^ x >> np.uint64(16)
