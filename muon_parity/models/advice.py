"""The keywords under which both twins would decide alike."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muon_core.interop.pairing import SIDES
from muon_core.interop.record import Record
from muon_core.interop.relayout import Link
from muon_core.matrix import Matrix, View
from muon_core.routing import ADAMW, MUON, rules
from muon_parity.models import pairs, routes
from muon_parity.models.report import Difference
from muon_parity.models.twins import Twin

_JAX, _TORCH = SIDES


def keywords(
    twins: Sequence[Twin],
    links: Sequence[Link],
    differences: Sequence[Difference],
    comparison: routes.Comparison,
) -> dict[str, Any]:
    """Returns what to pass. A stack or a fused weight is mended with all of its partners."""
    kinds: dict[Record, set[str]] = {}
    for difference in differences:
        kinds.setdefault(difference.link.source.record, set()).add(difference.what)
    wanted: dict[str, dict[str, Any]] = {}
    for group in pairs.connected(links):
        what = {x for record in pairs.records(group, _JAX) for x in kinds.get(record, ())}
        if what & {routes.RULE, routes.MATRICES}:
            for twin, found in zip(twins, _rules(twins, group, comparison), strict=True):
                wanted.setdefault(f"{twin.framework}_rules", {}).update(found)
        if routes.RATE in what:
            wanted.setdefault("lr_scale", {}).update(_factors(group, "lr_scale"))
        if routes.DECAY in what:
            keyword, found = _decays(twins, group)
            wanted.setdefault(keyword, {}).update(found)
    return {keyword: _in_full(keyword, x, twins) for keyword, x in wanted.items() if x}


def _rules(
    twins: Sequence[Twin], group: Sequence[Link], comparison: routes.Comparison
) -> list[dict[str, rules.Rule]]:
    """Returns new rules for each twin.

    A twin that was given a rule leads, and otherwise torch, which knows its layers' types.
    """
    is_told = [
        any(not twins[side].routes[x.name].automatic for x in pairs.records(group, side))
        for side in SIDES
    ]
    for side in SIDES[::-1] if is_told[_JAX] else SIDES:
        if (found := _following(group, side, comparison)) is not None:
            return [found if other == side else {} for other in SIDES]
    # Neither can follow the other. So one has its layers' own matrices, and the other follows that.
    for side in SIDES:
        whole = {x: _unsplit(x) for x in pairs.records(group, side)}
        changed = [pairs.with_record(x, side, whole[pairs.ends(x)[side].record]) for x in group]
        if (found := _following(changed, 1 - side, comparison)) is not None:
            own = {x.name: rules.spell(x.view) if x.view else x.rule for x in whole.values()}
            return [own if other == side else found for other in SIDES]
    fallback = "frozen" if any(x.idle for x in pairs.records(group, _TORCH)) else ADAMW
    return [{x.name: fallback for x in pairs.records(group, side)} for side in SIDES]


def _unsplit(record: Record) -> Record:
    if record.idle or not record.layout:
        return record
    return dataclasses.replace(record, rule=MUON, view=record.layout)


def _following(
    group: Sequence[Link], side: int, comparison: routes.Comparison
) -> dict[str, rules.Rule] | None:
    """Returns the rules with which one side follows the other, or None if no rule can."""
    found: dict[str, rules.Rule] = {}
    for record in pairs.records(group, side):
        own = [link for link in group if pairs.ends(link)[side].record is record]
        rule, *others = {partner.rule for partner in pairs.records(own, 1 - side)}
        if others or (record.idle and rule != record.rule):
            return None
        if rule != MUON:
            found |= {record.name: rule} if rule != record.rule else {}
            continue
        for view in _views(record, own, side):
            tried = dataclasses.replace(record, view=view)
            if all(comparison.has_same_matrices(pairs.with_record(x, side, tried)) for x in own):
                found |= {record.name: rules.spell(view)} if view != record.view else {}
                break
        else:
            return None
    return found


def _views(record: Record, own: Sequence[Link], side: int) -> Iterator[View]:
    """Yields the ways to read a parameter that could give its partners' matrices."""
    if record.view:
        yield record.view
    layer = pairs.ends(own[0])[side].layer
    in_layer = (link for link in own if pairs.ends(link)[side].layer == layer)
    partners = [pairs.ends(link)[1 - side] for link in in_layer]
    blocks: list[int] = []
    for piece in partners:
        theirs: Any = piece.record.view  # All have the same inputs, if any view fits.
        blocks += theirs.split * math.prod(piece.sizes(theirs.batch))

    usual = [(record.layout.inputs, record.layout.outputs)] if record.layout else []
    stacked = record.layout.batch if record.layout else ()  # Experts stay apart.
    free = [axis for axis in pairs.ends(own[0])[side].axes if axis not in stacked]
    for inputs, outputs in *usual, *_sides(free):
        fan_in, fan_out = (math.prod(record.shape[a] for a in axes) for axes in (inputs, outputs))
        rows = (rows for _, rows, _ in theirs.matrices if fan_out % rows == 0)
        splits = [((n,) * (fan_out // n), 1) for n in rows]
        splits += [(theirs.split, theirs.interleave), (tuple(blocks), 1)]
        for split, interleave in splits:
            if fan_in == theirs.fan_in and sum(split) * interleave == fan_out:
                yield View.of(record.name, record.shape, Matrix(inputs, outputs, split, interleave))


def _sides(axes: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yields each choice of input and output axes."""
    for roles in itertools.product("iob", repeat=len(axes)):
        inputs, outputs = (tuple(itertools.compress(axes, map(x.__eq__, roles))) for x in "io")
        if inputs and outputs:
            yield inputs, outputs


def _decays(twins: Sequence[Twin], group: Sequence[Link]) -> tuple[str, dict[str, Any]]:
    """No factor undoes an exemption, so then its partners do not decay either."""
    found = [twins[side].routes[x.name] for side in SIDES for x in pairs.records(group, side)]
    if all(route.decay for route in found):
        return "weight_decay_scale", _factors(group, "decay_scale")
    keyword = "weight_decay_scale" if twins[_JAX].router.no_decay is None else "no_decay"
    return keyword, {route.param.name: 0.0 for route in found if route.decay}


def _factors(group: Sequence[Link], field: str) -> dict[str, Any]:
    """Gives the parameters of one side their partners' factors. A side that has some leads."""
    is_scaled = any(getattr(x, field) != 1 for x in pairs.records(group, _JAX))
    for side in SIDES[::-1] if is_scaled else SIDES:
        found: dict[Record, set[float]] = {}
        for link in group:
            ours, theirs = pairs.ends(link)[side], pairs.ends(link)[1 - side]
            values = pairs.within(getattr(theirs.record, field), theirs.box)
            found.setdefault(ours.record, set()).update(values.ravel().tolist())
        if all(len(values) == 1 for values in found.values()):
            return {record.name: values.pop() for record, values in found.items()}
    return {x.name: 1.0 for side in SIDES for x in pairs.records(group, side)}


def _in_full(keyword: str, wanted: Mapping[str, Any], twins: Sequence[Twin]) -> Any:
    """Returns a keyword's value: globs for the `wanted` names, and then what it held before."""
    twins = [twin for twin in twins if keyword == f"{twin.framework}_rules"] or twins
    router, names = twins[0].router, [name for twin in twins for name in twin.names]
    new = {glob: x for glob, (x, _) in rules.condense(wanted, names).items()}
    if keyword == "no_decay":
        return [*(router.no_decay or ()), *new]
    scales = {"lr_scale": router.lr_scale, "weight_decay_scale": router.decay_scale}
    old = {glob: np.array(x).tolist() for glob, x in scales.get(keyword, ())}
    old = old if keyword in scales else dict(router.rules)
    return new | {glob: x for glob, x in old.items() if glob not in new}
