"""Which layers lie before and after each value of a graph."""

import collections
import functools
import operator
from collections.abc import Collection, Iterable, Iterator

from muon_core.tracing import paths
from muon_core.tracing.graph import Graph, Node, Op
from muon_core.tracing.weights import Layer, Weights


class Flow:
    """Goes through a graph once in each direction. Sets of layers are the bits of an integer.

    Attributes:
        before: The layers that each value comes from.
        readers: The next layers that its gradient comes from.
        roots: The last value that it is a function of alone.
        feeds_choice: The values that reach a top-k before any layer.
        reading: The layers that read each number of channels.
        scorers: Those that give one score to a softmax.
    """

    def __init__(self, graph: Graph, weights: Weights, outputs: Collection[Node]) -> None:
        self._weights, self._outputs = weights, set(outputs)
        layers = {node: x for node, x in weights.layers.items() if not _is_expectation(x)}
        self._bits = {node: 1 << i for i, node in enumerate(layers)}
        self.reading: dict[int, int] = collections.defaultdict(int)
        for node, layer in layers.items():
            self.reading[layer.fan_in] |= self.bit(node)

        self.before: dict[Node, int] = {}
        self.roots: dict[Node, Node] = {}
        for node in graph.nodes:
            self.before[node] = _union(self.before[x] for x in node.operands) | self.bit(node)
            roots = {self.roots[x] for x in self.activations(node)}
            is_new = node in weights.layers or node in weights.lookups
            self.roots[node] = roots.pop() if len(roots) == 1 and not is_new else node

        self.readers: dict[Node, int] = {}
        self.feeds_choice: set[Node] = set()
        for node in reversed(graph.nodes):
            users = [user for user in node.users if paths.has_gradient(node, user)]
            self.readers[node] = _union(self.bit(x) or self.readers[x] for x in users)
            plain = [user for user in node.users if user not in weights.layers]
            if any(self.is_choice(x) or x in self.feeds_choice for x in plain):
                self.feeds_choice.add(node)
        self.scorers = _union(self.bit(node) for node, x in layers.items() if _scores(node, x))

    def bit(self, node: Node) -> int:
        """Returns the set that holds only this layer, or the empty one for any other value."""
        return self._bits.get(node, 0)

    def passes(self, node: Node, user: Node) -> bool:
        """Says whether a gradient flows from a user that is no layer back to its operand."""
        return paths.has_gradient(node, user) and not self.bit(user)

    def activations(self, node: Node) -> list[Node]:
        """Returns those operands that are neither weights nor constants."""
        return [x for x in node.operands if x in self._weights.active]

    def terms(self, node: Node, layer: Node) -> Iterator[Node]:
        """Yields the root of a value, and of each term of it that `layer` does not come from."""
        seen, todo = set(), [node]
        while todo:
            if (root := self.roots[todo.pop()]) not in seen:
                seen.add(root)
                yield root
                if root.op is Op.ADD and not self.readers[root] & self.before[layer]:
                    todo += self.activations(root)

    def is_choice(self, node: Node) -> bool:
        """Says whether a value is a choice, and not the unused indices of a maximum."""
        return node.op is Op.CHOICE and (bool(node.users) or node in self._outputs)

    def is_looked_up(self, node: Node) -> bool:
        """Says whether a value was taken from tables, and has passed through no layer."""
        root = self.roots[node]
        parts = self.activations(root) if root.op is Op.CONCATENATE else [root]
        return any(self.roots[x] in self._weights.lookups for x in parts) and not self.before[node]


def _is_expectation(layer: Layer) -> bool:
    """Says whether a layer averages the centres of bins, with a softmax for its weights."""
    return layer.fan_out == 1 and paths.unarranged(layer.reads).op is Op.EXP


def _scores(node: Node, layer: Layer) -> bool:
    through = paths.LINEAR | {Op.GATHER, Op.RECTIFY, Op.ENTRYWISE}
    return layer.fan_out == 1 and any(x.op is Op.EXP for x in paths.reached(node, through))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
