"""JAX's side of `muon_core.arithmetic.ops`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.arithmetic import rounding
from muon_core.arithmetic.ops import exponents
from muon_jax.params.layout import Layout


class Ops:
    """The operations on arrays that are whole, or are one device's."""

    xp = jnp

    def cast(self, x: jax.Array, dtype: Any) -> jax.Array:
        """Converts."""
        return x.astype(dtype)

    def arange(self, n: int) -> jax.Array:
        """Returns the int32 numbers below n."""
        return jnp.arange(n, dtype=jnp.int32)

    def take(self, x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
        """Gathers along an axis."""
        return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds")


class ShardOps(Ops):
    """The operations on arrays that lie as `layout` says."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def local(self, whole: jax.Array) -> jax.Array:
        """Returns the caller's part of an array that broadcasts to the global shape."""
        return self._layout.local(whole)

    def masked(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns x with zeros outside the mask. Under Explicit axes both need one sharding."""
        return jnp.where(mask | jnp.zeros_like(x, bool), x, 0)

    def whole_sum(self, x: jax.Array, over: tuple[int, ...]) -> jax.Array:
        """Returns all sums of the global array."""
        return self._layout.whole_sum(x, over)

    def whole_exponents(self, x: jax.Array, over: tuple[int, ...]) -> jax.Array:
        """Returns all the largest exponents of the global array."""
        return self._layout.whole_max(exponents(x, self), over)

    def at_random(self, x: jax.Array, dtype: str, slot: str, step: jax.Array) -> jax.Array:
        """Rounds one array of a parameter to half precision at random, and returns float32."""
        shape, x = self._layout.global_shape(x.shape), x.astype(jnp.float32)
        counters = jnp.zeros_like(x, jnp.int32) + rounding.key(rounding.seed(slot), step, self)
        for axis, length in enumerate(shape):
            offsets = self.arange(length) * rounding.wrapped(math.prod(shape[axis + 1 :]))
            counters += self.local(jnp.expand_dims(offsets, [*{*range(x.ndim)} - {axis}]))
        return _in_place_of(x, rounding.at_random(jax.lax.stop_gradient(x), counters, dtype, self))


@jax.custom_jvp
def _in_place_of(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """Returns `rounded` with the derivative of x, as a cast would."""
    return rounded


_in_place_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
