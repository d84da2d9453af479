"""The keywords under which both twins would decide alike."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muon_core.interop.record import Record
from muon_core.interop.relayout import Link
from muon_core.matrix import Matrix, View
from muon_core.routing import ADAMW, FROZEN, MUON, evidence, factors, rules
from muon_parity.models import pairs, routes
from muon_parity.models.pairs import IN_JAX, IN_TORCH, SIDES
from muon_parity.models.report import Difference
from muon_parity.models.twins import Twin


def keywords(
    twins: Sequence[Twin],
    links: Sequence[Link],
    differences: Sequence[Difference],
    comparison: routes.Comparison,
) -> dict[str, Any]:
    """Returns what to pass. A stack or a fused weight is mended with all of its partners."""
    kinds: dict[Link, set[str]] = {}
    for difference in differences:
        kinds.setdefault(difference.link, set()).add(difference.what)
    wanted: dict[str, dict[str, Any]] = {}
    for whole in pairs.connected(links):
        held = _frozen_layers(whole)
        group = [link for link in whole if link not in held]
        what = {x for link in group for x in kinds.get(link, ())}
        if what & {routes.RULE, routes.MATRICES}:
            for twin, found in zip(twins, _rules(twins, group, comparison), strict=True):
                wanted.setdefault(f"{twin.framework}_rules", {}).update(found)
        if routes.RATE in what:
            wanted.setdefault("lr_scale", {}).update(_factors(group, "lr_scale"))
        if routes.DECAY in what:
            keyword, found = _decays(twins, group)
            wanted.setdefault(keyword, {}).update(found)
        if any(routes.RULE in kinds.get(link, ()) for link in held):
            rates = wanted.setdefault("lr_scale", {})
            rates |= _stopped(twins, held, rates)
    return {keyword: _in_full(keyword, x, twins) for keyword, x in wanted.items() if x}


def _frozen_layers(group: Sequence[Link]) -> dict[Link, int]:
    """Finds the frozen layers whose partner is a stack that must go on training, with its side."""
    live = {x.record for link in group if not pairs.has_frozen_end(link) for x in pairs.ends(link)}
    return {
        link: side
        for link in group
        for side, piece in enumerate(pairs.ends(link))
        if piece.layer and piece.record in live and pairs.ends(link)[1 - side].record.rule == FROZEN
    }


def _stopped(
    twins: Sequence[Twin], held: Mapping[Link, int], rates: Mapping[str, Any]
) -> dict[str, Any]:
    """No rule freezes a part of a stack, so these get an array of rates with zeros in it."""
    arrays: dict[tuple[int, str], np.ndarray] = {}
    for link, side in held.items():
        piece = pairs.ends(link)[side]
        record, layer = piece.record, dict(piece.layer)
        if (key := (side, record.name)) not in arrays:
            shape = [n if axis in layer else 1 for axis, n in enumerate(record.shape)]
            arrays[key] = np.ones(shape) * np.array(rates.get(record.name, record.lr_scale))
        pairs.within(arrays[key], piece.box)[...] = 0
    found = {}
    for (side, name), x in arrays.items():
        twin = twins[side]
        read = evidence.read([x.param for x in twin.routes.values()], (), twin.router.scan_axis)
        stacked = dict(zip(twin.routes, read, strict=True))[name].stacked
        is_seen = stacked == tuple(axis for axis, n in enumerate(x.shape) if n > 1)
        found[name] = factors.plain("lr_scale", x.squeeze() if is_seen else x)
    return found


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
    for side in SIDES[::-1] if is_told[IN_JAX] else SIDES:
        if (found := _following(group, side, comparison)) is not None:
            return [found if other == side else {} for other in SIDES]
    # Neither can follow the other. So one has its layers' own matrices, and the other follows that.
    for side in SIDES:
        whole = {x: _unsplit(x) for x in pairs.records(group, side)}
        changed = [pairs.with_record(x, side, whole[pairs.ends(x)[side].record]) for x in group]
        if (found := _following(changed, 1 - side, comparison)) is not None:
            own = {x.name: rules.spell(x.view) if x.view else x.rule for x in whole.values()}
            return [own if other == side else found for other in SIDES]
    fallback = "frozen" if any(x.idle for x in pairs.records(group, IN_TORCH)) else ADAMW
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
    keyword = "weight_decay_scale" if twins[IN_JAX].router.no_decay is None else "no_decay"
    return keyword, {route.param.name: 0.0 for route in found if route.decay}


def _factors(group: Sequence[Link], field: str) -> dict[str, Any]:
    """Gives the parameters of one side their partners' factors. A side that has some leads."""
    is_scaled = any(getattr(x, field) != 1 for x in pairs.records(group, IN_JAX))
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
    found = new | {glob: x for glob, x in scales.get(keyword, router.rules) if glob not in new}
    return {glob: np.array(x).tolist() for glob, x in found.items()} if keyword in scales else found
