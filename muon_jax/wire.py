"""Shards on their way between devices: their encoding, and how they join into whole slabs."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from muon_core.matrix import View
from muon_core.wire import EXPONENT_RANGE, FLOAT16_TOP, MANTISSA_BITS


def encode(x: jax.Array, dtype: str) -> jax.Array:
    """Converts (..., rows, columns) for sending. See `muon_core.wire` for the float16 format."""
    if dtype != "float16":
        return x.astype(dtype)
    x = x.astype(jnp.float32)
    peak = jnp.abs(x).max(-1, keepdims=True)
    exponent = ((peak.view(jnp.int32) >> MANTISSA_BITS) - FLOAT16_TOP).clip(*EXPONENT_RANGE)
    return jnp.concatenate([(x / _power(exponent)).astype(dtype), exponent.astype(dtype)], -1)


def decode(x: jax.Array) -> jax.Array:
    """Undoes the scaling of `encode`."""
    if x.dtype != jnp.float16:
        return x
    return x[..., :-1].astype(jnp.float32) * _power(x[..., -1:].astype(jnp.int32))


def _power(biased_exponent: jax.Array) -> jax.Array:
    return (biased_exponent << MANTISSA_BITS).view(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Kind:
    """Slabs that are sharded alike, and so can be stacked.

    Attributes:
        view: The view of one whole slab.
        sizes: The length of each mesh axis that shards it.
        axes: For each axis of the slab, the positions in `sizes` that shard it, major first.
    """

    view: View
    sizes: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]

    def assemble(self, shards: jax.Array) -> jax.Array:
        """Joins (shards, slabs, rows, columns) into (slabs, fan_out, fan_in)."""
        x = shards.reshape(self._blocked).transpose(self._order)
        return x.reshape(-1, self.view.fan_out, self.view.fan_in)

    def disassemble(self, slabs: jax.Array) -> jax.Array:
        """Undoes `assemble`."""
        order, blocked = self._order, self._blocked
        x = slabs.reshape([blocked[i] for i in order])
        x = x.transpose([order.index(i) for i in range(len(order))])
        return x.reshape(math.prod(self.sizes), len(slabs), *self.shard_shape)

    @property
    def shard_shape(self) -> tuple[int, int]:
        """The rows and columns of one shard of one slab."""
        local, cut = self._local, len(self.view.outputs)
        return math.prod(local[:cut]), math.prod(local[cut:])

    @property
    def _local(self) -> list[int]:
        return [
            length // math.prod(self.sizes[i] for i in axes)
            for length, axes in zip(self.view.shape, self.axes, strict=True)
        ]

    @property
    def _blocked(self) -> Sequence[int]:
        return *self.sizes, -1, *self._local

    @property
    def _order(self) -> list[int]:
        """Puts the slabs first, and each mesh axis just before the array axis that it shards."""
        slabs = len(self.sizes)
        return [slabs, *(i for k, axes in enumerate(self.axes) for i in (*axes, slabs + 1 + k))]
