"""Finds which entries of two partners correspond, without the help of the rules under test.

A wrong rule would agree with itself. So where the types of the layers do not decide, every order of
axes that fits the shapes is tried, and all must lead to one verdict.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from muon_core.interop import pieces, relayout
from muon_core.interop.name_map import Purpose
from muon_core.interop.pairing import Match
from muon_core.interop.pieces import Couple
from muon_core.interop.record import DENSE, TRANSPOSED, UNKNOWN
from muon_core.interop.relayout import Link, MisfitError, Order, Piece
from muon_parity.models.routes import Comparison

COMPARING = Purpose(("JAX", "torch"), "name_map", moves_values=False)


def links(matches: Sequence[Match], comparison: Comparison) -> tuple[list[Link], list[str]]:
    """Returns a link for each pair of pieces, and lists those that are unfit or ambiguous."""
    couples, problems = pieces.unstack(matches, COMPARING)
    by_target: dict[Piece, list[Couple]] = {}  # Only torch's side is ever fused.
    for couple in couples:
        by_target.setdefault(couple[1][1], []).append(couple)
    found: list[Link] = []
    for parts in by_target.values():
        try:
            found += _chosen(_readings(parts), comparison)
        except MisfitError as misfit:
            problems.append(str(misfit))
    return found, problems


def _chosen(readings: Sequence[Sequence[Link]], comparison: Comparison) -> Sequence[Link]:
    if len(readings) == 1:
        return readings[0]
    for choices in zip(*readings, strict=True):
        by_verdict: dict[frozenset[str], Link] = {}
        for link in dict.fromkeys(choices):
            by_verdict.setdefault(comparison.verdict(link), link)
        if len(by_verdict) > 1:
            one, other, *_ = by_verdict.values()
            orders = [tuple(map(x.source.axes.index, x.source_order)) for x in (one, other)]
            both = "the orders {} and {}".format(*orders) if len({*orders}) > 1 else "two orders"
            why = f"{both} fit equally well, and give different verdicts"
            raise relayout.undecided((one.source, one.target), why, COMPARING)
    return min(readings, key=lambda reading: len(comparison.differences(reading)))


def _readings(parts: Sequence[Couple]) -> list[tuple[Link, ...]]:
    """Lists each way to link a piece in torch with its partner, or with those that it fuses."""
    item, whole = parts[0][1]
    is_open = item.part is not None and not _is_typed(whole)
    readings: list[tuple[Link, ...]] = []
    misfits = []
    for axis in whole.axes if is_open and whole.axes else [None]:
        try:
            cut = parts if item.part is None else pieces.unfused(parts, 1, axis)
            readings += itertools.product(*map(_choices, cut))
        except MisfitError as misfit:
            misfits.append(misfit)
    if not readings:
        raise misfits[0]
    return readings


def _choices(couple: Couple) -> list[Link]:
    (item, source), (_, target) = couple
    both = source, target
    has_vector = any(len(piece.axes) < 2 for piece in both)  # Such as a bias, against one by head.
    if item.axes is not None or has_vector or all(map(_is_typed, both)):
        try:
            return [relayout.link(source, target, (item.axes, None), False, COMPARING)]
        except MisfitError:
            is_transposed = any(piece.record.layer == TRANSPOSED for piece in both)
            if item.axes is not None or is_transposed or not any(map(_is_unusual, both)):
                raise
    if not (found := [*_by_shape(source, target)]):
        raise relayout.misshapen(both, COMPARING)
    return found


def _is_typed(piece: Piece) -> bool:
    """Says whether its layer's type tells what its axes are."""
    if piece.record.layer == DENSE:
        return bool(piece.record.layout) or len(piece.axes) == 2
    return piece.record.layer != UNKNOWN


def _is_unusual(piece: Piece) -> bool:
    """Says whether a rule denies that it is stored as its layer's type suggests."""
    view, usual = piece.record.view, piece.record.layout
    return view is not None and not (usual and usual.order == view.order)


def _by_shape(source: Piece, target: Piece) -> Iterator[Link]:
    """Reorders the side that has more axes, since the other has merged some."""
    ours, theirs = source.sizes(), target.sizes()
    if len(ours) - ours.count(1) >= len(theirs) - theirs.count(1):
        for order in _orders(ours, theirs):
            yield Link(source, target, tuple(source.axes[i] for i in order), target.axes)
    else:
        for order in _orders(theirs, ours):
            yield Link(source, target, source.axes, tuple(target.axes[i] for i in order))


@functools.cache
def _orders(shape: tuple[int, ...], other: tuple[int, ...]) -> list[Order]:
    ones = tuple(axis for axis, n in enumerate(shape) if n == 1)
    orders = itertools.permutations(axis for axis, n in enumerate(shape) if n != 1)
    return [x + ones for x in orders if relayout.regroups([shape[axis] for axis in x], other)]
