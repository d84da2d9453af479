"""How a parameter is read as matrices."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from muon_core.errors import bad_value
from muon_core.options import check_count
from muon_core.scalings import Scaling, scale

if TYPE_CHECKING:
    Ints = int | Sequence[int]
else:
    Ints = Any  # Hydra turns a dataclass into a config by its annotations, and refuses that union.


@dataclasses.dataclass(frozen=True, repr=False)
class Matrix:
    """A rule that sends a parameter to Muon and says what its matrices are.

    Each matrix of a batch or split gets the update, scale included, that it would get as a
    parameter of its own.

    Attributes:
        inputs: The axis or axes that make up fan-in. Without `inputs` and `outputs` the parameter
            has its layer's usual layout.
        outputs: The axis or axes that make up fan-out. Axes in neither are a batch, such as
            scanned layers or experts.
        split: How the outputs divide into matrices: a number of equal ones, or their sizes.
        interleave: How often the `split` pattern repeats. Block i of each repeat joins matrix i.

    Example:
        >>> rules = {
        ...     "*.experts": Matrix(inputs=1, outputs=2),
        ...     "*.qkv.weight": Matrix(split=(512, 128, 128)),
        ... }
    """

    inputs: Ints | None = None
    outputs: Ints | None = None
    split: Ints = 1
    interleave: int = 1

    def __post_init__(self) -> None:
        if (self.inputs is None) != (self.outputs is None):
            raise ValueError(f"{self} names one side only. Give inputs and outputs, or neither.")
        for name in ("inputs", "outputs", "split"):
            value = getattr(self, name)
            if value is None and name != "split":
                continue
            items = tuple(value) if isinstance(value, Sequence) else (value,)
            if not items or not all(isinstance(x, numbers.Integral) for x in items):
                raise bad_value(f"Matrix {name}", value, "a whole number or a tuple of them")
            if name == "split" and min(items) < 1:
                raise bad_value("Matrix split", value, "a count or sizes of at least 1")
            plain = tuple(map(int, items)) if isinstance(value, Sequence) else int(value)
            object.__setattr__(self, name, plain)
        check_count("Matrix interleave", self.interleave)

    def __repr__(self) -> str:
        given = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Matrix({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"


def sides(matrix: Matrix) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the input axes and the output axes of a rule that has them."""
    given: Any = matrix.inputs, matrix.outputs
    inputs, outputs = (side if isinstance(side, tuple) else (side,) for side in given)
    return inputs, outputs


class Part(NamedTuple):
    """`repeats` adjacent blocks of `size` rows in the split pattern, from row `start`."""

    start: int
    size: int
    repeats: int


@dataclasses.dataclass(frozen=True)
class View:
    """A `Matrix` rule applied to a global shape.

    The axes, put in `order` and merged, give an array of (slabs, fan_out, fan_in). A slab is what
    travels between devices; `cut` then divides its rows into the matrices of the split.
    """

    shape: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    split: tuple[int, ...]
    interleave: int = 1

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], matrix: Matrix) -> "View":
        """Applies a rule that has its axes to the parameter `name`, or raises if it cannot fit."""

        def misfit(why: str) -> ValueError:
            return ValueError(f"{matrix} does not fit {name!r} of shape {shape}: {why}.")

        if any(not -len(shape) <= axis < len(shape) for side in sides(matrix) for axis in side):
            raise misfit(f"an axis is out of range. Use axes from 0 to {len(shape) - 1}")
        inputs, outputs = (tuple(axis % len(shape) for axis in side) for side in sides(matrix))
        if len({*outputs, *inputs}) < len(outputs) + len(inputs):
            raise misfit("an axis appears twice. Name each axis once at most")

        fan_out = math.prod(shape[axis] for axis in outputs)
        split = matrix.split
        if isinstance(split, int):
            blocks = split * matrix.interleave
            if fan_out % blocks:
                raise misfit(f"{blocks} equal blocks cannot cover {fan_out} outputs. Use a divisor")
            split = (fan_out // blocks,) * split
        if (covered := sum(split) * matrix.interleave) != fan_out:
            raise misfit(f"the split covers {covered} outputs. Use sizes that cover {fan_out}")
        return cls(shape, outputs, inputs, tuple(split), matrix.interleave)

    @functools.cached_property
    def batch(self) -> tuple[int, ...]:
        """The axes that are neither inputs nor outputs."""
        return tuple(a for a in range(len(self.shape)) if a not in self.outputs + self.inputs)

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The permutation that gives batch, then outputs, then inputs."""
        return self.batch + self.outputs + self.inputs

    @property
    def inverse(self) -> tuple[int, ...]:
        """The permutation that undoes `order`."""
        order = self.order
        return tuple(order.index(axis) for axis in range(len(order)))

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the lengths of these axes."""
        return tuple(self.shape[axis] for axis in axes)

    @functools.cached_property
    def slabs(self) -> int:
        """The size of the batch."""
        return math.prod(self.sizes(self.batch))

    @functools.cached_property
    def fan_out(self) -> int:
        """The rows of one slab."""
        return sum(self.split) * self.interleave

    @functools.cached_property
    def fan_in(self) -> int:
        """The columns of one slab."""
        return math.prod(self.sizes(self.inputs))

    def stacked(self, slabs: int) -> "View":
        """Returns the view of that many slabs, as (slabs, *outputs, *inputs)."""
        slab = self.slab
        outputs, inputs = (tuple(a + 1 for a in axes) for axes in (slab.outputs, slab.inputs))
        return View((slabs, *slab.shape), outputs, inputs, self.split, self.interleave)

    @property
    def slab(self) -> "View":
        """The view of one slab, whose axes are the outputs and then the inputs."""
        shape = self.sizes(self.outputs + self.inputs)
        axes, cut = tuple(range(len(shape))), len(self.outputs)
        return View(shape, axes[:cut], axes[cut:], self.split, self.interleave)

    @functools.cached_property
    def parts(self) -> list[Part]:
        """The split pattern, with runs of one size merged so that they can be batched."""
        parts, start = [], 0
        for size, run in itertools.groupby(self.split):
            parts.append(Part(start, size, len(list(run))))
            start += size * parts[-1].repeats
        return parts

    @functools.cached_property
    def matrices(self) -> list[tuple[int, int, int]]:
        """The (count, fan_out, fan_in) of each part."""
        return [(self.slabs * p.repeats, p.size * self.interleave, self.fan_in) for p in self.parts]

    @property
    def neuron_shape(self) -> tuple[int, ...]:
        """The shape that holds one value for each output neuron and broadcasts to `shape`."""
        return tuple(1 if axis in self.inputs else n for axis, n in enumerate(self.shape))

    def cut(self, x: Any) -> list[Any]:
        """Divides (slabs, fan_out, columns) into one (count, rows, columns) array for each part."""
        if len(self.split) == 1:
            return [x]
        slabs, _, columns = x.shape
        x = x.reshape(slabs, self.interleave, -1, columns)
        return [
            x[:, :, start : start + size * repeats]
            .reshape(slabs, self.interleave, repeats, size, columns)
            .swapaxes(1, 2)
            .reshape(slabs * repeats, self.interleave * size, columns)
            for start, size, repeats in self.parts
        ]

    def join(self, pieces: Sequence[Any], concatenate: Callable[[list[Any], int], Any]) -> Any:
        """Undoes `cut`, with the framework's `concatenate(arrays, axis)`."""
        if len(self.split) == 1:
            return pieces[0]
        columns = pieces[0].shape[-1]
        blocks = [
            piece.reshape(-1, repeats, self.interleave, size, columns)
            .swapaxes(1, 2)
            .reshape(-1, self.interleave, repeats * size, columns)
            for piece, (_, size, repeats) in zip(pieces, self.parts, strict=True)
        ]
        joined = concatenate(blocks, 2) if len(blocks) > 1 else blocks[0]
        return joined.reshape(-1, self.fan_out, columns)

    def matrix_sums(self, neurons: Any, xp: Any) -> Any:
        """Gives each neuron of an array in `neuron_shape` the sum over its whole matrix."""
        rows = xp.moveaxis(neurons, self.order, tuple(range(len(self.order))))
        parts = self.cut(rows.reshape(self.slabs, self.fan_out, 1))
        sums = [xp.broadcast_to(x.sum(axis=1, keepdims=True), x.shape) for x in parts]
        joined = self.join(sums, xp.concatenate).reshape(rows.shape)
        return xp.moveaxis(joined, tuple(range(len(self.order))), self.order)

    def scales(self, scaling: Scaling) -> list[float]:
        """Returns the scale of each part's update."""
        return [scale(scaling, fan_out, fan_in) for _, fan_out, fan_in in self.matrices]

    def scale(self, scaling: Scaling) -> float | np.ndarray:
        """Returns the scale as one number or, where parts differ, an array that broadcasts."""
        scales = self.scales(scaling)
        if len(set(scales)) == 1:
            return scales[0]
        rows = np.tile(np.repeat(scales, [p.size * p.repeats for p in self.parts]), self.interleave)
        sizes = [self.shape[axis] if axis in self.outputs else 1 for axis in self.order]
        return rows.reshape(sizes).transpose(self.inverse)
