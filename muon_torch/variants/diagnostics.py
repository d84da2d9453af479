"""Diagnostics: a variant that only measures."""

from collections.abc import Callable, Sequence

import torch

from muon_core.arithmetic import diagnostics
from muon_core.grouping import positions_by
from muon_core.variants import Variant
from muon_torch.batch import Batch, Operands, Update
from muon_torch.ops import Ops
from muon_torch.plan.member import Member
from muon_torch.variants import hooks


class Hooks(hooks.Hooks):
    """Adds up our share of each parameter's sums of squares, and reduces them all at the end."""

    def __init__(self, variant: Variant, model: hooks.Context) -> None:
        super().__init__(variant, model)
        self._parts: dict[Member, torch.Tensor] = {}
        self._sums: dict[Member, torch.Tensor] = {}  # A CUDA graph writes to the same ones again.

    def figures(self) -> dict[str, dict[str, torch.Tensor]]:
        """Returns the figures of each parameter's latest step."""
        found: dict[str, dict[str, torch.Tensor]] = {}
        for x, sums in self._sums.items():  # Modules in separate groups can repeat a name.
            name = f"{x.name} (group {x.group})" if x.name in found else x.name
            found[name] = diagnostics.figures(sums.unbind(), x.view, x.options.dion_fraction)
        return found

    def begin(self, operands: Operands, members: Sequence[Member]) -> None:
        """Notes the parameters that step, without changing their figures yet."""
        shape, ours = [len(diagnostics.FIGURES)], (x for x in members if self in x.hooks)
        self._parts = {x: torch.zeros(shape, dtype=torch.float32, device=x.home) for x in ours}

    def on_owner(self, batch: Batch, direction: torch.Tensor) -> None:
        """Measures how far the singular values are from 1."""
        first, view, kept = batch.first, batch.view, batch.plan.kind.kept
        slabs = direction.reshape(-1, view.fan_out, view.fan_in).to(first.ns_dtype)
        found = diagnostics.deviations(slabs, view, kept, _gram, Ops(direction.device))
        # The sum over the ranks is divided by the replicas, which is right if each has measured.
        self._add(batch, 3, found * (_replicas(first) if batch.options.share_replicas else 1))

    def measure(self, batch: Batch, update: Update, momentum: Callable[[], torch.Tensor]) -> None:
        """Adds up the squares of our shards."""
        step = batch.stack(update.direction.views()).mul_(update.gain)
        for figure, x in enumerate((step, batch.stack(batch.weights()), momentum())):
            self._add(batch, figure, x.square_().sum(tuple(range(1, x.ndim))))

    def end(self, operands: Operands) -> None:
        """Completes the sums, with one reduce for each grid."""
        members = [*self._parts]
        places = positions_by((x.placement.peers().group, x.home) for x in members)
        for (group, _), same in places.items():
            totals = torch.stack([self._parts[members[i]] for i in same])
            for i, total in zip(same, operands.ordering.all_reduce(totals, group), strict=True):
                total = total / _replicas(members[i])
                self._sums.setdefault(members[i], total).copy_(total)

    def _add(self, batch: Batch, figure: int, by_slab: torch.Tensor) -> None:
        for run, x in zip(batch.plan.runs, by_slab.split(batch.plan.sizes), strict=True):
            self._parts[run.member][figure] += x.sum().to(run.member.home)


def _replicas(member: Member) -> int:
    grid = member.placement.grid
    return len(grid.coordinates(member.placement.replica_axes)) if grid else 1


def _gram(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.mT).to(torch.promote_types(x.dtype, torch.float32))
