"""Cuts stacked and fused parameters into the pieces that their partners hold whole."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from muon_core.interop.name_map import LOADING, Purpose
from muon_core.interop.pairing import SIDES, SOURCE, Item, Key, Match
from muon_core.interop.record import UNKNOWN, Record
from muon_core.interop.relayout import Link, MisfitError, Order, Piece, link

# An item of the source and its piece, then those of the target.
Couple = list[tuple[Item, Piece]]

_ORDER_OF_A_STACK = (
    "Give the order of the axes, with the number of a separate layer as its first axis, as in "
    "{}={{jax_name: (torch_name, (0, 2, 1))}} for a stack of transposes"
)


def links(
    matches: Sequence[Match], same_framework: bool, purpose: Purpose = LOADING
) -> tuple[list[Link], list[str]]:
    """Returns a link for each pair of pieces, and lists those that do not fit."""
    couples, problems = unstack(matches, purpose)
    if not problems:
        problems += _unfuse(couples)
    if problems:
        return [], problems
    found = []
    for (theirs, source), (ours, target) in couples:
        try:
            found.append(link(source, target, (theirs.axes, ours.axes), same_framework, purpose))
        except MisfitError as misfit:
            problems.append(str(misfit))
    return found, problems


def unstack(matches: Sequence[Match], purpose: Purpose) -> tuple[list[Couple], list[str]]:
    """Finds the axes of each stack. Where its shape leaves a choice, its neighbours decide."""
    told = [(x, None) if purpose.moves_values else _with_told_axes(x) for x in matches]
    matches = [match for match, _ in told]
    choices = [
        [x for x in _stacking_axes(match, axes is None) if axes in (None, x)]
        for match, axes in told
    ]
    settled: dict[Key, set[int]] = {}
    for match, candidates in zip(matches, choices, strict=True):
        if len(candidates) == 1:
            for name, axis in zip(match.lists, candidates[0], strict=True):
                settled.setdefault(name, set()).add(axis)

    couples, problems = [], []
    for (side, item, partners, lists), candidates in zip(matches, choices, strict=True):
        likely = [
            axes
            for axes in candidates
            if all(a in settled.get(name, {a}) for name, a in zip(lists, axes, strict=True))
        ]
        if len(likely) != 1:
            stack, first = Piece(item.record), next(iter(partners.values())).record.name
            layers = f"the {len(partners)} layers like {first!r}"
            remedy = (
                "Give it a Matrix rule"
                if purpose.moves_values
                else _ORDER_OF_A_STACK.format(purpose.keyword)
            )
            problems.append(
                f"it is ambiguous which axis of {stack} holds {layers}. {remedy}"
                if candidates
                else f"{stack} is no stack of {layers}, numbered from 0"
            )
            continue
        for numbers, partner in partners.items():
            layer = Piece(item.record, tuple(zip(likely[0], numbers, strict=True)))
            couple = [(item, layer), (partner, Piece(partner.record))]
            couples.append(couple if side == SOURCE else couple[::-1])
    return couples, problems


def _with_told_axes(match: Match) -> tuple[Match, Order | None]:
    """Parts an order of all of a stack's axes into those of one layer and the stacked ones."""
    side, item, partners, lists = match
    first, count, rank = next(iter(partners.values())), len(lists), len(item.record.shape)
    order = item.axes or first.axes or ()
    in_jax = rank if item.axes else count + len(first.record.shape)
    if not (count and len(order) == in_jax == rank):
        return match, None
    stacked = order[:count] if item.axes else tuple(map(order.index, range(count)))
    rest = order[count:] if item.axes else tuple(axis for axis in order if axis >= count)
    axes = tuple(map(sorted(rest).index, rest))
    if item.axes:
        item = dataclasses.replace(item, axes=axes)
    else:
        partners = {n: dataclasses.replace(x, axes=axes) for n, x in partners.items()}
    return Match(side, item, partners, lists), stacked


def _stacking_axes(match: Match, by_layout: bool) -> list[Order]:
    """Lists the axes that could hold the partners' layer numbers."""
    record = match.item.record
    counts = [max(numbers) + 1 for numbers in zip(*match.partners, strict=True)]
    if math.prod(counts) != len(match.partners):
        return []
    axes: Sequence[int] = range(len(record.shape))
    layout = record.layout if by_layout and record.layer != UNKNOWN else None
    if layout and len(layout.batch) >= len(counts):
        axes = layout.batch
    orders = itertools.permutations(axes, len(counts))
    return [order for order in orders if [record.shape[axis] for axis in order] == counts]


def _unfuse(couples: Sequence[Couple]) -> list[str]:
    """Narrows each piece of a fused parameter to as many outputs as its partner has."""
    problems = []
    for side in SIDES:
        fused: dict[Piece, list[Couple]] = {}
        for couple in couples:
            if couple[side][0].part is not None:
                fused.setdefault(couple[side][1], []).append(couple)
        for parts in fused.values():
            try:
                for couple, narrowed in zip(parts, unfused(parts, side), strict=True):
                    couple[:] = narrowed
            except MisfitError as misfit:
                problems.append(str(misfit))
    return problems


def unfused(parts: Sequence[Couple], side: int, axis: int | None = None) -> list[Couple]:
    """Returns the couples of one fused piece, cut along `axis` or else along its outputs."""
    ordered = sorted(parts, key=lambda couple: couple[side][0].part or 0)
    item, whole = ordered[0][side]
    partners = [couple[1 - side][1] for couple in ordered]
    sizes = [math.prod(partner.sizes()) for partner in partners]
    size, count = math.prod(whole.sizes()), item.equal_parts
    fits = {n * count for n in sizes} == {size} if count else sum(sizes) == size
    if not (whole.axes and fits and all(sizes)):
        raise MisfitError(f"{whole} is not {' and '.join(map(str, partners))} fused")
    axis = _fused_axis(whole.record, whole.axes) if axis is None else axis
    totals = itertools.accumulate(sizes[:1] * count or sizes, initial=0)
    ends = [n * whole.record.shape[axis] // size for n in totals]
    narrowed = [[*couple] for couple in parts]
    for couple in narrowed:
        item = couple[side][0]
        index = item.part or 0 if count else ordered.index(couple)  # Some may have no partner.
        couple[side] = item, dataclasses.replace(whole, part=(axis, ends[index], ends[index + 1]))
    return narrowed


def _fused_axis(record: Record, axes: Order) -> int:
    if record.layout:
        return record.layout.outputs[0]
    return axes[-1] if record.name.endswith("bias") else axes[0]
