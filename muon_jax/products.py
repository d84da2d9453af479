"""The arithmetic of Newton-Schulz in XLA operations."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from muon_core.options import HALF_DTYPES
from muon_core.reflection import normal_for, reflect


@dataclasses.dataclass(frozen=True)
class Products:
    """Implements `muon_core.newton_schulz.Products`, with symmetric products in blocks.

    Attributes:
        edges: Where the blocks begin and end.
        by_columns: Whether x lies transposed in memory. The results then do too, and the
            transposes around them cancel.
        reflects_columns: Whether to take x x^T from a mirror image without equal columns, which
            gives the same matrix.
    """

    edges: tuple[int, ...]
    by_columns: bool = False
    reflects_columns: bool = False

    def normalize(self, x: jax.Array, eps: Any, add_eps: bool) -> tuple[jax.Array, jax.Array]:
        """Divides by the largest entry first, so that no square overflows or underflows."""
        if self.by_columns:
            x, norm = Products(self.edges).normalize(x.mT, eps, add_eps)
            return x.mT, norm
        limits = jnp.finfo(x.dtype)
        peak = jnp.abs(x).max((-2, -1), keepdims=True)
        peak = peak.clip(float(limits.tiny) ** 0.8, float(limits.max) ** 0.8)
        x, eps = x * (1 / peak), jnp.asarray(eps, x.dtype) / peak
        norm = jnp.sqrt(jnp.square(x).sum((-2, -1), keepdims=True))
        norm = (norm + eps if add_eps else jnp.maximum(norm, eps)).clip(min=limits.tiny)
        return x * (1 / norm), norm * peak

    def cast(self, x: jax.Array, dtype: str) -> jax.Array:
        """Returns x in the type of that name."""
        return x.astype(dtype)

    def gram(self, x: jax.Array) -> jax.Array:
        """Returns x x^T."""
        if self.reflects_columns:
            ops = Products(self.edges, not self.by_columns)
            x = reflect(x.mT, normal_for(x.mT, ops), ops).mT
        return self.symmetric(x, x, 1.0, 0.0)

    def symmetric(
        self, a: jax.Array, b: jax.Array, alpha: float, beta: float, exactly: bool = False
    ) -> jax.Array:
        """Returns alpha a b^T + beta a from its lower block triangle."""
        spans = [slice(*span) for span in itertools.pairwise(self.edges)]

        def block(i: int, j: int) -> jax.Array:
            added = a[:, spans[i], spans[j]] if beta else None
            x = _dot(a[:, spans[i]], b[:, spans[j]], 2, alpha, added, beta)
            if exactly and i == j:
                x = jnp.where(jnp.tri(x.shape[-1], dtype=bool)[None], x, x.mT)
            return x.astype(a.dtype)

        # XLA hands these block rows straight to the next product, and never joins or slices them.
        blocks = range(len(spans))
        lower = {(i, j): block(i, j) for i in blocks for j in range(i + 1)}
        rows = [[lower[i, j] if j <= i else lower[j, i].mT for j in blocks] for i in blocks]
        return jnp.concatenate([jnp.concatenate(row, 2) for row in rows], 1)

    def product(self, q: jax.Array, x: jax.Array, beta: float = 0.0) -> jax.Array:
        """Returns q x + beta x."""
        if self.by_columns:
            return _dot(x.mT, q, 2, 1.0, x.mT, beta).astype(x.dtype).mT
        return _dot(q, x, 1, 1.0, x, beta).astype(x.dtype)

    def add_identity(self, z: jax.Array, a: float) -> jax.Array:
        """Returns z + a I, rounded once."""
        wide = z.astype(_accumulator(z))
        return (wide + a * jnp.eye(z.shape[-1], dtype=wide.dtype)[None]).astype(z.dtype)

    def add_outer(self, x: jax.Array, column: jax.Array, row: jax.Array) -> jax.Array:
        """Returns x + column * row."""
        return (x.mT + column.mT * row.mT).mT if self.by_columns else x + column * row

    @staticmethod
    def ramp(like: jax.Array) -> jax.Array:
        """Returns the row 1, 2, ..., n, once for each (n, m) matrix of `like`."""
        ones = jnp.ones_like(like[:, :1, :1])  # Sharded like the batch.
        return ones + jnp.arange(like.shape[1], dtype=like.dtype)[None, None]

    @staticmethod
    def best_column(x: jax.Array, scores: jax.Array) -> jax.Array:
        """Returns, as a row, the first column of x that has the highest score."""
        best = lax.argmax(scores, 2, jnp.int32)  # int64 would not outlive the exact arithmetic.
        return jnp.take_along_axis(x, best[:, None], 2, mode="clip").mT


def _accumulator(x: jax.Array) -> Any:
    return jnp.float32 if x.dtype.name in HALF_DTYPES else x.dtype


def _dot(a: jax.Array, b: jax.Array, axis: int, alpha: float, c: Any, beta: float) -> jax.Array:
    """Returns alpha a b + beta c, contracting `axis` of b, in float32 or wider."""
    # Left to themselves, GPUs and TPUs multiply float32 in fewer bits.
    precision = lax.Precision.DEFAULT if a.dtype.name in HALF_DTYPES else lax.Precision.HIGHEST
    out = lax.dot_general(a, b, (((2,), (axis,)), ((0,), (0,))), precision, _accumulator(a))
    if alpha != 1:
        out = alpha * out
    if beta:
        out = out + beta * c.astype(out.dtype)
    return out
