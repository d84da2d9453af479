"""Which parameters of a source, such as a file, belong to which of a target, by their names."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from muon_core.errors import nearest
from muon_core.interop import stock
from muon_core.interop.name_map import LOADING, NameMap, Purpose, Renamed
from muon_core.interop.record import JAX, PLAIN, Record, Run
from muon_core.routing import FROZEN

Key = tuple[str | int, ...]
SIDES = SOURCE, TARGET = 0, 1

_MOST_STACKED_AXES = 4  # Without a limit, a name with many numbers would take forever.
_WEIGHTS = dict.fromkeys(("kernel", "embedding", "scale"), "weight")
_PROJECTIONS = {
    f"{short}_proj": word
    for word, shorts in {"query": "q", "key": "k", "value": "v", "out": "o output"}.items()
    for short in (word, *shorts.split())
}


@dataclasses.dataclass(frozen=True, eq=False)
class Item:
    """A parameter that looks for a partner, or part number `part` of a fused one.

    Attributes:
        record: The parameter.
        spellings: Its names, after the name map.
        part: Which part of the parameter it is, if only a part.
        axes: The order of axes that the name map gives it.
        equal_parts: How many equal parts the parameter has, or 0 if their partners decide.
        is_cell_bias: Whether it is one of two biases of a recurrent cell, where Flax has one.
    """

    record: Record
    spellings: tuple[str, ...]
    part: int | None = None
    axes: tuple[int, ...] | None = None
    equal_parts: int = 0
    is_cell_bias: bool = False


class Match(NamedTuple):
    """An item and its partner on the other side, or the separate layers that it stacks.

    Attributes:
        side: Where `item` is: SOURCE or TARGET.
        item: The item.
        partners: Its partners by their layer numbers; a lone partner has none.
        lists: For each of those numbers, the name of the list that it counts in.
    """

    side: int
    item: Item
    partners: dict[tuple[int, ...], Item]
    lists: tuple[Key, ...] = ()


def pair(
    source: Run, target: Run, name_map: NameMap, purpose: Purpose = LOADING
) -> tuple[list[Match], list[str]]:
    """Pairs the parameters, by ever looser spellings, and lists those that it cannot pair."""
    runs, problems = (source, target), []
    renamed: dict[Record, Renamed] = {}
    if source.framework != target.framework:
        in_jax = next(run for run in runs if run.framework == JAX).records
        problems += name_map.problems([record.name for record in in_jax], purpose.keyword)
        renamed = {record: name_map.rename(record.name) for record in in_jax}
    pairing = _Pairing([_items(runs[side], runs[1 - side], renamed) for side in SIDES], purpose)
    pairing.pair_equals(_exact)
    for spell in (_standard, _loose):
        pairing.pair_equals(spell)
        for side in SIDES:
            pairing.pair_stacks(side, spell)
    return pairing.matches, problems + pairing.problems + pairing.unpaired()


def _items(run: Run, other: Run, renamed: dict[Record, Renamed]) -> list[Item]:
    """Makes an item of each parameter, or of each part of it that the other side keeps apart."""
    fused = {_standard(r.name): r.parts for r in renamed.values() if r.parts > 1}
    theirs = {_loose(renamed[r].name if r in renamed else r.name) for r in other.records}

    def they_have(name: str) -> bool:
        return any(rest in theirs for _, rest in _unnumbered(_loose(name)))

    items = []
    for record in run.records:
        own = record.name, *record.aliases
        if record in renamed:
            name, part, parts, axes = renamed[record]
            items.append(Item(record, (f"{name}#{part}" if parts > 1 else name,), axes=axes))
        elif parts := max(fused.get(key, 0) for _, key in _unnumbered(_standard(record.name))):
            items += [Item(record, (f"{record.name}#{part}",), part) for part in range(parts)]
        elif (apart := stock.parts(record.name, they_have)) and not any(map(they_have, own)):
            count = len(apart.names)
            for part, name in enumerate(apart.names):
                place = part if count > 1 else None
                items.append(Item(record, (name,), place, None, count, apart.is_cell_bias))
        else:
            items.append(Item(record, own))
    return items


def _exact(name: str) -> Key:
    return (name,)


def _standard(name: str) -> Key:
    """Spells "layers_0.kernel" and "layers.0.weight" alike."""
    name, mark, part = name.partition("#")
    *path, leaf = name.split(".")
    words = ".".join(re.sub(r"(?<=[^\d_])_?(\d+)$", r".\1", word) for word in path).split(".")
    key = [int(word) if word.isdecimal() else word for word in words if word]
    return (*key, _WEIGHTS.get(leaf, leaf) + mark + part)


def _loose(name: str) -> Key:
    """Also drops the "layers" that JAX's sequences add, and spells q_proj as query."""
    return tuple(_PROJECTIONS.get(str(word), word) for word in _standard(name) if word != "layers")


def _unnumbered(key: Key) -> Iterator[tuple[tuple[int, ...], Key]]:
    """Yields each choice of numbers to leave out, by their places, and what is left of the key."""
    numbers = [i for i, word in enumerate(key) if isinstance(word, int)]
    for count in range(min(len(numbers), _MOST_STACKED_AXES) + 1):
        for places in itertools.combinations(numbers, count):
            yield places, tuple(word for i, word in enumerate(key) if i not in places)


def _list_name(key: Key) -> Key:
    return tuple(word for word in key if isinstance(word, str) and word != "layers")


class _Pairing:
    def __init__(self, items: Sequence[list[Item]], purpose: Purpose) -> None:
        self._purpose = purpose
        self._free = [dict.fromkeys(side) for side in items]
        self.matches: list[Match] = []
        self.problems: list[str] = []

    def pair_equals(self, spell: Callable[[str], Key]) -> None:
        """Pairs the items that are spelt alike."""
        by_key = [self._by_key(side, spell) for side in SIDES]
        suitors = {
            item: {
                x: None for name in item.spellings for x in by_key[1 - side].get(spell(name), ())
            }
            for side in SIDES
            for item in self._free[side]
        }
        for side in SIDES:
            for item in [item for item in self._free[side] if len(suitors[item]) > 1]:
                self._refuse(side, item, [*suitors[item]])
        for item in list(self._free[SOURCE]):
            for other in suitors[item].keys() & self._free[TARGET].keys():
                self._accept(Match(SOURCE, item, {(): other}))

    def pair_stacks(self, side: int, spell: Callable[[str], Key]) -> None:
        """Pairs each item of `side` with those whose names differ from it by layer numbers."""
        families: dict[Key, dict[tuple[int, ...], list[tuple[Key, Item]]]] = {}
        for key, items in self._by_key(1 - side, spell).items():
            for places, rest in _unnumbered(key):
                if places:
                    family = families.setdefault(rest, {}).setdefault(places, [])
                    family += [(key, item) for item in items]
        for key, items in self._by_key(side, spell).items():
            found = families.get(key, {})
            members = [item for family in found.values() for _, item in family]
            free = all(x in self._free[1 - side] for x in members) and items[0] in self._free[side]
            if not (found and free):
                continue
            (places, family), *others = found.items()
            partners = {tuple(int(k[i]) for i in places): item for k, item in family}
            if len(items) > 1:
                self._refuse(1 - side, members[0], items)
            elif others or not len(family) == len(partners) == len(set(members)):
                self._refuse(side, items[0], members)
            else:
                lists = tuple(_list_name(family[0][0][:place]) for place in places)
                self._accept(Match(side, items[0], partners, lists))

    def unpaired(self) -> list[str]:
        """Lists what is left, each with the names that it may have been meant for."""
        problems, places = [], self._purpose.places
        for side in SIDES:
            by_leaf = collections.defaultdict(list)
            for other in self._free[1 - side]:
                by_leaf[_standard(other.spellings[0])[-1]].append(other.record.name)
            for item in self._free[side]:
                needs_none = item.is_cell_bias or item.record.rule == FROZEN
                if needs_none and not self._purpose.moves_values:
                    continue
                record, spelling = item.record, item.spellings[0].partition("#")[0]
                words = f"{record.name!r} of shape {record.shape}"
                words += f", read as {spelling!r}," if spelling != record.name else ""
                words += f" is in {places[side]} only"
                if alike := by_leaf[_standard(item.spellings[0])[-1]]:
                    words += f" (unpaired in {places[1 - side]}: {nearest(spelling, alike[:50])})"
                elif not self._purpose.moves_values and (table := self._table_like(side, record)):
                    words += f". If it is tied to {table!r} in {places[1 - side]}, tie it in both"
                problems.append(words)
        return problems

    def _table_like(self, side: int, record: Record) -> str | None:
        """Returns the name of a paired table that has the size of what may be its head."""
        for match in self.matches:
            for other in [match.item] if match.side == side else match.partners.values():
                is_table = other.record.layer == PLAIN and len(other.record.shape) == 2
                if is_table and sorted(other.record.shape) == sorted(record.shape):
                    return other.record.name
        return None

    def _by_key(self, side: int, spell: Callable[[str], Key]) -> dict[Key, list[Item]]:
        by_key: dict[Key, list[Item]] = {}
        for item in self._free[side]:
            for key in dict.fromkeys(map(spell, item.spellings)):
                by_key.setdefault(key, []).append(item)
        return by_key

    def _accept(self, match: Match) -> None:
        self.matches.append(match)
        self._take(match.side, match.item, [*match.partners.values()])

    def _refuse(self, side: int, item: Item, others: Sequence[Item]) -> None:
        place = self._purpose.places[side]
        choices = " or ".join(dict.fromkeys(repr(other.record.name) for other in others))
        problem = f"it is ambiguous whether {item.record.name!r} in {place} is {choices}"
        for own, (one, *rest), apart in (side, [item], others), (1 - side, others, [item]):
            is_tied = one.record.aliases and all(x.record is one.record for x in rest)
            if is_tied and not self._purpose.moves_values:
                places, names = self._purpose.places, [one.record.name, *one.record.aliases]
                problem = (
                    f"{names} are tied in {places[own]}, but not in {places[1 - own]}, which has "
                    f"{[x.record.name for x in apart]}. Tie them in both models, or in neither"
                )
        self.problems.append(problem)
        self._take(side, item, others)

    def _take(self, side: int, item: Item, others: Sequence[Item]) -> None:
        self._free[side].pop(item, None)
        for other in others:
            self._free[1 - side].pop(other, None)
