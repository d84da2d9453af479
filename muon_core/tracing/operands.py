"""Reads a product of two weights: the factors of one matrix, or a table and its projection."""

import math
from collections.abc import Collection

from muon_core.tracing import paths
from muon_core.tracing.graph import Node, Op

_UNMIXED = frozenset(Op) - paths.PRODUCTS - {Op.MIX, Op.UNKNOWN}


def are_factors(product: Node, data: Collection[Node]) -> bool:
    """Says whether the result serves as a weight, as LoRA's does and a projected query does not."""

    def passes(node: Node, user: Node) -> bool:
        is_picked = user.op is Op.GATHER and len(user.detail) > 1
        return is_picked or (user not in data and user.op in paths.LINEAR | {Op.PRODUCT})

    meetings = [(x, user) for x, user in paths.steps(product, passes) if user in data]
    meetings = [(x, user) for x, user in meetings if not passes(x, user)]
    return bool(meetings) and all(_is_weight_in(x, user) for x, user in meetings)


def is_attention(product: Node) -> bool:
    """Says whether a product gives scores that a softmax turns into the weights of a second one."""
    after = _UNMIXED - {Op.ADD, Op.RECTIFY, Op.CHOICE}
    softmaxes = (x for x in paths.reached(product, _UNMIXED - {Op.EXP}) if x.op is Op.EXP)
    return any(
        user.op is Op.PRODUCT and not any(map(_is_parameter, user.operands))
        for softmax in softmaxes
        if math.prod(softmax.shape) <= 2 * math.prod(product.shape)
        for user in paths.reached(softmax, after)
    )


def matrix_side(product: Node, data: Collection[Node]) -> int:
    """Says which operand projects the other. Without evidence it is the second, as in `x @ w`."""
    first, second = (_evidence(product, side, data) for side in (0, 1))
    return 0 if first > second else 1


def _is_weight_in(node: Node, user: Node) -> bool:
    if user.op is Op.PRODUCT:
        return not is_attention(user)
    if user.op is Op.CONVOLUTION:
        return node is user.operands[1]
    return user.op is Op.GATHER


def _evidence(product: Node, side: int, data: Collection[Node]) -> tuple[bool, bool, bool]:
    """A matrix was not picked by the inputs, is added to nothing, and is used as it is stored."""
    operand = product.operands[side]
    source = paths.unarranged(operand)
    is_added = any(x.op is Op.ADD for x in paths.reached(source, paths.REARRANGING))
    return operand not in data, not is_added, source.op is Op.PARAMETER


def _is_parameter(node: Node) -> bool:
    return paths.unarranged(node).op is Op.PARAMETER
