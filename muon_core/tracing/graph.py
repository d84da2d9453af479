"""A forward pass in the few operations that matter to routing. Each twin translates into these."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Op(enum.Enum):
    """What made a value."""

    PARAMETER = "a weight, trained or frozen"
    INPUT = "an argument of the model"
    CONSTANT = "a buffer, a literal or a random draw"

    RESHAPE = "the same entries in the same order: also a cast or a copy"
    TRANSPOSE = "see `Graph.transpose`"
    RESIZE = "the same axes with other lengths: a slice, a pad, a flip"
    CONCATENATE = "operands of the result's rank, side by side or written over each other"
    GATHER = "see `Graph.gather`"

    # These work entry by entry, and broadcast their operands as NumPy does.
    ADD = "a sum, but not a difference"
    MULTIPLY = "a product or a quotient"
    RECTIFY = "a hidden layer's activation function, such as ReLU or GELU"
    SIGMOID = "the logistic function"
    EXP = "an exponential or a softmax"
    ONE_HOT = "a test for equality, or another way to make one-hot rows"
    DETACH = "what passes no gradient: also a comparison"
    ENTRYWISE = "any other function, also one that normalises or accumulates along an axis"

    SUM = "see `Graph.reduce`"
    REDUCE = "any other reduction"
    PRODUCT = "see `Graph.product`"
    CONVOLUTION = "see `Graph.convolution`"
    MIX = "fused attention, or the fused gates of a recurrent cell"
    CHOICE = "a top-k, an argmax or a sort"
    OTHER = "anything else that multiplies by no matrix: pooling, a scatter, an FFT"
    UNKNOWN = "a custom kernel, which may multiply by its operands"


class Contraction(NamedTuple):
    """The axes of one operand that a product sums over, and those that it shares as a batch."""

    summed: Shape
    batch: Shape


class Kernel(NamedTuple):
    """The axes of a convolution's kernel. All others are its window.

    Attributes:
        inputs: The axis of input channels.
        outputs: The axis of output channels.
        groups: The number of groups.
        grouped: The one of those two axes that holds all groups, one after the other.
    """

    inputs: int
    outputs: int
    groups: int
    grouped: int


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """One value. The `Graph` method that made it says what its `detail` is."""

    op: Op
    operands: tuple["Node", ...]
    shape: Shape
    detail: Any = None
    users: list["Node"] = dataclasses.field(default_factory=list)


class Graph:
    """The values of a forward pass, in the order in which it made them.

    A loop is unrolled. Two rounds are enough, if each takes its layer with `select`.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(
        self, op: Op, operands: Iterable[Node], shape: Iterable[int], detail: Any = None
    ) -> Node:
        """Records any operation that has no method of its own."""
        node = Node(op, tuple(operands), tuple(shape), detail)
        for operand in dict.fromkeys(node.operands):
            operand.users.append(node)
        self.nodes.append(node)
        return node

    def parameter(self, name: str | None, shape: Iterable[int]) -> Node:
        """Records a weight. One without a name gets no decision, but counts as a layer."""
        return self.add(Op.PARAMETER, (), shape, name)

    def reshape(self, x: Node, shape: Iterable[int]) -> Node:
        """Records a reshape, if it changes the shape."""
        shape = tuple(shape)
        return x if shape == x.shape else self.add(Op.RESHAPE, [x], shape)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        """Makes axis `order[i]` of `x` axis `i`."""
        return self.add(Op.TRANSPOSE, [x], (x.shape[axis] for axis in order), tuple(order))

    def broadcast(self, x: Node, shape: Iterable[int]) -> Node:
        """Repeats `x` along new leading axes and those of length 1."""
        shape = tuple(shape)
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return x if shape == x.shape else self.add(Op.RESIZE, [x], shape)

    def select(self, x: Node, axis: int) -> Node:
        """Takes one position of an axis, and drops the axis."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        return self.reshape(self.add(Op.RESIZE, [x], (*before, 1, *after)), before + after)

    def gather(
        self, x: Node, indices: Iterable[Node], shape: Iterable[int], kept: Mapping[int, int]
    ) -> Node:
        """Indexes with arrays. `kept` maps each other axis of `x` to its axis in the result."""
        return self.add(Op.GATHER, [x, *indices], shape, dict(kept))

    def reduce(self, x: Node, axes: Iterable[int], op: Op = Op.REDUCE) -> Node:
        """Drops some axes. `op` is `SUM` for a sum or a mean."""
        axes = tuple(axes)
        return self.add(op, [x], (n for axis, n in enumerate(x.shape) if axis not in axes), axes)

    def product(
        self,
        a: Node,
        b: Node,
        summed: tuple[Sequence[int], Sequence[int]],
        batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    ) -> Node:
        """Contracts as `dot_general` does, to the batch, the rest of `a` and the rest of `b`."""
        both = [Contraction(tuple(x), tuple(y)) for x, y in zip(summed, batch, strict=True)]
        shape = [a.shape[axis] for axis in batch[0]]
        for x, axes in zip((a, b), both, strict=True):
            shape += [n for axis, n in enumerate(x.shape) if axis not in axes.summed + axes.batch]
        return self.add(Op.PRODUCT, [a, b], shape, both)

    def convolution(self, x: Node, kernel: Node, shape: Iterable[int], axes: Kernel) -> Node:
        """Records a convolution, transposed or not."""
        return self.add(Op.CONVOLUTION, [x, kernel], shape, axes)
