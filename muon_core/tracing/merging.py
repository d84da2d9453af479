"""Tells the factors of one weight from learned tokens that a weight projects."""

import enum
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from muon_core.tracing import operands, paths, pieces
from muon_core.tracing.graph import Node, Op
from muon_core.tracing.operands import Held
from muon_core.tracing.pieces import Piece

Step = tuple[Node, Node]

_UNMIXED = paths.LINEAR | paths.ENTRYWISE


class Result(enum.Enum):
    """What a product of two weights gives."""

    WEIGHT = "a weight, as LoRA's factors do"
    TOKENS = "an activation, as learned queries and their projection do"
    UNCLEAR = "either of them"


def result(product: Node, data: Collection[Node], learned: Collection[Node], held: Held) -> Result:
    """Tells what a product of two weights gives from how that meets the data."""
    if _has_bias(product) or any(operands.is_repeated(product, side, held) for side in (0, 1)):
        return Result.TOKENS
    ranks = [max(piece.rank for piece in held[x]) for x in product.operands]
    if sorted(ranks) == [1, 2] and math.prod(product.shape) in product.shape:
        return Result.TOKENS  # One token, projected.
    steps = list(paths.steps(product, lambda _, user: _is_linear(user, data)))
    starts = dict.fromkeys(x for x, _ in steps)
    # What is merged with another matrix stays a weight under any function, such as a rounding.
    bent = [step for x in starts for step in _entry_by_entry(x, data)]
    bases = _bases(steps + bent, data)
    steps += bent if bases else []
    meetings = [(x, user) for x, user in steps if user in data and not _is_linear(user, data)]
    # Rows that are looked up in `table @ w` are those of the table, projected. An adapter is added.
    sums = (user for _, user in steps if user.op is Op.ADD and user not in data)
    is_added = any(held.get(x) for total in sums for x in total.operands)
    is_added |= any(x in learned for x in bases)
    signs = [is_added if operands.is_lookup(*x) else _is_weight_in(*x) for x in meetings]
    if signs and all(signs):
        return Result.WEIGHT
    scalings = [(x, user) for x, user in meetings if user.op is Op.MULTIPLY]
    is_unclear = bool(bases and (scalings or any(signs)))
    is_unclear |= any(_is_weighed_whole(*step) for step in scalings)
    is_unclear |= any(user.op is Op.UNKNOWN for _, user in steps)
    return Result.UNCLEAR if is_unclear else Result.TOKENS


def summed_factors(total: Node, held: Sequence[Piece]) -> Iterator[Node]:
    """Yields the parameters that a sum contracts, as in `(b[:, :, None] * a).sum(1)`."""
    found = ((x.source, x.by_axis(total.operands[0].shape) or ()) for x in held if not x.summed)
    spans = [(x, {i for i, axis in enumerate(axes) if pieces.own(axis)}) for x, axes in found]
    for (source, a), (_, b) in itertools.permutations(spans, 2):
        if a & b & {*total.detail} and a - b and b - a:
            yield source


def _is_linear(node: Node, data: Collection[Node]) -> bool:
    if node.op is Op.GATHER:
        return len(node.detail) > 1  # It picks matrices from a stack.
    is_stack_summed = node.op is Op.SUM and sum(n > 1 for n in node.shape) > 1
    is_difference = node.op is Op.ENTRYWISE and len(node.operands) > 1  # Or a `where`.
    is_plain = node.op in paths.LINEAR or node.op is Op.PRODUCT
    return node not in data and (is_stack_summed or is_difference or is_plain)


def _entry_by_entry(start: Node, data: Collection[Node]) -> Iterator[Step]:
    return paths.steps(start, lambda _, user: user.op in _UNMIXED and user not in data)


def _bases(steps: Sequence[Step], data: Collection[Node]) -> list[Node]:
    """Returns the matrices from elsewhere that some steps join with a value, entry for entry."""
    own = {x for step in steps for x in step}
    joins = (user for _, user in steps if user.op in paths.ENTRYWISE and user not in data)
    others = ((paths.unarranged(x), user) for user in joins for x in user.operands if x not in own)
    whole = (x for x, user in others if math.prod(x.shape) == math.prod(user.shape))
    return [x for x in whole if sum(n > 1 for n in x.shape) > 1]


def _is_weighed_whole(node: Node, scaled: Node) -> bool:
    """Says whether each matrix gets one number, as a gate gives each of several adapters."""
    gate = scaled.operands[scaled.operands[0] is node]
    lengths = itertools.zip_longest(node.shape[::-1], gate.shape[::-1], fillvalue=1)
    return sum(other == 1 < length for length, other in lengths) > 1


def _is_weight_in(node: Node, user: Node) -> bool:
    if user.op is Op.PRODUCT:
        return not operands.is_in_attention(user)
    return user.op is Op.CONVOLUTION and node is user.operands[1]


def _has_bias(product: Node) -> bool:
    sums = (x for x in paths.reached(product, paths.REARRANGING) if x.op is Op.ADD)
    terms = (paths.unarranged(x) for total in sums for x in total.operands)
    return any(x.op is Op.PARAMETER and len(x.shape) == 1 for x in terms)
