"""What the type of a layer, and the sizes that it tells, say of one of its parameters."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from muon_core.matrix import Matrix
from muon_core.routing import IN_OUT, OUT_IN, Facts, layouts, names
from muon_core.routing.module_tree import Shape, leaf
from muon_torch.describe.layers import class_of

_WEIGHTS = "weight", "weight_orig", "weight_v"
_DENSE = nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
# The attributes in which layers keep their sizes, with "in" or "out" for the braces.
_SIZES = """{}_features {}_channels {}put_size {}put_dim {}_dim {}_size {}_feats _{}_feats dim_{}
    d_{} n_{}"""


def read(name: str, shape: Shape, modules: Sequence[nn.Module]) -> Facts:
    """Reads a parameter, given the module that holds each step of its name."""
    plain = names.unparametrized(name)
    layer = modules[-1 if plain == name else -3]  # A parametrization holds its layer's weight.
    kind, is_weight = class_of(layer), leaf(plain) in _WEIGHTS
    if re.search(r"Norm(\dd|32)?$", kind.__name__):
        return Facts(names.BIAS if leaf(plain) == "bias" else names.GAIN)
    if len(shape) < 2:
        return Facts()
    if is_weight and issubclass(kind, nn.Embedding | nn.EmbeddingBag):
        return Facts(names.EMBEDDING, IN_OUT)
    if len(shape) == 2 and issubclass(kind, _DENSE) and (is_weight or "weight" in leaf(plain)):
        groups = getattr(layer, "n_groups", None)
        split = Matrix(split=groups) if type(groups) is int else None
        return Facts(None, OUT_IN, split, kind.__name__)
    if is_weight and len(shape) == 2 and any(x.__name__ == "Conv1D" for x in kind.__mro__):
        return Facts(layout=IN_OUT, layer="Conv1D")  # GPT-2's linear layer.
    if is_weight and issubclass(kind, nn.Bilinear):
        return Facts(layout=Matrix((1, 2), 0), layer=kind.__name__)
    if is_weight and len(shape) > 2 and (found := _convolution(layer, shape)):
        return found
    if found := _by_sizes(layer, shape):
        return found
    if is_weight and len(shape) == 2 and kind.__name__.endswith("Linear"):
        return Facts(layer=kind.__name__)
    return Facts(names.TABLE if re.search("(Embedding|PositionBias)$", kind.__name__) else None)


def _convolution(layer: Any, shape: Shape) -> Facts | None:
    """Reads torch's convolutions, and any layer whose weight starts with its channels."""
    groups, window = getattr(layer, "groups", None), range(2, len(shape))
    groups = groups if type(groups) is int else 1
    if issubclass(class_of(layer), _TRANSPOSED):
        # The first axis holds the groups, so it stands for the outputs if there are several.
        matrix = Matrix((0, *window), 1) if groups in (1, shape[0]) else Matrix((1, *window), 0)
        return layouts.convolution(matrix, groups, shape[0], transposed=True)
    channels = shape[1] * groups
    has_window = hasattr(layer, "kernel_size") or shape[-2:] not in _sizes(layer, both=True)
    # Only a window is that small and square, but a transposed one has its inputs first.
    kind, is_square = class_of(layer), len(shape) == 4 and shape[2] == shape[3] < 8
    is_plain = is_square and not re.search("(?i)transpos|deconv|up", kind.__name__)
    if (
        issubclass(kind, _CONVOLUTIONS)
        or is_plain
        or (has_window and (shape[0], channels) in _sizes(layer) and hasattr(layer, "in_channels"))
    ):
        return layouts.convolution(Matrix((1, *window), 0), groups, channels)
    return None


def _by_sizes(layer: nn.Module, shape: Shape) -> Facts | None:
    """Reads any layer that tells its sizes. Axes before those of the matrix are a batch."""
    kind, last = class_of(layer).__name__, len(shape) - 1
    if shape[-2:] not in _sizes(layer, both=True):
        return None
    if shape[-2] != shape[-1]:
        inputs_first = shape[-2:] not in _sizes(layer)
    elif last == 1:
        return Facts(layer=kind)  # Its sizes do not show its axes.
    else:
        inputs_first = hasattr(layer, "in_channels")  # As graph layers have them.
    return Facts(
        layout=Matrix(last - 1, last) if inputs_first else Matrix(last, last - 1), layer=kind
    )


def _sizes(layer: nn.Module, both: bool = False) -> list[Shape]:
    """Lists the (outputs, inputs) that a layer tells, or those in `both` orders."""
    told: list[Any] = [
        tuple(getattr(layer, name.format(side), None) for side in ("out", "in"))
        for name in _SIZES.split()
    ]
    told = [pair for pair in told if all(type(size) is int for size in pair)]
    return told + [pair[::-1] for pair in told if both]
