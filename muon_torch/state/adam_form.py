"""The form in which ZeRO, FSDP1 and Megatron can save a state, and load it on other ranks.

They know Adam's: arrays with the shape of the tensor that they hold. For flat slices, those must be
`exp_avg` and `exp_avg_sq`, in one type. Muon has no use for the second, so that carries the neuron
state: each row of a matrix has its values in its first columns, and zeros in the rest.

`exp_avg` holds the momentum, which Megatron keeps in `momentum_buffer`. Flat slices are saved in
float32 or float64, so bfloat16 state and int8 codes are widened exactly.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from muon_core.errors import state_misfit
from muon_core.options import working_dtype
from muon_core.routing import MUON
from muon_core.variants import NEURON_SLOTS
from muon_torch import private
from muon_torch.placement.boxes import Window, contiguous
from muon_torch.placement.source import Held
from muon_torch.state.slots import Slots, State, ours

# The slot in each column. Checkpoints depend on this order, so new ones go last.
COLUMNS = tuple(dict.fromkeys(("normuon", "momentum_scale", "radius", *NEURON_SLOTS)))

_FIRST, _SECOND, _MOMENTUM = "exp_avg", "exp_avg_sq", "momentum_buffer"


def check(slots: Slots) -> None:
    """Raises if a matrix has no column for some of its state."""
    for param, starts in zip(slots.params, slots.starts, strict=True):
        for slot in starts.keys() & COLUMNS:
            if (columns := COLUMNS.index(slot) + 1) > param.route.matrix_view.fan_in:
                raise ValueError(
                    f"{param.route.param.name!r} has fewer than {columns} inputs, so a checkpoint "
                    f"of this trainer has no room for its {slot}. Give it the rule 'adamw'."
                )


def packed(slots: Slots, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state as it is saved. An empty slice has none, since FSDP1 loads none."""
    if not (slots.like.numel() and ours(state)):
        return {}
    saved = {key: x for key, x in state.items() if key not in NEURON_SLOTS}
    dtype = getattr(torch, working_dtype(slots.params[0].route.param.dtype))
    if slots.is_flat:
        saved |= {key: saved[key].to(dtype) for key in saved.keys() & slots.arrays.keys()}
        if (momentum := saved.pop(_MOMENTUM, None)) is not None:
            saved[_FIRST] = saved[_FIRST].clone()
            for source, _, _ in _matrices(slots):
                source.entries(saved[_FIRST]).copy_(source.entries(momentum))
    if state.keys() & NEURON_SLOTS:
        like = saved[_FIRST if slots.is_flat else _MOMENTUM]
        second = saved[_SECOND].clone() if _SECOND in saved else torch.zeros_like(like, dtype=dtype)
        for slot in state.keys() & NEURON_SLOTS:
            for cells, neurons in _cells(slots, slot, second, state[slot]):
                cells.copy_(neurons)
        saved[_SECOND] = second
    elif _SECOND not in saved and _is_sliced(slots):  # As zeros that take no memory.
        saved[_SECOND] = saved[_FIRST].new_zeros(()).expand(slots.shape)
    return saved


def is_packed(slots: Slots, state: Mapping[str, Any]) -> bool:
    """Says whether a state is still as it was saved, as after DeepSpeed has loaded it directly."""
    lacking = slots.arrays.keys() - state.keys() - {"master"}
    return _SECOND in state and bool(_SECOND not in slots.arrays or lacking)


def unpacked(slots: Slots, saved: Mapping[str, Any]) -> State:
    """Undoes `packed`, with zeros for the neurons whose first columns other ranks hold."""
    state = dict(saved)
    for key in state.keys() & {_FIRST, _SECOND, "master"} if slots.is_flat else ():
        if state[key].numel() == slots.like.numel():
            state[key] = state[key].reshape(slots.shape)
    if "master" in state.keys() - slots.arrays.keys() and slots.held.itemsize == 2:
        raise state_misfit([f"{slots.name!r} has master weights, which need master_weights=True"])
    if slots.is_flat and _MOMENTUM in slots.arrays and _FIRST in state:
        state.setdefault(_MOMENTUM, state[_FIRST])
    key = slots.keys["momentum"]
    if key in state and slots.arrays.get(key, (0, 0))[1] == torch.int8 and slots.is_flat:
        parts = (x.source.entries(state[key]) for x in _matrices(slots))
        if state[key].shape == slots.shape and not any(x.float().frac().any() for x in parts):
            state[key] = state[key].to(torch.int8)
    second = state.get(_SECOND) if _SECOND in slots.arrays else state.pop(_SECOND, None)
    if second is None or second.shape != slots.shape:
        return state
    for slot in COLUMNS:
        neurons = second.new_zeros(slots.arrays[slot][0]) if slot in slots.arrays else None
        for cells, place in _cells(slots, slot, second, neurons):
            if place is not None:
                place.copy_(cells)
            elif private.has_values(cells) and cells.any():
                what = f"{slots.name!r} has a saved {_SECOND}, or {slot} in that"
                raise state_misfit([f"{what}, for which its rule and options have no use"])
        state |= {} if neurons is None else {slot: neurons}
    return state


def _is_sliced(slots: Slots) -> bool:
    """FSDP1 saves a parameter that it has left alone as it is."""
    ours = slots.params[0].source.slice
    return ours is not None and (ours.records is not None or private.is_flat(slots.held))


def _matrices(slots: Slots) -> list[Held]:
    return [param for param in slots.params if param.route.rule == MUON]


def _cells(
    slots: Slots, slot: str, second: torch.Tensor, neurons: Any
) -> Iterator[tuple[Any, Any]]:
    """Yields our entries of a slot's column, each with the same `neurons` if it has that slot."""
    for (source, route, _), starts in zip(slots.params, slots.starts, strict=True):
        if route.rule != MUON or COLUMNS.index(slot) >= (view := route.matrix_view).fan_in:
            continue
        column = map(int, np.unravel_index(COLUMNS.index(slot), view.sizes(view.inputs)))
        limits = {axis: (at, at + 1) for axis, at in zip(view.inputs, column, strict=True)}
        for box in filter(None, (box.within(limits) for box in source.boxes())):
            place = None
            if neurons is not None and slot in starts:
                shape = view.neuron_shape
                rows = (slice(None) if a in limits else at for a, at in enumerate(box.slices))
                place = Window(starts[slot], shape, contiguous(shape)).of(neurons)[*rows]
            if place is not None or slot not in starts:
                yield source.window(box, second).of(second), place
