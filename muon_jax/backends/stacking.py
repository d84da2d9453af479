"""Joins arrays into a batch and divides it again, at little cost in memory and compile time."""

import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

# A CPU joins up to `FEW` parts in one pass. Parts of `LARGE` elements are worth a copy each.
FEW = 8
LARGE = 2**19
# More than `MANY` small parts go in runs, which share their kernels.
MANY = 128
_RUN = 32


def stack(
    parts: Sequence[jax.Array], platform: str, previous: jax.Array | None, singly: bool = False
) -> jax.Array:
    """Returns `jnp.concatenate(parts)`, if it can in the memory that the `previous` batch frees.

    It can if the parts are copied in several runs, which `singly` asks for.
    """
    if len(runs := _runs(parts, platform, singly)) == 1:
        return jnp.concatenate(parts)
    filler = 0 if previous is None else _after(lax.stop_gradient(previous[0, 0, 0]))
    batch = jnp.full((sum(map(len, parts)), *parts[0].shape[1:]), filler, parts[0].dtype)
    for start, run in zip(_starts(runs), runs, strict=True):
        joined = jnp.concatenate(run)
        batch = lax.dynamic_update_slice_in_dim(
            batch, joined, start, 0, allow_negative_indices=False
        )
    return batch


def end_to_end(parts: Sequence[jax.Array]) -> jax.Array:
    """Returns `jnp.concatenate(parts)`. From lone matrices a GPU would make a transpose."""
    rows = jnp.concatenate([lax.collapse(x, 0, 2) for x in parts])
    return rows.reshape(-1, *parts[0].shape[1:])


def unstack(
    batch: jax.Array, parts: Sequence[jax.Array], platform: str, singly: bool = False
) -> Sequence[jax.Array]:
    """Undoes `stack(parts)`."""
    if len(runs := _runs(parts, platform, singly)) == 1:
        return lax.split(batch, [len(part) for part in parts])
    pieces: list[jax.Array] = []
    for start, run in zip(_starts(runs), runs, strict=True):
        lengths = [len(part) for part in run]
        joined = lax.dynamic_slice_in_dim(batch, start, sum(lengths), allow_negative_indices=False)
        pieces += lax.split(joined, lengths) if len(run) > 1 else [joined]
    return pieces


def members(stacked: jax.Array, platform: str) -> list[jax.Array]:
    """Returns `jnp.unstack(stacked)`, for which a CPU then compiles a single kernel."""
    if platform != "cpu" or len(stacked) <= FEW:
        return list(jnp.unstack(stacked))
    return [
        lax.dynamic_index_in_dim(stacked, i, keepdims=False, allow_negative_indices=False)
        for i in _opaque(range(len(stacked)))
    ]


def _runs(parts: Sequence[jax.Array], platform: str, singly: bool) -> list[Sequence[jax.Array]]:
    """Divides the parts into those that are copied together.

    On a CPU, XLA copies each of more than 8 parts twice to join them, so large ones go alone. It
    also compiles a kernel for each constant offset, so many small ones go in runs.
    """
    length = len(parts)
    if singly or (platform == "cpu" and len(parts) > FEW and parts[0].size >= LARGE):
        length = 1
    elif platform == "cpu" and len(parts) > MANY:
        length = _RUN
    return [parts[i : i + length] for i in range(0, len(parts), length)]


@custom_vmap
def _after(entry: jax.Array) -> jax.Array:
    """Returns a number, to be overwritten, that is known some time after this entry of a batch.

    On a CPU, XLA schedules breadth first, and would hold the batches of all shapes at once. The
    loop puts the next batch a few levels below whatever reads this one.
    """
    return lax.fori_loop(0, 2, lambda _, x: -x, entry)


@_after.def_vmap
def _(_size: int, _batched: object, entries: jax.Array) -> tuple[jax.Array, bool]:
    return jnp.zeros((), entries.dtype), False  # One mapped batch must not make the next mapped.


def _starts(runs: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    lengths = (sum(map(len, run)) for run in runs[:-1])
    return _opaque(itertools.accumulate(lengths, initial=0))


def _opaque(offsets: Iterable[int]) -> list[jax.Array]:
    """Returns the offsets as values that the compiler cannot see.

    XLA would compile a kernel of its own for each constant offset, and folds constants through
    an optimization barrier. It does not look through a loop that reverses them twice.
    """
    return lax.fori_loop(0, 2, lambda _, x: x[::-1], [np.int32(offset) for offset in offsets])
