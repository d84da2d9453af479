"""What keeps a parameter from Muon, going by the parameter itself and its neighbours."""

import functools
import math
import re
from collections.abc import Mapping

from muon_core.routing import layouts, names, stacks
from muon_core.routing.module_tree import ModuleTree, Shape, leaf, parent
from muon_core.routing.names import BIAS, DEPTHWISE, EMBEDDING, HEAD, ROUTER, TABLE, VECTOR
from muon_core.routing.records import Param

# Words in the name of a bare parameter, unless it ends like that of a matrix.
_TABLE = re.compile(
    r"pos|positions?|positional|rel|bias(es)?|emb|embed(ding)?s?|table|tokens?|latents?|queries"
    r"|prompt(s|er)?|ape|codebooks?|scale|shift|mask|registers?|prototypes?|anchors?|freqs?"
    r"|centroids|modulation|encoding|slots|inducing"
)
_MATRIX = re.compile(r"(.*_)?(proj|projection|weights?|kernel|matrix|w)\d*|w_.*")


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
        self._experts = functools.cache(self._experts_in)

    def read(self, name: str) -> str | None:
        """Returns a parameter's role, from the strongest evidence that gives one."""
        param, shape = self._params[name], self._model.shapes[name]
        if param.facts.role or param.facts.unnamed:
            return param.facts.role
        if "vocab" in param.facts.axes and len(shape) > 1:
            return EMBEDDING if "embed" in names.words(name).layer else HEAD
        named = self._by_name(name)
        if self._stacked[name] and len(shape) < 2:
            return named if named in names.UNDECAYED else VECTOR
        if named or len(shape) < 2:
            return named
        if self._is_depthwise(name):
            return DEPTHWISE
        if stacks.is_bias_of_a_bare_weight(name, self._model):
            return BIAS
        if self._is_router(name):
            return ROUTER
        _, word, is_weight = names.words(names.without_adapter(name))
        if is_weight:
            return TABLE if word.endswith("_table") else None
        return self._bare_role(name, word)

    def _by_name(self, name: str) -> str | None:
        param, model = self._params[name], self._model
        spellings = map(names.without_adapter, (name, *param.aliases))
        role = next(filter(None, (names.role(name, model, x) for x in spellings)), None)
        # A layer that predicts a scale or an offset is a matrix. One of position biases is not.
        is_matrix = layouts.is_known_layer(name, param) and "pos" not in names.words(name).layer
        return None if role in names.UNDECAYED and is_matrix and self._layouts[name] else role

    def _bare_role(self, name: str, word: str) -> str | None:
        """Tells the tables among the parameters that belong to no known layer."""
        param, shape = self._params[name], self._model.shapes[name]
        layout = self._layouts[name]
        is_vector = math.prod(shape) == max(shape)  # The router says so in other words.
        if is_vector or param.facts.layout or (layout and layout.layer):
            return None
        if stacks.is_vector_name(name, self._model):
            return VECTOR
        outer = names.words(name).outer[-1:]
        is_relative = any(re.match("rel(ative)?_", x) for x in (*outer, word))
        if is_relative and not layouts.is_projection(word):
            return TABLE
        if not _MATRIX.fullmatch(word):
            spelt = re.split(r"[_\d]+", "_".join((*outer, word) if len(shape) > 2 else (word,)))
            # A learned query has no key beside it.
            is_query = "query" in spelt and not self._model.beside(name, "key", "value")
            if is_query or any(map(_TABLE.fullmatch, spelt)):
                return TABLE
        return TABLE if len(shape) > 2 and 1 in shape else None

    def _is_depthwise(self, name: str) -> bool:
        """Says whether each filter of a convolution sees one channel, which is no image's."""
        param, shape = self._params[name], self._model.shapes[name]
        outer, word, is_weight = names.words(name)
        if len(shape) < 3 or param.facts.layer or not is_weight:
            return False
        if (layout := self._layouts[name]) and layout.layer in layouts.WITH_HEADS:
            return False  # It has a single head.
        if re.search("depthwise|dw", word) and shape[-1] == 1 and leaf(name) != "weight":
            return True  # Keras has the channels before the last axis.
        is_first = len(shape) == 4 and len(outer) < 2 and not self._model.is_in_block(name)
        is_stem = is_first and re.fullmatch(r"(conv(2_?d)?|stem)?_?[01]?", leaf(parent(name)), re.I)
        return shape[1 if leaf(name) == "weight" else -2] == 1 and not is_stem

    def _is_router(self, name: str) -> bool:
        """Says whether a dense layer stands beside experts, and has an output for each."""
        _, word, is_weight = names.words(name)
        shape, layout = self._model.shapes[name], self._layouts[name]
        is_gate = word in ("gate", "w_gate", "wg")
        if not (layout and len(shape) == 2) or (layouts.is_projection(word) and not is_gate):
            return False
        *_, last_axis = "", *self._params[name].facts.axes
        if word.startswith("routing") or layouts.EXPERT_AXIS.fullmatch(last_axis or ""):
            return True
        counts = self._experts(layouts.holder_of(name))
        outputs = layouts.Features.of(name, shape, layout).outputs
        return outputs in counts or (is_gate and is_weight and None in counts)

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
                if layout and layout.layer == layouts.EXPERTS:
                    counts.add(model.shapes[name][0])
        return counts
