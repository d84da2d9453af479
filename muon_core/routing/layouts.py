"""Which axes of one layer's weight are inputs and outputs, and which weights are fused.

Shapes here are those of a single layer: `stacks.py` has taken any scanned axes away. Above two
axes, nothing is assumed that the neighbours do not confirm.
"""

import collections
import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from muon_core.matrix import Matrix, sides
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

ATTENTION, FUSED, _NAMED = "attention", "gate and up", "named axes"
WITH_HEADS = ATTENTION, _NAMED  # The layers whose third axis is no window.

EXPERT_AXIS = re.compile(r"exp|(\w+_)?experts?")
_WIDTH_AXIS = re.compile(r"(\w+_)?embed(_\w+)?|(d_)?model|hidden")
_FUSED_AXIS = re.compile(r"num_activations|qkv|gate_up|fused|stack")

# Projections that read from the residual stream, and those that write to it.
QKV = re.compile(
    r"(w_?)?(query|key|value|qkv|kv|[qkvr])(_[ab])?(_proj|_einsum|_w|_weight|_kernel)?"
)
ATTENTION_OUT = re.compile(r"(w_?)?(attention_|attn_)?(out|output|o|vec|post)(_proj|_einsum)?")
_UP = re.compile(
    r"(.*_)?(up|gate|gating|in|input)(_.*)?|wi(_?\d)?|w1[23]?(_.*)?|(c_)?fc1?|mlp1(_weight)?"
)
_DOWN = re.compile(r"(.*_)?(down|out|output)(_.*)?|wo|fc2|c_proj|linear|mlp2(_weight)?")
_GATE_AND_UP = re.compile(r"(.*_)?(gate_?up|gate_and_up)(_.*)?|up_gate_proj")


class LayerLayout(NamedTuple):
    """The axes of a layer's matrices, the kind of layer, and any split of the outputs."""

    matrix: Matrix
    layer: str | None
    split: Matrix | None = None


class Features(NamedTuple):
    """How many features a layer reads and writes. A convolution's window does not count."""

    inputs: int
    outputs: int
    is_dense: bool

    @classmethod
    def of(cls, name: str, shape: Shape, layout: LayerLayout) -> "Features":
        """Counts them in one layer's weight."""
        inputs, outputs = ([shape[axis] for axis in side] for side in sides(layout.matrix))
        if len(shape) > 2 and layout.layer not in WITH_HEADS:
            inputs = inputs[-1:] if leaf(name) in ("kernel", "w") else inputs[:1]
        return cls(math.prod(inputs), math.prod(outputs), len(shape) == 2)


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
        param, shape = self._params[name], self._model.shapes[name]
        if len(shape) < 2:
            return None
        if len(shape) == 2:
            if self._follows_a_norm(name):
                return LayerLayout(IN_OUT, "projection")
            matrix, kind = usual(param), {"kernel": "dense", "weight": "linear"}.get(leaf(name))
            kind = (
                kind
                if param.inputs_first or param.facts.stacked is None or param.facts.path
                else None
            )
            # One of torch's fused weights, read as (in, out), has its parts along the inputs.
            is_turned = matrix == IN_OUT and fused.is_stock(name) and leaf(name) != "kernel"
            return LayerLayout(matrix, kind, None if is_turned else self.split(name))
        readers = self._by_axis_names, self._convolution, self._attention, self._experts
        return next(filter(None, (read(name) for read in (*readers, self._by_bias))), None)

    def split(self, name: str) -> Matrix | None:
        """Halves a layer that holds a gate and an up projection side by side, or its LoRA B.

        Its name says so, or hints at it and it has twice the size of the down projection. Stock
        attention and recurrent layers are divided into their projections and gates.
        """
        if parts := fused.split(name, self._model):
            return parts
        shape = self._model.shapes[name]
        outer, word, _ = names.words(names.without_adapter(name))
        word = outer[-1] if outer and word == "lora_b" else word
        if self._params[name].facts.layer in (CONVOLUTION, TRANSPOSED):
            return None
        if len(shape) > 3 or (len(shape) == 3 and 2 in map(len, self._downs(name))):
            return None  # They have an axis of their own.
        is_up = _UP.fullmatch(word) if len(shape) == 3 else word in ("w12", "w13")
        downs = self._downs(name) if is_up else []
        is_twice = any(math.prod(shape) == 2 * math.prod(down) for down in downs)
        is_fused = is_twice or _GATE_AND_UP.fullmatch(word)
        return Matrix(split=2) if is_fused else None

    def _downs(self, name: str) -> list[Shape]:
        """Lists the shapes of the down projections beside a weight."""
        others = (x for other, x in self._layers(holder_of(name)).items() if other != name)
        return [shape for word, shape in others if _DOWN.fullmatch(word) or word in ("w2", "w3")]

    def _follows_a_norm(self, name: str) -> bool:
        """Finds the bare projection of CLIP and its like, which is used as `norm(x) @ W`."""
        param, (rows, columns) = self._params[name], self._model.shapes[name]
        is_named = re.fullmatch(r"proj|(.*_)?projection(_weight)?", leaf(name))
        is_open = not (param.inputs_first or param.facts.layer) and rows != columns
        return bool(is_named) and is_open and self._width(parent(name)) == rows

    def _inputs_first(self, name: str) -> bool:
        return self._params[name].inputs_first and leaf(name) != "weight"

    def _by_axis_names(self, name: str) -> LayerLayout | None:
        """Reads Flax's logical axis names: one side of a projection is the model's width."""
        labels = enumerate(self._params[name].facts.axes)
        axes = [label for axis, label in labels if axis not in (self._stacked[name] or ())]
        shape = self._model.shapes[name]
        if len(axes) != len(shape) or not any(_WIDTH_AXIS.fullmatch(x or "") for x in axes):
            return None
        experts = [i for i, x in enumerate(axes) if EXPERT_AXIS.fullmatch(x or "")]
        joined = [i for i, x in enumerate(axes) if _FUSED_AXIS.fullmatch(x or "") and shape[i] < 4]
        first, *rest = sides = [i for i in range(len(shape)) if i not in experts + joined] or [0]
        if not rest or not all(axes[i] for i in sides):
            return None
        if experts:
            return self._experts(name, declared=True)
        if _WIDTH_AXIS.fullmatch(axes[first] or "") and leaf(name) == "kernel":
            return LayerLayout(Matrix(first, tuple(rest)), _NAMED)
        if _WIDTH_AXIS.fullmatch(axes[rest[-1]] or "") and leaf(name) == "kernel":
            return LayerLayout(Matrix(tuple(sides[:-1]), rest[-1]), _NAMED)
        return None

    def _convolution(self, name: str) -> LayerLayout | None:
        shape, (_, word, is_weight) = self._model.shapes[name], names.words(name)
        bias = self._model.beside(name, "bias", "b")
        window = shape[:-2] if self._inputs_first(name) else shape[2:]
        is_single = bias or self._stacked[name] is not None or len(window) == 2 > len({*window})
        if not (is_weight and "conv" in word.lower() and is_single):
            return None
        last, is_transposed = len(shape) - 1, re.search("transpose|deconv|upconv", word)
        if not self._inputs_first(name):
            fits = not is_transposed and (bias or shape)[0] == shape[0]
            return LayerLayout(Matrix(tuple(range(1, last + 1)), 0), CONVOLUTION) if fits else None
        if bias in (None, shape[-1:]) and not (is_transposed and shape[-2] == shape[-1]):
            return LayerLayout(Matrix(tuple(range(last)), last), CONVOLUTION)
        if is_transposed and bias == shape[-2:-1]:  # As Haiku and Keras store it.
            return LayerLayout(Matrix((*range(last - 1), last), last - 1), CONVOLUTION)
        return None

    def _attention(self, name: str) -> LayerLayout | None:
        """Reads a projection that keeps its heads on an axis of their own."""
        shape, word = self._model.shapes[name], names.words(name).layer
        layers = self._layers(holder_of(name))
        out = next((s for w, s in layers.values() if ATTENTION_OUT.fullmatch(w)), None)
        reading = [s for w, s in layers.values() if QKV.fullmatch(w)]
        is_out = ATTENTION_OUT.fullmatch(word)
        if not (is_out or QKV.fullmatch(word)) or not (out and reading) or len(out) > 3:
            return None
        axes, is_single = list(range(len(shape))), self._stacked[name] is not None
        if leaf(name) == "kernel":  # Flax's DenseGeneral and Keras's EinsumDense: inputs first.
            has_heads = len(out) == 2 or any(len(s) > 2 and s[-2] == out[0] for s in reading)
            is_clear = is_single or len({*out, *shape}) > 1
            if not (has_heads and is_clear and any(s[0] == out[-1] for s in reading)):
                return None
            width = axes[-1] if is_out else 0
        elif word.endswith("einsum"):  # Gemma: (heads, width, dim), and (heads, dim, width).
            width = axes[-1] if is_out else axes[-2]
            if shape[width] != out[-1]:
                return None
        else:
            fitting = [axis for axis in axes if shape[axis] == self._nearest_width(name)]
            if len(fitting) != 1 or not is_single:
                return None
            (width,) = fitting
        axes.remove(width)
        if len(axes) == 3 and shape[axes[0]] == (3 if "qkv" in word else 2 * ("kv" in word)):
            del axes[0]  # A matrix for each of the fused projections.
        if len(axes) != 2:
            return None
        heads = tuple(axes)
        return LayerLayout(Matrix(heads, width) if is_out else Matrix(width, heads), ATTENTION)

    def _experts(self, name: str, declared: bool = False) -> LayerLayout | None:
        """Reads stacked experts, and a gate and an up projection that are stacked like two."""
        shape, word = self._model.shapes[name], names.words(name).layer
        is_expert = declared or self._is_expert(name)
        downs = self._downs(name)
        axes = list(range(is_expert, len(shape)))
        is_stacked_pair = len(axes) == 3 and any(len(s) == len(shape) - 1 for s in downs)
        if is_stacked_pair and _UP.fullmatch(word):
            axes.remove(next((axis for axis in axes if shape[axis] == 2), axes[0]))
            if math.prod(shape[is_expert:]) != 2 * math.prod(shape[axis] for axis in axes):
                return None
        elif not is_expert:
            return None
        if len(axes) != 2 or (inputs_first := self._orientation(name, axes)) is None:
            return None
        matrix = Matrix(*axes) if inputs_first else Matrix(*axes[::-1])

        if not self.split(name):
            return LayerLayout(matrix, EXPERTS if is_expert else FUSED)
        if self._model.beside(name, f"{leaf(name).removesuffix('_weight')}_bias"):
            return None  # So does GPT-OSS look, whose gate and up are interleaved.
        return LayerLayout(matrix, EXPERTS, Matrix(split=2))

    def _is_expert(self, name: str) -> bool:
        """Says whether the first axis counts experts: names say so, or a router's outputs do."""
        count, holder = self._model.shapes[name][0], holder_of(name)
        for module in holder, parent(holder):
            for word, shape in self._layers(module).values():
                is_router = word in ("gate", "w_gate") or names.role_of_word(word) == names.ROUTER
                if is_router and len(shape) == 2 and count in shape:
                    return True
        outer, word, _ = names.words(name)
        # An unseen stack of layers around shared experts, or around one expert, looks the same.
        is_clear = self._stacked[name] is not None or not re.search(r"shared|expert\w*\W?\d", name)
        return is_clear and any(re.search("expert|moe", x) for x in (*outer[-1:], word))

    def _orientation(self, name: str, axes: list[int]) -> bool | None:
        """Says whether the inputs come before the outputs, from which side has the width."""
        is_haikus = leaf(name) == "w" and self._inputs_first(name) and "einsum" not in name
        if leaf(name) == "kernel" or is_haikus:
            return True
        width = self._nearest_width(name)

        def vote(word: str, sides: Shape) -> bool | None:
            if sides[0] == sides[1] or width not in sides:
                return None
            if _UP.fullmatch(word) or _DOWN.fullmatch(word):
                return (sides[0] == width) == bool(_UP.fullmatch(word))
            return None

        shape = self._model.shapes[name]
        own = vote(names.words(name).layer, tuple(shape[axis] for axis in axes))
        layers = self._layers(holder_of(name)).values()
        votes = {vote(word, s[-2:]) for word, s in layers if len(s) > 2} - {None}
        if own is not None or len(votes) == 1:
            return votes.pop() if own is None else own
        if self._inputs_first(name) and "einsum" not in name:
            return True
        is_square = shape[axes[0]] == shape[axes[1]] and not self.split(name)
        return self._inputs_first(name) if is_square else None

    def _by_bias(self, name: str) -> LayerLayout | None:
        """Takes the last axes of a kernel for outputs if its bias has just those."""
        shape, bias = self._model.shapes[name], self._model.beside(name, "bias", "b")
        if leaf(name) == "kernel" and bias == shape[-2:-1] and shape[-1] not in (1, shape[-2]):
            last = len(shape) - 1  # Only a transposed convolution has its inputs last.
            return LayerLayout(Matrix((*range(last - 1), last), last - 1), CONVOLUTION)
        if not (bias and leaf(name) in ("kernel", "w") and shape[-len(bias) :] == bias):
            return None
        if len(bias) >= len(shape) or (len(bias) > 1 and bias[0] in (shape[0], bias[1])):
            return None  # A stack of layers has such a bias too.
        cut = len(shape) - len(bias)
        matrix = Matrix(tuple(range(cut)), tuple(range(cut, len(shape))))
        return LayerLayout(matrix, CONVOLUTION if len(bias) == 1 else "dense")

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

    def _nearest_width(self, name: str) -> int | None:
        return next(filter(None, map(self._width, ancestors(name))), None)

    def _width_in(self, module: str) -> int | None:
        """Returns the width of the residual stream, as a module's router or norms show it."""
        model = self._model
        for name, (word, shape) in self._layers(module).items():
            if len(shape) == 2 and (word == "gate" or names.role_of_word(word) == names.ROUTER):
                return shape[0 if self._inputs_first(name) else 1]
        gains = collections.Counter(
            model.shapes[name][0]
            for child in model.children(module)
            if not re.search(r"(^|_)(q|k|v|query|key|value|experts?)_", leaf(child))
            for name in model.children(child) or [child]
            if len(model.shapes.get(name, ())) == 1 and names.role(name, model) == names.GAIN
        )
        return max(gains, key=gains.__getitem__, default=None)


def holder_of(name: str) -> str:
    """Returns the module that holds a bare parameter, or the layer of a weight."""
    return parent(parent(name) if names.words(name).is_weight else name)
