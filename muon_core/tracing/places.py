"""Finds the heads and the routers among the layers, from where their results go."""

import math
from collections.abc import Collection, Iterator, Sequence

from muon_core.tracing import operands, paths
from muon_core.tracing.flow import Flow
from muon_core.tracing.graph import Graph, Node, Op
from muon_core.tracing.weights import Weights

HEAD, ROUTER, EMBEDDING = "head", "router", "adapter on an embedding"
POSITIONS = "table of keys or values"
# These two say nothing against another use of the same weight.
UNSEEN, DETACHED = "unseen", "read without a gradient"

_JOINS = (Op.ADD, Op.MULTIPLY, Op.OTHER)
_COORDINATES = 4  # A box, a flow or a colour has no more channels, and a hidden state no fewer.


class Places:
    """Says of each layer whether it is hidden."""

    def __init__(self, graph: Graph, weights: Weights, outputs: Collection[Node]) -> None:
        self._weights, self._layers, self._outputs = weights, weights.layers, set(outputs)
        self._flow = flow = Flow(graph, weights, outputs)
        hidden = [x for node, x in self._layers.items() if flow.readers[node] & ~flow.scorers]
        self._hidden_sizes = {x.fan_out for x in hidden}
        self._hidden_sizes |= {x.fan_in for x in hidden if x.reads in weights.hidden}
        self._predictions = {x for x in map(flow.roots.__getitem__, outputs) if self._narrows(x)}

    def roles(self) -> dict[Node, str]:
        """Returns the role of each layer that is not hidden."""
        found = {node: role for node in self._layers if (role := self._role(node))}
        return found | dict(self._adapters(found))

    def _role(self, node: Node) -> str | None:
        flow = self._flow
        if operands.extends_attention(node, self._layers[node].reads, self._layers):
            return POSITIONS
        choices = self._choices(node) if node in flow.feeds_choice else []
        if any(self._selects(node, choice) for choice in choices):
            return ROUTER
        # Graph attention scores the very outputs that it averages.
        if flow.readers[node] & ~flow.scorers or (flow.readers[node] and self._is_wide(node)):
            return None
        steps = [step for step in paths.steps(node, flow.passes) if not flow.bit(step[1])]
        if any(self._hides(node, *step) for step in steps) or self._is_feature(node, steps):
            return None
        after = {user for _, user in paths.steps(node, lambda _, user: not flow.bit(user))}
        later = set(filter(flow.bit, after))
        if choices or self._outputs & {node, *(after - later)}:
            return HEAD
        return None if flow.readers[node] else DETACHED if later else UNSEEN

    def _choices(self, layer: Node) -> list[Node]:
        """Returns the choices that are made among the layer's own outputs."""
        width = self._layers[layer].fan_out

        def passes(node: Node, user: Node) -> bool:
            if user.op in (Op.SUM, Op.REDUCE):
                lost = [node.shape[axis] for axis in user.detail]
                return width in user.shape and width not in lost and user not in self._layers
            is_mixed = user.op in (*paths.PRODUCTS, Op.MIX, Op.RECTIFY, Op.UNKNOWN)
            return not (is_mixed or self._joins_stream(layer, node, user))

        return [user for _, user in paths.steps(layer, passes) if self._flow.is_choice(user)]

    def _selects(self, layer: Node, choice: Node) -> bool:
        """Says whether a choice picks or weighs something else, as k-max pooling does not."""
        flow, weights = self._flow, self._weights
        for node, user in paths.steps(choice, lambda _, user: user not in self._layers):
            if user.op in (Op.MULTIPLY, Op.PRODUCT, Op.UNKNOWN):
                others = (x for x in flow.activations(user) if x is not node)
                if any(x in weights.learned and flow.roots[x] is not layer for x in others):
                    return True
            if user.op is Op.GATHER and flow.roots[user.operands[0]] is not layer:
                return True
        return False

    def _hides(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether a step after the last layer shows that it is still part of a backbone."""
        weights, flow = self._weights, self._flow
        if user.op is Op.MIX or self._joins_stream(layer, node, user) or self._is_gate(user):
            return True
        others = [x for x in user.operands if x in weights.learned and x is not node]
        if node not in weights.data and not weights.data.isdisjoint(others):
            return True  # It computes a filter or a bias from constants.
        rows = (x for x in others if flow.is_looked_up(x))
        if user.op in (Op.PRODUCT, Op.MULTIPLY) and any(x.shape[-1:] > (1,) for x in rows):
            return True  # Those rows are the head.
        if user.op is Op.PRODUCT and user.detail[0].summed and user not in self._layers:
            is_weight = not weights.data.issuperset(others)
            attends = others and not flow.readers[layer] and operands.is_in_attention(user)
            return is_weight or bool(attends)
        return False

    def _is_feature(self, layer: Node, steps: Sequence[tuple[Node, Node]]) -> bool:
        """Says whether a last result is treated as a hidden one is. A head may show one sign."""
        data, learned = self._weights.data, self._weights.learned
        width, users = self._layers[layer].fan_out, [user for _, user in steps]
        joins = (user for user in users if user.op in (Op.ADD, Op.MULTIPLY))
        corrects = any(self._is_raw(layer, x, user) for user in joins for x in user.operands)
        if corrects or width <= _COORDINATES:
            return False  # A mask or a correction for the input.
        is_normed = any(self._is_norm(layer, *step) for step in steps)
        # These are depthwise. A fixed filter may only resample a prediction.
        is_filtered = any(x.op is Op.CONVOLUTION and x.operands[1] in learned for x in users)
        is_matched = any(
            user.op is Op.PRODUCT and any(x is not node and x in data for x in user.operands)
            for node, user in steps
            if learned.issuperset(user.operands)
        )
        is_rectified = any(user.op is Op.RECTIFY for user in users)
        if is_rectified and (is_normed or is_matched or width in self._hidden_sizes):
            return True
        return (is_normed or is_filtered) and self._is_wide(layer)

    def _is_raw(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether an operand is the input or an earlier prediction, entry for entry."""
        source = paths.unarranged(node)
        is_input = source in self._weights.data and source not in self._weights.learned
        is_input |= user.op is Op.ADD and self._flow.roots[node] in self._predictions - {layer}
        return is_input and math.prod(source.shape) >= math.prod(user.shape)

    def _narrows(self, node: Node) -> bool:
        """Says whether a value is the result of a layer that narrows a hidden one, or several."""
        parts = self._flow.activations(node) if node.op is Op.CONCATENATE else [node]
        found = [self._layers.get(self._flow.roots[x]) for x in parts]
        return all(x and x.fan_out < x.fan_in and x.reads in self._weights.hidden for x in found)

    def _is_wide(self, node: Node) -> bool:
        layer = self._layers[node]
        return layer.fan_out >= layer.fan_in or layer.fan_out in self._hidden_sizes

    def _is_norm(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether a step applies the gain of a norm. Logits are scaled without a norm."""
        gains = filter(self._weights.is_weight, user.operands if user.op is Op.MULTIPLY else ())
        if all(math.prod(x.shape) % self._layers[layer].fan_out for x in gains):
            return False
        bent = (x for _, x in paths.steps(layer, self._flow.passes) if x.op is Op.ENTRYWISE)
        return any(x is node or node in paths.reached(x, paths.LINEAR) for x in bent)

    def _joins_stream(self, layer: Node, node: Node, user: Node) -> bool:
        """Says whether a result is added to, or gates, the hidden state that it was made from."""
        flow, (_, fan_in, fan_out, _) = self._flow, self._layers[layer]
        is_loss = user.op is Op.OTHER and user.shape != node.shape
        if user.op not in _JOINS or is_loss or 0 < fan_out <= _COORDINATES:
            return False
        # The branch may read the state beside something else, as a graph network's update does.
        is_alike = user.op is Op.ADD and fan_in in range(fan_out, 5 * fan_out, fan_out or 1)
        branch = flow.before[layer] & (-1 if is_alike else flow.reading[fan_out])
        others = (x for x in flow.activations(user) if x is not node)
        roots = [root for x in others for root in flow.terms(x, layer)]
        # A branch that refines a prediction, as a vocoder's last network does, ends with a head.
        roots = [x for x in roots if user.op is not Op.ADD or not self._narrows(x)]
        return any(x in self._weights.learned and flow.readers[x] & branch for x in roots)

    def _is_gate(self, node: Node) -> bool:
        """Says whether a sigmoid gates another hidden value, as in a recurrent cell."""
        pair = [x for x in self._flow.activations(node) if x in self._weights.learned]
        if node.op is not Op.MULTIPLY or len(pair) != 2 or pair[0].shape != pair[1].shape:
            return False
        gates = [x for x in map(paths.unarranged, pair) if x.op is Op.SIGMOID]
        return len(gates) == 1 and gates[0].operands[0] not in pair

    def _adapters(self, roles: dict[Node, str]) -> Iterator[tuple[Node, str]]:
        """Yields the low-rank detours around a head, a router or a table, with its role."""
        roots = self._flow.roots
        beside = {
            (roots[self._layers[x].reads], x): role
            for x, role in roles.items()
            if role in (HEAD, ROUTER)
        }
        for node, layer in self._layers.items():
            chain = self._chain(node) if node in roles or roots[layer.reads].op is Op.GATHER else []
            for i, first in enumerate(chain):
                if first in self._weights.lookups:
                    if not i and layer.fan_in < layer.fan_out and self._adds_to_lookup(node, first):
                        yield node, EMBEDDING
                    continue
                for (root, other), role in beside.items():
                    if root is roots[self._layers[first].reads] and self._are_added(node, other):
                        yield from ((x, role) for x in chain[: i + 1])

    def _chain(self, node: Node) -> list[Node]:
        """Returns the layers, and perhaps the lookup, of which a layer reads a linear function."""
        chain = []
        while node in self._layers:
            first = self._flow.roots[self._layers[node].reads]
            is_source = first in self._layers or first in self._weights.lookups
            if not is_source or node not in paths.reached(first, paths.LINEAR - {Op.ADD}):
                break
            chain.append(node := first)
        return chain

    def _are_added(self, a: Node, b: Node) -> bool:
        sums = [{x for x in paths.reached(x, paths.LINEAR) if x.op is Op.ADD} for x in (a, b)]
        return a is not b and bool(sums[0] & sums[1])

    def _adds_to_lookup(self, layer: Node, lookup: Node) -> bool:
        """Says whether a result is added to what another table holds for the same tokens."""
        roots, activations = self._flow.roots, self._flow.activations
        sums = (x for x in paths.reached(layer, paths.LINEAR) if x.op is Op.ADD)
        others = {roots[x] for total in sums for x in activations(total)} - {lookup}
        tokens = [
            {roots[x] for x in activations(found)}
            for found in (lookup, *(others & self._weights.lookups))
        ]
        return tokens[0] in tokens[1:]
