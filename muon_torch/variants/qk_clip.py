"""QK-Clip (arXiv 2507.20534): shrinks query and key weights after their update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from muon_core import qk_clip
from muon_core.grouping import positions_by
from muon_core.variants import Variant
from muon_torch.batch import Batch, Operands, Update
from muon_torch.plan.member import Member
from muon_torch.variants import hooks


class LocalClip(qk_clip.QKClip):
    """A clip on parameters that are known to have no copies on other ranks."""


class Hooks(hooks.Hooks):
    """Turns the step's largest logits into a factor for each query and key weight and bias."""

    def __init__(self, variant: Variant, model: hooks.Context) -> None:
        super().__init__(variant, model)
        self._layers = qk_clip.find_layers(model.qk_clip, [*model.routes.values()], model.strict)
        self._factors: dict[str, torch.Tensor] = {}
        self.always_updates = self._rows = {
            target.name: torch.from_numpy(target.rows).to(model.members[target.name].home)
            for layer in self._layers.values()
            for target in layer.targets
            if target.name in model.members
        }
        alone = [name for name in self._rows if _may_have_copies(model.members[name])]
        if alone and model.unknown_replicas and not isinstance(model.qk_clip, LocalClip):
            raise ValueError(
                f"qk_clip needs the largest logits of all ranks that hold {alone[0]!r}, or their "
                "copies would drift apart, and Muon was not told which those are. Give it the DDP "
                "module, or process_group: a group of this rank alone if there are no copies."
            )

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Raises if the maxima do not fit the layers."""
        self._maxima(inputs)

    def begin(self, operands: Operands, members: Sequence[Member]) -> None:
        """Takes the maximum over micro-batches and ranks, and finds the factors."""
        maxima, layers = self._maxima(operands.inputs), list(self._layers.items())
        for place, same in positions_by(self._place(layer) for _, layer in layers).items():
            if place is None:
                continue
            (device, *grids), chosen = place, dict(layers[i] for i in same)
            flat = torch.cat([_largest(maxima.get(n, []), x, device) for n, x in chosen.items()])
            for grid in dict.fromkeys(filter(None, grids)):
                flat = operands.ordering.all_reduce(flat, grid.everyone.group, dist.ReduceOp.MAX)
            sizes = [math.prod(layer.shape) for layer in chosen.values()]
            for layer, worst in zip(chosen.values(), flat.split(sizes), strict=True):
                table = qk_clip.factors(worst, layer, self.model.qk_clip.threshold, torch)
                for name, view, _ in (x for x in layer.targets if x.name in self._rows):
                    ordered = [view.neuron_shape[i] for i in view.order]
                    factor = table[..., self._rows[name]].reshape(ordered)
                    self._factors[name] = factor.permute(view.inverse)

    def applies_to(self, member: Member) -> bool:
        """Says whether the parameter belongs to a query or key projection."""
        return member.name in self._rows

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Shrinks the heads that exceeded the threshold."""
        factor = batch.collect(self._factors)
        return update._replace(factor=factor if update.factor is None else factor * update.factor)

    def _place(self, layer: qk_clip.Layer) -> tuple[Any, ...] | None:
        """Returns a layer's device and the grids that hold it, unless this step is not for it."""
        members = (self.model.members[x.name] for x in layer.targets if x.name in self._rows)
        member = next(members, None)
        return (member.home, member.placement.grid, self.model.replicas) if member else None

    def _maxima(self, inputs: Mapping[str, Any]) -> dict[str, list[Any]]:
        return qk_clip.micro_batches(inputs["max_logits"], self._layers)


def _may_have_copies(member: Member) -> bool:
    """A mesh and a flat tensor tell of data parallelism themselves. Megatron's shards do not."""
    grid, source = member.placement.grid, member.source
    if grid is None or source.spec or source.slice:
        return grid is None
    return grid.ranks.size < dist.get_world_size()


def _largest(batches: list[Any], layer: qk_clip.Layer, device: torch.device) -> torch.Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    largest = torch.zeros(layer.shape, dtype=dtype, device=device)
    for maxima in batches:
        maxima = maxima.full_tensor() if isinstance(maxima, DTensor) else maxima
        maxima = torch.as_tensor(maxima, dtype=dtype, device=device)
        largest = largest.maximum(maxima.nan_to_num(0, 0, 0))
    return largest.reshape(-1)
