"""What we read of JAX and Optax that they do not publish. Tests pin each name."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import optax
from jax._src import core

UpdateFn = Callable[..., tuple[Any, Any]]

# The code of the two functions that run a chain.
_CHAIN = optax.chain(optax.identity()).update.__code__  # type: ignore[attr-defined]
_NAMED_CHAIN = optax.named_chain().update.__code__  # type: ignore[attr-defined]
# The code of the wrapper in which a chain puts a member that takes no extra arguments.
_DROPS_INPUTS = optax.with_extra_args_support(optax.identity()).update.__code__  # type: ignore[attr-defined]


class Chain(NamedTuple):
    """An `optax.chain` or `optax.named_chain` in the middle of an update.

    Attributes:
        before: The update functions of the members that have run.
        after: The update function and the state of each member that is still to run.
        updates: What the running member was given.
        params: The chain's parameters.
        inputs: Its extra arguments.
    """

    before: list[UpdateFn]
    after: list[tuple[UpdateFn, Any]]
    updates: Any
    params: Any
    inputs: dict[str, Any]


def running_chains() -> Iterator[Chain]:
    """Yields the chains that led to this call, the innermost first.

    Optax tells a member nothing about its chain, so this reads the chain's own frame.
    """
    for frame in _callers():
        if frame.f_code is not _CHAIN and frame.f_code is not _NAMED_CHAIN:
            continue
        seen = frame.f_locals
        if frame.f_code is _CHAIN:
            members = [*zip(seen["update_fns"], seen["state"], strict=True)]
        else:
            members = [(tx.update, seen["state"][name]) for name, tx in seen["transforms"]]
        done = len(seen["new_state"])
        before, after = [update for update, _ in members[:done]], members[done + 1 :]
        yield Chain(before, after, seen["updates"], seen["params"], seen["extra_args"])


def takes_inputs(update: UpdateFn) -> bool:
    """Says whether a member of a chain gets the chain's extra arguments."""
    return getattr(update, "__code__", None) is not _DROPS_INPUTS


def vmapped_mesh_axes() -> frozenset[Any]:
    """Returns the Explicit mesh axes that shard an axis which the caller's `vmap` maps over."""
    return core.get_axis_env().explicit_mesh_axis_names


def is_in_pmap() -> bool:
    """Says whether `jax.pmap` is tracing this call. Its types are those of any `shard_map`."""
    return any(frame.f_globals.get("__name__") == "jax._src.pmap" for frame in _callers())


def is_in_multi_steps() -> bool:
    """Says whether `optax.MultiSteps` has led to this call."""
    methods = optax.MultiSteps.init.__code__, optax.MultiSteps.update.__code__
    return any(frame.f_code in methods for frame in _callers())


def _callers() -> Iterator[FrameType]:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        yield frame
