"""What we read of JAX and Optax that they do not publish. Tests pin each name."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import optax
from jax._src import core

UpdateFn = Callable[..., tuple[Any, Any]]


def _code(update: UpdateFn) -> Any:
    return getattr(update, "__code__", NotImplemented)


# The code of the two functions that run a chain.
_CHAIN = _code(optax.chain(optax.identity()).update)
_NAMED_CHAIN = _code(optax.named_chain().update)
# The code of the wrapper in which a chain puts a member that takes no extra arguments.
_DROPS_INPUTS = _code(optax.with_extra_args_support(optax.identity()).update)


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


def running_chains() -> Iterator[Chain | None]:
    """Yields the chains that led to this call, the innermost first.

    Optax tells a member nothing about its chain, so this reads the chain's own frame. It yields
    None for one whose locals are not those that we know.
    """
    for frame in _callers():
        if frame.f_code is _CHAIN or frame.f_code is _NAMED_CHAIN:
            yield _read_chain(frame.f_locals, is_named=frame.f_code is _NAMED_CHAIN)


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


def _read_chain(seen: Mapping[str, Any], is_named: bool) -> Chain | None:
    try:
        if is_named:
            members = [(tx.update, seen["state"][name]) for name, tx in seen["transforms"]]
        else:
            members = [*zip(seen["update_fns"], seen["state"], strict=True)]
        done = len(seen["new_state"])
        before, after = [update for update, _ in members[:done]], members[done + 1 :]
        return Chain(before, after, seen["updates"], seen["params"], seen["extra_args"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _callers() -> Iterator[FrameType]:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        yield frame
