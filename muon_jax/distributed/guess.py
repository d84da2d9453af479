"""Chooses a layout that the compiler can reach cheaply from one that we do not know.

XLA moves one mesh axis from one array axis to another with an all-to-all. Asked to move several at
once, it gathers the whole array on every device. So the mesh axes move one at a time, while the
rest stay wherever they are. All but the last go to new array axes, which no other can be on.
"""

import dataclasses
from typing import NamedTuple

from jax.sharding import PartitionSpec

from muon_core.matrix import View
from muon_jax.params.layout import Axes, Matrices


class Guess(NamedTuple):
    """How a stack goes to the exchange.

    Attributes:
        matrices: Its view, with the new axes, and its layout in the exchange.
        stages: The specs that it passes through on the way there.
    """

    matrices: Matrices
    stages: list[PartitionSpec]


@dataclasses.dataclass
class _Axis:
    """An axis of the stack, or a part of the axis `origin` that was split off for one mesh axis."""

    origin: int
    length: int
    sharded_by: Axes
    is_new: bool = False


def guess(member: Matrices, count: int) -> Guess:
    """Plans for a stack of `count` arrays like `member`.

    A mesh axis goes to the batch if it divides that, since the matrices are then whole on their
    owners and the exchange has nothing left to move.
    """
    view, layout = member
    assert layout.mesh is not None
    axes = [
        _Axis(i, length, sharded_by)
        for i, length, sharded_by in zip(
            range(-1, len(view.shape)), (count, *view.shape), ((), *layout.axes), strict=True
        )
    ]
    longest_first = sorted(view.outputs + view.inputs, key=lambda i: -view.shape[i])
    preferred = [axes[i + 1] for i in (*view.batch, -1, *longest_first)]
    # Minor axes go first: what remains of a spec such as ("data", "fsdp") must be a prefix of it.
    waiting = [name for name in layout.auto if layout.size([name]) > 1]
    moved = []
    while waiting:
        name = waiting.pop()
        splits = bool(waiting) and layout.mesh.are_all_axes_auto
        for axis in preferred:
            # The waiting mesh axes may be on this axis, and must still divide what is left of it.
            others = waiting if splits and axis.origin >= 0 else []
            if axis.length % layout.size([name, *axis.sharded_by, *others]):
                continue
            if splits:
                size = layout.size([name])
                axis.length //= size
                axes.insert(axes.index(axis) + 1, _Axis(axis.origin, size, (name,), is_new=True))
                moved.append(name)
            else:
                axis.sharded_by += (name,)
            break

    stages = [
        PartitionSpec(*(_entry(axis, moved[: i + 1]) for axis in axes)) for i in range(len(moved))
    ]
    outputs, inputs = (
        tuple(i for origin in side for i, axis in enumerate(axes) if axis.origin == origin)
        for side in (view.outputs, view.inputs)
    )
    shape = tuple(axis.length for axis in axes)
    stacked = View(shape, outputs, inputs, view.split, view.interleave)
    return Guess(Matrices(stacked, layout.with_axes(a.sharded_by for a in axes)), stages)


def _entry(axis: _Axis, moved: list[str]) -> object:
    if axis.is_new and axis.sharded_by[0] in moved:
        return axis.sharded_by
    return PartitionSpec.UNCONSTRAINED
