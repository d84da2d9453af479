"""From the axes that a product contracts to the matrices of a parameter."""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from muon_core.matrix import Matrix
from muon_core.tracing.graph import Shape
from muon_core.tracing.pieces import Factor, Factors, Piece, overlap, own

_INPUT, _OUTPUT, _BATCH = "input", "output", "batch"


class Sides(NamedTuple):
    """The factors of a parameter, by their part in one product."""

    inputs: Factors
    outputs: Factors
    batch: Factors

    @classmethod
    def of(
        cls, piece: Piece, shape: Shape, summed: Collection[int], batch: Collection[int]
    ) -> "Sides | None":
        """Reads a piece of a weight of `shape`, or returns None if its sides cannot be told."""
        factor = cls._of_factor(piece, inputs_lead=0 in summed)
        if (axes := piece.by_axis(shape)) is None:
            return factor
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
        inputs, outputs, shared = (
            own(x for axis in side for x in axes[axis]) for side in (summed, free, batch)
        )
        # Stacked factors are separate matrices, however the stack of their products is used.
        sides = inputs, outputs, *piece.summed
        counts = {x: math.prod(overlap(x, y) for y in {*piece.paired}) for x in sum(sides, ())}
        if any(1 < count < x.size for x, count in counts.items()):
            return None
        shared += tuple(x for x, count in counts.items() if count > 1)
        inputs, outputs, *inner = (tuple(x for x in side if counts[x] == 1) for side in sides)
        # What joins the factors of a merged weight is the side that each of them lacks.
        inner = [side for side in inner if side]
        if inputs and outputs:  # A factor's product may be cut anyhow, as into a kernel.
            # If the other factor adds to a side, this may be an adapter or a basis of matrices.
            is_unclear = inner and any(x.axis is None for i in (*summed, *free) for x in axes[i])
            whole = cls(inputs, outputs, sum(inner, shared + piece.dropped))
            return factor or (None if is_unclear else whole)
        if inner and not outputs:
            outputs = inner.pop(0)
        return cls(sum(inner, inputs), outputs, shared + piece.dropped)

    @classmethod
    def _of_factor(cls, piece: Piece, inputs_lead: bool) -> "Sides | None":
        """Reads one of two matrices whose product is the weight, from its place in that product."""
        if not len(piece.source.shape) == piece.rank == 2 or len(piece.summed) != 1 or piece.paired:
            return None
        outer, inner = own(piece.factors), piece.summed[0]
        is_input = (piece.factors[0].axis is not None) == inputs_lead
        return cls(outer, inner, piece.dropped) if is_input else cls(inner, outer, piece.dropped)

    def matrix(self, shape: Shape) -> Matrix | None:
        """Returns the rule for a parameter of `shape`, or None if no rule can say this.

        A rule splits only outputs. So matrices that share an axis of inputs are read transposed.
        """
        parts = [self._parts(axis, length) for axis, length in enumerate(shape)]
        return _rule(parts, _INPUT, _OUTPUT) or _rule(parts, _OUTPUT, _INPUT)

    def _parts(self, axis: int, length: int) -> list[tuple[str, int]]:
        """Divides an axis, the slowest part first. What a slice left out goes with its rest."""
        named: list[tuple[Factor, str]] = [
            (factor, side)
            for side, factors in zip((_INPUT, _OUTPUT, _BATCH), self, strict=True)
            for factor in factors
            if factor.axis == axis and factor.stride < length and length % factor.stride == 0
        ]
        parts = []
        for factor, side in sorted(named, key=lambda pair: -pair[0].stride):
            parts.append((side, max(1, length // factor.stride)))
            length = factor.stride
        return parts


def _rule(parts: list[list[tuple[str, int]]], whole: str, split: str) -> Matrix | None:
    """Returns a rule whose inputs are the side `whole`, if the batch lies only in the other."""
    inputs, outputs = (
        tuple(axis for axis, found in enumerate(parts) if side in dict(found))
        for side in (whole, split)
    )
    if not (inputs and outputs) or any(side != whole for x in inputs for side, _ in parts[x]):
        return None
    rows = itertools.groupby((part for axis in outputs for part in parts[axis]), lambda x: x[0])
    runs = [(side, math.prod(length for _, length in run)) for side, run in rows]
    batches = [i for i, (side, _) in enumerate(runs) if side == _BATCH]
    if len(batches) > 1:
        return None
    count, repeats = (runs[batches[0]][1], runs[0][1] if batches[0] else 1) if batches else (1, 1)
    first, second = (x[0] if len(x) == 1 else x for x in (inputs, outputs))
    return Matrix(first, second, count, repeats)
