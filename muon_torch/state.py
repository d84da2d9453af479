"""The optimizer state: how it is made, checked and loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muon_core.errors import compare_state
from muon_core.options import Options
from muon_core.routing import Route
from muon_torch import routing
from muon_torch.mesh import Meshes, is_here

State = dict[str, torch.Tensor]

# The key of each of `muon_core`'s slots, as torch's own optimizers spell it.
KEYS = {
    "momentum": "momentum_buffer",
    "adam_mu": "exp_avg",
    "adam_nu": "exp_avg_sq",
    "master": "master",
    "normuon": "normuon",
}
_SLOTS = {key: slot for slot, key in KEYS.items()}


def fill(state: State, param: torch.Tensor, route: Route, options: Options) -> None:
    """Adds whatever `state` lacks. NorMuon's is small, and every rank holds all of it."""
    state["step"] = state.get("step", torch.zeros((), device="cpu")).to(param.device, torch.float32)
    for slot, (shape, dtype_name) in route.state(options).items():
        key, dtype = KEYS[slot], getattr(torch, dtype_name)
        if key in state:
            state[key] = state[key].to(dtype=dtype, device=param.device)
        elif slot == "master":
            state[key] = param.detach().to(dtype)
        elif slot == "normuon":
            state[key] = torch.zeros(shape, dtype=dtype, device=param.device)
        else:
            state[key] = torch.zeros_like(param, dtype=dtype)


def problems(state: Mapping[str, Any], route: Route, options: Options) -> list[str]:
    """Lists how a parameter's state is wrong. It may be empty, and may lack the variants' part."""
    variants = ("master", "normuon")
    found = {_SLOTS.get(key, key): tuple(getattr(x, "shape", ())) for key, x in state.items()}
    slots = route.state(options)
    expected = {s: shape for s, (shape, _) in slots.items() if s in found or s not in variants}
    # Master weights lose their slot when a model is widened to float32, and do no harm then.
    found = {s: shape for s, shape in found.items() if s in slots or s not in ("step", "master")}
    return compare_state(route.param.name, expected, found) if state else []


def group_problems(saved: Mapping[str, Any], group: Mapping[str, Any], index: int) -> list[str]:
    """Lists how a saved group differs from ours in what it holds."""
    if len(saved["params"]) != len(group["params"]):
        return [f"group {index} has {len(saved['params'])} parameters, not {len(group['params'])}"]
    if saved.get("use_muon") != group.get("use_muon"):
        return [f"group {index} has use_muon={saved.get('use_muon')}, not {group.get('use_muon')}"]
    ours: Sequence[str] = group.get("param_names", ())
    return [
        f"{name!r} would get the state of {other!r} (delete 'param_names' from the saved groups "
        "if it was only renamed)"
        for name, other in zip(ours, saved.get("param_names", ours), strict=False)
        if name != other and not (routing.is_bare(name) or routing.is_bare(other))
    ]


def placed(saved: Mapping[str, Any], param: torch.Tensor, route: Route, options: Options) -> State:
    """Copies a saved state to where `param` lies, in the state's own types and not in `param`'s."""
    state = {}
    for key, value in saved.items():
        if key == "step":
            state[key] = torch.as_tensor(value).to(param.device, torch.float32, copy=True)
        elif slot := route.state(options).get(_SLOTS[key]):
            dtype = getattr(torch, slot[1])
            if key == "normuon":
                state[key] = value.to(param.device, dtype, copy=True)
            else:
                state[key] = like(value, param, dtype, route.param.name)
    return state


def like(value: torch.Tensor, param: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns a copy of `value`, whole or sharded in any way, that is sharded like `param`."""
    copy = torch.empty_like(param, dtype=dtype, requires_grad=False)
    if isinstance(value, DTensor) and not same_sharding(value, param):
        value = value.full_tensor()
    if not isinstance(copy, DTensor) or isinstance(value, DTensor):
        return copy.copy_(value)
    if is_here(param):
        layout = Meshes().layout(name, param)
        layout.local(copy).copy_(value[layout.box()])
    return copy


def same_sharding(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Says whether two tensors are both plain, or have one mesh and the same placements."""
    if isinstance(a, DTensor) and isinstance(b, DTensor):
        return a.placements == b.placements and a.device_mesh == b.device_mesh
    return not (isinstance(a, DTensor) or isinstance(b, DTensor))
