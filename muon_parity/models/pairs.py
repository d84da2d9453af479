"""Pairs the parameters of two models with interop's code. JAX is the source of every link."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from muon_core.interop import pairing, pieces
from muon_core.interop.name_map import NameMap, Purpose
from muon_core.interop.record import Record, Run
from muon_core.interop.relayout import Link, Piece
from muon_core.options import DEFAULTS
from muon_core.routing import Route, Router, factors, layouts
from muon_parity.models.twins import Twin

_COMPARING = Purpose(("JAX", "torch"), "name_map", moves_values=False)


def find(twins: Sequence[Twin], name_map: Any) -> tuple[list[Link], list[str]]:
    """Returns a link for each pair of pieces, and lists what cannot be paired.

    A wrong rule must not change which entries are partners, or it would agree with itself. So the
    layers' own axes come first, and those of the rules only if they do not fit.
    """
    names = NameMap.of(name_map, _COMPARING.keyword)
    for trusts_rules in False, True:
        in_jax, in_torch = (_run(twin, trusts_rules) for twin in twins)
        matches, problems = pairing.pair(in_jax, in_torch, names, _COMPARING)
        links, misfits = pieces.links(matches, False, _COMPARING)
        if not misfits:
            break
    return links, problems + misfits


def ends(link: Link) -> tuple[Piece, Piece]:
    """Returns the piece in JAX and the piece in torch."""
    return link.source, link.target


def records(links: Iterable[Link], side: int) -> list[Record]:
    """Lists the parameters on one side of some links, each once."""
    return [*dict.fromkeys(ends(link)[side].record for link in links)]


def with_record(link: Link, side: int, record: Record) -> Link:
    """Returns the link with another parameter of the same shape on one side."""
    piece = dataclasses.replace(ends(link)[side], record=record)
    return (
        dataclasses.replace(link, target=piece) if side else dataclasses.replace(link, source=piece)
    )


def connected(
    links: Iterable[Link], node: Callable[[Piece], Hashable] = lambda piece: piece.record
) -> list[list[Link]]:
    """Groups the links that share a node, directly or through others."""
    parents: dict[Hashable, Hashable] = {}

    def root(x: Hashable) -> Hashable:
        while (parent := parents.setdefault(x, x)) != x:
            x = parent
        return x

    links = [*links]
    for link in links:
        parents[root(node(link.target))] = root(node(link.source))
    groups: dict[Hashable, list[Link]] = {}
    for link in links:
        groups.setdefault(root(node(link.source)), []).append(link)
    return [*groups.values()]


def within(values: Any, box: Sequence[slice]) -> np.ndarray:
    """Returns the part in a box of a number, or of an array that broadcasts to a parameter."""
    x = np.asarray(values)
    return x[tuple(side if n > 1 else slice(None) for side, n in zip(box, x.shape, strict=False))]


def _run(twin: Twin, trusts_rules: bool) -> Run:
    params = [dataclasses.replace(x.param, trainable=False) for x in twin.routes.values()]
    unruled = Router(scan_axis=twin.router.scan_axis)
    found = []
    for route, usual in zip(twin.routes.values(), unruled.route(params, False), strict=True):
        record, own = _record(route, twin.router), _record(usual, unruled)
        is_known = layouts.is_known_layer(record.name, route.param) and not trusts_rules
        if own.layout and (is_known or not record.layout):
            record = dataclasses.replace(record, layer=own.layer, layout=own.layout)
        found.append(record)
    return Run(twin.framework, tuple(found))


def _record(route: Route, router: Router) -> Record:
    """Unlike a file's, it has both factors whatever the rule."""
    record, decay = (
        Record.of(route, router, DEFAULTS, 0),
        factors.times(route.decay, route.decay_scale),
    )
    return dataclasses.replace(record, lr_scale=route.lr_scale, decay_scale=decay)
