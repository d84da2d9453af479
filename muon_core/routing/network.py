"""Which layer may feed which, going by their widths and their places.

Parameters do not show a forward pass. But a layer can only read what has its width, and a model
lists its layers roughly in the order that it calls them.
"""

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from muon_core.matrix import sides
from muon_core.routing import layouts, names
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, numbered, parent
from muon_core.routing.records import CONVOLUTION, TRANSPOSED, Param

_BLOCKS = re.compile(r"(?i).*(layer|block|stage|expert)s?\W?_?")
_PART = re.compile(r"hidden|up|down|wo|(up|down|gate|c|o)_proj")
_CELL = re.compile(r"(?i)(lstm|gru|\w*cell)(_\d+)?")
_LATE = re.compile(r"(?i)(head|classifier|logits|out(put)?|final)\w*(\W\w+)?$")


class Layer(NamedTuple):
    """How many features a layer reads and writes. A convolution's window does not count."""

    inputs: int
    outputs: int
    is_dense: bool

    @classmethod
    def of(cls, name: str, shape: Shape, layout: layouts.LayerLayout) -> "Layer":
        """Counts them in one layer's weight."""
        inputs, outputs = ([shape[axis] for axis in side] for side in sides(layout.matrix))
        if is_window := layout.layer in (CONVOLUTION, TRANSPOSED):
            inputs = inputs[-1:] if leaf(name) in ("kernel", "w") else inputs[:1]
        return cls(math.prod(inputs), math.prod(outputs), not is_window)

    @property
    def is_narrow(self) -> bool:
        """Whether it has so few outputs that they fit other layers by chance."""
        return self.outputs < min(32 + self.is_dense, self.inputs / 8)

    @property
    def writes_image(self) -> bool:
        """Whether it is a convolution that narrows to the channels of an image."""
        return not self.is_dense and self.outputs <= 4 < self.inputs


class Network:
    """The layers of a model, by the names of their weights, and what reads or writes each width."""

    def __init__(
        self,
        model: ModuleTree,
        params: Mapping[str, Param],
        layers: Mapping[str, Layer],
        roles: Mapping[str, str | None],
        inner: Collection[str],
    ) -> None:
        """`roles` shows the tables, which only write, and the norms, which only read."""
        self.params, self.layers, self._inner = params, layers, inner
        self.readers = collections.defaultdict[int, list[str]](list)
        self.writers = collections.defaultdict[int, list[str]](list)
        self._loose, self._steps = set[int](), {layer[:2] for layer in layers.values()}
        for name, shape in sorted(model.shapes.items(), key=lambda x: (len(x[0]), x[0])):
            if name in layers:
                self.readers[layers[name].inputs].append(name)
                self.writers[layers[name].outputs].append(name)
            elif roles[name] in (names.EMBEDDING, names.TABLE) and len(shape) > 1:
                self.writers[shape[-1]].append(name)
            elif roles[name] == names.GAIN and len(shape) == 1:
                self.readers[shape[0]].append(name)
                self._loose.add(shape[0])
            elif roles[name] is None and len(shape) > 1 and not model.beside(name, "w"):
                self._loose.update(shape[-2:])  # A bare matrix may lie either way.
        self.widths = {*self.readers, *self.writers}
        self._unseen = [name for name in model.masked if leaf(name) not in ("b", "bias", "scale")]
        self._attends = {x for n in layers if self.is_in_attention(n) for x in ancestors(n)}
        self._lists, self._entries = collections.defaultdict(list), collections.defaultdict(set)
        for name in (*params, *model.masked):
            for module, stem in _numbered_around(name):
                self._entries[stem].add(module)
                self._lists[stem, name.removeprefix(module)].append(layers.get(name))

    def before(self, first: str, second: str) -> bool:
        """Says whether one layer is known to be listed before another."""
        orders = [x.facts.order if x else None for x in map(self.params.get, (first, second))]
        if orders[0] is not None and orders[1] is not None:
            return orders[0] < orders[1]
        paths = (re.split("[./]", name.lower()) for name in (first, second))
        words = next((pair for pair in zip(*paths, strict=False) if pair[0] != pair[1]), ("", ""))
        (stem, i), (other, j) = (numbered(word) or (word, 0) for word in words)
        return i < j if stem.rstrip("_") == other.rstrip("_") else "enc" in stem and "dec" in other

    def later_readers(self, name: str, width: int) -> Iterator[str]:
        """Yields the readers of a width that may come after a layer."""
        return (x for x in reversed(self.readers[width]) if x != name and not self.before(x, name))

    def leads(self, first: str, second: str) -> bool:
        """Says whether a chain of layers whose widths fit goes from one layer to another."""
        reached = {self.layers[first].outputs}
        while new := {end for start, end in self._steps if start in reached} - reached:
            reached |= new
        return self.layers[second].inputs in reached

    def is_fed(self, name: str) -> bool:
        """Says whether a layer may read what others write: as it is, flattened, joined or cut."""
        width = self.layers[name].inputs
        if width in self._loose or any(self.before(x, name) for x in self._unseen):
            return True
        written = (x for x, writers in self.writers.items() if writers not in ([], [name]))
        return any(x == width or self._is_joined(width, x) or _is_cut(x, width) for x in written)

    def is_read_unseen(self, name: str) -> bool:
        """Says whether a masked layer, whose widths cannot be seen, seems to come after a layer."""
        return any(self.before(name, x) or _LATE.search(x) for x in self._unseen)

    def is_read_reshaped(self, name: str) -> bool:
        """Says whether another layer may read the outputs flattened, joined to others, or cut."""
        layer = self.layers[name]
        for width in () if layer.is_narrow else self.widths:
            is_open = not self.writers[width]
            is_joined = is_open and self._is_joined(width, layer.outputs)
            fits = is_joined or _is_cut(layer.outputs, width)
            for x in self.later_readers(name, width) if fits else ():
                can_read = x in self.layers and self.layers[x].is_dense >= layer.is_dense
                if can_read and (self.before(name, x) or (is_open and not self.leads(x, name))):
                    return True
        return False

    def is_inside(self, name: str) -> bool:
        """Says whether a layer is a part of attention, a recurrent cell, a stack or a block."""
        if _PART.fullmatch(leaf(parent(name))) or _CELL.fullmatch(leaf(layouts.holder_of(name))):
            return True
        for module, stem in _numbered_around(name):
            alike, is_named = self._lists[stem, name.removeprefix(module)], _BLOCKS.fullmatch(stem)
            is_only = len(self._entries[stem]) == 1 and module != parent(name)
            if is_named and (is_only or alike.count(self.layers[name]) > 1):
                return True
            if (is_named or len(alike) > 1) and module in self._attends:
                return True
        return name in self._inner or self.is_in_attention(name)

    def is_in_attention(self, name: str) -> bool:
        """Says whether a module around a layer has the name or the class of attention."""
        classes = self.params[name].facts.modules[1:]
        return names.words(name).in_attention or any(x.endswith("Attention") for x in classes)

    def _is_joined(self, width: int, part: int) -> bool:
        """Says whether a width may be several of `part`, or that beside other features."""
        is_beside = width - part in self.widths or 0 < width - part <= part / 8
        return (part > 2 and width % part == 0) or (part >= 8 and is_beside)


def _is_cut(whole: int, part: int) -> bool:
    return 4 < part < whole <= 9 * part and whole % part == 0  # A pixel shuffle makes up to nine.


def _numbered_around(name: str) -> Iterator[tuple[str, str]]:
    return ((module, place[0]) for module in ancestors(name) if (place := numbered(module)))
