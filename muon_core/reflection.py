"""Reflections that keep rounding errors from adding up.

A matrix with equal rows or columns leads to long sums of equal terms. Those all round the same way,
and the iteration amplifies the bias to ten times its usual error. But the iteration commutes with a
reflection, so it can work on a mirror image that has no equal terms.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from muon_core.newton_schulz import Products

Array = Any


def reflect(x: Array, normal: Array, ops: "Products") -> Array:
    """Returns (I - 2 w^T w) x, where the row w is a unit `normal` or zero. x may be overwritten."""
    return ops.add_outer(x, -2 * normal.mT, ops.product(normal, x))


def row_normal(x: Array, ops: "Products") -> Array:
    """Returns a normal that changes each row of x in proportion to it, so zero rows stay zero."""
    down, across = (_scrambled(x, length, ops) for length in x.shape[1:])
    return ops.normalize(down * ops.product(across, x.mT), 0.0, False)[0]


def fixed_normal(x: Array, ops: "Products") -> Array:
    """Returns a normal that depends only on the shape of x, which saves a pass over it."""
    return ops.normalize(_scrambled(x, x.shape[1], ops), 0.0, False)[0]


def _scrambled(like: Array, length: int, ops: "Products") -> Array:
    """Returns integers with a small mean. The mirror then moves x little, and adds little noise."""
    return ops.ramp(like, length) % 251 * 97 % 251 - 120
