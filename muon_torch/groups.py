"""Parameter groups: from what a user hands over to groups of one rule and plain data."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from muon_core import names
from muon_core.errors import check_array, unknown_option
from muon_core.options import NUMBERS, OPTION_NAMES, Options, check_flag, check_number
from muon_core.routing import ADAMW, FROZEN, MUON, Param, Route, Router
from muon_torch import routing

Group = dict[str, Any]

_ROUTING_KEYS = ("rules", "no_decay", "strict_rules")
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_KEYS = (
    "params",
    "param_names",
    "name",
    "use_muon",
    "lr",
    "adam_lr",
    *_ROUTING_KEYS,
    *OPTION_NAMES,
)


class Routed(NamedTuple):
    """One of the user's groups, and the route of each of its parameters."""

    given: Group
    routes: dict[torch.Tensor, Route]


def as_groups(params: Any) -> list[Group]:
    """Reads the first argument of `Muon` as a list of groups."""
    if isinstance(params, torch.Tensor):
        raise TypeError("params is a single tensor. Give a module, or a list of parameters.")
    whole = isinstance(params, nn.Module | Mapping | set)
    listed: list[Any] = list(params.parameters() if isinstance(params, nn.Module) else params)
    if not listed:
        raise ValueError("params is empty. Give a module, parameters, or parameter groups.")
    return listed if isinstance(listed[0], dict) else [{"params": params if whole else listed}]


def route(groups: Iterable[Group], router: Router, first: int = 0) -> list[Routed]:
    """Routes the parameters of each group; bare ones are numbered from `first`."""
    routed = []
    for group in groups:
        if not (isinstance(group, dict) and "params" in group):
            raise TypeError(f"A parameter group must be a dict with 'params', not {group!r}.")
        for key, value in group.items():
            if key not in _KEYS + _SCHEDULER_KEYS:
                raise ValueError(unknown_option(key, value, _KEYS))
        source = group["params"]
        if "param_names" in group:
            source = zip(group["param_names"], source, strict=True)
        params = routing.describe(source, first)
        first += len(params)
        own = _own_router(group, router, params.values())
        if (use_muon := group.get("use_muon")) is None:
            own = _with_bare_matrices(own, params.values())
        else:
            check_flag("use_muon", use_muon)
        routes = own.route([*params.values()], use_muon)
        routed.append(Routed(group, dict(zip(params, routes, strict=True))))
        for tensor, found in routed[-1].routes.items():
            if found.rule != FROZEN:
                sparse = tensor.layout != torch.strided
                check_array(f"Parameter {found.param.name!r}", found.param.dtype, sparse)
    return routed


def spellings(params: Iterable[Param]) -> list[str]:
    """Lists every name that a glob could match."""
    return [name for param in params for name in (param.name, *param.aliases)]


def split(routed: Routed, defaults: Group, own_no_decay: bool) -> list[tuple[Group, list[Route]]]:
    """Makes one group for each rule, so that each has a rate for schedulers to move."""
    given = routed.given
    halves = {
        rule: {tensor: r for tensor, r in routed.routes.items() if r.rule == rule}
        for rule in (MUON, ADAMW)
    }
    kept = [rule for rule, half in halves.items() if half]
    kept = kept or [ADAMW if given.get("use_muon") is False else MUON]
    if kept == [ADAMW]:
        # With no matrix in the group, the plain words can only be meant for AdamW.
        given = {f"adam_{k}": given[k] for k in ("lr", "weight_decay", "eps") if k in given} | given
        if "weight_decay" in given and not own_no_decay and given.get("no_decay") is None:
            halves[ADAMW] = {
                t: dataclasses.replace(r, decay=True) for t, r in halves[ADAMW].items()
            }

    merged = {k: v for k, v in (defaults | given).items() if k not in _ROUTING_KEYS}
    merged |= plain(merged)
    made = []
    for rule in kept:
        group = merged | {"use_muon": rule == MUON, "params": [*halves[rule]], "skipped_steps": 0}
        group["param_names"] = [r.param.name for r in halves[rule].values()]
        adam_lr, adam_decay = group.pop("adam_lr"), group.pop("adam_weight_decay")
        if rule == ADAMW:
            group |= {"lr": group["lr"] if adam_lr is None else adam_lr, "weight_decay": adam_decay}
        for found in halves[rule].values():
            found.state(options(group))  # Raises for what the options cannot cover.
        made.append((group, [*halves[rule].values()]))
    return made


def options(group: Group) -> Options:
    """Returns a group's options as they stand now, validated."""
    found = {name: group[name] for name in OPTION_NAMES if name in group}
    for name in NUMBERS:
        if torch.is_tensor(found.get(name)):
            found[name] = found[name].tolist()
    return Options(**found)


def check_unused_keys(group: Group, defaults: Group) -> None:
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


def plain(keywords: Group) -> Group:
    """Validates options and rates, and returns them as data that `weights_only=True` can load."""
    rates = {name: keywords[name] for name in ("lr", "adam_lr")}
    for name, rate in rates.items():
        if torch.is_tensor(rate):
            check_number(name, check_number(name, rate).item())
        elif name == "lr" or rate is not None:
            rates[name] = check_number(name, rate)
    return vars(options(keywords)) | rates


def _own_router(group: Group, shared: Router, params: Iterable[Param]) -> Router:
    """Puts a group's own rules before the optimizer's."""
    own = Router.of(
        group.get("rules"), group.get("no_decay"), group.get("strict_rules", shared.strict)
    )
    own.check_globs(spellings(params))
    no_decay = shared.no_decay if own.no_decay is None else own.no_decay
    return Router(own.rules + shared.rules, no_decay, own.strict)


def _with_bare_matrices(router: Router, params: Iterable[Param]) -> Router:
    """Adds a last rule that sends bare parameters to Muon, or raises if they are a mix."""
    bare = [p for p in params if routing.is_bare(p.name) and 0 not in p.shape]
    unruled = [p for p in bare if not any(names.matches(g, [p.name]) for g, _ in router.rules)]
    if other := next((p for p in unruled if len(p.shape) != 2), None):
        raise ValueError(
            f"These parameters have no names, and {other.name!r} of shape {other.shape} is no "
            "matrix, so Muon cannot tell embeddings from hidden weights. Use Muon(model), or "
            "groups with use_muon=True and use_muon=False."
        )
    return (
        dataclasses.replace(router, rules=(*router.rules, ("param*", MUON))) if unruled else router
    )
