"""Translates JAX's primitives into the operations of the core's graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from muon_core.tracing import Graph, Kernel, Node, Op, paths
from muon_core.tracing.graph import Shape
from muon_jax.tracing import activations

# Each result of these is its operand, as far as routing goes.
_COPIES = frozenset(
    """
    convert_element_type copy device_put name stage optimization_barrier reduce_precision real conj
    reshard sharding_constraint layout_constraint with_memory_space_constraint pvary pbroadcast
    psum psum_invariant unreduced_psum preduced reduced_vary_cast_p vary_unreduced_cast_p ppermute
    reduced_vary_cast vary_unreduced_cast relayout xla_metadata_value
    nonbatchable nondifferentiable nondifferentiable_backward
    """.split()  # noqa: SIM905
)
# The primitives whose operands and result shapes say everything. Any other is `Op.UNKNOWN`.
_NAMES = {
    Op.CONSTANT: """
        iota empty axis_index platform_index rng_bit_generator rng_uniform random_bits random_clone
        random_fold_in random_gamma random_seed random_split random_unwrap random_wrap
        random_poisson threefry2x32
    """,
    Op.RESHAPE: "squeeze",
    Op.CONCATENATE: "concatenate",
    Op.ADD: "add add_any complex",
    Op.MULTIPLY: "mul div neg",
    Op.SIGMOID: "logistic",
    Op.EXP: "exp exp2",
    Op.ONE_HOT: "eq",
    Op.DETACH: "stop_gradient ne lt le gt ge lt_to le_to eq_to is_finite and or not xor",
    Op.ENTRYWISE: """
        sub rem max min clamp abs sign ceil floor round nextafter imag pow integer_pow square sqrt
        rsqrt cbrt expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
        erf erfc erf_inv lgamma digamma polygamma igamma igammac zeta bessel_i0e bessel_i1e pmax
        pmin cumsum cumprod cummax cummin cumlogsumexp shift_left shift_right_logical
        shift_right_arithmetic log2 log2p1 exp2m1 sinpi cospi tanpi asinpi acospi atanpi atan2pi
        one_minus_square polynomial fma fmuladd
    """,
    Op.MIX: "dot_product_attention_fwd_wrapper dot_product_attention_fp8_fwd_wrapper",
    Op.CHOICE: "top_k approx_top_k sort argmax argmin",
    Op.OTHER: "fft reduce reduce_window reduce_window_sum reduce_window_max reduce_window_min",
}
_OPS = {name: op for op, names in _NAMES.items() for name in names.split()}
_RESIZING = ("slice", "split", "pad", "rev", "tile", "all_to_all", "reduce_scatter", "all_gather")
_REDUCING = tuple(f"reduce_{name}" for name in ("max", "min", "prod", "and", "or", "xor"))


def shapes(variables: Iterable[Any]) -> list[Shape]:
    """Returns the shape of each variable of a jaxpr. A token has that of a scalar."""
    return [getattr(var.aval, "shape", ()) for var in variables]


class Primitives:
    """Records the equations that call no other jaxpr."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._contents: dict[Node, Node] = {}  # What each `jax.Ref` holds after a write.
        self._data: set[Node] = set()  # Which of the first `_checked` nodes depend on inputs.
        self._checked = 0

    def translate(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        """Records one equation, and returns its results."""
        name, results = eqn.primitive.name, shapes(eqn.outvars)
        if name in _COPIES and [x.shape for x in operands] == results:
            return operands
        if name in ("new_ref", "get", "freeze", "swap", "addupdate"):
            return self._reference(name, operands, results)
        return [self._result(name, eqn.params, operands, shape) for shape in results]

    def resize(self, x: Node, shape: Shape) -> Node:
        """Records other lengths for the same axes."""
        return x if x.shape == shape else self._graph.add(Op.RESIZE, [x], shape)

    def _result(self, name: str, params: Mapping[str, Any], xs: list[Node], shape: Shape) -> Node:
        graph = self._graph
        match name:
            case "reshape":
                order = params["dimensions"]
                return graph.reshape(graph.transpose(xs[0], order) if order else xs[0], shape)
            case "transpose":
                return graph.transpose(xs[0], params["permutation"])
            case "broadcast_in_dim":
                lengths = dict(zip(params["broadcast_dimensions"], xs[0].shape, strict=True))
                spread = graph.reshape(xs[0], (lengths.get(i, 1) for i in range(len(shape))))
                return graph.broadcast(spread, shape)
            case "stack":
                layers = [self._with_axis(x, params["axis"]) for x in xs]
                return graph.add(Op.CONCATENATE, layers, shape)
            case "unstack":
                return graph.select(xs[0], params["axis"])
            case "all_gather" | "all_gather_invariant" | "all_gather_reduced":
                axis = params["all_gather_dimension"]
                return self.resize(
                    xs[0] if params["tiled"] else self._with_axis(xs[0], axis), shape
                )
            case _ if name in _RESIZING and len(xs[0].shape) == len(shape):
                return self.resize(xs[0], shape)
            case "reduce_sum":
                return graph.reduce(xs[0], params["axes"], Op.SUM)
            case _ if name in _REDUCING:
                return graph.reduce(xs[0], params["axes"])
            case "select_n":
                return self._selected(xs, shape)
            case "dot_general" | "dot_general_ext" | "scaled_dot":
                return graph.product(xs[0], xs[1], *params["dimension_numbers"])
            case "ragged_dot_general":
                return self._ragged_product(xs, params["ragged_dot_dimension_numbers"], shape)
            case "conv_general_dilated":
                outputs, inputs, *_ = params["dimension_numbers"].rhs_spec
                groups = params["feature_group_count"] * params["batch_group_count"]
                axes = Kernel(inputs, outputs, groups, grouped=outputs)
                return graph.convolution(xs[0], xs[1], shape, axes)
            case "dynamic_slice":
                return self._dynamic_slice(xs[0], xs[1:], shape)
            case "gather":
                return graph.gather(xs[0], xs[1:], shape, _kept(params, xs[0].shape, shape))
            case "dynamic_update_slice":
                return self._written(Op.CONCATENATE, xs[0], xs[1], xs[2:])
            case _ if name.startswith("scatter"):
                op = Op.ADD if name == "scatter-add" else Op.CONCATENATE
                return self._written(op, xs[0], xs[2], xs[1:2])
        op = activations.of_primitive(name, xs) or _OPS.get(name, Op.UNKNOWN)
        return graph.add(op, () if op is Op.CONSTANT else xs, shape, name)

    def _selected(self, operands: list[Node], shape: Shape) -> Node:
        """Records a choice among cases. With a constant on one side it is a mask, as in dropout."""
        graph, (which, *cases) = self._graph, operands
        if any(paths.unarranged(x).op is Op.CONSTANT for x in cases):
            return graph.add(Op.MULTIPLY, operands, shape)
        # `vmap` gives each operand of a `cond` the choice between itself and its detached copy.
        are_copies = len({_undetached(x) for x in cases}) == 1
        is_flag = not (paths.unarranged(which).shape or any(map(self._is_data, cases)))
        if are_copies or is_flag:
            return graph.add(Op.CONCATENATE, cases, shape)
        return graph.add(Op.ENTRYWISE, operands, shape)

    def _with_axis(self, x: Node, axis: int) -> Node:
        return self._graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def _ragged_product(self, operands: list[Node], numbers: Any, shape: Shape) -> Node:
        """Records the product of one group of rows with its matrix."""
        graph, (rows, matrices, sizes) = self._graph, operands
        axes = numbers.dot_dimension_numbers
        for group in numbers.rhs_group_dimensions:
            kept = [axis for axis in range(len(matrices.shape)) if axis != group]
            lengths, places = (matrices.shape[i] for i in kept), {x: i for i, x in enumerate(kept)}
            matrices = graph.gather(matrices, [sizes], lengths, places)
            axes = [(left, [places[axis] for axis in right]) for left, right in axes]
        return graph.broadcast(graph.product(rows, matrices, *axes), shape)

    def _dynamic_slice(self, x: Node, starts: Sequence[Node], shape: Shape) -> Node:
        """Records a lookup if the inputs say where to slice, and a slice if a counter does."""
        if not any(map(self._is_data, starts)):
            return self.resize(x, shape)
        kept = {axis: axis for axis, length in enumerate(shape) if length > 1}
        return self._graph.gather(x, starts, shape, kept)

    def _is_data(self, x: Node) -> bool:
        for node in self._graph.nodes[self._checked :]:
            if node.op is Op.INPUT or not self._data.isdisjoint(node.operands):
                self._data.add(node)
        self._checked = len(self._graph.nodes)
        return x in self._data

    def _written(self, op: Op, x: Node, update: Node, indices: Sequence[Node]) -> Node:
        """Records `x` with some of its entries replaced or added to."""
        graph = self._graph
        places = [graph.add(Op.DETACH, [index], index.shape) for index in indices]
        is_pooled = op is Op.ADD and len(indices[0].shape) > 1  # As in `segment_sum`.
        if len(update.shape) == len(x.shape) and not (
            is_pooled or any(map(self._is_data, indices))
        ):
            return graph.add(op, [x, self.resize(update, x.shape)], x.shape)
        return graph.add(op, [x, graph.add(Op.OTHER, [update, *places], x.shape)], x.shape)

    def _reference(self, name: str, operands: list[Node], results: list[Shape]) -> list[Node]:
        """Records a read or a write of a `jax.Ref`."""
        graph, (ref, *others) = self._graph, operands
        if name == "new_ref":
            return [graph.add(Op.RESHAPE, [ref], ref.shape)]
        x = self._contents.get(ref, ref)
        if name in ("swap", "addupdate"):
            self._contents[ref] = self._written(Op.CONCATENATE, x, others[0], others[1:])
        return [x if shape == x.shape else graph.add(Op.UNKNOWN, [x], shape) for shape in results]


def _undetached(x: Node) -> Node:
    return x.operands[0] if x.op is Op.DETACH and x.detail == "stop_gradient" else x


def _kept(params: Mapping[str, Any], old: Shape, new: Shape) -> dict[int, int]:
    """Maps each axis that a gather does not index to its place in the result."""
    axes = params["dimension_numbers"]
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    sliced = [axis for axis in range(len(old)) if axis not in dropped]
    of_indices = [axis for axis in range(len(new)) if axis not in axes.offset_dims]
    mapped = [of_indices[axis] for axis in axes.start_indices_batching_dims]
    pairs = zip((*sliced, *axes.operand_batching_dims), (*axes.offset_dims, *mapped), strict=True)
    return {axis: place for axis, place in pairs if new[place] > 1}
