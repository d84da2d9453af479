"""The `names` argument: how JAX names are spelt in torch."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from muon_core.errors import bad_value, nearest

Names = Mapping[str | tuple[str, ...], str | tuple[str, Sequence[int]]]


class Purpose(NamedTuple):
    """What two models are paired for.

    Attributes:
        places: What messages call the source and the target.
        keyword: The argument that holds the map.
        moves_values: Whether the target must compute what the source did. If only their updates
            are compared, a window may be flipped, and neither a frozen parameter nor a cell's
            second bias needs a partner.
    """

    places: tuple[str, str] = ("the file", "the model")
    keyword: str = "names"
    moves_values: bool = True


LOADING = Purpose()


class Renaming(NamedTuple):
    """One item of the map.

    Attributes:
        jax: Patterns over JAX names: one, or those of the parts that torch has fused.
        torch: What takes their place.
        axes: The axes of the JAX array in the order that torch has them, if the user said.
    """

    jax: tuple[str, ...]
    torch: str
    axes: tuple[int, ...] | None


class Renamed(NamedTuple):
    """A JAX name in torch's spelling: part `part` of the `parts` that are fused under `name`."""

    name: str
    part: int = 0
    parts: int = 1
    axes: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class NameMap:
    """A validated map. The first entry that matches a name, or a module above it, renames it."""

    entries: tuple[Renaming, ...] = ()

    @classmethod
    def of(cls, names: Any, keyword: str = LOADING.keyword) -> "NameMap":
        """Validates the argument as a user gave it."""
        if not isinstance(names, Mapping | None):
            raise bad_value(keyword, names, "a dict from JAX names to torch names")
        return cls(tuple(_renaming(keyword, *item) for item in (names or {}).items()))

    def rename(self, name: str) -> Renamed:
        """Returns what torch calls the JAX parameter `name`."""
        for patterns, replacement, axes in self.entries:
            for part, pattern in enumerate(patterns):
                if match := _match(pattern, name):
                    texts = zip(replacement.split("*"), (*match.groups(), ""), strict=True)
                    renamed = "".join(a + b for a, b in texts) + name[match.end() :]
                    return Renamed(renamed.lstrip("."), part, len(patterns), axes)
        return Renamed(name)

    def problems(self, jax_names: Collection[str], keyword: str = LOADING.keyword) -> list[str]:
        """Lists the patterns that match nothing."""
        return [
            f"{keyword} has {pattern!r}, which matches no JAX name. The nearest are "
            f"{nearest(pattern.replace('*', ''), jax_names)}"
            for entry in self.entries
            for pattern in entry.jax
            if not any(_match(pattern, name) for name in jax_names)
        ]


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.match("(.*?)".join(map(re.escape, pattern.split("*"))) + r"(?=\.|$)", name)


def _renaming(keyword: str, key: Any, value: Any) -> Renaming:
    patterns = key if isinstance(key, tuple) else (key,)
    if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        wanted = "a JAX name, or a tuple of those that torch fuses"
        raise bad_value(f"a key of {keyword}", key, wanted)
    with_axes = isinstance(value, tuple | list) and len(value) == 2
    name, axes = value if with_axes else (value, None)
    is_order = isinstance(axes, tuple | list) and set(axes) == set(range(len(axes)))
    if not isinstance(name, str) or (with_axes and not is_order):
        wanted = "a torch name, or one with an order of axes, as in ('mix.w', (1, 0))"
        raise bad_value(f"{keyword}[{key!r}]", value, wanted)
    if any(pattern.count("*") != name.count("*") for pattern in patterns):
        wanted = "as many * on both sides. Leave the number of a scanned layer out"
        raise bad_value(f"{keyword}[{key!r}]", value, wanted)
    return Renaming(patterns, name, None if axes is None else tuple(map(int, axes)))
