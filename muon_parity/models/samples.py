"""Chooses the parameters to step: one of each kind, and of a large stack only a part.

A matrix always keeps its size, since that decides how it is orthogonalized.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from muon_core.interop.record import WEIGHT, Record
from muon_core.interop.relayout import Link, Piece
from muon_core.routing import factors
from muon_parity.models import pairs

_SMALL = 2**20  # Parameters with no more entries than this are not cut.
_BATCH = 2**22  # Samples share a step up to this many entries.


class Sample(NamedTuple):
    """Links that cover some whole parameters in JAX, and all the real links that they stand for."""

    links: list[Link]
    stands_for: list[list[Link]]


def batches(links: Sequence[Link]) -> Iterator[list[Sample]]:
    """Yields samples that can take a step together: each twin's have one type."""
    samples: dict[Any, Sample] = {}
    for group in pairs.connected(x for x in links if not pairs.has_frozen_end(x)):
        is_small = _size(group) <= _SMALL
        for real in [group] if is_small else pairs.connected(group, _layer):
            kept = real if is_small else cut(real)
            samples.setdefault(tuple(map(_kind, kept)), Sample(kept, [])).stands_for.append(real)

    filling: dict[Any, list[Sample]] = {}
    for sample in sorted(samples.values(), key=lambda sample: _size(sample.links)):
        dtypes = tuple(piece.record.dtype for piece in pairs.ends(sample.links[0]))
        batch = filling.setdefault(dtypes, [])
        if batch and sum(_size(x.links) for x in (*batch, sample)) > _BATCH:
            yield filling.pop(dtypes)
        filling.setdefault(dtypes, []).append(sample)
    yield from filling.values()


def _size(links: Sequence[Link]) -> int:
    return sum(math.prod(link.source.sizes()) for link in links)


def _layer(piece: Piece) -> tuple[Record, tuple[tuple[int, int], ...]]:
    """Returns a piece's parameter, and its layer if that is updated on its own."""
    is_apart = all(_is_batch(piece.record, axis) for axis, _ in piece.layer)
    return piece.record, piece.layer if is_apart else ()


def _is_batch(record: Record, axis: int) -> bool:
    return record.view is None or axis in record.view.batch


def _is_free(piece: Piece, axis: int) -> bool:
    return _is_batch(piece.record, axis) and not (piece.part and piece.part[0] == axis)


def cut(real: Sequence[Link]) -> list[Link]:
    """Leaves one layer of each stack, and few of the experts or rows that both sides stack."""
    kept: dict[Record, dict[int, slice]] = {}
    for piece in (piece for link in real for piece in pairs.ends(link)):
        kept[piece.record] = {axis: slice(i, i + 1) for axis, i in _layer(piece)[1]}
    firsts = [
        (piece, order[0] if order else None)
        for link in real
        for piece, order in ((link.source, link.source_order), (link.target, link.target_order))
    ]
    lengths = {
        piece.record.shape[a] if a is not None and _is_free(piece, a) else 0 for piece, a in firsts
    }
    if len(lengths) == 1 and (length := lengths.pop()):
        count = min(length, max(2, _SMALL * length // _size(real)))
        for piece, axis in firsts:
            kept[piece.record][axis or 0] = slice(0, count)
    small = {record: _narrowed(record, sides) for record, sides in kept.items()}

    def moved(piece: Piece) -> Piece:
        layer = tuple((a, 0 if a in kept[piece.record] else i) for a, i in piece.layer)
        return Piece(small[piece.record], layer, piece.part)

    return [dataclasses.replace(x, source=moved(x.source), target=moved(x.target)) for x in real]


def _narrowed(record: Record, sides: dict[int, slice]) -> Record:
    box = [sides.get(axis, slice(0, n)) for axis, n in enumerate(record.shape)]
    shape = tuple(side.stop - side.start for side in box)
    return dataclasses.replace(
        record,
        tensors={WEIGHT: (shape, record.dtype)},
        view=record.view and dataclasses.replace(record.view, shape=shape),
        lr_scale=factors.times(1, pairs.within(record.lr_scale, box)),
        decay_scale=factors.times(1, pairs.within(record.decay_scale, box)),
    )


def _kind(link: Link) -> Any:
    """Returns all that could take a step along another path. A factor counts by its form."""

    def form(factor: Any) -> Any:
        return factor if factor in (0, 1) else type(factor)

    def of(piece: Piece) -> Any:
        x = piece.record
        scales = form(x.lr_scale), form(x.decay_scale)
        return x.shape, x.dtype, x.rule, x.view, scales, piece.layer, piece.part

    return of(link.source), of(link.target), link.source_order, link.target_order
