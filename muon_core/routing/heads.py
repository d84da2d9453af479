"""Which layers end a model, going by where each one sits and by what reads its outputs.

A parameter tree has no order of execution. So a layer counts as read if another has as many inputs
as it has outputs.
"""

import collections
import re
from collections.abc import Mapping

from muon_core.routing import layouts, names
from muon_core.routing.layouts import Features
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, numbered, parent
from muon_core.routing.names import EMBEDDING, GAIN, HEAD, TABLE
from muon_core.routing.records import Param

# Outside the blocks, these names end a model: always; if the layer narrows; if nothing reads it.
_LAST = re.compile(
    r"actor|critic|policy|head_\w+|conv_out|output_projection|(action|policy|value)_(net|out|layer)"
    r"|(\w+_)?logits?|\w+_classifier|class_predictor|cls_score|bbox_pred"
)
_LAST_IF_NARROW = re.compile(r"(final|out|last)_?conv|conv_(final|last)|outc")
_LAST_IF_UNREAD = re.compile(r"out|final|last")
# Words of a module that holds heads, and of layers that are no heads whatever their shapes.
_PREDICTS = re.compile("head|predict|classif|logit|aux")
_HIDDEN = re.compile(r".*(proj|hidden|adapter|pool|_fc).*")
_PLAIN = re.compile(r"fc\d?|linear|out|output")
# How many outputs a head may have for each token, since vocabularies are padded.
_PADDING = 1.01


class Heads:
    """Settles the heads of one model, whose shapes are those of single layers."""

    def __init__(
        self,
        model: ModuleTree,
        params: Mapping[str, Param],
        found: Mapping[str, layouts.LayerLayout | None],
        stacked: Mapping[str, Shape | None],
        roles: Mapping[str, str | None],
    ) -> None:
        """`roles` has what each parameter and its neighbours say."""
        self._model, self._params, shapes = model, params, model.shapes
        self._features = {n: Features.of(n, shapes[n], x) for n, x in found.items() if x}
        # A model that is stacked as a whole is an ensemble, whose members have heads.
        self._scanned = set() if all(stacked.values()) else {n for n in params if stacked[n]}
        self._by_number: dict[str, dict[int, str]] = {}
        for name in (*self._features, *model.masked):
            if place := numbered(parent(name)):
                self._by_number.setdefault(place[0], {})[place[1]] = name
        self._ends = {stem: (min(x), max(x)) for stem, x in self._by_number.items()}

        convolutions = [n for n, x in found.items() if x and x.layer == layouts.CONVOLUTION]
        self._channels = {self._features[name].outputs for name in convolutions}
        self._has_convolution = bool(convolutions) or any("conv" in x.lower() for x in model.masked)

        layers = {
            name: layer
            for name, layer in self._features.items()
            if roles[name] not in (EMBEDDING, TABLE) and names.adapted(name) is None
            if layer.outputs > 1 or _words(name).is_weight
        }
        self._written = {x.outputs for x in layers.values()}
        self._read = {x.inputs for x in layers.values()}
        self._read |= {shapes[n][0] for n in params if roles[n] == GAIN and len(shapes[n]) == 1}
        self._read_at_top = collections.Counter(
            x.inputs for name, x in layers.items() if x.is_dense and not self._is_inside(name)
        )

        tables = [
            name
            for name, param in params.items()
            if roles[name] == EMBEDDING and not layouts.is_known_layer(name, param)
        ]
        self._tables = {shapes[name] for name in tables if len({*shapes[name]}) > 1}
        tokens = (n for n in tables if len(shapes[n]) == 2 and not re.search("pos|wpe", n))
        self._vocabularies = {shapes[name][0] for name in tokens if shapes[name] in self._tables}
        tied = (*tables, *(name for name, param in params.items() if param.facts.role == HEAD))
        self._tied_heads = {parent(parent(x)) for name in tied for x in params[name].aliases}

        self._roles = {name: role or self._by_name(name) for name, role in roles.items()}
        self._declares = any(
            p.facts.role == HEAD or (p.facts.is_lookup and p.aliases) for p in params.values()
        )
        self._has_head = any(
            role == HEAD and not names.is_lone_fc(_words(n)) for n, role in self._roles.items()
        )

    def settle(self, name: str) -> str | None:
        """Returns a parameter's role."""
        role, param, layer = self._roles[name], self._params[name], self._features.get(name)
        if layer is None or param.facts.role:
            return role
        if (base := names.adapted(name)) is not None:  # An adapter goes where its layer goes.
            weight = next((x for x in self._model.children(base) if x in self._features), name)
            return self.settle(weight) if names.adapted(weight) is None else role
        if role == HEAD and names.is_lone_fc(_words(name)):
            readers = self._read_at_top[layer.outputs] - (layer.inputs == layer.outputs)
            is_hidden = readers or (self._has_head and layer.outputs in self._read)
            return None if is_hidden else HEAD
        if role in (HEAD, EMBEDDING) and self._is_hidden_within(name, role, layer):
            return None
        if role or not layer.is_dense:
            return role
        if self._scores_tokens(name, layer):
            return HEAD
        is_head = layer.outputs not in self._read and self._ends_the_model(name, layer)
        return HEAD if is_head else None

    def _by_name(self, name: str) -> str | None:
        found, layer = _words(name), self._features.get(name)
        if not found.is_weight or len(self._model.shapes[name]) < 2 or self._is_inside(name):
            return None
        if _LAST.fullmatch(found.layer) and not self._is_followed(name):
            return HEAD
        is_narrow = layer is not None and layer.outputs < layer.inputs
        if is_narrow and any(map(_LAST_IF_NARROW.fullmatch, (found.layer, *found.outer[-1:]))):
            return HEAD
        return HEAD if names.is_lone_fc(found) and self._has_convolution else None

    def _is_hidden_within(self, name: str, role: str, layer: Features) -> bool:
        """Says whether a layer has the name of a head or an embedder, but feeds another layer."""
        found, is_table = _words(name), (layer.outputs, layer.inputs) in self._tables
        if not layouts.is_known_layer(name, self._params[name]):
            return False
        if found.layer.endswith("q_proj") or (found.in_attention and role == EMBEDDING):
            return True  # It makes queries, or scores for positions.
        if found.layer in ("output_layer", "readout") and found.outer:  # The end of an inner MLP.
            return layer.outputs in self._read and "head" not in name and not is_table
        modules = (x for x in ancestors(name) if names.role_of_word(_word(x)) == role)
        module = next(modules, parent(name))
        return module != parent(name) and not is_table and self._leads_on(name, module)

    def _leads_on(self, name: str, module: str) -> bool:
        """Says whether a layer is not the last one of the module around it."""
        layers = {x: self._features[x] for x in self._model.under(module) if x in self._features}
        inputs = collections.Counter(x.inputs for x in layers.values())

        def feeds(layer: Features) -> bool:
            return inputs[layer.outputs] > (layer.inputs == layer.outputs)

        if module in self._tied_heads or self._model.is_repeated(name, within=module):
            return True
        *earlier, last = layers
        # In a square MLP every layer seems to feed another, and then the last one ends it.
        return feeds(layers[name]) and not (name == last and all(feeds(layers[x]) for x in earlier))

    def _scores_tokens(self, name: str, layer: Features) -> bool:
        """Says whether a layer outside the blocks has an output for each row of an embedding."""
        if _words(name).in_attention or name in self._scanned or self._model.is_in_block(name):
            return False
        is_mirror = (layer.outputs, layer.inputs) in self._tables
        if layer.outputs in self._read:  # A block's MLP may happen to be as wide as the vocabulary.
            is_last = not (self._read_at_top[layer.outputs] or self._has_head)
            return is_mirror and is_last and layer.outputs in self._vocabularies
        fits = any(rows <= layer.outputs <= rows * _PADDING for rows in self._vocabularies)
        is_wide = _words(name).is_weight and layer.outputs > layer.inputs
        return is_mirror or (fits and is_wide and not self._declares)

    def _ends_the_model(self, name: str, layer: Features) -> bool:
        """Says whether an unread layer is a head, though no name or table says so for sure."""
        outer, word, is_weight = _words(name)
        predicts = any(map(_PREDICTS.search, outer))
        is_part = layouts.is_projection(word) and not _PLAIN.fullmatch(word)
        if not is_weight or is_part or _HIDDEN.fullmatch(word) or self._is_followed(name):
            return False
        if self._is_inside(name) or any("embed" in x for x in outer):
            return False
        if predicts or (_LAST_IF_UNREAD.fullmatch(word) and not outer):
            return True
        if self._model.masked:  # Then only its number can show that something feeds it.
            is_fed = (numbered(parent(name)) or ("", 0))[1] > 0
        else:
            is_flattened = any(layer.inputs % channels == 0 for channels in self._channels)
            widths = self._written | {shape[-1] for shape in self._tables}
            is_fed = layer.inputs in widths or is_flattened
        return is_fed and layer.outputs < layer.inputs and not self._declares

    def _is_inside(self, name: str) -> bool:
        """Says whether a layer is part of one of the model's blocks."""
        found = _words(name)
        is_numbered = self._model.is_in_block(name) and not any(map(_PREDICTS.search, found.outer))
        return is_numbered or found.in_attention or name in self._scanned

    def _is_followed(self, name: str) -> bool:
        """Says whether the layer with the next number goes on from it, and starts no new branch."""
        stem, number = numbered(parent(name)) or ("", 0)
        first, last = self._ends.get(stem, (0, 0))
        if number >= last:
            return False
        layers = self._by_number[stem]
        following = next(layers[i] for i in range(number + 1, last + 1) if i in layers)
        start, this, then = (self._features.get(x) for x in (layers[first], name, following))
        return not (start and this and then and this.inputs != start.inputs == then.inputs)


def _words(name: str) -> names.Words:
    return names.words(names.without_adapter(name))


def _word(module: str) -> str:
    return names.snake_case(leaf(module))
