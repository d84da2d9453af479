"""From the uses of each parameter to its rule."""

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from muon_core.matrix import Matrix
from muon_core.tracing import members, paths, pieces
from muon_core.tracing.graph import Graph, Node, Op
from muon_core.tracing.places import DETACHED, UNSEEN, Places
from muon_core.tracing.weights import DEPTHWISE, ENTRY_BY_ENTRY, GATHERED, UNREADABLE, Weights

CONTRACTED, SIDE_OF_ONE, ONE_AXIS = "contracted", "a side of 1", "both sides lie in one axis"


class Decision(NamedTuple):
    """What a forward pass shows of one parameter.

    Attributes:
        matrix: Its matrices, if it gets Muon. Otherwise it gets AdamW.
        reason: Why, in words.
        reads_input: Whether its layer reads the model's input, with no layer or table before it.
    """

    matrix: Matrix | None
    reason: str
    reads_input: bool = False


def decide(graph: Graph, outputs: Collection[Node]) -> dict[str, Decision]:
    """Returns a decision for each named parameter whose use the graph shows."""
    weights = Weights(graph)
    roles = Places(graph, weights, outputs).roles()
    members.separate(weights)
    layers = collections.defaultdict(list)
    for node, layer in weights.layers.items():
        for source in layer.sides:
            layers[source].append(node)
    for piece in (piece for node in outputs for piece in weights.held[node]):
        weights.uses[piece.source].add(ENTRY_BY_ENTRY)
    used = (x for x in dict.fromkeys((*layers, *weights.uses)) if x.detail is not None)
    found = {x.detail: _decide(x, layers[x], weights, roles) for x in used}
    return {name: decision for name, decision in found.items() if decision}


def _decide(
    source: Node, layers: Sequence[Node], weights: Weights, roles: dict[Node, str]
) -> Decision | None:
    uses = weights.uses[source]
    if GATHERED in uses:
        return Decision(None, GATHERED)
    if source in weights.unclear:
        return None
    sides = {node: weights.layers[node].sides[source] for node in layers}
    products = [node for node in layers if sides[node].inputs and sides[node].outputs]
    if not products:
        if UNREADABLE in uses:
            return None
        return Decision(None, SIDE_OF_ONE if layers else min(uses, key=DEPTHWISE.__ne__))

    # A product with a constant may only measure the weight, as a power iteration does.
    products = [node for node in products if _meets_data(node, weights)] or products
    reads = (weights.layers[node].reads for node in products)
    reads_input = any(x in weights.data and x not in weights.hidden for x in reads)
    found = dict.fromkeys(map(roles.get, products))
    if None not in found:
        if role := next((x for x in found if x not in (UNSEEN, DETACHED)), None):
            return Decision(None, role, reads_input)
        if DETACHED not in found:
            return None
    # An axis that any use indexes holds separate matrices.
    finest = max(products, key=lambda node: pieces.size(sides[node].batch))
    matrix = sides[finest].matrix(source.shape)
    return Decision(matrix, CONTRACTED if matrix else ONE_AXIS, reads_input)


def _meets_data(product: Node, weights: Weights) -> bool:
    """Says whether a product reads the inputs, or is added to them as a first state's is."""
    sums = (x for x in paths.reached(product, paths.REARRANGING | {Op.ADD}) if x.op is Op.ADD)
    return product in weights.data or not weights.data.isdisjoint(sums)
