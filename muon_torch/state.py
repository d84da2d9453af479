"""The optimizer state: how it is made, checked and loaded."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from muon_core.errors import compare_state
from muon_core.options import Options, dtype_name
from muon_core.routing import Route
from muon_core.variants import NEURON_SLOTS, SLOTS
from muon_torch import offload, private
from muon_torch.params import layers
from muon_torch.params.layout import Meshes, is_here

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


def fill(state: State, param: torch.Tensor, route: Route, options: Options) -> None:
    """Adds whatever `state` lacks. Neuron state is small, and every rank holds all of it."""
    state["step"] = state.get("step", torch.zeros((), device="cpu")).to(param.device, torch.float32)
    for slot, (shape, name) in route.state(options).items():
        key, dtype = KEYS[slot], getattr(torch, name)
        if options.offload_state and slot not in NEURON_SLOTS:
            if key not in state or not _is_offloaded(state[key], param, dtype):
                first = state.get(key, param.detach() if slot == "master" else None)
                made = offload.allocate(param, dtype)
                state[key] = made.zero_() if first is None else made.copy_(first)
        elif key in state:
            state[key] = state[key].to(dtype=dtype, device=param.device)
        elif slot == "master":
            state[key] = param.detach().to(dtype)
        elif slot in NEURON_SLOTS:
            state[key] = torch.zeros(shape, dtype=dtype, device=param.device)
        else:
            state[key] = torch.zeros_like(param, dtype=dtype)


def _is_offloaded(x: torch.Tensor, param: torch.Tensor, dtype: torch.dtype) -> bool:
    ours = x.to_local() if isinstance(x, DTensor) else x
    is_pinned = not (param.is_cuda and ours.numel()) or ours.is_pinned()
    return x.dtype == dtype and (x.is_cpu or param.is_meta) and is_pinned


def on_host(state: Any) -> Any:
    """Moves an offloaded state's neuron slots, since torch's loader wants all on one device."""
    if not isinstance(state, Mapping):
        return state
    return {k: x.cpu() if k in NEURON_SLOTS and not x.is_meta else x for k, x in state.items()}


def ours(state: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that a wrapper, such as Lookahead, keeps in a parameter's state."""
    return {key: value for key, value in state.items() if key in _SLOTS or key == "step"}


def problems(state: Mapping[str, Any], route: Route, options: Options) -> list[str]:
    """Lists how a parameter's state is wrong. It may be empty, and may lack the variants' part."""
    variants, state = ("master", *SLOTS), ours(state)
    found = {_SLOTS.get(key, key): tuple(getattr(x, "shape", ())) for key, x in state.items()}
    slots = route.state(options)
    expected = {s: shape for s, (shape, _) in slots.items() if s in found or s not in variants}
    # Master weights lose their slot when a model is widened to float32, and do no harm then.
    found = {s: shape for s, shape in found.items() if s in slots or s not in ("step", "master")}
    listed = compare_state(route.param.name, expected, found) if state else []
    if "momentum" in found and "momentum" in slots:  # Codes and values must not be cast.
        held, wanted = dtype_name(state[KEYS["momentum"]].dtype), slots["momentum"][1]
        if held != wanted and "int8" in (held, wanted):
            listed.append(f"{route.param.name!r} has {held} momentum, not {wanted}")
        elif held == "int8" and "momentum_scale" not in found:
            listed.append(f"{route.param.name!r} lacks its momentum_scale")
    return listed


def value_problems(name: str, state: Mapping[str, Any]) -> list[str]:
    """Lists the values of a loaded state that would turn the weights into NaN."""
    listed = []
    step = state.get("step", 0)
    if torch.is_tensor(step) and step.numel() == 1:
        step = step.item() if private.has_values(step) else 0
    if not (isinstance(step, numbers.Real) and float(step) >= 0 and float(step).is_integer()):
        listed.append(f"{name!r} has the step {step!r}, which is no count")
    for key in _NEVER_NEGATIVE:
        x = state.get(key)
        x = x.to_local() if isinstance(x, DTensor) else x
        if torch.is_tensor(x) and private.has_values(x) and (x < 0).any():
            listed.append(f"{name!r} has negative entries in its {key}")
    return listed


def is_blank(state: Mapping[str, Any]) -> bool:
    """Says whether a parameter's state has yet to see a step."""
    step = torch.as_tensor(state.get("step", 0))
    return not (private.has_values(step) and step.any())


def fits(state: Mapping[str, Any], param: torch.Tensor, route: Route, options: Options) -> bool:
    """Says whether `fill` can make a state ready for `param`."""
    arrays = [x for key, x in ours(state).items() if key not in ("step", *NEURON_SLOTS)]
    is_alike = all(same_sharding(x, param) and x.is_meta == param.is_meta for x in arrays)
    return is_alike and not problems(state, route, options)


def group_problems(
    saved: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Lists how saved groups differ from ours in their parameters and rules."""
    if len(saved) != len(groups):
        return [f"it has {len(saved)} groups, not {len(groups)}"]
    pairs = enumerate(zip(saved, groups, strict=True))
    return [problem for i, pair in pairs for problem in _differences(*pair, i)]


def _differences(saved: Mapping[str, Any], group: Mapping[str, Any], index: int) -> list[str]:
    """Lists how a saved group differs from ours in what it holds."""
    if len(saved["params"]) != len(group["params"]):
        return [f"group {index} has {len(saved['params'])} parameters, not {len(group['params'])}"]
    if saved.get("use_muon") != group.get("use_muon"):
        return [f"group {index} has use_muon={saved.get('use_muon')}, not {group.get('use_muon')}"]
    if all(isinstance(key, str) for key in saved["params"]):
        return []  # A distributed checkpoint has paired them by name, on any pipeline split.
    names: Sequence[str] = group.get("param_names", ())
    return [
        f"{name!r} would get the state of {other!r} (delete 'param_names' from the saved groups "
        "if it was only renamed)"
        for name, other in zip(names, saved.get("param_names", names), strict=False)
        if name != other and not (layers.is_bare(name) or layers.is_bare(other))
    ]


def placed(saved: Mapping[str, Any], param: torch.Tensor, route: Route, options: Options) -> State:
    """Copies a saved state to where `param` lies, in the state's own types and not in `param`'s."""
    state = {}
    for key, value in saved.items():
        if key == "step":
            state[key] = (
                torch.as_tensor(value).reshape(()).to(param.device, torch.float32, copy=True)
            )
        elif key not in _SLOTS:
            is_like = torch.is_tensor(value) and value.shape == param.shape
            name = route.param.name
            state[key] = like(value, param, value.dtype, name) if is_like else copy.deepcopy(value)
        elif slot := route.state(options).get(_SLOTS[key]):
            dtype = getattr(torch, slot[1])
            if key in NEURON_SLOTS:
                state[key] = value.to(param.device, dtype, copy=True)
            else:
                state[key] = like(value, param, dtype, route.param.name)
                if options.offload_state:
                    state[key] = offload.allocate(param, dtype).copy_(state[key])
    return state


def like(value: torch.Tensor, param: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns a copy of `value`, whole or sharded in any way, that is sharded like `param`."""
    made = torch.empty_like(param, dtype=dtype, requires_grad=False)
    if isinstance(value, DTensor) and not same_sharding(value, param):
        value = cast(DTensor, value.to(param.device)).full_tensor()
    if not isinstance(made, DTensor) or isinstance(value, DTensor):
        return made.copy_(value)
    if is_here(param):
        layout = Meshes().layout(name, param)
        layout.local(made).copy_(value[layout.box()])
    return made


def same_sharding(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Says whether two tensors are both plain, or have one mesh and the same placements."""
    if isinstance(a, DTensor) and isinstance(b, DTensor):
        return a.placements == b.placements and a.device_mesh == b.device_mesh
    return not (isinstance(a, DTensor) or isinstance(b, DTensor))
