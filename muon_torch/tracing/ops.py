"""Translates aten's operators into those of `muon_core.tracing`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from muon_core.tracing import Graph, Kernel, Node, Op
from muon_core.tracing.graph import Shape
from muon_torch.tracing.kinds import kind


class Call(NamedTuple):
    """A call of an operator, with nodes in place of its tensors.

    Attributes:
        name: The operator's name, without the marks of a variant that writes in place or copies.
        is_custom: Whether it belongs to another library than aten.
        is_pointwise: Whether torch says that it works entry by entry.
        args: Its arguments by name and in order, with the defaults.
        operands: All nodes among them.
        shapes: The shape of each tensor that it returns.
    """

    name: str
    is_custom: bool
    is_pointwise: bool
    args: dict[str, Any]
    operands: list[Node]
    shapes: list[Shape]

    @property
    def x(self) -> Node:
        """The first tensor."""
        return self.operands[0]

    def axis(self, name: str = "dim") -> int:
        """Returns an argument that is an axis of the first tensor, counted from 0."""
        return self.args[name] % max(1, len(self.x.shape))


Translation = Callable[[Graph, Call], Node | Sequence[Node]]
_TRANSLATIONS: dict[str, Translation] = {}


def translate(graph: Graph, call: Call) -> list[Node]:
    """Records a call, and returns a node for each of its results."""
    found: Node | Sequence[Node] = []
    if call.operands and not call.is_custom and call.name in _TRANSLATIONS:
        found = _TRANSLATIONS[call.name](graph, call)
    nodes = [found] if isinstance(found, Node) else [*found]
    if not nodes:
        return [_plain(graph, call, shape) for shape in call.shapes]
    # Any further results are what the backward pass needs.
    nodes += [graph.add(Op.CONSTANT, (), shape) for shape in call.shapes[len(nodes) :]]
    return [graph.reshape(x, shape) for x, shape in zip(nodes, call.shapes, strict=True)]


def translates(names: str) -> Callable[[Translation], Translation]:
    """Registers the translation of some operators. If it returns nothing, they are plain ones."""

    def register(function: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _plain(graph: Graph, call: Call, shape: Shape) -> Node:
    """Records a listed operator. Any other is unknown, so the weights that it takes get no rule."""
    op = None if call.is_custom and "attention" not in call.name else kind(call.name)
    if op is Op.CONSTANT or not call.operands:
        return graph.add(Op.CONSTANT, (), shape)
    if op is Op.RESHAPE and math.prod(shape) == math.prod(call.x.shape):
        return graph.reshape(call.x, shape)
    if op is None and call.is_pointwise:
        op = Op.ENTRYWISE
    elif op in (None, Op.RESHAPE):
        op = Op.UNKNOWN
    elif op is Op.ENTRYWISE and not all(_broadcasts(x.shape, shape) for x in call.operands):
        op = Op.OTHER
    return graph.add(op, call.operands, shape)


def _broadcasts(old: Shape, new: Shape) -> bool:
    pairs = zip(old[::-1], new[::-1], strict=False)
    return len(old) <= len(new) and all(a in (1, b) for a, b in pairs)


@translates("t transpose permute")
def _transpose(graph: Graph, call: Call) -> Node:
    rank = len(call.x.shape)
    order = [axis % rank for axis in call.args.get("dims", range(rank))]
    if call.name != "permute" and rank > 1:
        a, b = (0, 1) if call.name == "t" else (call.axis("dim0"), call.axis("dim1"))
        order[a], order[b] = b, a
    return graph.transpose(call.x, order)


@translates("expand repeat")
def _broadcast(graph: Graph, call: Call) -> Node:
    return graph.broadcast(call.x, call.shapes[0])


@translates("copy")
def _copy(graph: Graph, call: Call) -> Node:
    return graph.broadcast(call.operands[-1], call.shapes[0])


@translates("select unbind view_as_complex")
def _select(graph: Graph, call: Call) -> list[Node]:
    axis = call.axis() if "dim" in call.args else len(call.x.shape) - 1
    return [graph.select(call.x, axis) for _ in call.shapes]


@translates("stack")
def _stack(graph: Graph, call: Call) -> Node:
    axis, shape = call.args["dim"] % len(call.shapes[0]), call.x.shape
    parts = [graph.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in call.operands]
    return graph.add(Op.CONCATENATE, parts, call.shapes[0])


@translates("embedding _embedding_bag _embedding_bag_forward_only")
def _embedding(graph: Graph, call: Call) -> Node:
    return graph.gather(call.x, call.operands[1:], call.shapes[0], {1: len(call.shapes[0]) - 1})


@translates("index_select gather")
def _index_select(graph: Graph, call: Call) -> Node:
    kept = {axis: axis for axis in range(len(call.x.shape)) if axis != call.axis()}
    return graph.gather(call.x, call.operands[1:], call.shapes[0], kept)


@translates("index _unsafe_index")
def _index(graph: Graph, call: Call) -> Node:
    """The indices' axes take the place of those they index if these adjoin, or else come first."""
    shape, rank = call.shapes[0], len(call.x.shape)
    indexed = [axis for axis, x in enumerate(call.args["indices"]) if x is not None]
    rest = [axis for axis in range(rank) if axis not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    added = len(shape) - len(rest)
    kept = {axis: i + added * (i >= first) for i, axis in enumerate(rest)}
    return graph.gather(call.x, call.operands[1:], shape, kept if added > 0 else {})


@translates(
    """scatter scatter_add scatter_reduce index_put _index_put_impl _unsafe_index_put index_add
    index_copy index_fill index_reduce masked_scatter put select_scatter diagonal_scatter"""
)
def _scatter(graph: Graph, call: Call) -> Node:
    """The first tensor keeps its axes, and what is written into it does not."""
    shape = call.shapes[0]
    if call.args.get("value", 0) == 1 and call.x.op is Op.CONSTANT:
        return graph.add(Op.ONE_HOT, call.operands, shape)
    adds = "add" in call.name or call.args.get("accumulate")
    written = graph.add(Op.OTHER, call.operands[1:], shape)
    return graph.add(Op.ADD if adds else Op.ENTRYWISE, [call.x, written], shape)


@translates("addcmul")
def _multiply_add(graph: Graph, call: Call) -> Node:
    product = graph.add(Op.MULTIPLY, call.operands[1:], call.shapes[0])
    return graph.add(Op.ADD, [call.x, product], call.shapes[0])


@translates("sort")
def _sort(graph: Graph, call: Call) -> Sequence[Node]:
    """Only its indices choose. Sparsemax sorts to find a threshold."""
    return [graph.add(op, [call.x], call.x.shape) for op in (Op.OTHER, Op.CHOICE)]


@translates("view_as_real")
def _real_pairs(graph: Graph, call: Call) -> Node:
    return graph.broadcast(graph.reshape(call.x, (*call.x.shape, 1)), call.shapes[0])


@translates("hardtanh clamp clamp_min")
def _clamp(graph: Graph, call: Call) -> Sequence[Node]:
    is_relu6 = call.args.get("min_val") == 0 and call.args["max_val"] == 6
    return [graph.add(Op.RECTIFY, [call.x], call.shapes[0])] if is_relu6 else []


@translates(
    """sum mean nansum amax amin aminmax max min median var std var_mean std_mean norm
    linalg_vector_norm logsumexp prod any all"""
)
def _reduce(graph: Graph, call: Call) -> Sequence[Node]:
    if len(call.operands) > 1 or not call.x.shape:
        return [graph.add(Op.ENTRYWISE, call.operands, shape) for shape in call.shapes]
    given, rank = call.args.get("dim"), len(call.x.shape)
    axes = [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))]
    found = graph.reduce(call.x, axes, Op.SUM if call.name in ("sum", "mean") else Op.REDUCE)
    if call.name in ("max", "min") and len(call.shapes) == 2:
        return found, graph.add(Op.CHOICE, [call.x], call.shapes[1])
    return [found] * len(call.shapes)


@translates("_weight_norm_interface")
def _weight_norm(graph: Graph, call: Call) -> Node:
    return graph.add(Op.MULTIPLY, call.operands, call.shapes[0])


@translates(
    """native_layer_norm native_group_norm _fused_rms_norm native_batch_norm cudnn_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_no_update miopen_batch_norm"""
)
def _norm(graph: Graph, call: Call) -> Node:
    shape = call.shapes[0]
    found = graph.add(Op.ENTRYWISE, [call.x], shape)
    for op, name in (Op.MULTIPLY, "weight"), (Op.ADD, "bias"):
        if (x := call.args.get(name)) is not None:
            trailing = () if "normalized_shape" in call.args else (1,) * (len(shape) - 2)
            found = graph.add(op, [found, graph.reshape(x, x.shape + trailing)], shape)
    return found


@translates(
    """mm bmm mv dot vdot addmm addmv baddbmm addbmm _addmm_activation _int_mm _scaled_mm _sparse_mm
    _sparse_addmm _sparse_mm_reduce_impl"""
)
def _product(graph: Graph, call: Call) -> Node:
    adds = "add" in call.name
    a, b = call.operands[adds : adds + 2]
    batch = [0] * (len(a.shape) == 3)
    found = graph.product(a, b, ([len(a.shape) - 1], [len(batch)]), (batch, batch))
    if call.name == "addbmm":
        found = graph.reduce(found, [0], Op.SUM)
    return graph.add(Op.ADD, [found, call.x], found.shape) if adds else found


@translates("_grouped_mm _scaled_grouped_mm grouped_mm_fallback")
def _grouped_product(graph: Graph, call: Call) -> Node:
    """Each part of an operand with two axes meets one matrix of a stack."""
    a, b = call.operands[:2]
    if len(a.shape) == len(b.shape) == 3:
        return graph.product(a, b, ([2], [1]), ([0], [0]))
    a, b = (graph.select(x, 0) if len(x.shape) == 3 else x for x in (a, b))
    return graph.broadcast(graph.product(a, b, ([1], [0])), call.shapes[0])


@translates("_trilinear")
def _bilinear(graph: Graph, call: Call) -> Node:
    """`nn.Bilinear` multiplies the outer product of its two inputs by its weight."""
    a, weight, b = call.operands
    if len(weight.shape) != 3 or len(a.shape) != 2:
        return graph.add(Op.UNKNOWN, call.operands, call.shapes[0])
    outer = graph.product(a, b, ([], []), ([0], [0]))
    return graph.product(outer, weight, ([1, 2], [1, 2]))


@translates("convolution _convolution")
def _convolution(graph: Graph, call: Call) -> Node:
    x, kernel, *bias = call.operands
    inputs, outputs = (0, 1) if call.args["transposed"] else (1, 0)
    axes, shape = Kernel(inputs, outputs, call.args["groups"], 0), call.shapes[0]
    found = graph.convolution(x, kernel, shape, axes)
    bias = [graph.reshape(b, b.shape + (1,) * (len(shape) - 2)) for b in bias]
    return graph.add(Op.ADD, [found, *bias], shape)


@translates("conv_tbc")
def _time_first_convolution(graph: Graph, call: Call) -> Node:
    x, kernel, bias = call.operands
    found = graph.convolution(x, kernel, call.shapes[0], Kernel(1, 2, 1, 2))
    return graph.add(Op.ADD, [found, bias], found.shape)
