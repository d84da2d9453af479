"""The state of one tensor that the groups hold: a parameter, or a flat slice of several."""

import copy
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from muon_core.errors import compare_state
from muon_core.grouping import positions_by
from muon_core.options import Options, dtype_name
from muon_core.variants import NEURON_SLOTS, SLOTS
from muon_torch import private
from muon_torch.placement import dtensor, fsdp1
from muon_torch.placement.source import Held

State = dict[str, torch.Tensor]

# The key of each of `muon_core`'s slots, as torch's own optimizers spell it.
KEYS = {
    "momentum": "momentum_buffer",
    "adam_mu": "exp_avg",
    "adam_nu": "exp_avg_sq",
    **{slot: slot for slot in ("master", *SLOTS)},
}
_SLOTS = {key: slot for slot, key in KEYS.items()}
_NEVER_NEGATIVE = ("exp_avg_sq", "normuon", "momentum_scale", "radius")


class Slots:
    """What the state of one tensor consists of, beside its `step`.

    An array has the shape and sharding of the tensor. Neuron state is small, so every rank holds
    all of it: under flat slices, that of all their parameters end to end.
    """

    def __init__(self, params: Sequence[Held], options: Sequence[Options]) -> None:
        """Takes the parameters that the tensor has a part of, and the options of each group."""
        source, route, group = params[0]
        self.params, self.held, self.name = params, source.held, route.param.name
        self.is_flat, self.options = source.slice is not None, options[group]
        self._offloads = self.options.offload_state and not self.held.is_meta
        wanted = [x.route.state(options[x.group]) for x in params]
        firsts = {x[slot][1] for x in wanted for slot in x.keys() & {"momentum", "adam_mu"}}
        # A flat slice keeps momentum in `exp_avg`, if the types allow.
        self.keys = KEYS | {"momentum": "exp_avg"} if self.is_flat and len(firsts) == 1 else KEYS
        self.shape = tuple(fsdp1.sharded_shape(source) if self.is_flat else self.like.shape)
        self.arrays: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}  # By key.
        self.starts: list[dict[str, int]] = []  # By parameter and slot: where its entries begin.
        for slots in wanted:
            self.starts.append(dict.fromkeys(slots, 0))
            for slot, (shape, name) in slots.items():
                key, dtype = self.keys[slot], getattr(torch, name)
                before, other = self.arrays.get(key, ((0,), dtype))
                if other != dtype:
                    raise ValueError(
                        f"The flat tensor with {self.name!r} would need its {slot} as {name} and "
                        f"as {dtype_name(other)}. Give all groups the same momentum_dtype."
                    )
                if slot in NEURON_SLOTS and self.is_flat:
                    self.starts[-1][slot], shape = before[0], (before[0] + math.prod(shape),)
                self.arrays[key] = shape if slot in NEURON_SLOTS else self.shape, dtype

    @property
    def like(self) -> torch.Tensor:
        """A tensor that is sharded as the arrays are."""
        if self.is_flat and self.held.shape != self.shape:  # FSDP1 has gathered it.
            return self.held.new_empty(self.shape)
        return dtensor.as_sharded(self.params[0].source)

    def fill(self, state: State) -> None:
        """Adds whatever `state` lacks, and gives the rest its device and type."""
        device, step = self.held.device, state.get("step", 0)
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=device)
        for key, (shape, dtype) in self.arrays.items():
            if key in NEURON_SLOTS:
                x = state[key] if key in state else torch.zeros(shape, dtype=dtype, device=device)
                state[key] = x.to(device, dtype).contiguous()
            elif key in state or key == "master":
                x = state[key] if key in state else self.like.detach()
                state[key] = self._at_home(x, dtype)
            else:
                state[key] = self._allocate(dtype).zero_()

    def problems(self, state: Mapping[str, Any]) -> list[str]:
        """Lists how a state is wrong. It may be empty, and may lack the variants' part."""
        state, names = ours(state), {key: key for key in _SLOTS} if self.is_flat else _SLOTS
        # Master weights lose their slot when a model is widened to float32, and do no harm then.
        known = (key for key in state if key in self.arrays or key not in ("step", "master"))
        found = {names[key]: tuple(getattr(state[key], "shape", ())) for key in known}
        needed = (key for key in self.arrays if key in state or key not in ("master", *SLOTS))
        expected = {names[key]: self.arrays[key][0] for key in needed}
        listed = compare_state(self.name, expected, found) if state else []
        if (key := self.keys["momentum"]) in state and key in self.arrays:
            held, wanted = dtype_name(state[key].dtype), dtype_name(self.arrays[key][1])
            if held != wanted and "int8" in (held, wanted):  # Codes and values must not be cast.
                listed.append(f"{self.name!r} has {held} momentum, not {wanted}")
            elif held == "int8" and "momentum_scale" not in state:
                listed.append(f"{self.name!r} lacks its momentum_scale")
        return listed

    def misfits(self, state: Mapping[str, Any]) -> list[str]:
        """Lists why `fill` could not make a state ready."""
        listed = self.problems(state)
        for key, x in ours(state).items() if not listed else ():
            if key not in ("step", *NEURON_SLOTS) and not dtensor.same_sharding(x, self.like):
                listed.append(f"{self.name!r} is sharded unlike its {key}")
            elif key != "step" and x.is_meta != self.held.is_meta:
                listed.append(
                    f"{self.name!r} is on {self.held.device}, and its {key} on {x.device}"
                )
        return listed

    def placed(self, saved: Mapping[str, Any]) -> State:
        """Copies a saved state to where the tensor lies, in the state's own types."""
        state, device = {}, self.held.device
        for key, value in saved.items():
            if key == "step":
                state[key] = torch.as_tensor(value).reshape(()).to(device, torch.float32, copy=True)
            elif key not in _SLOTS:
                is_like = torch.is_tensor(value) and value.shape == self.shape
                state[key] = self._copy(value, value.dtype) if is_like else copy.deepcopy(value)
            elif key in NEURON_SLOTS and key in self.arrays:
                state[key] = value.to(device, self.arrays[key][1], copy=True)
            elif key in self.arrays:
                dtype = self.arrays[key][1]
                state[key] = self._at_home(self._copy(value, dtype), dtype)
        return state

    def _copy(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return dtensor.like(value, self.like, dtype, self.name)

    def _allocate(self, dtype: torch.dtype) -> torch.Tensor:
        on_host = {"device": "cpu"} if self._offloads else {}
        return torch.empty_like(self.like, dtype=dtype, **on_host)  # type: ignore[arg-type]

    def _at_home(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not self._offloads:
            return x.to(dtype=dtype, device=self.held.device)
        return x if x.is_cpu and x.dtype == dtype else self._allocate(dtype).copy_(x)


def by_tensor(params: Sequence[Held], options: Sequence[Options]) -> list[Slots]:
    """Returns the slots of each tensor that holds these parameters."""
    alike = positions_by(x.source.held for x in params).values()
    return [Slots([params[i] for i in same], options) for same in alike]


def on_host(state: Any) -> Any:
    """Moves an offloaded state's neuron slots, since torch's loader wants all on one device."""
    if not isinstance(state, Mapping):
        return state
    return {k: x.cpu() if k in NEURON_SLOTS and not x.is_meta else x for k, x in state.items()}


def ours(state: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that a wrapper, such as Lookahead, keeps in a parameter's state."""
    return {key: value for key, value in state.items() if key in _SLOTS or key == "step"}


def value_problems(name: str, state: Mapping[str, Any]) -> list[str]:
    """Lists the values of a loaded state that would turn the weights into NaN."""
    listed = []
    step = state.get("step", 0)
    if torch.is_tensor(step) and step.numel() == 1:
        step = step.item() if private.has_values(step) else 0
    if not (isinstance(step, numbers.Real) and float(step) >= 0 and float(step).is_integer()):
        listed.append(f"{name!r} has the step {step!r}, which is no count")
    for key in _NEVER_NEGATIVE:
        x = private.local(state.get(key, 0))
        if torch.is_tensor(x) and private.has_values(x) and (x < 0).any():
            listed.append(f"{name!r} has negative entries in its {key}")
    return listed


def is_blank(state: Mapping[str, Any]) -> bool:
    """Says whether a parameter's state has yet to see a step."""
    step = torch.as_tensor(state.get("step", 0))
    return not (private.has_values(step) and step.any())
