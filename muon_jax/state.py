"""The optimizer state: how it is made, checked and replaced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from muon_core.errors import compare_state, state_misfit
from muon_core.options import Options
from muon_core.routing import Route
from muon_jax import tree
from muon_jax.mesh import Layout

# The arrays of one parameter's state, by slot.
Slots = dict[str, jax.Array]

_TREES = ("momentum", "adam_mu", "adam_nu", "master")


class MuonState(NamedTuple):
    """The state of `muon`. It holds no plan, so a checkpoint can be restored on any mesh.

    The four trees have the structure and shardings of the parameters, with `optax.MaskedNode`
    where a parameter needs no such array.

    Attributes:
        count: The number of steps taken.
        momentum: Muon's momentum.
        adam_mu: AdamW's first moments.
        adam_nu: AdamW's second moments.
        master: Float32 copies of half-precision parameters, with `master_weights`.
        normuon: The mean square of each output neuron by parameter name, with `normuon`. These are
            small, and replicated.
        skipped: The number of steps that `skip_nonfinite` has skipped.
    """

    count: jax.Array  # type: ignore[assignment]
    momentum: Any
    adam_mu: Any
    adam_nu: Any
    master: Any
    normuon: dict[str, jax.Array]
    skipped: jax.Array


def create(
    params: Any, routes: Mapping[str, Route], layouts: Mapping[str, Layout], options: Options
) -> MuonState:
    """Returns the state before the first step."""
    made: dict[str, Slots] = {slot: {} for slot in (*_TREES, "normuon")}
    for name, param in tree.arrays(params).items():
        layout = layouts[name]
        for slot, (shape, dtype) in routes[name].state(options).items():
            if slot == "normuon":
                array = layout.replicated(len(shape)).constrain(jnp.zeros(shape, dtype))
            elif slot == "master":
                array = layout.constrain(jnp.asarray(param, dtype))
            elif isinstance(param, jax.core.Tracer):
                # Depending on the parameter keeps its devices, and any hidden sharding, in play.
                array = layout.constrain(jnp.where(False, param, 0).astype(dtype))
            else:
                array = layout.constrain(jnp.zeros_like(param, dtype))
            made[slot][name] = array

    # A counter that is off the mesh would come back on it, and the step would compile again.
    scalar = next((x for x in layouts.values() if x.mesh), Layout(None, ())).replicated(0)
    count, skipped = (scalar.constrain(jnp.zeros((), jnp.int32)) for _ in range(2))
    trees = {slot: tree.replace(params, made[slot], mask_rest=True) for slot in _TREES}
    return MuonState(count=count, normuon=made["normuon"], skipped=skipped, **trees)


def by_name(state: MuonState) -> dict[str, Slots]:
    """Returns the arrays of each parameter that has any."""
    if not isinstance(state, MuonState):
        raise state_misfit([f"it is a {type(state).__name__}, not the MuonState from init"])
    arrays = {slot: tree.arrays(getattr(state, slot)) for slot in _TREES}
    found: dict[str, Slots] = {}
    for slot, named in (arrays | {"normuon": state.normuon}).items():
        for name, array in named.items():
            found.setdefault(name, {})[slot] = array
    return found


def check(
    slots: Mapping[str, Slots],
    routes: Mapping[str, Route],
    shapes: Mapping[str, tuple[int, ...]],
    options: Options,
) -> None:
    """Raises unless `slots` is what `create` makes for parameters that look like `shapes` here."""
    problems = [f"{name!r} is in the state only" for name in slots if name not in routes]
    for name, route in routes.items():
        if route.param.trainable:
            expected = {
                slot: shape if slot == "normuon" else shapes[name]
                for slot, (shape, _) in route.state(options).items()
            }
            found = {slot: array.shape for slot, array in slots.get(name, {}).items()}
            problems += compare_state(name, expected, found)
    if problems:
        raise state_misfit(problems)


def replace(state: MuonState, slots: Mapping[str, Slots], **counters: jax.Array) -> MuonState:
    """Returns `state` with these arrays in it."""

    def named(slot: str) -> dict[str, jax.Array]:
        return {name: arrays[slot] for name, arrays in slots.items() if slot in arrays}

    trees = {slot: tree.replace(getattr(state, slot), named(slot)) for slot in _TREES}
    return state._replace(normuon={**state.normuon, **named("normuon")}, **trees, **counters)
