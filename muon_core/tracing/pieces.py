"""Follows the axes of a parameter through whatever rearranges it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muon_core.tracing.graph import Node, Op, Shape


class Factor(NamedTuple):
    """`size` positions, `stride` apart, on an `axis` of a parameter. A broadcast has no axis."""

    size: int
    axis: int | None = None
    stride: int = 1


Factors = tuple[Factor, ...]


class Piece(NamedTuple):
    """How a parameter lies in a value.

    Attributes:
        source: The parameter.
        factors: What the value's entries run through, the slowest first. No reshape changes it.
        dropped: The factors that were indexed or reduced away.
        summed: Those that each product with another weight has summed over.
        paired: Those that such a product had as its batch, as the experts of a stacked adapter.
    """

    source: Node
    factors: Factors
    dropped: Factors = ()
    summed: tuple[Factors, ...] = ()
    paired: Factors = ()

    @classmethod
    def whole(cls, source: Node) -> "Piece":
        """Returns a parameter as it is stored."""
        return cls(source, tuple(Factor(n, axis) for axis, n in enumerate(source.shape) if n > 1))

    @property
    def rank(self) -> int:
        """How many of the parameter's axes are left."""
        return len({factor.axis for factor in own(self.factors)}) + len(self.summed)

    @property
    def size(self) -> int:
        """How many of the parameter's entries are left."""
        return size(own(self.factors))

    def by_axis(self, shape: Shape) -> list[Factors] | None:
        """Deals the factors to the axes of the value, or returns None if they do not divide so."""
        left, dealt = _fused(self.factors), []
        for length in reversed(shape):
            taken: Factors = ()
            while length > 1:
                factor = left.pop()
                if factor.size > length and factor.size % length == 0:
                    left.append(Factor(factor.size // length, factor.axis, factor.stride * length))
                    factor = factor._replace(size=length)
                if length % factor.size:
                    return None
                taken, length = (factor, *taken), length // factor.size
            dealt.append(taken)
        return dealt[::-1]

    def moved(self, old: Shape, new: Shape, origins: Sequence[int | None]) -> "Piece | None":
        """Returns the piece in a value whose axis `i` is the old axis `origins[i]`, or a new one.

        An axis may change its length. Returns None if the piece cannot be followed.
        """
        if old == new and list(origins) == list(range(len(old))):
            return self
        if 0 in old or 0 in new or (axes := self.by_axis(old)) is None:
            return None
        dropped = [x for axis, factors in enumerate(axes) if axis not in origins for x in factors]
        kept: list[Factor] = []
        for origin, length in zip(origins, new, strict=True):
            left, lost = _resized(() if origin is None else axes[origin], length)
            kept += left
            dropped += lost
        return self._replace(factors=tuple(kept), dropped=self.dropped + own(dropped))


def origins(x: Node, node: Node) -> Sequence[int | None]:
    """Returns the axis of an operand that each axis of the result comes from."""
    if node.op is Op.TRANSPOSE:
        return node.detail
    if node.op is Op.GATHER:
        kept = {new: old for old, new in node.detail.items()}
        return [kept.get(axis) for axis in range(len(node.shape))]
    if node.op in (Op.SUM, Op.REDUCE):
        return [axis for axis in range(len(x.shape)) if axis not in node.detail]
    first = len(x.shape) - len(node.shape)
    return [axis if axis >= 0 else None for axis in range(first, len(x.shape))]


def through(piece: Piece, product: Node, side: int) -> Piece | None:
    """Returns a piece of one operand as it lies in the product."""
    x, (summed, batch) = product.operands[side], product.detail[side]
    free = [axis for axis in range(len(x.shape)) if axis not in summed + batch]
    others = [None] * (len(product.shape) - len(batch) - len(free))
    order = [*batch, *(others + free if side else free + others)]
    return piece.moved(x.shape, product.shape, order)


def overlap(a: Factor, b: Factor) -> int:
    """Returns how many of `a`'s positions `b` runs through as well, which is 1 if it is apart."""
    end = min(a.size * a.stride, b.size * b.stride)
    return max(1, end // max(a.stride, b.stride)) if a.axis == b.axis else 1


def own(factors: Iterable[Factor]) -> Factors:
    """Leaves out the broadcasts."""
    return tuple(factor for factor in factors if factor.axis is not None)


def size(factors: Iterable[Factor]) -> int:
    """Returns how many entries some factors span."""
    return math.prod(factor.size for factor in factors)


def fullest(pieces: Iterable[Piece | None]) -> tuple[Piece, ...]:
    """Keeps one piece of each parameter: a weight, say, and not the norm that it is divided by."""
    found: dict[Node, Piece] = {}
    for piece in filter(None, pieces):
        if piece.source not in found or piece.size > found[piece.source].size:
            found[piece.source] = piece
    return tuple(found.values())


def _resized(factors: Factors, length: int) -> tuple[Factors, Factors]:
    """Returns the factors of an axis that was cut or extended, and those that it has lost."""
    left, kept = list(factors), list[Factor]()
    while left and length > 1:
        factor = left.pop()
        kept.append(factor if length % factor.size == 0 else factor._replace(size=length))
        length //= kept[-1].size
    return (*([Factor(length)] if length > 1 else []), *kept[::-1]), tuple(left)


def _fused(factors: Factors) -> list[Factor]:
    """Joins the neighbours that an earlier reshape has parted."""
    fused: list[Factor] = []
    for factor in factors:
        last = fused[-1] if fused else None
        is_next = last and (factor.axis is None or last.stride == factor.size * factor.stride)
        if last and last.axis == factor.axis and is_next:
            factor = factor._replace(size=fused.pop().size * factor.size)
        fused.append(factor)
    return fused
