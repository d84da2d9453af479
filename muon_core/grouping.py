"""Grouping, which batches and exchanges are built from."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)


def positions_by(keys: Iterable[_Key]) -> dict[_Key, list[int]]:
    """Returns the positions at which each key occurs, with keys in order of first occurrence."""
    positions: dict[_Key, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    return positions
