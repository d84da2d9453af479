"""The optimizer state: how it is made, checked and replaced."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from muon_core.arithmetic.diagnostics import FIGURES
from muon_core.errors import compare_state, state_misfit
from muon_core.options import Options
from muon_core.routing import ADAMW, MUON, Route
from muon_core.variants import NEURON_SLOTS
from muon_jax import private
from muon_jax.params import tree
from muon_jax.params.layout import Layout, explicit_axes

# The arrays of one parameter's state, by slot.
Slots = dict[str, jax.Array]
Figures = dict[str, dict[str, jax.Array]]

# The slots that are fields of the state. Checkpoints pin these, so later ones go in `slots`.
_FIELDS = ("momentum", "adam_mu", "adam_nu", "master", "normuon")

# The key in `slots` of what `diagnostics` measures. No step reads it, so it is no slot itself.
_FIGURES = "diagnostics"

# The key in `slots` of int8 momentum. In the usual field, Flax could restore it as values.
_CODES = "momentum_codes"

_SAVED = "with an optimizer that has rules=muon_jax.saved_rules(checkpoint)"


class MuonState(NamedTuple):
    """The state of `muon`. It holds no plan, so a checkpoint can be restored on any mesh.

    The four trees have the structure and shardings of the parameters, with `optax.MaskedNode`
    where a parameter needs no such array.

    Attributes:
        count: The number of steps taken.
        momentum: Muon's momentum, unless it is int8.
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
    normuon: Any
    skipped: jax.Array


class ExtendedMuonState(NamedTuple):
    """The state of `muon` while a variant is on that `MuonState` has no field for.

    Attributes:
        slots: The further state by slot: a tree like the parameters, or a dict by parameter name
            if it has one value for each neuron or holds diagnostics. The other fields are those of
            `MuonState`.
    """

    count: jax.Array  # type: ignore[assignment]
    momentum: Any
    adam_mu: Any
    adam_nu: Any
    master: Any
    normuon: Any
    skipped: jax.Array
    slots: dict[str, Any]


State = MuonState | ExtendedMuonState

# Pickles name a class by this.
MuonState.__module__ = ExtendedMuonState.__module__ = "muon_jax"


def create(
    params: Any, routes: Mapping[str, Route], layouts: Mapping[str, Layout], options: Options
) -> State:
    """Returns the state before the first step."""
    _check_offload(options)
    added = [slot for v in options.variants() for slot in (*v.slots, *v.neuron_slots)]
    made: dict[str, Slots] = {slot: {} for slot in (*_FIELDS, *added)}
    for name, param in tree.arrays(params).items():
        layout = layouts[name]
        for slot, (shape, dtype) in routes[name].state(options).items():
            if slot in NEURON_SLOTS:
                array = layout.replicated(len(shape)).constrain(jnp.zeros(shape, dtype))
            elif slot == "master":
                array = layout.constrain(jnp.asarray(param, dtype))
            else:
                array = layout.zeros_like(param, dtype)
            made[slot][name] = at_rest(slot, array, options)

    # A counter that is off the mesh would come back on it, and the step would compile again.
    scalar = next((x for x in layouts.values() if x.mesh), Layout(None, ())).replicated(0)
    count, skipped = (scalar.constrain(jnp.zeros((), jnp.int32)) for _ in range(2))
    trees = {
        slot: arrays if slot in NEURON_SLOTS else tree.replace(params, arrays, mask_rest=True)
        for slot, arrays in made.items()
    }
    # Flax would restore a run with NorMuon into an empty dict, and drop its mean squares.
    trees["normuon"] = trees["normuon"] or optax.MaskedNode()
    figures = {
        name: {figure: scalar.constrain(jnp.zeros((), jnp.float32)) for figure in FIGURES}
        for name in made["momentum"]
        if options.diagnostics
    }
    return from_trees(trees, count, skipped, figures if options.diagnostics else None)


def at_rest(slot: str, x: jax.Array, options: Options) -> jax.Array:
    """Puts an array of the state where it lives between steps. Small ones are never offloaded."""
    is_offloaded = options.offload_state and slot not in NEURON_SLOTS
    return jax.device_put(x, jax.memory.Space.Host) if is_offloaded else x


def for_step(slots: Slots, layout: Layout) -> Slots:
    """Returns one parameter's fetched state, sharded as its step needs it."""
    return {slot: _layout_of(slot, x, layout).receive(x) for slot, x in slots.items()}


def after_step(slots: Slots, given: Slots, layout: Layout, options: Options) -> Slots:
    """Puts one parameter's new state at rest. What was `given` sharded stays sharded like that."""
    kept = {slot: x for slot, x in given.items() if any(explicit_axes(x))}
    placed = slots | {slot: layout.hand_back(slots[slot], x) for slot, x in kept.items()}
    return {slot: at_rest(slot, x, options) for slot, x in placed.items()}


def _layout_of(slot: str, x: jax.Array, layout: Layout) -> Layout:
    return layout.replicated(x.ndim) if slot in NEURON_SLOTS else layout


def _check_offload(options: Options) -> None:
    if options.offload_state and private.is_in_multi_steps():
        raise ValueError(
            "offload_state does not work inside optax.MultiSteps, which would pass over the whole "
            "state in host memory in every micro-step. Turn it off, or average the micro-batches' "
            "gradients in your own step, as with lax.scan, and call update once."
        )


def fetched(x: jax.Array) -> jax.Array:
    """Returns an array of the state in the device's memory, and never in float16's short range."""
    if jax.typeof(x).memory_space == jax.memory.Space.Host:
        x = jax.device_put(x, jax.memory.Space.Device)
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def figures_of(state: State) -> Figures | None:
    """Returns the diagnostics by parameter name, if the state has any."""
    return getattr(state, "slots", {}).get(_FIGURES)


def trees_of(state: State) -> dict[str, Any]:
    """Returns everything but the counters and the diagnostics, by slot."""
    if not isinstance(state, State):
        raise state_misfit([f"it is a {type(state).__name__}, not the MuonState from init"])
    further = {slot: x for slot, x in getattr(state, "slots", {}).items() if slot != _FIGURES}
    if _CODES in further:
        further["momentum"] = further.pop(_CODES)
    return {slot: getattr(state, slot) for slot in _FIELDS} | further


def from_trees(
    trees: Mapping[str, Any], count: Any, skipped: Any, figures: Figures | None = None
) -> State:
    """Undoes `trees_of`."""
    fields = {slot: trees[slot] for slot in _FIELDS} | {"count": count, "skipped": skipped}
    further = {slot: x for slot, x in trees.items() if slot not in _FIELDS}
    if "momentum_scale" in further:
        further[_CODES] = codes = fields["momentum"]
        fields["momentum"] = tree.replace(codes, {}, mask_rest=True)
    further |= {} if figures is None else {_FIGURES: figures}
    return ExtendedMuonState(**fields, slots=further) if further else MuonState(**fields)


def by_name(state: State) -> dict[str, Slots]:
    """Returns the arrays of each parameter that has any."""
    found: dict[str, Slots] = {}
    for slot, arrays in trees_of(state).items():
        for name, array in tree.arrays(arrays).items():
            found.setdefault(name, {})[slot] = array
    return found


def check(
    slots: Mapping[str, Slots],
    routes: Mapping[str, Route],
    shapes: Mapping[str, tuple[int, ...]],
    options: Options,
) -> None:
    """Raises unless `slots` is what `create` makes for parameters that look like `shapes` here."""
    _check_offload(options)
    problems = [f"{name!r} is in the state only" for name in slots if name not in routes]
    for name, route in routes.items():
        if route.param.trainable:
            expected = {
                slot: shape if slot in NEURON_SLOTS else shapes[name]
                for slot, (shape, _) in route.state(options).items()
            }
            found = {slot: array.shape for slot, array in slots.get(name, {}).items()}
            _check_rule(name, route.rule, found)
            problems += compare_state(name, expected, found)
            if expected and not found:  # Orbax leaves out what its template does not have.
                problems.append(f"if it was saved with other rules, restore it again {_SAVED}")
    if problems:
        raise state_misfit([*dict.fromkeys(problems)])


def check_values(state: State, slots: Mapping[str, Slots]) -> None:
    """Raises for a counter or second moment that no run can have left.

    Values are read only from NumPy's arrays, which loaders return, so a step never waits.
    """
    problems = []
    for field in ("count", "skipped"):
        x = getattr(state, field)
        if np.size(x) != 1 or not jnp.issubdtype(jnp.result_type(x), jnp.integer):
            problems.append(f"its {field} is {jax.typeof(x)}, and not one integer")
        elif _has_negative(x):
            problems.append(f"its {field} is negative")
    problems += [
        f"{name!r} has a negative {slot}"
        for name, arrays in slots.items()
        for slot in ("adam_nu", "normuon")
        if _has_negative(arrays.get(slot))
    ]
    if problems:
        found = "; ".join(problems)
        raise ValueError(f"The optimizer state is damaged: {found}. Restore another checkpoint.")


def _has_negative(x: Any) -> bool:
    return isinstance(x, int | np.ndarray | np.generic) and bool(np.any(np.asarray(x) < 0))


def _check_rule(name: str, rule: str, slots: Collection[str]) -> None:
    saved = MUON if "momentum" in slots else ADAMW
    if slots and saved != rule:
        raise ValueError(
            f"The state does not fit: it was made with the rule {saved!r} for {name!r}, and this "
            f"optimizer has {rule!r}. Resume the saved run {_SAVED}."
        )


def replace(
    state: State,
    slots: Mapping[str, Slots],
    count: Any,
    skipped: Any,
    figures: Figures | None = None,
) -> State:
    """Returns `state` with these arrays, counters and diagnostics in it."""
    trees = {
        slot: tree.replace(old, {name: new[slot] for name, new in slots.items() if slot in new})
        for slot, old in trees_of(state).items()
    }
    return from_trees(trees, count, skipped, figures)
