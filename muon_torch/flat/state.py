"""The state of flat tensors, in the form that the engines' checkpoints know from Adam.

Each held tensor has one `step` and arrays of its own shape. FSDP1 saves the same keys for all
parameters of a flat tensor, so Muon's momentum shares `exp_avg` with AdamW's first moment.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from muon_core.errors import state_misfit
from muon_core.options import HALF_DTYPES, Options, dtype_name
from muon_core.routing import Route
from muon_torch import private, state
from muon_torch.flat.slices import Member
from muon_torch.state import State

KEYS = state.KEYS | {"momentum": "exp_avg"}

# For each held tensor, the type of each array of its state.
Needs = dict[torch.Tensor, dict[str, torch.dtype]]


def as_held(member: Member) -> Route:
    """Returns the route with the type of the held tensor, which DeepSpeed widens to float32."""
    param = dataclasses.replace(member.route.param, dtype=dtype_name(member.slice.held.dtype))
    return dataclasses.replace(member.route, param=param)


def needs(members: Sequence[Member], options: Sequence[Options]) -> Needs:
    """Returns the state that these members need, given the options of each group."""
    found: Needs = {}
    for member in members:
        slots = as_held(member).state(options[member.group])
        keys = found.setdefault(member.slice.held, {})
        keys |= {KEYS[slot]: getattr(torch, dtype) for slot, (_, dtype) in slots.items()}
    return found


def fill(stored: State, held: torch.Tensor, keys: Mapping[str, torch.dtype]) -> None:
    """Adds whatever `stored` lacks. An empty tensor has no state, since FSDP1 loads none."""
    if not held.numel():
        return
    stored["step"] = torch.as_tensor(stored.get("step", 0)).to(held.device, torch.float32)
    for key, dtype in keys.items():
        if key in stored:  # It may be padding, if AdamW's group has only now joined this tensor.
            stored[key] = stored[key].to(held.device, dtype).contiguous()
        elif key == "master":
            stored[key] = held.detach().to(dtype)
        else:
            stored[key] = torch.zeros_like(held, dtype=dtype)
    _pad(stored, held)


def check(states: Mapping[torch.Tensor, Any], members: Sequence[Member], needed: Needs) -> None:
    """Raises unless each state is empty or fits its tensor."""
    names, problems = _names(members), []
    for held, keys in needed.items():
        stored, what = states.get(held), f"the flat tensor with {names[held]!r}"
        if not (stored and held.numel()):
            continue
        problems += [f"{what} has no {k}" for k in ("step", *keys) if k not in (*stored, "master")]
        problems += [
            f"{what} has {held.numel()} elements here, and its {key} has {stored[key].numel()}"
            for key in keys
            if key in stored and stored[key].numel() != held.numel()
        ]
    if problems:
        raise state_misfit(problems)


def check_saved(
    states: Mapping[torch.Tensor, Any], members: Sequence[Member], needed: Needs
) -> None:
    """Is `check`, and also raises for impossible values and for arrays that would be dropped."""
    check(states, members, needed)
    problems = []
    for held, name in _names(members).items():
        saved = states.get(held) or {}
        problems += state.value_problems(name, saved)
        for key in sorted(state.ours(saved).keys() - {"step", *needed[held]}):
            if key == "master" and dtype_name(held.dtype) in HALF_DTYPES:
                problems.append(f"{name!r} has master weights, which need master_weights=True")
            elif key != "master" and saved[key].any():  # FSDP1's padding is zeros.
                problems.append(f"{name!r} has a saved {key}, for which its rule has no use")
    if problems:
        raise state_misfit(problems)


def placed(saved: Mapping[str, Any], held: torch.Tensor, keys: Mapping[str, torch.dtype]) -> State:
    """Copies a saved state to where `held` lies, in the state's own types."""
    if not (saved and held.numel()):
        return {}
    found = {"step": torch.as_tensor(saved["step"]).to(held.device, torch.float32, copy=True)}
    for key in filter(saved.__contains__, keys):
        found[key] = torch.empty_like(held, dtype=keys[key]).copy_(saved[key].reshape(held.shape))
    _pad(found, held)
    return found | {k: copy.deepcopy(saved[k]) for k in saved.keys() - state.ours(saved).keys()}


def _names(members: Sequence[Member]) -> dict[torch.Tensor, str]:
    """Names each held tensor after its first parameter."""
    return {member.slice.held: member.route.param.name for member in reversed(members)}


def _pad(stored: State, held: torch.Tensor) -> None:
    """Gives a matrix under FSDP1 AdamW's second key, as zeros that take no memory."""
    if "exp_avg_sq" not in stored and private.is_flat(held):
        stored["exp_avg_sq"] = stored["exp_avg"].new_zeros(()).expand(held.shape)
