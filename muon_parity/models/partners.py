"""Pairs the parameters of two models with interop's code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from muon_core.interop import pairing
from muon_core.interop.name_map import NameMap
from muon_core.interop.record import DENSE, JAX, UNKNOWN, Record, Run
from muon_core.interop.relayout import Link
from muon_core.matrix import View
from muon_core.options import DEFAULTS
from muon_core.routing import Route, Router, factors
from muon_core.routing.module_tree import leaf
from muon_core.routing.records import EXPERTS
from muon_parity.models import axes
from muon_parity.models.routes import Comparison
from muon_parity.models.twins import Twin


def find(
    twins: Sequence[Twin], name_map: Any, comparison: Comparison
) -> tuple[list[Link], list[str]]:
    """Returns a link for each pair of pieces, and lists what cannot be paired."""
    names = NameMap.of(name_map, axes.COMPARING.keyword)
    in_jax, in_torch = map(_run, twins)
    matches, problems = pairing.pair(in_jax, in_torch, names, axes.COMPARING)
    links, misfits = axes.links(matches, comparison)
    return links, problems + misfits


def _run(twin: Twin) -> Run:
    """Describes each layer as it is without any rule. A layout that is only guessed is UNKNOWN."""
    params = [dataclasses.replace(x.param, trainable=False) for x in twin.routes.values()]
    unruled = Router(scan_axis=twin.router.scan_axis)
    found = []
    for route, usual in zip(twin.routes.values(), unruled.route(params, False), strict=True):
        record, own = _record(route, twin.router), _record(usual, unruled)
        layer, layout = own.layer, own.layout
        if layer in (DENSE, UNKNOWN) and not _is_known(route, twin.framework):
            layer, layout = UNKNOWN, record.layout or layout  # The advice starts from it.
        elif layer == UNKNOWN and (declared := route.param.facts.layout):
            layer, layout = DENSE, View.of(record.name, record.shape, declared)
        found.append(dataclasses.replace(record, layer=layer, layout=layout))
    return Run(twin.framework, tuple(found))


def _is_known(route: Route, framework: str) -> bool:
    """Says whether a layer's type shows its axes. Its sizes, if they are equal, do not."""
    facts, shape = route.param.facts, route.param.shape
    if framework == JAX:
        return bool(facts.layer) or leaf(facts.path or route.param.name) in ("kernel", "weight")
    return bool(facts.layout) and (
        facts.layer == EXPERTS or len(shape) == 2 or shape[-2] != shape[-1]
    )


def _record(route: Route, router: Router) -> Record:
    """Unlike a file's, it has both factors whatever the rule."""
    record = Record.of(route, router, DEFAULTS, 0)
    decay = factors.times(route.decay, route.decay_scale)
    return dataclasses.replace(record, lr_scale=route.lr_scale, decay_scale=decay)
