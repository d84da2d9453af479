"""The reproducible arithmetic of `muon_core.exact`, in JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from muon_core import exact
from muon_jax.products import Products


class Exact(exact.Exact):
    """Use it through `arithmetic`."""

    xp = jnp
    ramp = staticmethod(Products.ramp)
    best_column = staticmethod(Products.best_column)

    def to_float64(self, x: Any) -> jax.Array:
        """Converts an array or a Python number."""
        return jnp.asarray(x, jnp.float64)

    def to_float32(self, x: jax.Array) -> jax.Array:
        """Rounds with `reduce_precision`, since XLA may drop a pair of casts."""
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23).astype(jnp.float32)

    def power_below(self, x: jax.Array) -> jax.Array:
        """Clears the mantissas."""
        return (x.view(jnp.int64) & exact.EXPONENT_MASK).view(jnp.float64)

    def identity(self, like: jax.Array) -> jax.Array:
        """Returns the identity matrix that can be added to `like`."""
        return jnp.eye(like.shape[-1], dtype=like.dtype)[None]


@contextlib.contextmanager
def arithmetic() -> Iterator[Exact]:
    """Yields the arithmetic, with float64 turned on for it alone."""
    with jax.enable_x64(True):
        yield Exact()


def refuse_tpu(arrays: list[jax.Array], _: Any) -> list[jax.Array]:
    """Traces like a step, and raises if it is ever compiled: only then is the target known."""
    return [x + _refusal.bind().astype(x.dtype) for x in arrays]


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(exact.no_float64("tpu"))


_refusal = jax.extend.core.Primitive("muon_needs_float64")
_refusal.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.float32))
mlir.register_lowering(_refusal, _refuse)
