"""Moves a run between JAX and PyTorch, in one safetensors file. See docs/interop.md."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
from jax.experimental import multihost_utils

from muon_core.errors import bad_value, state_misfit, unknown_option
from muon_core.interop.file import Path, Reader, Writer
from muon_core.interop.name_map import Names
from muon_core.interop.record import JAX, WEIGHT, Record, Run
from muon_core.interop.transfer import Transfer
from muon_core.options import OPTION_NAMES, Options
from muon_core.routing import FROZEN, MUON, Router
from muon_jax import chain, scalars, state
from muon_jax.api import muon
from muon_jax.optimizer import Optimizer
from muon_jax.params import tree
from muon_jax.params.rules import from_tree
from muon_jax.params.shardings import Shardings
from muon_jax.state import State

__all__ = ["load", "save"]

_MESSAGE_BYTES = 2048


class _Held(NamedTuple):
    """A parameter's description, and its weight and state by slot."""

    record: Record
    arrays: dict[str, Any]


def save(
    path: Path,
    params: Any,
    opt_state: Any,
    *,
    options: Mapping[str, Any],
    names: Names | None = None,
) -> None:
    """Writes the parameters and Muon's state to a file that either twin can load.

    A save that fails or is killed leaves any previous file whole. If arrays span processes, every
    process must call this, and process 0 writes.

    Args:
        path: The file to write.
        params: The parameters, as `update` gets them.
        opt_state: The state of `muon`, or of any chain or wrapper that holds it.
        options: The keywords that `muon` was given.
        names: JAX names with their torch names, for those that do not pair up on their own. The
            file keeps the map.

    Raises:
        ValueError: If the state does not fit the parameters and options, or cannot be stored.
        OSError: If the file cannot be written. The other processes then raise a ValueError.
    """
    shared = _spans_processes(params, opt_state)
    with _on_all_processes(shared):
        held = _holdings(params, opt_state, options)
        writer = Writer(_describe(held, opt_state), names)

    def fetch(name: str, slot: str) -> np.ndarray:
        return _on_host(held[name].arrays[slot])

    failure = writer.write(None if shared and jax.process_index() else path, fetch)
    with _on_all_processes(shared):
        if failure:
            raise failure


def load(
    path: Path,
    params: Any,
    opt_state: Any,
    *,
    options: Mapping[str, Any],
    names: Names | None = None,
) -> tuple[Any, Any]:
    """Reads a file that either twin saved. Optax's schedules carry on from its step.

    Every process must call this and be able to read `path`.

    Args:
        path: The file to read.
        params: Parameters whose structure, dtypes and shardings the result gets. They may be
            `jax.ShapeDtypeStruct`s.
        opt_state: The same for the state: what `init` gives, of `muon` or a chain that holds it.
        options: The keywords that `muon` was given.
        names: JAX names with their torch names; None is the map that the file was saved with.

    Returns:
        The parameters and the state.

    Raises:
        ValueError: On every process, if the file is damaged or does not fit.
    """
    with _on_all_processes(_spans_processes(params, opt_state)):
        held = _holdings(params, opt_state, options)
        reader = Reader(path, functools.partial(safetensors.safe_open, framework="np"), np.asarray)
        transfer = Transfer(reader, Run(JAX, tuple(x.record for x in held.values())), names)
    saved, (checked, _) = transfer.saved, _read_options(options)

    def read(slot: str, like: Any) -> Any:
        arrays = _arrays(like).items()
        found = ((name, _placed(transfer.read(name, slot), x)) for name, x in arrays)
        if slot != WEIGHT:  # What `jax.eval_shape` gives does not tell which memory it is in.
            found = ((name, state.at_rest(slot, x, checked)) for name, x in found)
        return tree.replace(like, dict(found))

    def restore(given: State) -> State:
        trees = {slot: read(slot, like) for slot, like in state.trees_of(given).items()}
        counters = _filled(given.count, saved.step), _filled(given.skipped, saved.skipped)
        blank = _filled(state.figures_of(given), 0)
        return state.from_trees(trees, *counters, blank)

    calls = saved.step + saved.skipped  # The rest of a chain never hears of a skipped step.
    return read(WEIGHT, params), chain.resume(opt_state, calls, restore, _filled)


def _holdings(params: Any, opt_state: Any, keywords: Any) -> dict[str, _Held]:
    """Returns every parameter by name. One that has no state, masked or not, counts as frozen."""
    options, router = _read_options(keywords)
    weights, slots = _arrays(params), _slots(opt_state)
    optimizer = Optimizer(options, router, Shardings(None), rates={})
    routes, _ = optimizer.resolve(params, {}, slots)
    optimizer.check_globs(params, routes)
    routes = {name: routes[name] for name in weights}
    state.check(slots, routes, {name: r.param.shape for name, r in routes.items()}, options)
    held, scheduled = {}, dict(scalars.schedules(keywords))
    for name, weight in weights.items():
        route = routes[name] if name in slots else dataclasses.replace(routes[name], rule=FROZEN)
        arrays = {WEIGHT: weight, **slots.get(name, {})}
        tensors = {slot: (x.shape, x.dtype.name) for slot, x in arrays.items()}
        keyword = "weight_decay" if route.rule == MUON else "adam_weight_decay"
        decays = keyword in scheduled or bool(getattr(options, keyword))
        record = Record.of(route, router, options, 0, decays, scheduled)
        held[name] = _Held(dataclasses.replace(record, tensors=tensors, idle=False), arrays)
    if lost := chain.left_behind(opt_state):
        message = f"The file holds only Muon's state and the step. It leaves out {'; '.join(lost)}."
        warnings.warn(message, stacklevel=3)
    return held


def _read_options(keywords: Any) -> tuple[Options, Router]:
    if not isinstance(keywords, Mapping):
        raise bad_value("options", keywords, "the dict of keywords that muon was given")
    known = inspect.signature(muon).parameters
    for name in keywords.keys() - known.keys():
        raise TypeError(unknown_option(name, keywords[name], known))
    options = scalars.options(**{name: x for name, x in keywords.items() if name in OPTION_NAMES})
    rules, strict = from_tree(keywords.get("rules")), keywords.get("strict_rules", True)
    further = {name: keywords.get(name) for name in ("lr_scale", "weight_decay_scale", "scan_axis")}
    per_head = keywords.get("per_head", False)
    return options, Router.of(rules, keywords.get("no_decay"), strict, **further, per_head=per_head)


def _slots(opt_state: Any) -> dict[str, state.Slots]:
    """Returns the state of each parameter. `optax.partition` may hold several Muons."""
    if not (states := chain.find(opt_state, State)):
        raise state_misfit([f"the {type(opt_state).__name__} given holds no muon_jax.MuonState"])
    slots: dict[str, state.Slots] = {}
    for found in states:
        named = state.by_name(found)
        if twice := named.keys() & slots.keys():
            raise state_misfit(
                [f"{name!r} is in more than one MuonState" for name in sorted(twice)]
            )
        slots |= named
    return slots


def _describe(held: dict[str, _Held], opt_state: Any) -> Run:
    for accumulator in chain.find(opt_state, optax.MultiStepsState):
        if waiting := _number(accumulator.mini_step):
            raise ValueError(
                f"MultiSteps holds the gradients of {waiting} micro-batches, which the file would "
                "lose. Save when mini_step is 0."
            )
    counts = {(_number(s.skipped), _number(s.count)) for s in chain.find(opt_state, State)}
    if len(counts) > 1:
        raise state_misfit([f"its MuonStates are at different steps: {[c for _, c in counts]}"])
    ((skipped, step),) = counts
    records = (
        dataclasses.replace(record, step=0 if record.rule == FROZEN else step)
        for record, _ in held.values()
    )
    return Run(JAX, tuple(records), skipped, step)


def _arrays(model: Any) -> dict[str, Any]:
    """Returns the arrays by name, without the plain numbers that an Equinox model may hold."""
    leaves = tree.leaves(model)
    return {name: x for name, x in tree.arrays(model).items() if x is leaves[name]}


def _number(counter: Any) -> int:
    (array,) = jax.tree.leaves(counter)  # NNX keeps it in a box.
    return int(_on_host(array))


def _on_host(x: Any) -> np.ndarray:
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if x.sharding.memory_kind == "pinned_host":
        # On CPUs, JAX 0.12 can copy offloaded state only inside a compiled program.
        x = jax.jit(state.fetched)(x)
    if not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    if x.is_fully_replicated:
        # An array keeps its host copy for as long as it lives, so read one that is about to die.
        return np.asarray(jax.device_put(x, x.sharding, may_alias=False))
    # If JAX joined the shards, its threads could still hold the result while we fetch the next.
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = _on_host(shard.data)
    return whole


def _placed(whole: np.ndarray, like: Any) -> Any:
    """Returns an array with the dtype and sharding of `like`. Devices get only their shards."""
    whole = whole.astype(like.dtype, copy=False)
    if isinstance(like, np.ndarray):
        return whole
    sharding = _sharding(like)
    if sharding is None or (sharding.num_devices == 1 and not getattr(like, "committed", True)):
        return jnp.asarray(whole)
    return jax.make_array_from_callback(whole.shape, sharding, lambda box: whole[box].copy())


def _filled(arrays: Any, value: int) -> Any:
    return jax.tree.map(lambda x: _placed(np.full(x.shape, value, x.dtype), x), arrays)


def _sharding(x: Any) -> Any:
    """Returns where x lies. What `jax.eval_shape` gives knows its spec, but not its devices."""
    sharding: Any = getattr(x, "sharding", None)
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    if sharding.mesh.empty:
        return None
    if (mesh := jax.sharding.get_mesh()).shape != sharding.mesh.shape:
        raise ValueError(f"{x} has no devices. Call this under jax.set_mesh(mesh), or give arrays.")
    return jax.sharding.NamedSharding(mesh, sharding.spec)


def _spans_processes(*trees: Any) -> bool:
    shardings = map(_sharding, jax.tree.leaves(trees))
    return any(s is not None and not s.is_fully_addressable for s in shardings)


@contextlib.contextmanager
def _on_all_processes(shared: bool) -> Iterator[None]:
    """Makes an error in one process an error in all, so that none of them goes on alone."""
    error = None
    try:
        yield
    except (ValueError, OSError) as raised:
        error = raised
    messages = []
    if shared:
        text = f"Process {jax.process_index()}: {error}".encode() if error else b""
        ours = np.frombuffer(text[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
        everyones = multihost_utils.process_allgather(ours)
        messages = [row.tobytes().decode(errors="ignore").strip() for row in everyones]
    if error is not None:
        raise error
    for message in filter(None, messages):
        raise ValueError(message)
