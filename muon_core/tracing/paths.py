"""Walks along a graph."""

from collections.abc import Callable, Collection, Iterator

from muon_core.tracing.graph import Node, Op

REARRANGING = frozenset({Op.RESHAPE, Op.TRANSPOSE, Op.RESIZE})
LINEAR = REARRANGING | {Op.CONCATENATE, Op.ADD, Op.MULTIPLY}
ENTRYWISE = frozenset(
    {Op.ADD, Op.MULTIPLY, Op.RECTIFY, Op.SIGMOID, Op.EXP, Op.ONE_HOT, Op.DETACH, Op.ENTRYWISE}
)
PRODUCTS = frozenset({Op.PRODUCT, Op.CONVOLUTION})


def steps(start: Node, passes: Callable[[Node, Node], bool]) -> Iterator[tuple[Node, Node]]:
    """Yields each value after `start` with each of its users, and goes on where that `passes`."""
    seen, todo = {start}, [start]
    while todo:
        node = todo.pop()
        for user in node.users:
            yield node, user
            if user not in seen and passes(node, user):
                seen.add(user)
                todo.append(user)


def reached(start: Node, through: Collection[Op]) -> Iterator[Node]:
    """Yields the users of a value, and of what these operations make of it."""
    return (user for _, user in steps(start, lambda _, user: user.op in through))


def unarranged(node: Node) -> Node:
    """Returns the value that was rearranged to give this one."""
    while node.op in REARRANGING:
        node = node.operands[0]
    return node


def has_gradient(node: Node, user: Node) -> bool:
    """Says whether a gradient flows from a user back to its operand."""
    is_index = user.op is Op.GATHER and node is not user.operands[0]
    return not is_index and user.op not in (Op.DETACH, Op.ONE_HOT)
