"""What the owner of whole slabs does: matrix view, Newton-Schulz and scale."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from muon_core.grouping import positions_by
from muon_torch import scale
from muon_torch.entry import Entry
from muon_torch.newton_schulz import orthogonalize_batches
from muon_torch.plan import Run


class Task(NamedTuple):
    """Some slabs of an entry, whole, as (slabs, *outputs, *inputs)."""

    entry: Entry
    run: Run
    slabs: torch.Tensor


def directions(tasks: Sequence[Task]) -> list[torch.Tensor]:
    """Returns the direction for each task's slabs, in their shape, as new tensors."""
    results = [task.slabs for task in tasks]
    keys = [(task.entry.settings.group, task.slabs.dtype) for task in tasks]
    for same in positions_by(keys).values():
        settings = tasks[same[0]].entry.settings
        cuts = [_matrices(tasks[i]) for i in same]
        batches = [x for cut in cuts for x in cut]
        done = orthogonalize_batches(batches, settings.options.eps, settings.iteration)
        start = 0
        for i, cut in zip(same, cuts, strict=True):
            results[i] = _finish(tasks[i], done[start : start + len(cut)])
            start += len(cut)
    return results


def _matrices(task: Task) -> list[torch.Tensor]:
    view = task.entry.route.matrix_view
    return view.cut(task.slabs.reshape(-1, view.fan_out, view.fan_in))


def _finish(task: Task, parts: list[torch.Tensor]) -> torch.Tensor:
    view, options = task.entry.route.matrix_view, task.entry.settings.options
    if task.entry.neurons is not None:
        parts = _normuon(task, parts)
    scales = view.scales(options.scaling)
    parts = [scale.by_shape(x, s, options) for x, s in zip(parts, scales, strict=True)]
    return view.join(parts, torch.cat).reshape(task.slabs.shape)


def _normuon(task: Task, parts: list[torch.Tensor]) -> list[torch.Tensor]:
    entry, run, _ = task
    view, layout, options = entry.route.matrix_view, entry.layout, entry.settings.options
    assert entry.neurons is not None
    batch = tuple(side if i in view.batch else slice(None) for i, side in enumerate(layout.box()))
    stored, written = (run.pick(x[batch], view) for x in entry.neurons)
    old = view.cut(stored.reshape(-1, view.fan_out, 1))
    pairs = [scale.by_neuron(x, v, options) for x, v in zip(parts, old, strict=True)]
    # Replicas that repeat the work would each add their copy to the sum.
    repeats = layout.grid and any(layout.grid.here[axis] for axis in layout.replica_axes)
    if options.share_replicas or not repeats:
        written.copy_(view.join([v for _, v in pairs], torch.cat).reshape(written.shape))
    return [x for x, _ in pairs]
