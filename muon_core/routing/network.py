"""Which layer may feed which, going by their widths and their places.

Parameters do not show a forward pass. But a layer can only read what has its width, and a model
lists its layers roughly in the order that it calls them.
"""

import collections
import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from muon_core.matrix import sides
from muon_core.routing import layouts, names
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, numbered, parent
from muon_core.routing.records import CONVOLUTION, TRANSPOSED, Param

_LIST_OF_BLOCKS = re.compile(r"(?i).*(layer|block|stage|expert)s?\W?_?")
_ATTENTION_CLASS = re.compile(r".*(Attention|Attn)(Layer|Block|\dd)?")
_CELL = re.compile(r"(?i)(lstm|gru|\w*cell)(_\d+)?")
_LATE = re.compile(r"(?i)(head|classifier|logits|out(put)?|final)\w*(\W\w+)?$")
_PARTS = 9  # The most parts that outputs are cut into, as by a pixel shuffle.


class Layer(NamedTuple):
    """How many features a layer reads and writes. A convolution's window does not count."""

    inputs: int
    outputs: int
    is_dense: bool

    @classmethod
    def of(cls, name: str, shape: Shape, layout: layouts.LayerLayout) -> "Layer":
        """Counts them in one layer's weight."""
        inputs, outputs = ([shape[axis] for axis in side] for side in sides(layout.matrix))
        if len(shape) > 2 and layout.layer not in layouts.WITH_HEADS:
            inputs = inputs[-1:] if leaf(name) in ("kernel", "w") else inputs[:1]
        is_dense = layout.layer not in (CONVOLUTION, TRANSPOSED)
        if not is_dense and layout.split and isinstance(groups := layout.split.split, int):
            inputs.append(groups)
        return cls(math.prod(inputs), math.prod(outputs), is_dense)

    @property
    def is_narrow(self) -> bool:
        """Whether it has so few outputs that they fit other layers by chance."""
        return self.outputs < min(32 + self.is_dense, self.inputs / 8)

    @property
    def writes_image(self) -> bool:
        """Whether it is a convolution that narrows to the channels of an image."""
        return not self.is_dense and self.outputs <= 4 < self.inputs


class Network:
    """The layers of one model. A table only writes its width, and a norm only reads it.

    Attributes:
        layers: Its dense layers and convolutions, by the name of the weight.
        readers: For each width, the layers and norms that read it.
        writers: For each width, the layers and tables that write it.
        normed: The widths that norms have.
        widths: All of those widths.
    """

    def __init__(
        self,
        model: ModuleTree,
        params: Mapping[str, Param],
        layers: Mapping[str, Layer],
        tables: Iterable[str],
        norms: Collection[str],
        inner: Collection[str],
    ) -> None:
        self._model, self._params, self.layers = model, params, layers
        self.readers = collections.defaultdict[int, list[str]](list)
        self.writers = collections.defaultdict[int, list[str]](list)
        for name, layer in sorted(layers.items(), key=lambda x: (len(x[0]), x[0])):
            self.readers[layer.inputs].append(name)
            self.writers[layer.outputs].append(name)
        for found, group in (self.writers, tables), (self.readers, norms):
            for name in group:
                found[model.shapes[name][-1]].append(name)
        self.widths = {*self.readers, *self.writers}
        self._inner, self.normed = inner, {model.shapes[name][-1] for name in norms}
        self._unseen = [name for name in model.masked if leaf(name) not in ("b", "bias", "scale")]
        self._steps = {layer[:2] for layer in layers.values()}
        self._lists, self._entries = collections.defaultdict(list), collections.defaultdict(set)
        for name in (*params, *model.masked):
            for module, place in _places(name):
                self._entries[place[0]].add(module)
                self._lists[place].append(layers.get(name))
        self._returns = functools.cache(self._returns_in)

    def before(self, first: str, second: str) -> bool:
        """Says whether one layer is known to be listed before another."""
        orders = [x.facts.order if x else None for x in map(self._params.get, (first, second))]
        if orders[0] is not None and orders[1] is not None:
            return orders[0] < orders[1]
        paths = (re.split("[./]", name.lower()) for name in (first, second))
        words = next((pair for pair in zip(*paths, strict=False) if pair[0] != pair[1]), ("", ""))
        (stem, i), (other, j) = (numbered(word) or (word, 0) for word in words)
        if stem.rstrip("_") == other.rstrip("_"):
            return i < j
        return "enc" in stem and "dec" in other

    def later_readers(self, name: str, width: int) -> Iterator[str]:
        """Yields the readers of a width that may come after a layer."""
        return (x for x in reversed(self.readers[width]) if x != name and not self.before(x, name))

    def leads(self, first: str, second: str) -> bool:
        """Says whether a chain of layers whose widths fit goes from one layer to another."""
        if first not in self.layers:
            return False
        reached = {self.layers[first].outputs}
        while new := {end for start, end in self._steps if start in reached} - reached:
            reached |= new
        return self.layers[second].inputs in reached

    def is_fed(self, name: str) -> bool:
        """Says whether a layer may read what others write: as it is, flattened, joined or cut."""
        width = self.layers[name].inputs
        written = (w for w, writers in self.writers.items() if writers not in ([], [name]))
        is_after = any(self.before(x, name) for x in self._unseen)
        return (
            is_after
            or width in self.normed
            or any(self._is_made_of(width, part) or _is_cut(part, width) for part in written)
        )

    def is_read_unseen(self, name: str) -> bool:
        """Says whether a masked layer, whose widths cannot be seen, seems to come after a layer."""
        return any(self.before(name, x) or _LATE.search(x) for x in self._unseen)

    def is_read_reshaped(self, name: str) -> bool:
        """Says whether another layer may read the outputs flattened, joined to others, or cut."""
        _, outputs, is_dense = self.layers[name]
        if self.layers[name].is_narrow:
            return False
        for width in self.widths:
            is_cut = _is_cut(outputs, width)
            is_joined = not self.writers[width] and self._is_made_of(width, outputs)
            for other in self.later_readers(name, width) if is_cut or is_joined else ():
                is_free = not (self.writers[width] or self.leads(other, name))
                fits = other in self.layers and (self.layers[other].is_dense or not is_dense)
                if fits and (is_free or self.before(name, other)):
                    return True
        return False

    def _is_made_of(self, width: int, part: int) -> bool:
        return (
            width == part
            or (part > 2 and width % part == 0)
            or (part >= 8 and (width - part in self.widths or 0 < width - part <= part / 8))
        )

    def is_inside(self, name: str) -> bool:
        """Says whether a layer is a part of attention, a recurrent cell, a stack or a block."""
        is_recurrent = _CELL.fullmatch(leaf(layouts.holder_of(name)))
        is_inner = is_recurrent or name in self._inner or self.is_in_attention(name)
        return bool(is_inner) or self._is_in_block(name)

    def is_in_attention(self, name: str) -> bool:
        """Says whether a module around a layer has the name or the class of attention."""
        classes = self._params[name].facts.modules[1:]
        return names.words(name).in_attention or any(map(_ATTENTION_CLASS.fullmatch, classes))

    def _is_in_block(self, name: str) -> bool:
        """Says whether a layer is in one of a list of blocks, rather than of layers or of heads."""
        for module, place in _places(name):
            alike, is_named = self._lists[place], _LIST_OF_BLOCKS.fullmatch(place[0])
            if (len(alike) > 1 or is_named) and module != parent(name) and self._returns(module):
                return True
            is_only = len(self._entries[place[0]]) == 1 and module != parent(name)
            if is_named and (is_only or alike.count(self.layers[name]) > 1):
                return True
        return False

    def _returns_in(self, module: str) -> bool:
        """Says whether a module attends, or leaves a width and comes back to it."""
        inside = [name for name in self._model.under(module) if name in self.layers]
        steps = {self.layers[name][:2] for name in inside}
        return any(map(self.is_in_attention, inside)) or any(
            width == back != middle and (middle == wide or back < middle <= wide)
            for width, wide in steps
            for middle, back in steps
        )


def _is_cut(whole: int, part: int) -> bool:
    return 4 < part < whole <= _PARTS * part and whole % part == 0


def _places(name: str) -> Iterable[tuple[str, tuple[str, str]]]:
    """Yields each numbered module around a weight, with what precedes and follows its number."""
    for module in ancestors(name):
        if place := numbered(module):
            yield module, (place[0], name.removeprefix(module))
