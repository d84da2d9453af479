"""Brings what earlier releases stored into today's form. It runs only on load.

Format versions 1 and 2 have no record of their routes. Their groups show each parameter's rule, and
version 2 saved `skipped_steps` as a float if it routed the model otherwise than version 1.
"""

import collections
import dataclasses
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any

from muon_core.matrix import Matrix, View
from muon_core.migrations import has_plain_rules
from muon_core.routing import ADAMW, IN_OUT, MUON, OUT_IN, Facts, Route, Router, fused, layouts
from muon_core.routing.records import AUTO, CONVOLUTION, TRANSPOSED
from muon_core.routing.rules import Rule
from muon_torch.checkpoint import record
from muon_torch.describe.facts import EXPERT_ADAPTER, MEGATRON
from muon_torch.groups.keys import HalfName
from muon_torch.groups.options import Group
from muon_torch.groups.rates import SharedRate

NO_RULES = "**"  # The last glob in the `saved_rules` of a run that had no rules of its own.

# Pickles of version 2 name these classes, in modules that no longer exist.
_MOVED: dict[str, dict[str, Any]] = {
    "muon_torch.checkpoints": {"Arrangement": collections.namedtuple("Unused", "groups routes")},
    "muon_torch.params.keys": {"HalfName": HalfName},
    "muon_torch.params.rates": {"SharedRate": SharedRate},
}
for _name, _classes in _MOVED.items():
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_classes)


def group(saved: Group) -> Group:
    """Returns a saved group, or an optimizer's defaults, with today's options."""
    if saved.get("momentum_dtype") == "float16":  # Float32 holds that momentum exactly.
        saved = saved | {"momentum_dtype": None}
    if saved.get("use_muon") is False and "adam_eps" in saved:
        saved = saved | {"eps": saved["adam_eps"]}
    return saved


def records(
    saved: Sequence[Group], routes: Sequence[Sequence[Route]], router: Router
) -> list[record.Record]:
    """Returns the record that each group of version 1 or 2 would have had in this program."""
    routes = [[_without_later_defaults(route, router) for route in routed] for routed in routes]
    every = [route for routed in routes for route in routed]
    is_marked = any(isinstance(x.get(record.KEY), float) for x in saved)
    is_first = not (is_marked or _was_refused(every, router))
    if is_marked:
        _point_out_splits(every, router)

    def as_it_was(route: Route) -> Route:
        was_whole = is_first or _had_rules(route, router) or route.param.facts.layer == MEGATRON
        return _by_its_layer(route, router) if was_whole else route

    made = []
    for old, routed in zip(saved, routes, strict=True):
        params = {route.param.name: record.Entry.of(as_it_was(route)) for route in routed}
        made.append(record.Record(int(old.get(record.KEY, 0)), {}, params))
    return made


def with_how_it_was_ruled(exact: dict[str, Rule], own: Any) -> dict[str, Rule]:
    """Ends the `saved_rules` of version 1 or 2 so that they still show what the run's own were.

    Any rule but "auto" switched off version 2's splits, and `exact` has a rule for every name.
    """
    router = Router.of(own)
    if not router.rules:
        return exact | {NO_RULES: AUTO}
    return exact if has_plain_rules(router) else exact | {"*": exact.get("*", AUTO)}


def pickled(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes of an optimizer that was pickled with our own objects in it."""
    added = {"_shared_rates": (), "_capturable": False, "_ungrouped": (), "_ns_dtype": None}
    groups = [*map(group, fields["param_groups"])]
    fields.pop("_former", None)
    return added | fields | {"defaults": group(fields["defaults"]), "param_groups": groups}


def _had_rules(route: Route, router: Router) -> bool:
    """Says whether version 2 would have read this program's parameter as version 1 did."""
    if router.function or (router.rules and not _is_told_of_none(router)):
        return has_plain_rules(router)
    return route.reason.startswith("use_muon")


def _is_told_of_none(router: Router) -> bool:
    return (NO_RULES, AUTO) in router.rules


def _point_out_splits(routes: Sequence[Route], router: Router) -> None:
    """Version 2 split by its program's rules, and we can see only those of this one."""
    unsure = [x for x in routes if _by_its_layer(x, router).view != x.view]
    if unsure and (has_plain_rules(router) or _is_told_of_none(router)):
        way = "whole" if _had_rules(unsure[0], router) else "split"
        warnings.warn(
            f"This checkpoint does not show whether {unsure[0].param.name!r} was split. It goes on "
            f"{way}, which is right if the run had {'these' if has_plain_rules(router) else 'no'} "
            "rules. To be sure, give such weights a Matrix rule: Matrix() keeps them whole.",
            stacklevel=2,
        )


def _was_refused(routes: Sequence[Route], router: Router) -> bool:
    """Says whether version 1 could not route the model, so that nothing marks version 2."""
    return any(
        route.param.facts.looked_up
        or (route.rule == MUON and _first_layout(route) is None and not _has_matrix(route, router))
        for route in routes
    )


def _by_its_layer(route: Route, router: Router) -> Route:
    """Returns a route as version 1 had it: with no default split, and no model's exemptions."""
    param = route.param
    if route.rule == MUON and (layout := _first_layout(route)) and not _has_matrix(route, router):
        route = dataclasses.replace(route, view=View.of(param.name, param.shape, layout))
    if param.facts.undecayed and router.no_decay is None and not route.decay:
        (plain,) = Router.of({"*": ADAMW}).route([dataclasses.replace(param, facts=Facts())])
        route = dataclasses.replace(route, decay=plain.decay)
    return route


def _first_layout(route: Route) -> Matrix | None:
    """Returns the axes that version 1 read. It knew only matrices and convolutions."""
    facts, window = route.param.facts, range(2, len(route.param.shape))
    if not window:
        return IN_OUT if facts.layer == "Conv1D" else facts.layout if facts.is_lookup else OUT_IN
    if route.layer == TRANSPOSED:
        return Matrix((0, *window), 1)
    return Matrix((1, *window), 0) if route.layer == CONVOLUTION else None


def _without_later_defaults(route: Route, router: Router) -> Route:
    """Neither version split stock layers or experts' adapters, or turned a weight by its sizes."""
    is_turned = route.layout == IN_OUT and route.layer not in (layouts.PROJECTION, "Conv1D")
    if not (is_turned or route.layer == EXPERT_ADAPTER or fused.is_stock(route.param.name)):
        return route
    return dataclasses.replace(route, view=_by_its_layer(route, router).view)


def _has_matrix(route: Route, router: Router) -> bool:
    """Also asks the rules, since the routes of a pickled optimizer may not say."""
    is_given = route.matrix_given or isinstance(router.rule_for(route.param)[0], Matrix)
    return route.per_head or is_given
