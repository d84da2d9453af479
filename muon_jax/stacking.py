"""Joins arrays into a batch and divides it again, at little cost in memory and compile time."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def stack(parts: Sequence[jax.Array], platform: str) -> jax.Array:
    """Returns `jnp.concatenate(parts)`."""
    if not _one_by_one(parts, platform):
        return jnp.concatenate(parts)
    batch = jnp.zeros((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for start, part in zip(_starts(parts), parts, strict=True):
        batch = lax.dynamic_update_slice_in_dim(batch, part, start, 0, allow_negative_indices=False)
    return batch


def unstack(batch: jax.Array, parts: Sequence[jax.Array], platform: str) -> Sequence[jax.Array]:
    """Undoes `stack(parts)`."""
    if not _one_by_one(parts, platform):
        return lax.split(batch, [len(part) for part in parts])
    return [
        lax.dynamic_slice_in_dim(batch, start, len(part), allow_negative_indices=False)
        for start, part in zip(_starts(parts), parts, strict=True)
    ]


def _one_by_one(parts: Sequence[jax.Array], platform: str) -> bool:
    """On a CPU, XLA copies each of more than 8 parts twice to join them. Large ones avoid that."""
    return platform == "cpu" and len(parts) > 8 and parts[0].size >= 2**19


def _starts(parts: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns where each part begins, as values that the compiler cannot see.

    XLA would compile a kernel of its own for each constant offset, and folds constants through
    an optimization barrier. It does not look through a loop that reverses them twice.
    """
    starts = itertools.accumulate(map(len, parts[:-1]), initial=0)
    return lax.fori_loop(0, 2, lambda _, x: x[::-1], [np.int32(start) for start in starts])
