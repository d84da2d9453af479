"""Cuts stacked and fused parameters into the pieces that their partners hold whole."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from muon_core.interop.name_map import LOADING, Purpose
from muon_core.interop.pairing import FILE, SIDES, Item, Key, Match
from muon_core.interop.record import Record
from muon_core.interop.relayout import Link, MisfitError, Order, Piece, link

# An item of the file and its piece, then those of the model.
Couple = list[tuple[Item, Piece]]


def links(
    matches: Sequence[Match], same_framework: bool, purpose: Purpose = LOADING
) -> tuple[list[Link], list[str]]:
    """Returns a link for each pair of pieces, and lists those that do not fit."""
    couples, problems = _unstack(matches)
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


def _unstack(matches: Sequence[Match]) -> tuple[list[Couple], list[str]]:
    """Finds the axes of each stack. Where its shape leaves a choice, its neighbours decide."""
    choices = [_stacking_axes(match) for match in matches]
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
            problems.append(
                f"it is ambiguous which axis of {stack} holds {layers}. Give it a Matrix rule"
                if candidates
                else f"{stack} is no stack of {layers}, numbered from 0"
            )
            continue
        for numbers, partner in partners.items():
            layer = Piece(item.record, tuple(zip(likely[0], numbers, strict=True)))
            couple = [(item, layer), (partner, Piece(partner.record))]
            couples.append(couple if side == FILE else couple[::-1])
    return couples, problems


def _stacking_axes(match: Match) -> list[Order]:
    """Lists the axes that could hold the partners' layer numbers."""
    record = match.item.record
    counts = [max(numbers) + 1 for numbers in zip(*match.partners, strict=True)]
    if math.prod(counts) != len(match.partners):
        return []
    axes: Sequence[int] = range(len(record.shape))
    if record.layout and len(record.layout.batch) >= len(counts):
        axes = record.layout.batch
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
        for whole, parts in fused.items():
            parts.sort(key=lambda couple: couple[side][0].part or 0)
            partners = [couple[1 - side][1] for couple in parts]
            sizes = [math.prod(partner.sizes()) for partner in partners]
            size, count = math.prod(whole.sizes()), parts[0][side][0].equal_parts
            fits = {n * count for n in sizes} == {size} if count else sum(sizes) == size
            if not (whole.axes and fits and all(sizes)):
                problems.append(f"{whole} is not {' and '.join(map(str, partners))} fused")
                continue
            axis = _fused_axis(whole.record, whole.axes)
            totals = itertools.accumulate(sizes[:1] * count or sizes, initial=0)
            ends = [n * whole.record.shape[axis] // size for n in totals]
            for index, couple in enumerate(parts):
                index = couple[side][0].part or 0 if count else index  # Some may have no partner.
                span = ends[index], ends[index + 1]
                couple[side] = couple[side][0], dataclasses.replace(whole, part=(axis, *span))
    return problems


def _fused_axis(record: Record, axes: Order) -> int:
    if record.layout:
        return record.layout.outputs[0]
    return axes[-1] if record.name.endswith("bias") else axes[0]
