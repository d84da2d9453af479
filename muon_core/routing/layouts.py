"""Which axes of one layer's weight are inputs and outputs, and which weights are fused.

Shapes here are those of a single layer: `stacks.py` has taken any scanned axes away. Above two
axes, nothing is assumed that the neighbours do not confirm.
"""

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from muon_core.matrix import Matrix
from muon_core.routing import fused, names
from muon_core.routing.module_tree import ModuleTree, Shape, ancestors, leaf, parent
from muon_core.routing.records import (
    CONVOLUTION,
    EXPERTS,
    IN_OUT,
    OUT_IN,
    TRANSPOSED,
    Facts,
    Param,
)

ATTENTION, FUSED, PROJECTION, _NAMED = "attention", "gate and up", "projection", "named axes"
WITH_HEADS = ATTENTION, _NAMED  # The layers whose third axis is no window.

EXPERT_AXIS = re.compile(r"exp|(\w+_)?experts?")
_WIDTH_AXIS = re.compile(r"(\w+_)?embed(_\w+)?|(d_)?model|hidden")
_FUSED_AXIS = re.compile(r"num_activations|qkv|gate_up|fused|stack")

# Projections that read from the residual stream, and those that write to it.
QKV = re.compile(
    r"_?(w_?)?(query|key|value|qkv|kv|[qkvr])(_[ab])?(_proj|_einsum|_w|_weight|_kernel)?"
)
ATTENTION_OUT = re.compile(r"(w_?)?(attention_|attn_)?(out|output|o|vec|post)(_proj|_einsum)?")
_UP = re.compile(
    r"(.*_)?(up|gate|gating|in|input)(_.*)?|wi(_?\d)?|w1[23]?(_.*)?|(c_)?fc1?|mlp1(_weight)?"
)
_DOWN = re.compile(r"(.*_)?(down|out|output)(_.*)?|wo|fc2|c_proj|linear|mlp2(_weight)?")
_PROJECTION = re.compile(r"proj|(.*_)?projection(_weight)?")
_GATE_AND_UP = re.compile(r"(.*_)?(gate_?up|gate_and_up)(_.*)?|up_gate_proj")


class LayerLayout(NamedTuple):
    """The axes of a layer's matrices, the kind of layer, and any split of the outputs."""

    matrix: Matrix
    layer: str | None
    split: Matrix | None = None


def is_known_layer(name: str, param: Param) -> bool:
    """Says whether a parameter is the weight of a dense layer or a convolution, and no table."""
    return bool(param.facts.layer or leaf(name) == "kernel")


def usual(param: Param) -> Matrix:
    """Returns the layout that its framework gives a matrix."""
    return (
        IN_OUT
        if param.inputs_first and leaf(param.facts.path or param.name) != "weight"
        else OUT_IN
    )


def convolution(matrix: Matrix, groups: int, channels: int, transposed: bool = False) -> Facts:
    """Describes a convolution that reads so many `channels`. Each group is a matrix of its own."""
    layer = TRANSPOSED if transposed else CONVOLUTION
    if groups == 1:
        return Facts(layout=matrix, layer=layer)
    if groups == channels:
        return Facts(names.DEPTHWISE, matrix, layer=layer)
    return Facts(None, matrix, Matrix(split=groups), layer)


def is_projection(word: str) -> bool:
    """Says whether a layer is named like a part of attention or of an MLP."""
    return any(kind.fullmatch(word) for kind in (QKV, ATTENTION_OUT, _UP, _DOWN, _GATE_AND_UP))


class Layouts:
    """Reads the layouts in one model."""

    def __init__(
        self, model: ModuleTree, params: Mapping[str, Param], stacked: Mapping[str, Shape | None]
    ) -> None:
        """`model` has the shapes of single layers, without the `stacked` axes."""
        self._model, self._params, self._stacked = model, params, stacked
        self._width = functools.cache(self._width_in)
        self._layers = functools.cache(self._layers_in)

    def read(self, name: str) -> LayerLayout | None:
        """Returns the layout of one layer's parameter, or None if it cannot be told."""
        if (rank := len(self._model.shapes[name])) < 3:
            return self._matrix(name) if rank == 2 else None
        found = None if "conv" in names.words(name).layer else self._projection(name)
        return found or self._by_bias(name) or self._convolution(name)

    def split(self, name: str) -> Matrix | None:
        """Divides a stock fused layer, or halves a gate and an up projection, or their LoRA B."""
        shape, facts = self._model.shapes[name], self._params[name].facts
        outer, word, _ = names.words(names.without_adapter(name))
        word = outer[-1] if outer and word == "lora_b" else word
        if len(shape) > 3 or facts.layer in (CONVOLUTION, TRANSPOSED):
            return None
        is_up = _UP.fullmatch(word) if len(shape) == 3 else word in ("w12", "w13")
        downs = self._downs(name) if is_up else []
        if any(len(down) < len(shape) for down in downs):
            return None  # They have an axis of their own.
        is_twice = any(math.prod(shape) == 2 * math.prod(down) for down in downs)
        is_fused = is_twice or _GATE_AND_UP.fullmatch(word)
        return Matrix(split=2) if is_fused else fused.split(name, self._model)

    def _matrix(self, name: str) -> LayerLayout:
        """Gives two axes their framework's order, unless a weight in torch shows the other."""
        param, shape = self._params[name], self._model.shapes[name]
        matrix, (_, word, is_weight) = usual(param), names.words(name)
        if matrix == OUT_IN and param.facts.stacked is not None and shape[0] != shape[1]:
            if _PROJECTION.fullmatch(leaf(name)) and self._width(parent(name)) == shape[0]:
                return LayerLayout(IN_OUT, PROJECTION)  # CLIP's, which is used as `norm(x) @ W`.
            width, own_bias = self._nearest_width(name), re.sub("^[wW](eight)?", "b", leaf(name))
            if self._model.beside(name, own_bias, f"bias{own_bias[1:]}") == shape[1:] or (
                not is_weight and width == min(shape) and _vote(word, shape, width)
            ):
                return LayerLayout(IN_OUT, "dense", self.split(name))
        is_linear = leaf(name) == "weight" and param.facts.stacked is None  # Torch has types.
        kind = "dense" if leaf(name) == "kernel" else "linear" if is_linear else None
        # One of torch's fused weights, read as (in, out), has its parts along the inputs.
        is_turned = matrix == IN_OUT and fused.is_stock(name) and leaf(name) != "kernel"
        return LayerLayout(matrix, kind, None if is_turned else self.split(name))

    def _projection(self, name: str) -> LayerLayout | None:
        """Reads a weight that has the model's width on one side."""
        labels = enumerate(self._params[name].facts.axes)
        axes = [x or "" for axis, x in labels if axis not in (self._stacked[name] or ())]
        if any(map(EXPERT_AXIS.fullmatch, axes)):
            return self._experts(name, is_expert=True)
        shape = self._model.shapes[name]
        kept = [i for i, x in enumerate(axes) if shape[i] > 3 or not _FUSED_AXIS.fullmatch(x)]
        if leaf(name) == "kernel" and all(axes) and len(kept) > 1:
            if _WIDTH_AXIS.fullmatch(axes[kept[0]]):
                return LayerLayout(Matrix(kept[0], kept[1:]), _NAMED)
            if _WIDTH_AXIS.fullmatch(axes[kept[-1]]):
                return LayerLayout(Matrix(kept[:-1], kept[-1]), _NAMED)
        return self._attention(name) or self._experts(name, self._is_expert(name))

    def _attention(self, name: str) -> LayerLayout | None:
        """Reads a projection that keeps its heads on an axis of their own."""
        shape, word = self._model.shapes[name], names.words(name).layer
        layers = self._layers(holder_of(name)).values()
        out = next((s for w, s in layers if ATTENTION_OUT.fullmatch(w)), None)
        reading = [s for w, s in layers if QKV.fullmatch(w)]
        is_out = ATTENTION_OUT.fullmatch(word)
        is_single = self._stacked[name] is not None
        if not ((is_out or QKV.fullmatch(word)) and out and reading) or len(out) > 3 + is_single:
            return None
        # The width, and then the heads that the output reads: only a stack of cubes looks the same.
        is_dense = any(s[0] == out[-1] and out[-3:-2] in ((), s[-2:-1]) for s in reading)
        axes = list(range(len(shape)))
        if is_dense and leaf(name) in ("kernel", "w") and (is_single or len({*out, *shape}) > 1):
            fitting = axes
        elif len(out) < 4 and leaf(name) != "kernel" and (is_single or "einsum" in word):
            size = out[-1] if "einsum" in word else self._nearest_width(name)
            fitting = [axis for axis in axes if shape[axis] == size]
        else:
            return None
        if not fitting or (len(fitting) > 1 and not self._inputs_first(name)):
            return None
        axes.remove(width := fitting[-1 if is_out else 0])
        if len(axes) == 3 and "kv" in word and shape[axes[0]] == 2 + ("qkv" in word):
            del axes[0]  # A matrix for each of the fused projections.
        matrix = Matrix(axes, width) if is_out else Matrix(width, axes)
        return LayerLayout(matrix, ATTENTION) if len(axes) < max(len(out), 3) else None

    def _experts(self, name: str, is_expert: bool) -> LayerLayout | None:
        """Reads stacked experts, and a gate and an up projection that are stacked like two."""
        shape, word = self._model.shapes[name], names.words(name).layer
        axes = list(range(is_expert, len(shape)))
        pair = [axis for axis in axes if shape[axis] == 2 and _UP.fullmatch(word)]
        if len(axes) == 3 and pair and len(shape) - 1 in map(len, self._downs(name)):
            axes.remove(pair[0])
        if len(axes) != 2 or (inputs_first := self._orientation(name, axes)) is None:
            return None
        split, own_bias = self.split(name), f"{leaf(name).removesuffix('_weight')}_bias"
        if split and self._model.beside(name, own_bias):
            return None  # So does GPT-OSS look, whose gate and up are interleaved.
        matrix = Matrix(*axes) if inputs_first else Matrix(*axes[::-1])
        return LayerLayout(matrix, EXPERTS if is_expert else FUSED, split)

    def _is_expert(self, name: str) -> bool:
        """Says whether the first axis counts experts: names say so, or a router's outputs do."""
        count, holder = self._model.shapes[name][0], holder_of(name)
        if any(count in shape for x in (holder, parent(holder)) for _, shape in self._routers(x)):
            return True
        outer, word, _ = names.words(name)
        # An unseen stack of layers around shared experts, or around one expert, looks the same.
        is_clear = self._stacked[name] is not None or not re.search(r"shared|expert\w*\W?\d", name)
        return is_clear and any(re.search("expert|moe", x) for x in (*outer[-1:], word))

    def _orientation(self, name: str, axes: list[int]) -> bool | None:
        """Says whether the inputs come before the outputs, from which side has the width."""
        is_usual = self._inputs_first(name) and "einsum" not in name
        if is_usual and leaf(name) in ("kernel", "w"):
            return True
        width, own = self._nearest_width(name), tuple(self._model.shapes[name][i] for i in axes)
        beside = (x for x in self._layers(holder_of(name)).values() if len(x[1]) > 2)
        votes = {_vote(names.words(name).layer, own, width)} - {None}
        votes = votes or {_vote(word, shape[-2:], width) for word, shape in beside} - {None}
        if len(votes) == 1:
            return votes.pop()
        is_square = own[0] == own[1] and not self.split(name)
        return self._inputs_first(name) if is_usual or is_square else None

    def _by_bias(self, name: str) -> LayerLayout | None:
        """Reads a bias of several axes: those of the outputs, or in torch those of an ensemble."""
        shape, bias = self._model.shapes[name], self._model.beside(name, "bias", "b") or ()
        cut, axes = len(shape) - len(bias), range(len(shape))
        if len(bias) < 2 or not names.words(name).is_weight:
            return None
        if self._inputs_first(name):  # A stack of layers may have such a bias too.
            is_clear = cut > 0 and shape[cut:] == bias and bias[0] not in (shape[0], bias[1])
            return LayerLayout(Matrix(axes[:cut], axes[cut:]), "dense") if is_clear else None
        if len(shape) > 3 or self._stacked[name] != ():
            return None
        fitting = {(shape[0], shape[2]): Matrix(1, 2), shape[:2]: Matrix(2, 1)}
        matrix = Matrix(1, 2) if bias == (shape[0], 1, shape[2]) else fitting.get(bias)
        return LayerLayout(matrix, "ensemble") if matrix else None

    def _convolution(self, name: str) -> LayerLayout | None:
        """Needs a kernel's bias, or two of: the name, a square window, and proof of no stack."""
        shape, (_, word, is_weight) = self._model.shapes[name], names.words(name)
        facts, axes = self._params[name].facts, [*range(len(shape))]
        bias, first = self._model.beside(name, "bias", "b") or (), self._inputs_first(name)
        is_transposed = re.search("transpose|deconv|upconv", word)
        # Graph layers have that name too, and their three axes are a stack.
        is_named = "conv" in word and not (facts.modules and len(shape) == 3)
        is_square = len(shape) == 4 and len({*(shape[:2] if first else shape[2:])}) == 1
        signs = is_named + is_square + (self._stacked[name] is not None or bool(bias))
        if not is_weight or (signs < 2 and not (first and bias)):
            return None
        if not first:
            fits = is_named and not is_transposed and (bias or shape)[0] == shape[0]
            return LayerLayout(Matrix(axes[1:], 0), CONVOLUTION) if fits else None
        # Haiku and Keras keep the inputs of a transposed convolution last.
        is_turned = is_transposed and (leaf(name) == "w" or facts.path)
        if bias == shape[-1:] or not (bias or is_turned or names.words(name).in_attention):
            return LayerLayout(Matrix(axes[:-1], axes[-1]), CONVOLUTION)
        if (bias == shape[-2:-1] and (is_transposed or shape[-1] > 1)) or (is_turned and not bias):
            return LayerLayout(Matrix((*axes[:-2], axes[-1]), axes[-2]), CONVOLUTION)
        return None

    def _inputs_first(self, name: str) -> bool:
        return usual(self._params[name]) == IN_OUT

    def _layers_in(self, module: str) -> dict[str, tuple[str, Shape]]:
        """Returns the word and shape of the weights that a module or its own layers hold."""
        model, found = self._model, {}
        for child in model.children(module):
            for name in model.children(child) or [child]:
                shape, (_, word, is_weight) = model.shapes.get(name, ()), names.words(name)
                is_vector = names.role_of_word(word) in names.UNDECAYED
                if len(shape) > 1 and (is_weight or name == child) and not is_vector:
                    found[name] = word, shape
        return found

    def _downs(self, name: str) -> list[Shape]:
        others = (x for other, x in self._layers(holder_of(name)).items() if other != name)
        return [shape for word, shape in others if _DOWN.fullmatch(word) or word in ("w2", "w3")]

    def _routers(self, module: str) -> Iterator[tuple[str, Shape]]:
        for name, (word, shape) in self._layers(module).items():
            is_router = word in ("gate", "w_gate") or names.role_of_word(word) == names.ROUTER
            if is_router and len(shape) == 2:
                yield name, shape

    def _nearest_width(self, name: str) -> int | None:
        return next(filter(None, map(self._width, ancestors(name))), None)

    def _width_in(self, module: str) -> int | None:
        """Returns the width of the residual stream, as a module's router or norms show it."""
        model = self._model
        for name, shape in self._routers(module):
            if names.words(name).layer != "w_gate":
                return shape[0 if self._inputs_first(name) else 1]
        gains = collections.Counter(
            model.shapes[name][0]
            for child in model.children(module)
            if not re.search(r"(^|_)(q|k|v|query|key|value|experts?)_", leaf(child))
            for name in model.children(child) or [child]
            if len(model.shapes.get(name, ())) == 1 and names.role(name, model) == names.GAIN
        )
        return max(gains, key=gains.__getitem__, default=None)


def _vote(word: str, shape: Shape, width: int | None) -> bool | None:
    """Says whether the inputs come first, if the name says which side has the model's width."""
    if shape[0] == shape[1] or width not in shape:
        return None
    if _UP.fullmatch(word) or _DOWN.fullmatch(word):
        return (shape[0] == width) == bool(_UP.fullmatch(word))
    return None


def holder_of(name: str) -> str:
    """Returns the module that holds a bare parameter, or the layer of a weight."""
    return parent(parent(name) if names.words(name).is_weight else name)
