"""The dispatch mode that turns a forward pass into a graph."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from muon_core.tracing import Graph, Node, Op
from muon_torch import private
from muon_torch.tracing import ops
from muon_torch.tracing.runner import Operator, Runner, storage, tensors


class Recorder(private.DispatchMode):
    """Gives each tensor a node of `graph`, and leaves the arithmetic to a runner."""

    supports_higher_order_operators = True

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.graph, self._runner = Graph(), runner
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
        if later := self._written(x)[seen:]:
            node = self.graph.add(Op.CONCATENATE, [node, *later], node.shape)
        self._bind(x, node)
        return node

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        args, kwargs = private.map_tensors(self._runner.stand_in, (args, kwargs or {}))
        operator = Operator.of(func, args, kwargs)
        named = private.map_tensors(self.node, operator.named)
        operands = [x for x in private.leaves(named) if isinstance(x, Node)]
        result = self._runner.run(operator)
        results = tensors(result) or operator.written
        shapes = [_shape(x) for x in results]
        if private.is_in_backward():  # Of a model that returns forces, say.
            nodes = [self.graph.add(Op.DETACH, operands, shape) for shape in shapes]
        else:
            call = ops.Call(operator.name, operator.is_custom, named, operands, shapes)
            nodes = ops.translate(self.graph, call)
        for x, node in zip(results, nodes, strict=True):
            is_written = any(x is y for y in operator.written)
            if is_written and storage(x) in self._parameters:
                continue  # A weight that is clipped or initialised in place is still that weight.
            if not (x.is_floating_point() or x.is_complex()) and node.op in _DIFFERENTIABLE:
                node = self.graph.add(Op.DETACH, [node], node.shape)
            if is_written and storage(x) is not None:
                self._writes.setdefault(storage(x), []).append(node)
            self._bind(x, node)
        return result

    def _bind(self, x: Tensor, node: Node) -> None:
        self._nodes[x] = node, len(self._written(x))

    def _written(self, x: Tensor) -> list[Node]:
        return [] if storage(x) is None else self._writes.get(storage(x), [])


# What may give integers, through which no gradient passes.
_DIFFERENTIABLE = (Op.ENTRYWISE, Op.OTHER, Op.UNKNOWN, Op.REDUCE)


def _shape(x: Tensor) -> tuple[int, ...]:
    return (x.size(0),) if x.is_nested and x.layout is torch.strided else tuple(x.shape)
