"""Finds the heads and the routers among the layers, from where their results go."""

import functools
import math
import operator
from collections.abc import Collection, Iterator

from muon_core.tracing import operands, paths
from muon_core.tracing.graph import Graph, Node, Op
from muon_core.tracing.weights import Weights

HEAD, ROUTER, EMBEDDING, UNSEEN = "head", "router", "adapter on an embedding", "unseen"
_JOINS = (Op.ADD, Op.MULTIPLY, Op.OTHER)


class Places:
    """Says of each layer whether it is hidden. Sets of layers are the bits of an integer."""

    def __init__(self, graph: Graph, weights: Weights, outputs: Collection[Node]) -> None:
        self._weights, self._layers, self._outputs = weights, weights.layers, set(outputs)
        self._bits = {node: 1 << i for i, node in enumerate(self._layers)}
        self._before: dict[Node, int] = {}  # The layers that a value comes from.
        self._roots: dict[Node, Node] = {}  # The last value that it is a function of alone.
        for node in graph.nodes:
            self._before[node] = _union(map(self._before.get, node.operands)) | self._bit(node)
            roots = {self._roots[x] for x in self._activations(node)}
            self._roots[node] = roots.pop() if len(roots) == 1 and not self._is_new(node) else node
        self._readers: dict[Node, int] = {}  # The next layers that its gradient comes from.
        self._feeds_choice: set[Node] = set()
        for node in reversed(graph.nodes):
            users = [user for user in node.users if paths.has_gradient(node, user)]
            self._readers[node] = _union(self._bit(x) or self._readers[x] for x in users)
            plain = [user for user in node.users if user not in self._layers]
            if any(self._is_choice(x) or x in self._feeds_choice for x in plain):
                self._feeds_choice.add(node)
        self._hidden_sizes = {x[1:3] for node, x in self._layers.items() if self._readers[node]}

    def roles(self) -> dict[Node, str]:
        """Returns the role of each layer that is not hidden."""
        found = {node: role for node in self._layers if (role := self._role(node))}
        return found | dict(self._adapters(found))

    def _role(self, node: Node) -> str | None:
        if node in self._feeds_choice and self._is_router(node):
            return ROUTER
        if self._readers[node]:
            return None
        if any(self._hides(node, *step) for step in paths.steps(node, paths.has_gradient)):
            return None
        after = {user for _, user in paths.steps(node, lambda _, user: user not in self._layers)}
        if node in self._feeds_choice or self._outputs & {node, *(after - self._layers.keys())}:
            return HEAD
        # Later layers may read it without a gradient. Or its result was dropped, or went unseen.
        return None if after & self._layers.keys() else UNSEEN

    def _is_router(self, layer: Node) -> bool:
        """Says whether a choice is made among the layer's own outputs."""
        width = self._layers[layer].fan_out

        def passes(node: Node, user: Node) -> bool:
            if user.op in (Op.SUM, Op.REDUCE):
                return width in user.shape and user not in self._layers
            is_mixed = user.op in (*paths.PRODUCTS, Op.MIX, Op.RECTIFY, Op.UNKNOWN)
            return not (is_mixed or self._joins_stream(layer, node, user))

        return any(self._is_choice(user) for _, user in paths.steps(layer, passes))

    def _hides(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether a step after the last layer shows that it is still part of a backbone."""
        if user.op is Op.MIX or self._joins_stream(layer, node, user) or self._is_gate(user):
            return True
        data, learned = self._weights.data, self._weights.learned
        others = [x for x in user.operands if x in learned and x is not node]
        if node not in data and not data.isdisjoint(others):
            return True  # It computes a filter or a bias from constants.
        if user.op in paths.PRODUCTS:
            return not data.issuperset(others) or _is_in_attention(user)
        # A narrow head may be rectified or scaled too.
        _, fan_in, fan_out, _ = self._layers[layer]
        gains = filter(self._weights.is_weight, user.operands if user.op is Op.MULTIPLY else ())
        if user.op is Op.RECTIFY or any(math.prod(x.shape) >= fan_out for x in gains):
            return fan_out >= fan_in or any(fan_out in sizes for sizes in self._hidden_sizes)
        return False

    def _joins_stream(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether a result is added to, or gates, the hidden state that it was made from."""
        for other in self._activations(user) if user.op in _JOINS else ():
            root = self._roots[other]
            if other is not node and root in self._weights.learned:
                readers = self._readers[root] & self._before[layer]
                if readers & self._reading(self._layers[layer].fan_out):
                    return True
        return False

    def _is_gate(self, node: Node) -> bool:
        """Says whether a sigmoid gates another hidden value, as in a recurrent cell."""
        pair = [x for x in self._activations(node) if x in self._weights.learned]
        if node.op is not Op.MULTIPLY or len(pair) != 2 or pair[0].shape != pair[1].shape:
            return False
        gates = [x for x in map(paths.unarranged, pair) if x.op is Op.SIGMOID]
        return len(gates) == 1 and gates[0].operands[0] not in pair

    def _adapters(self, roles: dict[Node, str]) -> Iterator[tuple[Node, str]]:
        """Yields the low-rank detours around a head, a router or a table, with its role."""
        beside = {
            (self._roots[self._layers[x].reads], self._layers[x].fan_out): role
            for x, role in roles.items()
        }
        for node, layer in self._layers.items():
            first = self._roots[layer.reads]
            is_linked = first in self._weights.lookups or (first in self._layers and node in roles)
            if not is_linked or node not in paths.reached(first, paths.LINEAR - {Op.ADD}):
                continue
            if first in self._layers:
                if role := beside.get((self._roots[self._layers[first].reads], layer.fan_out)):
                    yield first, role
            elif layer.fan_in < layer.fan_out and self._adds_to_lookup(node, first):
                yield node, EMBEDDING

    def _adds_to_lookup(self, layer: Node, lookup: Node) -> bool:
        """Says whether a result is added to what another table holds for the same tokens."""
        sums = (x for x in paths.reached(layer, paths.LINEAR) if x.op is Op.ADD)
        others = {self._roots[x] for total in sums for x in self._activations(total)} - {lookup}
        tokens = [
            {self._roots[x] for x in self._activations(found)}
            for found in (lookup, *(others & self._weights.lookups))
        ]
        return tokens[0] in tokens[1:]

    def _activations(self, node: Node) -> list[Node]:
        return [x for x in node.operands if x in self._weights.active]

    def _is_new(self, node: Node) -> bool:
        return node in self._layers or node in self._weights.lookups

    def _is_choice(self, node: Node) -> bool:
        return node.op is Op.CHOICE and (bool(node.users) or node in self._outputs)

    def _bit(self, node: Node) -> int:
        return self._bits.get(node, 0)

    def _reading(self, width: int) -> int:
        """Returns the layers that read this many channels."""
        return _union(self._bits[node] for node, x in self._layers.items() if x.fan_in == width)


def _is_in_attention(product: Node) -> bool:
    has_softmax = any(paths.unarranged(x).op is Op.EXP for x in product.operands)
    return has_softmax or operands.is_attention(product)


def _union(sets: Iterator[int | None]) -> int:
    return functools.reduce(operator.or_, filter(None, sets), 0)
