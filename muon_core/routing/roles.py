"""What keeps a parameter from Muon: its own type and name, and then its place among the layers."""

import functools
import math
import re
from collections.abc import Mapping

from muon_core.routing import heads, layouts, names, stacks
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, parent
from muon_core.routing.names import BIAS, EMBEDDING, HEAD, NO_MATRIX, ROUTER, TABLE, VECTOR
from muon_core.routing.network import Layer, Network
from muon_core.routing.records import CONVOLUTION, EXPERTS, Param

# Words in the name of a bare parameter. A table may have the sides of a matrix by chance.
_TABLE = re.compile(
    r"pos(itions?|itional)?|a?pe|rel(ative)?|bias(es)?|emb(ed|eddings?)?|table|tokens?"
    r"|latents?|quer(y|ies)|prompts?|codebooks?|scale|shift|mem(ory)?|registers?"
)
_MATRIX = re.compile(r"(?i)(.*_)?(proj|projection|weight|kernel|matrix)\d*|w(\d*|_.*)")


class Roles:
    """Reads the roles in one model, whose shapes are those of single layers."""

    def __init__(
        self,
        model: ModuleTree,
        params: Mapping[str, Param],
        found: Mapping[str, layouts.LayerLayout | None],
        stacked: Mapping[str, Shape | None],
    ) -> None:
        self._model, self._params, self._layouts, self._stacked = model, params, found, stacked
        self._experts, shapes = functools.cache(self._experts_in), model.shapes
        self._beside = functools.cache(self._beside_in)
        self._named = {name: self._by_name(name) for name in params}
        self._own = own = {name: self._by_itself(name) for name in params}

        layers, inner = {}, set()
        for name, layout in found.items():
            is_weight = layout and (layout.layer or names.words(name).is_weight)
            is_typed = own[name] == EMBEDDING and layouts.is_known_layer(name, params[name])
            if layout and is_weight and names.adapted(name) is None:
                if is_typed or own[name] in (None, HEAD, ROUTER):
                    layers[name] = Layer.of(name, shapes[name], layout)
                if layout.layer == EXPERTS or (layout.split and layout.layer != CONVOLUTION):
                    inner.add(name)
        if not all(stacked.values()):  # Or it is an ensemble, whose members have heads.
            inner |= {name for name in params if stacked[name]}
        self._network = Network(model, params, layers, own, inner)
        self._is_plain = all(leaf(x) == "w" and not model.beside(x, "b") for x in layers)
        tables = (s for x, s in shapes.items() if own[x] == EMBEDDING and x not in layers)
        named = {name for name in layers if self._named[name] == HEAD}
        self._tables = {shape for shape in tables if len(shape) == 2}
        self._heads = heads.find(self._network, named, self._tables)

    def read(self, name: str) -> str | None:
        """Returns a parameter's role, from the strongest evidence that gives one."""
        network, shape = self._network, self._model.shapes[name]
        if self._own[name] or self._params[name].facts.unnamed or len(shape) < 2:
            return self._own[name]
        if (host := names.adapted(name)) is not None:  # An adapter goes where its layer goes.
            weights = (x for x in self._model.children(host) if x in network.layers)
            weight = next(weights, None)
            return self.read(weight) if weight else self._named[name]
        if self._is_router(name):
            return ROUTER
        if name not in network.layers:
            return self._bare_role(name)
        if role := self._heads.get(name):
            return role
        is_named = self._named[name] == EMBEDDING and not leaf(parent(name)).isdigit()
        if not is_named or network.is_in_attention(name):
            return None
        inputs, outputs, _ = network.layers[name]  # A layer between two others is a hidden one.
        is_first = all(x == name or x in self._heads for x in network.writers[inputs])
        return EMBEDDING if is_first or not network.readers[outputs] else None

    def _by_name(self, name: str) -> str | None:
        spellings = map(names.without_adapter, (name, *self._params[name].aliases))
        return next(filter(None, (names.role(name, self._model, x) for x in spellings)), None)

    def _by_itself(self, name: str) -> str | None:
        """Returns the role that a parameter has wherever it is. No name overrules a type."""
        param, shape, named = self._params[name], self._model.shapes[name], self._named[name]
        if param.facts.role or param.facts.unnamed:
            return param.facts.role
        if "vocab" in param.facts.axes and len(shape) > 1:
            return EMBEDDING if "embed" in names.words(name).layer else HEAD
        if len(shape) < 2:
            return VECTOR if self._stacked[name] and named not in names.UNDECAYED else named
        if self._is_depthwise(name):
            return names.DEPTHWISE
        if layouts.is_known_layer(name, param) and self._layouts[name]:
            return TABLE if named == BIAS and "pos" in names.words(name).layer else None
        if stacks.is_bias_of_a_bare_weight(name, self._model):
            return BIAS
        is_layer = self._layouts[name] and names.words(name).is_weight
        return None if named == HEAD and is_layer else named

    def _bare_role(self, name: str) -> str | None:
        """A parameter that is in no layer is a matrix only if it fits between the layers."""
        shape, (outer, word, is_weight) = self._model.shapes[name], names.words(name)
        if is_weight or math.prod(shape) == max(shape):  # The router has words for a side of 1.
            return None
        if stacks.is_vector_name(name, self._model):
            return VECTOR
        is_named = _MATRIX.fullmatch(word) or self._model.beside(name, "key", "value")
        spelt = re.split(r"[_\d]+", "_".join((*outer[-1:], word) if len(shape) > 2 else (word,)))
        widths = self._network.widths
        is_matrix = is_named and ("proj" in word or widths >= {*shape})
        is_table = any(map(_TABLE.fullmatch, spelt)) and not is_matrix
        if is_table or (len(shape) > 2 and 1 in shape) or "".join(outer[-1:]).startswith("rel_"):
            return TABLE
        beside, vectors = self._beside(parent(name))
        is_mirror = shape[::-1] in self._tables - beside - {shape} and not re.search(r"\d\W", name)
        if is_mirror or heads.OUTERMOST.fullmatch(name):
            return HEAD
        chained = {shape[i] for i in (0, -1) for x in beside - {shape} if x[-1 - i] == shape[i]}
        if self._is_plain or widths | chained >= {*shape}:
            return None
        if len(shape) > 2:  # It may be a stack, and then an error asks for its axes.
            return None if is_named or widths & {*shape} or shape[-1] == shape[-2] else NO_MATRIX
        # It is a layer of its own if it has a bias or such a name, and reads one of the widths.
        is_layer = is_named or vectors & {*shape} or (layouts.is_projection(word) and len(word) > 1)
        reads = any(side % width == 0 for side in shape for width in widths if width > 4)
        return None if is_layer and reads else NO_MATRIX

    def _beside_in(self, module: str) -> tuple[set[Shape], set[int]]:
        """Returns the shapes of a module's own matrices, and the lengths of its vectors."""
        held = {x: self._model.shapes.get(x, ()) for x in self._model.children(module)}
        matrices: set[Shape] = {s for x, s in held.items() if len(s) == 2 and not self._own[x]}
        return matrices, {shape[0] for shape in held.values() if len(shape) == 1}

    def _is_depthwise(self, name: str) -> bool:
        """Says whether each filter of a convolution sees one channel, which is no image's."""
        param, shape = self._params[name], self._model.shapes[name]
        outer, word, is_weight = names.words(name)
        if param.facts.layer or len(shape) == 2 or not is_weight:
            # A window may have no axis for its one channel.
            is_window = len(shape) == 2 and min(shape) <= 8 and not param.facts.layer
            return is_window and "conv" in leaf(parent(name)).lower()
        if (layout := self._layouts[name]) and layout.layer in layouts.WITH_HEADS:
            return False  # It has a single head.
        if re.search("depthwise|dw", word) and shape[-1] == 1 and leaf(name) != "weight":
            return True  # Keras has the channels before the last axis.
        is_first = len(shape) == 4 and len(outer) < 2 and not re.search(r"\d\W.*\W", name)
        is_stem = is_first and re.fullmatch(r"(conv(2_?d)?|stem)?_?[01]?", leaf(parent(name)), re.I)
        return shape[1 if leaf(name) == "weight" else -2] == 1 and not is_stem

    def _is_router(self, name: str) -> bool:
        """Says whether a dense layer stands beside experts, and has an output for each."""
        shape, layout = self._model.shapes[name], self._layouts[name]
        if not (layout and len(shape) == 2):
            return False
        *_, last_axis = "", *self._params[name].facts.axes
        if layouts.EXPERT_AXIS.fullmatch(last_axis or ""):
            return True
        (outer, word, is_weight), holder = names.words(name), layouts.holder_of(name)
        outputs = Layer.of(name, shape, layout).outputs if is_weight else min(shape)
        readers = [x for x in self._network.readers[outputs] if x != name]
        if self._named[name] == ROUTER:  # Unless it is a hidden layer in one.
            is_itself = names.role_of_word(word) in (ROUTER, HEAD)
            return is_itself or not any(holder in ancestors(x) for x in readers)
        counts = self._experts(holder)
        if not {*outer[-1:], word} & {"gate", "w_gate", "wg"}:
            return outputs in counts and not layouts.is_projection(word)
        counts = counts | self._experts(parent(holder))
        return outputs in counts or (not readers and bool(counts or "moe" in name.lower()))

    def _experts_in(self, module: str) -> set[int | None]:
        """Returns how many experts a module holds. None stands for masked ones."""
        model, counts = self._model, set[int | None]()
        for child in model.children(module):
            inner = [*model.children(child)]
            if child in model.masked:
                counts.add(None)
            elif "expert" in leaf(child).lower() and inner and leaf(inner[0])[-1].isdigit():
                counts.add(len(inner))
            for name in (child, *inner, *(x for n in inner for x in model.children(n))):
                layout = self._layouts.get(name)
                if layout and layout.layer == EXPERTS:
                    counts.add(model.shapes[name][0])
        return counts
