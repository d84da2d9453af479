"""The dispatch mode that turns a forward pass into a graph."""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from muon_core.tracing import Graph, Node, Op
from muon_torch import private
from muon_torch.tracing import ops
from muon_torch.tracing.runner import Operator, Runner, storage, tensors


class _Region(NamedTuple):
    """Where a view lies in its storage, in bytes: its start, and each length with its stride."""

    start: int
    axes: list[tuple[int, int]]

    @classmethod
    def of(cls, x: Tensor) -> "_Region":
        axes = [(n, step * x.itemsize) for n, step in zip(x.shape, x.stride(), strict=True)]
        return cls(int(x.storage_offset()) * x.itemsize, [(x.itemsize, 1), *axes])

    def may_overlap(self, x: Tensor) -> bool:
        """Rules out the views that lie in other rows or other columns, as a cell's gates do."""
        other = _Region.of(x)
        for period in {1 << 62, *(step for _, step in self.axes if step)}:
            (a, b), (c, d) = sorted(region.span(period) for region in (self, other))
            if b < c and d - period < a:
                return False
        return True

    def span(self, period: int) -> tuple[int, int]:
        """Returns the first byte and the last, in a storage that wraps around."""
        first = self.start % period
        return first, first + sum((n - 1) * (step % period) for n, step in self.axes)


class Recorder(private.DispatchMode):
    """Gives each tensor a node of `graph`, and leaves the arithmetic to a runner.

    A pass that `makes_inputs` has got none as tensors, but converts arrays or lists.
    """

    supports_higher_order_operators = True

    def __init__(self, runner: Runner, makes_inputs: bool) -> None:
        super().__init__()
        self.graph, self._runner, self._makes_inputs = Graph(), runner, makes_inputs
        # Each tensor's node, and how many of the writes to its storage that includes.
        self._nodes: Any = WeakIdKeyDictionary()
        self._writes: Any = weakref.WeakKeyDictionary()
        self._parameters: Any = weakref.WeakSet()  # Their storages.

    def declare(self, found: Iterable[Tensor], op: Op, name: str | None = None) -> None:
        """Makes some tensors inputs or parameters, unless they are known."""
        for x in (x for x in found if x not in self._nodes):
            self._bind(x, self.graph.add(op, (), x.shape, name))
            if op is Op.PARAMETER and storage(x) is not None:
                self._parameters.add(storage(x))

    def made(self, found: Iterable[Tensor]) -> list[Node]:
        """Returns the nodes of those tensors that the pass has computed."""
        return [node for x in found if x in self._nodes and (node := self.node(x)).operands]

    def node(self, x: Tensor) -> Node:
        """Returns what a tensor holds now, which may have been written through another view."""
        self.declare([x], Op.PARAMETER if isinstance(x, nn.Parameter) else Op.CONSTANT)
        node, seen = self._nodes[x]
        if node.shape != _shape(x):
            node = self.graph.add(Op.OTHER, [node], _shape(x))
        if later := [y for region, y in self._written(x)[seen:] if region.may_overlap(x)]:
            node = self.graph.add(Op.CONCATENATE, [node, *later], node.shape)
        self._bind(x, node)
        return node

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a custom autograd function, whose kernel the dispatcher may not see."""
        given = [self.node(self._runner.stand_in(x)) for x in tensors((args, kwargs))]
        first = len(self.graph.nodes)
        result = function(*args, **kwargs)
        results = [(x, self.node(x)) for x in tensors(result)]
        read = {node for _, node in results}
        for node in reversed(self.graph.nodes[first:]):
            read.update(node.operands if node in read else ())
        # An argument may serve only the backward pass. A kernel fills a tensor that was empty.
        is_filled = any(x.op is Op.CONSTANT for x in read.difference(given))
        unseen = [x for x in given if x not in read and math.prod(x.shape) > 1]
        if is_filled and unseen:
            for x, node in results:
                self._bind(x, self.graph.add(Op.UNKNOWN, [*unseen, node], node.shape))
        return result

    def _operand(self, x: Tensor) -> Node:
        """A product with a sparse matrix looks rows up, as one with one-hot rows does."""
        node = self.node(x)
        is_sparse = x.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
        return self.graph.add(Op.ONE_HOT, [node], node.shape) if is_sparse else node

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        args, kwargs = private.map_tensors(self._runner.stand_in, (args, kwargs or {}))
        operator = Operator.of(func, args, kwargs)
        if self._makes_inputs and operator.name == "lift_fresh" and args[0].ndim:
            self.declare(args, Op.INPUT)
        named = private.map_tensors(self._operand, operator.named)
        operands = [x for x in private.leaves(named) if isinstance(x, Node)]
        result = self._runner.run(operator)
        results = tensors(result) or operator.written
        shapes = [_shape(x) for x in results]
        if private.is_in_backward():  # Of a model that returns forces, say.
            nodes = [self.graph.add(Op.DETACH, operands, shape) for shape in shapes]
        else:
            is_pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
            call = ops.Call(
                operator.name, operator.is_custom, is_pointwise, named, operands, shapes
            )
            nodes = ops.translate(self.graph, call)
        for x, node in zip(results, nodes, strict=True):
            is_written = any(x is y for y in operator.written)
            if is_written and storage(x) in self._parameters:
                continue  # A weight that is clipped or initialised in place is still that weight.
            if not (x.is_floating_point() or x.is_complex()) and node.op in _DIFFERENTIABLE:
                node = self.graph.add(Op.DETACH, [node], node.shape)
            if is_written and storage(x) is not None:
                self._writes.setdefault(storage(x), []).append((_Region.of(x), node))
            self._bind(x, node)
        return result

    def _bind(self, x: Tensor, node: Node) -> None:
        self._nodes[x] = node, len(self._written(x))

    def _written(self, x: Tensor) -> list[tuple[_Region, Node]]:
        return [] if storage(x) is None else self._writes.get(storage(x), [])


# What may give integers, through which no gradient passes.
_DIFFERENTIABLE = (Op.ENTRYWISE, Op.OTHER, Op.UNKNOWN, Op.REDUCE)


def _shape(x: Tensor) -> tuple[int, ...]:
    return (x.size(0),) if x.is_nested and x.layout is torch.strided else tuple(x.shape)
