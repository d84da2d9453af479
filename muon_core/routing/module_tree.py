"""The names and shapes of a whole model, as a tree of modules."""

import re
from collections.abc import Iterable, Iterator, Mapping

Shape = tuple[int, ...]


def parent(name: str) -> str:
    """Returns the module that holds `name`. Haiku and Keras separate modules with slashes."""
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def leaf(name: str) -> str:
    """Returns the last word of a name."""
    return re.split("[./]", name)[-1]


def ancestors(name: str) -> Iterator[str]:
    """Yields the modules around `name` from the inside out. The last is the model, ""."""
    while name:
        name = parent(name)
        yield name


def numbered(module: str) -> tuple[str, int] | None:
    """Splits "layers.3" or "Dense_3" into a stem and a number."""
    stem = module.rstrip("0123456789")
    return None if stem == module else (stem, int(module.removeprefix(stem)))


class ModuleTree:
    """Finds the neighbours of a parameter without a search through all of them.

    Attributes:
        shapes: The shape of each parameter, by name.
        masked: The parameters of which only the names can be seen, as under `optax.masked`.
    """

    def __init__(self, shapes: Mapping[str, Shape], masked: Iterable[str] = ()) -> None:
        self.shapes, self.masked = shapes, frozenset(masked)
        self._under: dict[str, list[str]] = {}
        self._children: dict[str, dict[str, None]] = {}
        for name in (*shapes, *sorted(self.masked)):
            inner = name
            for module in ancestors(name):
                self._under.setdefault(module, []).append(name)
                self._children.setdefault(module, {})[inner] = None
                inner = module

    def under(self, module: str) -> list[str]:
        """Lists the parameters inside a module at any depth, masked ones too."""
        return self._under.get(module, [])

    def children(self, module: str) -> Iterable[str]:
        """Returns the full names of the modules and parameters that a module holds directly."""
        return self._children.get(module, {}).keys()

    def beside(self, name: str, *leaves: str) -> Shape | None:
        """Returns the shape of the first of `leaves` that the module of `name` holds."""
        prefix = name.removesuffix(leaf(name))
        return next((self.shapes[prefix + x] for x in leaves if prefix + x in self.shapes), None)
