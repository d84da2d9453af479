"""Finds the stacks that one product hides, as `einsum("bd,ndf->bnf", x, w)` does.

There `n` may count the heads of one matrix, or separate matrices that read the same input: experts,
the members of an ensemble, or a gate and an up projection. Only what happens next can tell.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from muon_core.tracing import paths, pieces
from muon_core.tracing.graph import Node, Op
from muon_core.tracing.matrices import Sides
from muon_core.tracing.pieces import Factor, Factors, Piece, own, size
from muon_core.tracing.weights import Weights

# What comes before a factor of a sum, and its size. By these the two operands' factors pair.
Place = tuple[int, int]

_FOLLOWED = paths.LINEAR | paths.ENTRYWISE | {Op.SUM, Op.REDUCE, Op.GATHER, Op.OTHER}
_GATING = (Op.EXP, Op.CHOICE, Op.ONE_HOT)


def separate(weights: Weights) -> None:
    """Moves each axis that counts separate matrices to the batch of its layer's sides."""
    for node, layer in weights.layers.items():
        for source, sides in layer.sides.items():
            outputs = _axes(sides.outputs)
            if node.op is Op.PRODUCT and len(_axes(sides.inputs)) > 1:
                layer.sides[source] = _not_summed(sides, _gated_places(node, layer.reads))
            if node.op is Op.PRODUCT and len(outputs) > 1:
                _Outputs(weights, node, source).separate()
            if node.op is Op.CONVOLUTION and outputs and node.detail.grouped == node.detail.outputs:
                # Its channels have one axis, the fastest. Any other comes from a `vmap`.
                layer.sides[source] = _without(sides, outputs - {sides.outputs[-1].axis})


class _Outputs:
    """Follows the output axes of one parameter from its product to the next layers."""

    def __init__(self, weights: Weights, product: Node, source: Node) -> None:
        self._weights, self._sides, self._source = weights, weights.layers[product].sides, source
        self._picked: set[int | None] = set()  # The axes that are taken apart.
        self._batched: set[int | None] = set()  # Those that a later stack has too.
        self._gated: set[int | None] = set()  # Those that a gate weighs,
        self._summed: set[int | None] = set()  # and those that are summed, as experts' results are.
        self._readers: list[tuple[Node, Factors]] = []  # The next layers, and what they sum over.
        self._is_mixed = False  # Whether tokens are mixed, as attention mixes those of each head.

        side = 1 - product.operands.index(weights.layers[product].reads)
        held = (x for x in weights.held[product.operands[side]] if x.source is source)
        whole, outputs = next(held), _axes(self._sides[source].outputs)
        factors = (x if x.axis in outputs else Factor(x.size) for x in whole.factors)
        todo = [(product, pieces.through(Piece(source, tuple(factors)), product, side))]
        ranks: dict[Node, int] = {}
        while todo:
            node, piece = todo.pop()
            if piece and piece.rank > ranks.get(node, 0) and (axes := piece.by_axis(node.shape)):
                ranks[node] = piece.rank
                todo += [(user, self._step(piece, axes, node, user)) for user in node.users]

    def separate(self) -> None:
        """Corrects the sides of this layer, and of a next one that sums over its experts."""
        joined = {axis for _, summed in self._readers for axis in _axes(summed)}
        apart = self._picked | (self._batched - joined)
        apart |= set() if self._is_mixed else self._gated & self._summed
        if not apart < _axes(self._sides[self._source].outputs):
            return
        self._sides[self._source] = _without(self._sides[self._source], apart)
        for node, summed in self._readers:
            places = {place for place, x in _places(summed) if x.axis in apart}
            later = self._weights.layers[node].sides
            for source, sides in later.items():
                later[source] = _not_summed(sides, places)

    def _step(self, piece: Piece, axes: Sequence[Factors], node: Node, user: Node) -> Piece | None:
        """Notes what a user shows, and returns the piece in it."""
        if user.op is Op.PRODUCT:
            return self._product(piece, axes, node, user)
        self._is_mixed |= user.op in (Op.MIX, Op.OTHER) and piece.rank > 1
        is_index = user.op is Op.GATHER and node is not user.operands[0]
        is_lost = user.op is Op.OTHER and len(user.shape) != len(node.shape)
        if user.op not in _FOLLOWED or is_index or is_lost:
            return None
        if user.op is Op.RESHAPE:
            return piece
        if user.op is Op.SUM:
            self._sum(_on(axes, user.detail), piece)
        for gate in user.operands if user.op is Op.MULTIPLY else ():
            long = [-i for i, length in enumerate(gate.shape[::-1], 1) if length > 1]
            if gate in self._weights.active and min(long, default=0) >= -len(axes):
                self._weigh(gate, _on(axes, long), piece)
        moved = piece.moved(node.shape, user.shape, pieces.origins(node, user))
        if moved and moved.rank and user.op in (Op.RESIZE, Op.GATHER) and _is_smaller(user, node):
            self._picked |= _axes(piece.factors) - _axes(moved.factors)
        return moved

    def _product(
        self, piece: Piece, axes: Sequence[Factors], node: Node, product: Node
    ) -> Piece | None:
        side = product.operands.index(node)
        summed, batch = (_on(axes, x) for x in product.detail[side])
        self._sum(summed, piece)
        if layer := self._weights.layers.get(product):
            self._readers.append((product, summed))
            if any(x.batch for x in layer.sides.values()):
                self._batched |= _axes(tuple({*batch} & {*Piece.whole(self._source).factors}))
            return None
        is_weighed = self._weigh(product.operands[1 - side], summed + batch, piece)
        self._is_mixed |= bool(summed) and not is_weighed and piece.rank > 1
        return pieces.through(piece, product, side)

    def _sum(self, summed: Factors, piece: Piece) -> None:
        self._summed |= _axes(summed)
        self._is_mixed |= own(summed) != summed and piece.rank > 1

    def _weigh(self, gate: Node, shared: Factors, piece: Piece) -> bool:
        """Notes the axis of experts, if a gate shares only that one of the output axes."""
        axes = _axes(shared)
        is_weighed = len(axes) == 1 < piece.rank and _is_gate(gate)
        self._gated |= axes if is_weighed else set()
        return is_weighed


def _is_gate(node: Node) -> bool:
    """Says whether a softmax, a choice or a one-hot row has made a value since the last product."""
    seen, todo = {node}, [node]
    while todo:
        if (node := todo.pop()).op in _GATING:
            return True
        if node.op not in paths.PRODUCTS:
            todo += (new := {*node.operands} - seen)
            seen |= new
    return False


def _gated_places(product: Node, reads: Node) -> set[Place]:
    """Finds the experts in `einsum("bd,be,edf->bf", x, gate, w)`, once `gate` has met `x`."""
    if reads.op is not Op.PRODUCT or reads.detail[0].summed:
        return set()
    sides = [i for i, x in enumerate(reads.operands) if paths.unarranged(x).op in _GATING]
    if len(sides) != 1:
        return set()
    gate, shared = reads.operands[sides[0]], reads.detail[sides[0]].batch
    piece = pieces.through(Piece.whole(gate), reads, sides[0])
    axes = piece and piece.by_axis(reads.shape)
    summed = _on(axes, product.detail[product.operands.index(reads)].summed) if axes else ()
    return {place for place, x in _places(summed) if x.axis not in (None, *shared)}


def _is_smaller(node: Node, other: Node) -> bool:
    return math.prod(node.shape) < math.prod(other.shape)


def _on(axes: Sequence[Factors], chosen: Iterable[int]) -> Factors:
    return tuple(factor for axis in chosen for factor in axes[axis])


def _axes(factors: Factors) -> set[int | None]:
    return {factor.axis for factor in own(factors)}


def _places(factors: Factors) -> Iterator[tuple[Place, Factor]]:
    return (((size(factors[:i]), x.size), x) for i, x in enumerate(factors))


def _not_summed(sides: Sides, places: Collection[Place]) -> Sides:
    axes = {x.axis for place, x in _places(sides.inputs) if place in places}
    return _without(sides, axes) if axes < _axes(sides.inputs) else sides


def _without(sides: Sides, axes: Collection[int | None]) -> Sides:
    inputs, outputs = (tuple(x for x in side if x.axis not in axes) for side in sides[:2])
    moved = tuple(x for x in sides.inputs + sides.outputs if x.axis in axes)
    return Sides(inputs, outputs, sides.batch + moved)
