"""Helpers for the links between two models. JAX is the source of every link."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from muon_core.interop.record import Record
from muon_core.interop.relayout import Link, Piece
from muon_core.routing import FROZEN

SIDES = IN_JAX, IN_TORCH = 0, 1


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


def has_frozen_end(link: Link) -> bool:
    """Says whether either twin leaves its piece out of the step."""
    return any(piece.record.rule == FROZEN for piece in ends(link))
