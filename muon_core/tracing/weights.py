"""Tells weights from activations, and finds how each parameter is used."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muon_core.tracing import merging, operands, paths, pieces
from muon_core.tracing.graph import Contraction, Graph, Kernel, Node, Op, Shape
from muon_core.tracing.matrices import Sides
from muon_core.tracing.pieces import Piece

GATHERED, DEPTHWISE = "gathered", "depthwise"
ENTRY_BY_ENTRY, UNREADABLE = "used entry by entry", "unreadable"


class Layer(NamedTuple):
    """One product with a weight: what it reads, its channels, and the sides of each parameter."""

    reads: Node
    fan_in: int
    fan_out: int
    sides: dict[Node, Sides]


class Weights:
    """Goes through a graph once, in order.

    Attributes:
        data: The values that depend on the model's inputs.
        learned: Those that depend on a parameter.
        active: The activations. Any other value is a weight if it is learned, or else a constant.
        held: The pieces of parameters in each weight, and in a kernel that activations modulate.
        layers: The products with a weight, by their results.
        lookups: The values that were gathered from a table.
        hidden: The values that come from a layer or a lookup.
        uses: How else each parameter is used.
        unclear: The parameters that may be factors of a weight, in a form that cannot be read.
    """

    def __init__(self, graph: Graph) -> None:
        self.data: set[Node] = set()
        self.learned: set[Node] = set()
        self.active: set[Node] = set()
        self.held: dict[Node, tuple[Piece, ...]] = collections.defaultdict(tuple)
        self.layers: dict[Node, Layer] = {}
        self.lookups: set[Node] = set()
        self.hidden: set[Node] = set()
        self._opaque: set[Node] = set()  # What an unknown operation has made of weights.
        self.uses: dict[Node, set[str]] = collections.defaultdict(set)
        self.unclear: set[Node] = set()
        self._blurred: set[Node] = set()  # Their product, and the sums that it enters.
        for node in graph.nodes:
            if node.op is Op.INPUT or not self.data.isdisjoint(node.operands):
                self.data.add(node)
            if node.op is Op.PARAMETER or not self.learned.isdisjoint(node.operands):
                self.learned.add(node)
        for node in graph.nodes:
            if node.op is Op.INPUT or not self.active.isdisjoint(node.operands):
                self.active.add(node)
            is_opaque = node.op is Op.UNKNOWN and any(self.held[x] for x in node.operands)
            if node not in self.data and (is_opaque or not self._opaque.isdisjoint(node.operands)):
                self._opaque.add(node)
            if node.op in paths.LINEAR | {Op.SUM} and not self._blurred.isdisjoint(node.operands):
                self._blurred.add(node)
            self._read(node)
            is_made = node in self.layers or node in self.lookups
            if is_made or not self.hidden.isdisjoint(node.operands):
                self.hidden.add(node)
            if node not in self.data and math.prod(node.shape) == 1:
                self.active.discard(node)  # Such as the spectral norm of a weight.

    def is_weight(self, node: Node) -> bool:
        """Says whether a value is made of parameters, and has met no activation."""
        return node not in self.active and bool(self.held[node])

    def _read(self, node: Node) -> None:
        if node.op is Op.PARAMETER:
            self.held[node] = (Piece.whole(node),) if 0 not in node.shape else ()
        elif node.op is Op.SUM and (pair := self._multiplied(node.operands[0])):
            self._sum(node, *pair)
        elif not any(self.held[x] for x in node.operands):
            return
        elif node.op is Op.PRODUCT:
            self._product(node)
        elif node.op is Op.CONVOLUTION:
            self._convolution(node, node.detail)
        elif node.op is Op.GATHER:
            self._gather(node)
        elif node.op is Op.UNKNOWN:
            self._unknown(node)
        elif node.op in (Op.MIX, Op.OTHER, Op.CHOICE):
            self._use(node, node.operands, ENTRY_BY_ENTRY)
        elif node not in self.active:
            self.held[node] = self._followed(node)
            if node.op is Op.SUM:
                self.unclear.update(merging.summed_factors(node, self.held[node.operands[0]]))
        else:
            self._use(node, node.operands, ENTRY_BY_ENTRY)
            if node.op is Op.MULTIPLY or node.op in paths.REARRANGING:
                self.held[node] = tuple(x for x in self._followed(node) if x.rank > 1)

    def _followed(self, node: Node) -> tuple[Piece, ...]:
        """Returns the pieces that a node takes over from its operands."""
        found = []
        for x in node.operands[:1] if node.op is Op.GATHER else node.operands:
            for piece in self.held[x]:
                if node.op is Op.MULTIPLY and self._is_scale(piece, x, node):
                    self.uses[piece.source].add(ENTRY_BY_ENTRY)
                elif node.op is Op.RESHAPE:
                    found.append(piece)
                elif not piece.summed and operands.scales_noise(x, node, self.held):
                    self.uses[piece.source].add(ENTRY_BY_ENTRY)
                elif moved := piece.moved(x.shape, node.shape, pieces.origins(x, node)):
                    found.append(moved)
                else:
                    self.uses[piece.source].add(UNREADABLE)
        return pieces.fullest(found)

    def _is_scale(self, piece: Piece, x: Node, product: Node) -> bool:
        """Says whether a piece of `x` only scales a weight that has more axes."""
        others = (other for y in product.operands if y is not x for other in self.held[y])
        fuller = (other.size for other in others if other.rank > piece.rank > 1)
        return not piece.summed and math.prod(product.shape) in fuller

    def _use(self, node: Node, used: Iterable[Node], how: str) -> None:
        """Notes a use that makes an activation."""
        self.active.add(node)
        how = UNREADABLE if node in self._opaque or node in self._blurred else how
        for piece in (piece for x in used for piece in self.held[x]):
            self.uses[piece.source].add(how)

    def _gather(self, node: Node) -> None:
        """Tells the rows of a table from the matrices of a stack."""
        source, left = node.operands[0], self._followed(node)
        if not self.is_weight(source):
            self._use(node, node.operands, ENTRY_BY_ENTRY)
        elif any(piece.rank > 1 for piece in left):
            self.held[node] = left
            self.active.discard(node)
        else:
            # A matrix may have fixed entries read as well, such as its diagonal.
            self._use(node, [source], GATHERED if node in self.data else ENTRY_BY_ENTRY)
            self.lookups.add(node)

    def _unknown(self, node: Node) -> None:
        self._use(node, node.operands, UNREADABLE)
        if any(piece.rank > 1 for x in node.operands for piece in self.held[x]):
            reads = next((x for x in node.operands if x in self.active), node.operands[0])
            self.layers[node] = Layer(reads, 0, 0, {})

    def _product(self, node: Node) -> None:
        found = [i for i, x in enumerate(node.operands) if self.is_weight(x)]
        found = found or [i for i, x in enumerate(node.operands) if self._is_modulated(x)][:1]
        result = len(found) == 2 and merging.result(node, self.data, self.learned, self.held)
        if result in (merging.Result.WEIGHT, merging.Result.UNCLEAR):
            self.held[node] = pieces.fullest([*self._merged(node, 0), *self._merged(node, 1)])
            if result is merging.Result.UNCLEAR:
                self._blurred.add(node)
                self.unclear.update(piece.source for piece in self.held[node])
        elif not (found and node.detail[0].summed):
            self._use(node, node.operands, ENTRY_BY_ENTRY)
        elif len(found) == 2:
            self._contraction(node, operands.matrix_side(node, self.data, self.learned, self.held))
        else:
            self._contraction(node, found[0])

    def _is_modulated(self, node: Node) -> bool:
        """Says whether a value is one copy of a weight, which activations have scaled or masked."""
        return any(piece.size == math.prod(node.shape) for piece in self.held[node])

    def _contraction(self, node: Node, side: int) -> None:
        weight, reads = node.operands[side], node.operands[1 - side]
        is_table = all(piece.rank <= 2 for piece in self.held[weight])
        if is_table and operands.is_lookup(weight, node) and not self._is_identity(reads):
            self._use(node, [weight], GATHERED)
            self.lookups.add(node)
        elif reads not in self.learned and reads not in self.data and operands.is_kernel(node):
            self._use(node, [weight], UNREADABLE)  # It holds a kernel in another basis.
        elif operands.is_kernel(node) and (mixed := self._kernels(node, side)):
            self.held[node] = mixed
            self.layers[node] = Layer(reads, 0, 0, {})
        else:
            self._layer(node, reads, self.held[weight], weight.shape, node.detail[side])

    def _is_identity(self, rows: Node) -> bool:
        """Says whether one-hot rows only compare a constant range with itself."""
        is_square = len(rows.shape) == 2 and rows.shape[0] == rows.shape[1]
        return is_square and rows not in self.data and len(paths.unarranged(rows).operands) == 2

    def _kernels(self, node: Node, side: int) -> tuple[Piece, ...]:
        """Returns what is left of a stack of kernels, which activations mix for each example."""
        return tuple(x for x in self._merged(node, side) if x.rank > 2)

    def _merged(self, node: Node, side: int) -> Iterable[Piece]:
        """Yields the pieces that one factor gives to a product of weights."""
        x, batch = node.operands[side], node.detail[side].batch
        for piece in self.held[x]:
            if moved := pieces.through(piece, node, side):
                inner = moved.dropped[len(piece.dropped) :]
                merged = piece._replace(factors=moved.factors)
                if inner and (axes := piece.by_axis(x.shape)):
                    paired = piece.paired + pieces.own(y for axis in batch for y in axes[axis])
                    merged = merged._replace(summed=(*piece.summed, inner), paired=paired)
                yield merged

    def _convolution(self, node: Node, axes: Kernel) -> None:
        x, kernel = node.operands
        shape = list(kernel.shape)
        shape[axes.grouped] //= axes.groups
        if not self.held[kernel] or (axes.groups > 1 and shape[axes.inputs] == 1):
            self._use(node, [x], ENTRY_BY_ENTRY)
            self._use(node, [kernel], DEPTHWISE)
            return
        channels = [shape[axis] * axes.groups for axis in (axes.inputs, axes.outputs)]
        # A rule splits one side only, so the window stays on the side that has no groups.
        is_turned = axes.groups > 1 and axes.grouped == axes.inputs
        summed = [axes.inputs] if is_turned else set(range(len(shape))) - {axes.outputs}
        shape.insert(axes.grouped, axes.groups)
        summed = [axis + (axis >= axes.grouped) for axis in summed]
        contraction = Contraction(tuple(summed), (axes.grouped,))
        self._layer(node, x, self.held[kernel], tuple(shape), contraction)
        self.layers[node] = self.layers[node]._replace(fan_in=channels[0], fan_out=channels[1])

    def _multiplied(self, node: Node) -> tuple[Node, Node] | None:
        """Returns the activation and the weight of `x * weight`."""
        weights = [x for x in node.operands if self.is_weight(x)]
        others = [x for x in node.operands if x in self.active]
        return (others[0], weights[0]) if node.op is Op.MULTIPLY and weights and others else None

    def _sum(self, node: Node, reads: Node, weight: Node) -> None:
        """Reads `(x * weight).sum(axes)` as a product, if both have one of the axes."""
        rank = len(node.operands[0].shape)
        shape, other = ((1,) * (rank - len(x.shape)) + x.shape for x in (weight, reads))
        summed = tuple(axis for axis in node.detail if min(shape[axis], other[axis]) > 1)
        batch = tuple(axis for axis, n in enumerate(other) if n > 1 and axis not in summed)
        if operands.is_kernel(node):
            self.held[node] = self._followed(node)
        if summed and not any(piece.rank > 1 for piece in self.held[node]):
            self._layer(node, reads, self.held[weight], shape, Contraction(summed, batch))

    def _layer(
        self, node: Node, reads: Node, held: Sequence[Piece], shape: Shape, axes: Contraction
    ) -> None:
        self._use(node, [reads], ENTRY_BY_ENTRY)
        sides = {}
        for piece in held:
            if found := Sides.of(piece, shape, *axes):
                sides[piece.source] = found
            else:
                self.uses[piece.source].add(UNREADABLE)
        fan_in = math.prod(shape[axis] for axis in axes.summed)
        fan_out = math.prod(n for i, n in enumerate(shape) if i not in axes.summed + axes.batch)
        self.layers[node] = Layer(reads, fan_in, fan_out, sides)
