"""From the groups that a user hands over to the route of each parameter."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from muon_core.errors import bad_value, check_array, unknown_option
from muon_core.options import OPTION_NAMES, check_flag
from muon_core.routing import FROZEN, MUON, Param, Route, Router, route_groups
from muon_core.routing.records import AUTO
from muon_torch.describe import facts, head_sizes, layers, owners
from muon_torch.groups.options import NOT_FOR_GROUPS, UNGROUPED, Group
from muon_torch.placement import megatron, sources, stand_ins
from muon_torch.placement.source import UNKNOWN, Shard
from muon_torch.ranks import grid

ROUTING_KEYS = ("rules", "no_decay", "strict_rules")
_KEYS = (
    *("params", "param_names", "name", "use_muon", "lr", "adam_lr", *ROUTING_KEYS),
    *(name for name in OPTION_NAMES if name not in UNGROUPED),
)
# Schedulers and trainers read these. timm's multiply the rate by "lr_scale" themselves.
_FOREIGN_KEYS = (
    *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale"),
    *("moe", "wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr", "default_config"),
    *("start_wd", "end_wd"),
)
_UNNAMED = dataclasses.replace(facts.NO_FACTS, unnamed=True)


class Routed(NamedTuple):
    """One of the user's groups, the route of each of its parameters, and any that are shards."""

    given: Group
    routes: dict[torch.Tensor, Route]
    shards: Mapping[torch.Tensor, Shard]


class Sample:
    """Two parameters of each kind in a model, which are evidence enough for a later group."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, tuple[int, ...]], list[Param]] = {}

    def add(self, params: Iterable[Param]) -> None:
        """Keeps those of a new kind."""
        for param in params:
            alike = self._kinds.setdefault((re.sub(r"\d+", "", param.name), param.shape), [])
            if len(alike) < 2 and param not in alike:
                alike.append(param)

    def params(self) -> list[Param]:
        """Lists what was kept."""
        return [param for alike in self._kinds.values() for param in alike]


def as_groups(params: Any) -> list[Group]:
    """Reads the first argument of `Muon` as a list of groups."""
    if isinstance(params, torch.Tensor):
        raise TypeError("params is a single tensor. Give a module, or a list of parameters.")
    whole = isinstance(params, nn.Module | Mapping | set)
    listed: list[Any] = list(params.parameters() if isinstance(params, nn.Module) else params)
    if not listed:
        raise ValueError("params is empty. Give a module, parameters, or parameter groups.")
    return listed if isinstance(listed[0], dict) else [{"params": params if whole else listed}]


def route(
    groups: Iterable[Group],
    router: Router,
    known: Sequence[Param] = (),
    count: int = 0,
    look_up: bool = False,
) -> list[Routed]:
    """Routes the parameters of all groups as one model, which also has the `known` ones.

    Bare parameters are numbered from `count`, unless they need their names or `look_up` is set.
    """
    given, described, first = [*map(_checked, groups)], [], count
    shards: dict[torch.Tensor, Shard] = {}
    for group in given:
        described.append(describe(group, count, shards))
        count += len(described[-1])
    # Only its layer tells what one of Megatron's parameters is.
    unread = [x for some in described for x in some if x not in shards and megatron.is_marked(x)]
    if look_up or unread or any(map(_needs_names, given, described, [router] * len(given))):
        described, others = _looked_up(described, unread, shards, is_first=not first)
        known = others or known
    if router.per_head:
        described = head_sizes.added([group["params"] for group in given], described)

    requests = []
    for group, params in zip(given, described, strict=True):
        own, listed = _own_router(group, router, params.values()), [*params.values()]
        if (use_muon := group.get("use_muon")) is None:
            listed = _with_unnamed_matrices(own, listed)
        else:
            check_flag("use_muon", use_muon)
        requests.append((own, listed, use_muon))

    routed = []
    for group, params, routes in zip(given, described, route_groups(requests, known), strict=True):
        routed.append(Routed(group, dict(zip(params, routes, strict=True)), shards))
        for tensor, found in routed[-1].routes.items():
            if found.rule != FROZEN:
                sparse = tensor.layout != torch.strided
                check_array(f"Parameter {found.param.name!r}", found.param.dtype, sparse)
    if table := _unnamed_table([found for group in routed for found in group.routes.values()]):
        if not look_up and owners.is_a_model([x for params in described for x in params]):
            return route(given, router, known, first, look_up=True)
        warnings.warn(
            f"Muon cannot tell whether {table.name!r} of shape {table.shape} is a hidden weight, "
            "an embedding or an output head, because it has no name. It gets Muon. Use "
            "Muon(model), or say which it is with use_muon in its group.",
            stacklevel=4,
        )
    return routed


def check_once(routed: Iterable[Routed], held: Iterable[torch.Tensor]) -> None:
    """Raises unless each parameter is a leaf that is in no other group, and not `held` already."""
    seen = set(held)
    for group in routed:
        for param, found in group.routes.items():
            if param in seen or not (param.is_leaf or param.retains_grad):
                raise ValueError(
                    f"{found.param.name!r} is in another parameter group already, or is no leaf "
                    "tensor. Give each of the model's own parameters once."
                )
        seen.update(param for param, found in group.routes.items() if found.rule != FROZEN)


def check_dealt(groups: Iterable[Group]) -> None:
    """Raises unless each rank's part of these groups can be routed without the rest."""
    for group in groups:
        if group.get("use_muon") is None and any(x.ndim != 2 for x in group["params"]):
            raise ValueError(
                "ZeroRedundancyOptimizer gives each rank some parameters without their model, so "
                "Muon cannot route them. Give it groups with use_muon=True and use_muon=False. Or "
                "use Muon(ddp_module), which divides the work by itself."
            )


def spellings(params: Iterable[Param]) -> list[str]:
    """Lists every name that a glob could match."""
    return [name for param in params for name in param.spellings]


def _checked(group: Any) -> Group:
    if not (isinstance(group, dict) and "params" in group):
        raise TypeError(f"A parameter group must be a dict with 'params', not {group!r}.")
    if group.get("use_fallback"):  # timm's word for it.
        group = group | {"use_muon": False}
    group = {key: value for key, value in group.items() if key != "use_fallback"}
    if isinstance(scale := group.get("lr_scale"), Mapping):
        raise bad_value("lr_scale", scale, "a number in a group, and give the globs to Muon itself")
    for key, value in group.items():
        if key in UNGROUPED:
            raise ValueError(NOT_FOR_GROUPS.format(key))
        if key not in _KEYS + _FOREIGN_KEYS:
            raise ValueError(unknown_option(key, value, _KEYS))
    return group


def describe(
    group: Group, first: int, shards: dict[torch.Tensor, Shard]
) -> dict[torch.Tensor, Param]:
    """Describes a group, and adds to `shards` what a module says of tensor parallelism."""
    source, known = group["params"], {}
    if "param_names" in group:
        source = zip(group["param_names"], source, strict=True)
    described = layers.describe(source, first)
    if isinstance(source, nn.Module):
        known = facts.gather(source)
        shards |= megatron.shards(source)
    for x, param in described.items():
        shard = shards.get(x) or sources.marked(vars(stand_ins.held(x)), param.shape) or Shard()
        shape = shard.whole(param.shape)
        described[x] = dataclasses.replace(param, shape=shape, facts=known.get(x, facts.NO_FACTS))
    return described


def _needs_names(group: Group, params: Mapping[torch.Tensor, Param], router: Router) -> bool:
    """Says whether a group has bare parameters that are not all matrices, and no rule for them."""
    bare = [p for p in params.values() if layers.is_bare(p.name) and len(p.shape) != 2]
    if group.get("use_muon") is not None or group.get("rules"):
        return False
    return any(0 not in p.shape and router.rule_for(p)[0] in (None, AUTO) for p in bare)


def _looked_up(
    described: Sequence[dict[torch.Tensor, Param]],
    unread: Sequence[torch.Tensor],
    shards: dict[torch.Tensor, Shard],
    is_first: bool,
) -> tuple[list[dict[torch.Tensor, Param]], list[Param]]:
    """Describes bare and `unread` parameters as their models do, and returns the rest of those."""
    bare = [x for params in described for x, p in params.items() if layers.is_bare(p.name)]
    bare = [*dict.fromkeys((*bare, *unread))]
    found: dict[torch.Tensor, Param] = {}
    # A lone vector, as in a step inside the backward pass, is not worth the search.
    is_worth_it = len(bare) > 1 or any(x.ndim > 1 for x in bare)
    for model in owners.models(bare, is_first) if is_worth_it else ():
        if not found.keys() >= set(bare):
            found = describe({"params": model}, 0, shards) | found
    for x in unread:  # Its attributes alone may hide that it is cut.
        if x not in found and grid.size(group := megatron.tensor_group(vars(x))) > 1:
            shards[x] = Shard(group, UNKNOWN)

    def named(tensor: torch.Tensor, param: Param) -> Param:
        if tensor in shards and tensor in found and not layers.is_bare(param.name):
            return dataclasses.replace(found[tensor], name=param.name, aliases=param.aliases)
        if not layers.is_bare(param.name) or (tensor not in found and tensor.ndim > 1):
            return param
        param = found.get(tensor, param)
        return dataclasses.replace(param, facts=dataclasses.replace(param.facts, looked_up=True))

    held = {tensor for params in described for tensor in params}
    others = [param for tensor, param in found.items() if tensor not in held]
    return [{x: named(x, p) for x, p in params.items()} for params in described], others


def _own_router(group: Group, shared: Router, params: Iterable[Param]) -> Router:
    """Puts a group's own rules before the optimizer's."""
    if not group.keys() & set(ROUTING_KEYS):
        return shared
    strict = group.get("strict_rules", shared.strict)
    own = Router.of(group.get("rules"), group.get("no_decay"), strict)
    own.check_globs(spellings(params))
    return dataclasses.replace(own, outer=shared, per_head=shared.per_head)


def _with_unnamed_matrices(router: Router, params: Sequence[Param]) -> list[Param]:
    """Marks the bare parameters that have no rule, or raises unless they are all matrices."""
    marked: list[Param] = []
    for param in params:
        is_bare = layers.is_bare(param.name) and 0 not in param.shape
        is_bare = is_bare and not (param.facts.looked_up and len(params) == 1)
        unnamed = is_bare and router.rule_for(param)[0] in (None, AUTO)
        if unnamed and len(param.shape) != 2:
            raise ValueError(
                "These parameters have no names, no module was found for them, and "
                f"{param.name!r} of shape {param.shape} is no matrix. So Muon cannot tell "
                "embeddings from hidden weights. Use Muon(model), or groups with use_muon=True and "
                "use_muon=False."
            )
        blank = dataclasses.replace(_UNNAMED, heads=param.facts.heads)
        marked.append(dataclasses.replace(param, facts=blank) if unnamed else param)
    return marked


def _unnamed_table(routes: Sequence[Route]) -> Param | None:
    """A table or a head has more rows than columns, and no layer has as many inputs."""
    inputs = {found.view.fan_in for found in routes if found.view and found.rule == MUON}
    for found in routes if len(routes) > 1 else ():
        if found.param.facts.unnamed and found.rule == MUON:
            rows, columns = found.param.shape
            if rows > columns and rows not in inputs:
                return found.param
    return None
