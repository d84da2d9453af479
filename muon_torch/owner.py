"""What the owner of whole slabs does: matrix view, Newton-Schulz and scale."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from muon_core.grouping import positions_by
from muon_core.matrix import View
from muon_torch import scale
from muon_torch.blocks import Blocks
from muon_torch.entry import Entry, Neurons
from muon_torch.newton_schulz import orthogonalize_batches
from muon_torch.plan import Run


class Task(NamedTuple):
    """Runs of one view and one group, and their whole slabs as (slabs, *outputs, *inputs)."""

    runs: Sequence[Run]
    slabs: torch.Tensor


def directions(
    entries: Sequence[Entry], tasks: Sequence[Task], blocks: Blocks | None = None
) -> list[torch.Tensor]:
    """Returns the direction for each task's slabs, which it may overwrite, in their shape."""
    results = [task.slabs for task in tasks]
    firsts = [entries[task.runs[0].entry] for task in tasks]
    for same in positions_by((e.settings.group, e.dtype) for e in firsts).values():
        settings = firsts[same[0]].settings
        cuts = [_matrices(tasks[i].slabs, firsts[i].route.matrix_view) for i in same]
        batches = [x for cut in cuts for x in cut]
        done = orthogonalize_batches(batches, settings.options.eps, settings.iteration, blocks)
        start = 0
        for i, cut in zip(same, cuts, strict=True):
            results[i] = _finish(entries, tasks[i], done[start : start + len(cut)])
            start += len(cut)
    return results


def _matrices(slabs: torch.Tensor, view: View) -> list[torch.Tensor]:
    return view.cut(slabs.reshape(-1, view.fan_out, view.fan_in))


def _finish(entries: Sequence[Entry], task: Task, parts: list[torch.Tensor]) -> torch.Tensor:
    first = entries[task.runs[0].entry]
    view, options = first.route.matrix_view, first.settings.options
    if options.normuon:
        parts = _normuon(entries, task.runs, parts)
    scales = view.scales(options.scaling)
    parts = [scale.by_shape(x, s, options) for x, s in zip(parts, scales, strict=True)]
    return view.join(parts, torch.cat).reshape(task.slabs.shape)


def _normuon(
    entries: Sequence[Entry], runs: Sequence[Run], parts: list[torch.Tensor]
) -> list[torch.Tensor]:
    first = entries[runs[0].entry]
    view, options = first.route.matrix_view, first.settings.options
    neurons = [_neurons(entries[run.entry], run) for run in runs]
    old = view.cut(torch.cat([stored for stored, _ in neurons]).reshape(-1, view.fan_out, 1))
    pairs = [scale.by_neuron(x, v, options) for x, v in zip(parts, old, strict=True)]
    new = view.join([v for _, v in pairs], torch.cat).split([run.slabs for run in runs])
    for run, (_, written), mean_square in zip(runs, neurons, new, strict=True):
        # Replicas that repeat the work would each add their copy to the sum.
        layout = entries[run.entry].layout
        repeats = layout.grid and any(layout.grid.here[axis] for axis in layout.replica_axes)
        if options.share_replicas or not repeats:
            written.copy_(mean_square.reshape(written.shape))
    return [x for x, _ in pairs]


def _neurons(entry: Entry, run: Run) -> Neurons:
    assert entry.neurons is not None
    view, box = entry.route.matrix_view, entry.layout.box()
    batch = tuple(side if i in view.batch else slice(None) for i, side in enumerate(box))
    return Neurons(*(run.pick(x[batch], view) for x in entry.neurons))
