"""How the elements of a parameter in the file correspond to those of one in the model."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from muon_core.interop.name_map import Purpose
from muon_core.interop.record import CONVOLUTION, DENSE, PLAIN, TRANSPOSED, UNKNOWN, Record
from muon_core.matrix import View

Order = tuple[int, ...]


class MisfitError(Exception):
    """Two parameters have one name, but their elements cannot be matched."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A parameter, one layer of a stacked one, or one part of a fused one.

    Attributes:
        record: The parameter.
        layer: The (axis, index) of each stacked axis.
        part: The (axis, start, stop) that a part covers.
    """

    record: Record
    layer: tuple[tuple[int, int], ...] = ()
    part: tuple[int, int, int] | None = None

    @property
    def box(self) -> tuple[slice, ...]:
        """Where it lies in the parameter."""
        sides = {axis: slice(index, index + 1) for axis, index in self.layer}
        if self.part:
            sides[self.part[0]] = slice(*self.part[1:])
        return tuple(sides.get(axis, slice(0, n)) for axis, n in enumerate(self.record.shape))

    @property
    def axes(self) -> Order:
        """The axes of the parameter that one layer has."""
        return tuple(a for a in range(len(self.record.shape)) if a not in dict(self.layer))

    def sizes(self, axes: Sequence[int] | None = None) -> tuple[int, ...]:
        """Returns its lengths along these axes of the parameter, or else its shape."""
        box = self.box
        return tuple(box[a].stop - box[a].start for a in (self.axes if axes is None else axes))

    def __str__(self) -> str:
        what = "a part of " if self.part else "each layer of " if self.layer else ""
        return f"{what}{self.record.name!r} of shape {self.record.shape}"


@dataclasses.dataclass(frozen=True)
class Link:
    """Two pieces that hold the same elements in the same sequence, once their axes are in order."""

    source: Piece
    target: Piece
    source_order: Order
    target_order: Order

    def move(self, x: np.ndarray) -> np.ndarray:
        """Turns the source's box of an array into the target's."""
        before = (*dict(self.source.layer), *self.source_order)
        after = (*dict(self.target.layer), *self.target_order)
        return (
            x.transpose(before)
            .reshape(self.target.sizes(after))
            .transpose(np.argsort(after).tolist())
        )

    @property
    def neuron_box(self) -> tuple[slice, ...]:
        """Where the target lies in an array that has one value for each of its neurons."""
        assert self.target.record.view is not None
        inputs = self.target.record.view.inputs
        return tuple(slice(0, 1) if a in inputs else s for a, s in enumerate(self.target.box))

    def neurons(self) -> np.ndarray | None:
        """Returns the flat index of the source's neuron for each of the target's.

        It is None if Muon would not see the same matrices in both.
        """
        source, target = self.source.record.view, self.target.record.view
        assert source is not None and target is not None
        numbers = np.arange(source.slabs * source.fan_out, dtype=np.int32)
        moved = self.move(
            np.broadcast_to(numbers.reshape(source.neuron_shape), source.shape)[self.source.box]
        )
        found = moved.min(target.inputs, keepdims=True)
        if {source.fan_in, math.prod(self.target.sizes(target.inputs))} != {target.fan_in} or (
            found != moved.max(target.inputs, keepdims=True)
        ).any():
            return None
        # Two matrices that share a row must share all of their rows.
        theirs, ours = _matrix_numbers(source).ravel(), _matrix_numbers(target)
        meetings = np.stack([theirs[found].ravel(), ours[self.neuron_box].ravel()])
        (a, b), shared = np.unique(meetings, axis=1, return_counts=True)
        whole = (shared == np.bincount(theirs)[a]) & (shared == np.bincount(ours.ravel())[b])
        return found if whole.all() else None


def link(
    source: Piece,
    target: Piece,
    given: tuple[Order | None, Order | None],
    same_framework: bool,
    purpose: Purpose,
) -> Link:
    """Finds how two pieces correspond. `given` holds the order of axes that a user gave for one."""
    pieces = source, target
    layers = {piece.record.layer for piece in pieces}
    if given != (None, None):
        orders = [_given_order(*pair, purpose) for pair in zip(pieces, given, strict=True)]
    elif _stored_alike(source, target, same_framework):
        orders = [source.axes, target.axes]
    elif TRANSPOSED in layers:
        orders = _transposed_orders(source, target, purpose)
    elif CONVOLUTION in layers and UNKNOWN not in layers and len(source.axes) == len(target.axes):
        orders = [_convolution_order(piece) for piece in pieces]
    elif (one := _sides(source)) and (other := _sides(target)):
        return _link_matrices(source, target, one, other, purpose)
    else:
        orders = [_order_by_shape(source, target, purpose), target.axes]
    if not regroups(source.sizes(orders[0]), target.sizes(orders[1])):
        raise misshapen(pieces, purpose)
    return Link(source, target, *orders)


def _stored_alike(source: Piece, target: Piece, same_framework: bool) -> bool:
    leaves = {piece.record.name.rpartition(".")[2] for piece in (source, target)}
    if same_framework and len(leaves) == 1 and source.sizes() == target.sizes():
        return True
    # A kernel that is paired with a table may be a lookup, or the head that is tied to it.
    is_plain = PLAIN in (source.record.layer, target.record.layer) and "kernel" not in leaves
    return is_plain or min(len(source.axes), len(target.axes)) < 2


def _given_order(piece: Piece, order: Order | None, purpose: Purpose) -> Order:
    if order is not None and len(order) != len(piece.axes):
        given = f"{purpose.keyword} gives the axes {order}"
        raise MisfitError(f"{given}, but {piece} has {len(piece.axes)}")
    return piece.axes if order is None else tuple(piece.axes[i] for i in order)


def _convolution_order(piece: Piece) -> Order:
    """Returns (out, in, *window), which Flax stores as (*window, in, out)."""
    axes = piece.axes
    return (axes[-1], axes[-2], *axes[:-2]) if piece.record.inputs_first else axes


def _transposed_orders(source: Piece, target: Piece, purpose: Purpose) -> list[Order]:
    """Returns (in, out, *window), as the target has it, but for any flip of the window."""
    pieces = source, target
    if purpose.moves_values or target.record.layer != TRANSPOSED:
        raise undecided(pieces, "frameworks store transposed convolutions in several ways", purpose)
    outputs, inputs, *window = _convolution_order(source)
    usual, swapped = (inputs, outputs, *window), (outputs, inputs, *window)
    if not source.record.inputs_first or source.sizes(swapped) != target.sizes():
        return [usual, target.axes]
    if source.sizes(usual) == target.sizes() and source.sizes([inputs]) != (1,):
        places = (tuple(map(source.axes.index, order)) for order in (usual, swapped))
        why = "its axes are {} in Flax by default, and {} with transpose_kernel=True"
        raise undecided(pieces, why.format(*places), purpose)
    return [swapped, target.axes]


def _sides(piece: Piece) -> tuple[Order, Order] | None:
    """Returns the axes that make up the rows and the columns, if they are known."""
    record, axes = piece.record, piece.axes
    if record.layout and set(dict(piece.layer)) <= set(record.layout.batch):
        rows = record.layout.batch + record.layout.outputs
        return tuple(a for a in rows if a in axes), record.layout.inputs
    if record.inputs_first and (
        record.layer == CONVOLUTION or (record.layer, len(axes)) == (DENSE, 2)
    ):
        return axes[-1:], axes[:-1]  # Flax's DenseGeneral can look like a convolution.
    return (axes[:1], axes[1:]) if (record.layer, len(axes)) == (DENSE, 2) else None


def _link_matrices(
    source: Piece,
    target: Piece,
    one: tuple[Order, Order],
    other: tuple[Order, Order],
    purpose: Purpose,
) -> Link:
    if (
        min(len(one[1]), len(other[1])) > 1
        and source.record.inputs_first != target.record.inputs_first
    ):
        raise undecided((source, target), "both have several input axes", purpose)
    if not all(regroups(source.sizes(a), target.sizes(b)) for a, b in zip(one, other, strict=True)):
        raise misshapen((source, target), purpose)
    return Link(source, target, one[0] + one[1], other[0] + other[1])


def _order_by_shape(source: Piece, target: Piece, purpose: Purpose) -> Order:
    """Returns the only order of the source's axes that gives the target's shape."""
    ones = tuple(a for a in source.axes if source.sizes([a]) == (1,))
    orders = itertools.permutations(a for a in source.axes if a not in ones)
    fits = [o for o in orders if source.sizes(o) == tuple(n for n in target.sizes() if n != 1)]
    if len(fits) == 1:
        return ones + fits[0]
    if math.prod(source.sizes()) != math.prod(target.sizes()):
        raise misshapen((source, target), purpose)
    raise undecided((source, target), "the layer is not recognised", purpose)


def regroups(a: Sequence[int], b: Sequence[int]) -> bool:
    """Says whether one shape is the other with some adjacent axes merged."""
    one, other = ({math.prod(shape[:n]) for n in range(len(shape) + 1)} for shape in (a, b))
    return math.prod(a) == math.prod(b) and (one <= other or other <= one)


def _matrix_numbers(view: View) -> np.ndarray:
    """Returns the number of the matrix that each neuron belongs to."""
    count = len(view.split)
    rows = np.tile(np.repeat(np.arange(count), view.split), view.interleave)
    numbers = count * np.arange(view.slabs)[:, None] + rows
    return numbers.reshape([view.neuron_shape[a] for a in view.order]).transpose(view.inverse)


def misshapen(pieces: Sequence[Piece], purpose: Purpose) -> MisfitError:
    """Returns the error for two pieces whose shapes do not fit."""
    return MisfitError(f"{pieces[0]} in {purpose.places[0]} does not fit {pieces[1]}")


def undecided(pieces: Sequence[Piece], why: str, purpose: Purpose) -> MisfitError:
    """Returns the error for two pieces that fit in several ways."""
    return MisfitError(
        f"it is ambiguous how {pieces[0]} in {purpose.places[0]} lies in {pieces[1]}, as {why}. "
        f"Give the order of the axes, as in {purpose.keyword}={{jax_name: (torch_name, (1, 0))}} "
        "for a transpose"
    )
