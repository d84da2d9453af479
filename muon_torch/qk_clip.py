"""QK-Clip: shrinks query and key weights after their update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from muon_core import qk_clip
from muon_core.grouping import positions_by
from muon_torch import apply
from muon_torch.entry import Entry
from muon_torch.mesh import Grid


class Clipper:
    """The attention layers of one model, with the row table of each of their `targets`."""

    def __init__(
        self,
        layers: Mapping[str, qk_clip.Layer],
        threshold: float,
        places: Mapping[str, tuple[torch.device, tuple[Grid, ...]]],
    ) -> None:
        """`places` gives each parameter's device and the meshes over which its maxima differ."""
        self.layers, self._threshold = layers, threshold
        self._places = [places[layer.targets[0].name] for layer in layers.values()]
        self.targets = {
            target.name: torch.from_numpy(target.rows).to(places[target.name][0])
            for layer in layers.values()
            for target in layer.targets
        }

    def clip(self, entries: Sequence[Entry], maxima: Mapping[str, list[Any]]) -> None:
        """Takes the maximum over micro-batches and ranks, and scales the heads that exceed it."""
        by_name, layers = {e.route.param.name: e for e in entries}, list(self.layers.items())
        for (device, grids), same in positions_by(self._places).items():
            shapes = [layers[i][1].shape for i in same]
            flat = torch.cat(
                [_largest(maxima.get(layers[i][0], []), layers[i][1], device) for i in same]
            )
            for grid in grids:
                dist.all_reduce(flat, dist.ReduceOp.MAX, group=grid.everyone.group)
            for i, worst in zip(same, flat.split([*map(math.prod, shapes)]), strict=True):
                table = qk_clip.factors(worst, layers[i][1], self._threshold, torch)
                for target in layers[i][1].targets:
                    if entry := by_name.get(target.name):
                        self._scale(entry, target, table)

    def _scale(self, entry: Entry, target: qk_clip.Target, table: torch.Tensor) -> None:
        view = target.view
        factor = table[..., self.targets[target.name]].reshape(
            [view.neuron_shape[i] for i in view.order]
        )
        factor = factor.to(entry.dtype).permute(view.inverse).expand(view.shape)
        apply.store(entry, apply.load(entry).mul_(factor[entry.layout.box()]))


def _largest(batches: list[Any], layer: qk_clip.Layer, device: torch.device) -> torch.Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    largest = torch.zeros(layer.shape, dtype=dtype, device=device)
    for maxima in batches:
        maxima = maxima.full_tensor() if isinstance(maxima, DTensor) else maxima
        maxima = torch.as_tensor(maxima, dtype=dtype, device=device)
        largest = largest.maximum(maxima.nan_to_num(0, 0, 0))
    return largest.reshape(-1)
