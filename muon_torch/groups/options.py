"""Reads the options of a parameter group."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from muon_core.errors import bad_schedule, unknown_option
from muon_core.options import DEFAULTS, NUMBERS, OPTION_NAMES, Options, check_number

Group = dict[str, Any]

# These are for a whole optimizer. A checkpoint leaves them out, so a resumed run may change them.
UNGROUPED = ("adam_dtype", "wire_dtype", "stochastic_rounding", "offload_state", "diagnostics")
NOT_FOR_GROUPS = "{} cannot differ from group to group. Pass it to Muon itself."

_validated = functools.lru_cache(maxsize=256, typed=True)(Options)


def options(group: Group, steps: Callable[[], int] = lambda: 0) -> Options:
    """Returns a group's options as they stand now, validated. Only a schedule asks for `steps`."""
    found = {name: group[name] for name in OPTION_NAMES if name in group}
    for name in NUMBERS:
        if name in found and type(found[name]) is not float:
            found[name] = _number(name, found[name], steps)
    if "weight_decay" in found:
        found["weight_decay"] = scheduled(found["weight_decay"])
    try:
        return _validated(**found)
    except TypeError:  # A list of coefficients cannot be hashed.
        return Options(**found)


def schedules(group: Group) -> Group:
    """Returns those of a group's numbers that are functions of the step."""
    return {name: group[name] for name in NUMBERS if callable(group.get(name))}


def scheduled(value: Any) -> Any:
    """Returns a rate or a decay, taking for zero what a schedule has rounded to just below it."""
    return 0.0 if isinstance(value, float) and -1e-12 < value < 0 else value


def check_unused_keys(group: Group, defaults: Group, ungrouped: Group) -> None:
    """Raises for a key that was put into a group later, and that would silently do nothing."""
    for key, instead in (
        ("adam_lr", "lr"),
        ("adam_weight_decay", "weight_decay"),
        ("betas", "adam_b1"),
    ):
        # `ZeroRedundancyOptimizer` copies the constructor's keywords into every group.
        if key in group and group[key] != defaults.get(key):
            raise ValueError(
                f"{key}={group[key]!r} has no effect in param_groups. Delete it, and set {instead} "
                "in the group that has use_muon=False."
            )
    for key in filter(group.get, ("amsgrad", "maximize")):
        raise ValueError(unknown_option(key, group[key], ()))
    for key in group.keys() & UNGROUPED:
        if group[key] != ungrouped.get(key, getattr(DEFAULTS, key)):
            raise ValueError(NOT_FOR_GROUPS.format(key))


def plain(keywords: Group) -> Group:
    """Validates options and rates, and returns them as plain data, but for any functions."""
    rates = {name: keywords[name] for name in ("lr", "adam_lr")}
    for name, rate in rates.items():
        if torch.is_tensor(rate):
            check_number(name, check_number(name, rate).item())
        elif name == "lr" or rate is not None:
            rates[name] = check_number(name, rate)
    return options(keywords).stored() | rates | schedules(keywords)


def _number(name: str, given: Any, steps: Callable[[], int]) -> Any:
    if not callable(given):
        return given.tolist() if hasattr(given, "tolist") else given
    value = given(steps())
    if math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise bad_schedule(name, value)
    return value
