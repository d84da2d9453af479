"""Tells what the operands of a product are: a matrix, tokens, or keys and values."""

import math
from collections.abc import Collection, Mapping, Sequence

from muon_core.tracing import paths, pieces
from muon_core.tracing.graph import Node, Op
from muon_core.tracing.pieces import Piece

Held = Mapping[Node, Sequence[Piece]]

_UNMIXED = frozenset(Op) - paths.PRODUCTS - {Op.MIX, Op.UNKNOWN}
_UNREDUCED = (paths.LINEAR | paths.ENTRYWISE) - {Op.EXP}
_SCALED = paths.REARRANGING | {Op.MULTIPLY}


def is_lookup(table: Node, user: Node) -> bool:
    """Says whether a user takes rows of a table: by their indices, or with one-hot rows."""
    if user.op is not Op.PRODUCT:
        return user.op is Op.GATHER
    rows = paths.unarranged(user.operands[user.operands[0] is table])
    return rows.op is Op.ONE_HOT


def is_attention(product: Node) -> bool:
    """Says whether a product gives scores that a softmax turns into the weights of a second one."""
    after = _UNMIXED - {Op.ADD, Op.RECTIFY, Op.CHOICE}
    softmaxes = (x for x in paths.reached(product, _UNMIXED - {Op.EXP}) if x.op is Op.EXP)
    return any(
        user.op is Op.PRODUCT and not any(map(_is_stored, user.operands))
        for softmax in softmaxes
        if math.prod(softmax.shape) <= 2 * math.prod(product.shape)
        for user in paths.reached(softmax, after)
    )


def is_in_attention(product: Node) -> bool:
    """Says whether a product is either of the two that make up attention."""
    sources = [_unscaled(x).op for x in product.operands]
    return (Op.EXP in sources and Op.SIGMOID not in sources) or is_attention(product)


def extends_attention(layer: Node, reads: Node, layers: Collection[Node]) -> bool:
    """Says whether a weight holds further keys or values, as a table of relative positions does.

    It then meets the same queries or probabilities as the real ones, and the results are added.
    """
    if layer.op is not Op.PRODUCT:
        return False
    source = _unscaled(reads)
    while source.op is Op.ADD and all(map(_is_stored, source.operands[1:])):
        source = _unscaled(source.operands[0])

    def passes(_: Node, user: Node) -> bool:
        is_biased = user.op is Op.ADD and all(map(_is_stored, user.operands[1:]))
        return is_biased or user.op in _SCALED

    beside = [
        x
        for _, x in paths.steps(source, passes)
        if x.op is Op.PRODUCT and x not in layers and (source.op is Op.EXP or is_attention(x))
    ]
    return any(_first_sums(layer) & _first_sums(x) for x in beside)


def matrix_side(
    product: Node, data: Collection[Node], learned: Collection[Node], held: Held
) -> int:
    """Says which operand projects the other. Without evidence it is the second, as in `x @ w`."""
    first, second = (_evidence(product, side, data, learned, held) for side in (0, 1))
    return 0 if first > second else 1


def scales_noise(node: Node, user: Node, held: Held) -> bool:
    """Says whether an operand is `sigma * noise` in a noisy weight, `mean + sigma * noise`."""
    if user.op is not Op.ADD or node.op is not Op.MULTIPLY:
        return False
    has_noise = any(not held[x] and x.shape == user.shape for x in node.operands)
    means = (x for x in user.operands if x is not node)
    return has_noise and any(x.op is Op.PARAMETER and x.shape == user.shape for x in means)


def is_kernel(node: Node) -> bool:
    """Says whether a convolution takes a value for its kernel."""
    steps = paths.steps(node, lambda _, user: user.op in _SCALED)
    return any(user.op is Op.CONVOLUTION and x is user.operands[1] for x, user in steps)


def _evidence(
    product: Node, side: int, data: Collection[Node], learned: Collection[Node], held: Held
) -> tuple[bool, ...]:
    """A matrix has two sides, is not picked, repeated or added, gives channels, and is stored."""
    operand = product.operands[side]
    source = paths.unarranged(operand)
    return (
        any(piece.rank > 1 for piece in held[operand]),
        operand not in data,
        not is_repeated(product, side, held),
        all(x.op is not Op.ADD for x in paths.reached(source, paths.REARRANGING)),
        _gives_channels(product, side, learned),
        source.op is Op.PARAMETER,
    )


def is_repeated(product: Node, side: int, held: Held) -> bool:
    """Says whether an operand has the same rows for each example, as learned tokens do."""
    x, (summed, batch) = product.operands[side], product.detail[side]
    axes = max(held[x], key=lambda piece: piece.size).by_axis(x.shape)
    free = (found for axis, found in enumerate(axes or ()) if axis not in summed + batch)
    return any(factor.axis is None for found in free for factor in found)


def _gives_channels(product: Node, side: int, learned: Collection[Node]) -> bool:
    """Says whether a next product sums over an operand's axes. Attention and edges sum tokens."""
    found = {product: pieces.through(Piece.whole(product.operands[side]), product, side)}

    def passes(node: Node, user: Node) -> bool:
        piece = found[node] if user.op in _UNREDUCED else None
        if piece and user.op is not Op.RESHAPE:
            piece = piece.moved(node.shape, user.shape, pieces.origins(node, user))
        found[user] = piece
        return piece is not None

    for node, user in paths.steps(product, passes):
        plain = (x in learned and _unscaled(x).op is not Op.EXP for x in user.operands)
        if user.op is Op.PRODUCT and all(plain):
            axes = (piece := found[node]) and piece.by_axis(node.shape)
            summed = user.detail[user.operands.index(node)].summed
            if axes and any(pieces.own(axes[axis]) for axis in summed):
                return True
    return False


def _first_sums(node: Node) -> set[Node]:
    """Returns the sums that a value enters before any other function of it is taken."""
    return {x for x in paths.reached(node, paths.LINEAR | {Op.GATHER}) if x.op is Op.ADD}


def _unscaled(node: Node) -> Node:
    while node.op in _SCALED:
        node = max(node.operands, key=lambda x: math.prod(x.shape))
    return node


def _is_stored(node: Node) -> bool:
    return paths.unarranged(node).op in (Op.PARAMETER, Op.CONSTANT)
