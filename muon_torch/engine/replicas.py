"""The ranks on which plain tensors are replicas, and the check that their gradients agree."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from muon_core.errors import bad_value
from muon_core.grouping import positions_by
from muon_core.routing import MUON
from muon_torch import private
from muon_torch.params import layers
from muon_torch.params.shard import ParamShard

_SAMPLE = 256
# Ranks that repeat a backward pass, as under tensor parallelism, may round it differently.
_TOLERANCE = 0.05


class Replicas(NamedTuple):
    """What the optimizer was told of its plain tensors.

    Attributes:
        group: The ranks on which they are replicas, or None.
        unshared: The names of any that are not.
        wrapper: The DDP module that said so.
    """

    group: Any = None
    unshared: frozenset[str] = frozenset()
    wrapper: weakref.ref[nn.Module] | None = None

    @classmethod
    def of(cls, params: Any, process_group: Any) -> "Replicas":
        """Reads the arguments of `Muon`."""
        if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
            raise bad_value("process_group", process_group, "a process group that has this rank")
        module = private.uncompiled(params)
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            return cls(process_group)
        ignored = frozenset(map(layers.clean_name, module.parameters_to_ignore))
        return cls(process_group or module.process_group, ignored, weakref.ref(module))

    @property
    def may_leave(self) -> bool:
        """Whether the wrapper allows uneven inputs, so that some ranks take fewer steps."""
        wrapper = self.wrapper() if self.wrapper else None
        return wrapper is not None and private.is_joining(wrapper)


def compare(shards: Sequence[ParamShard]) -> tuple[ValueError | None, bool]:
    """Compares the gradients of the replicas that divide these matrices. The host waits for that.

    Returns:
        An error if they differ, and whether any gradient was not zero, and so could show it.
    """
    shared = [
        shard
        for shard in shards
        if shard.layout.replica_axes and shard.settings.options.share_replicas
        if shard.grad.numel() and private.has_values(shard.grad)
    ]
    matrices = [shard for shard in shared if shard.route.rule == MUON]
    names, is_shown = _differing(matrices)
    if matrices and not is_shown:  # A head of zeros passes no gradient on at first.
        names, is_shown = _differing(shared)
    if not names:
        return None, is_shown or not matrices
    return ValueError(
        f"The replicas of {names[0]!r} have different gradients, so Muon cannot divide the work "
        "among them. Average the gradients over those ranks before the step, as DDP does. If the "
        "ranks are meant to differ, as in local SGD, pass share_replicas=False."
    ), True


def _differing(shared: Sequence[ParamShard]) -> tuple[list[str], bool]:
    """Takes one small all-reduce for each set of replicas. Also says if any is not zero."""
    names, is_shown = [], False
    places = ((x.layout.grid, x.layout.replica_axes, x.grad.device) for x in shared)
    for (grid, axes, _), same in positions_by(places).items():
        assert grid is not None
        ours = torch.stack([_fingerprint(shared[i].grad) for i in same])
        extremes = torch.stack([ours, -ours])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=grid.peers(axes).group)
        extremes = extremes.cpu().double()
        spread, size = extremes.sum(0), extremes.abs().amax(0)
        differ = spread[:, 0] > _TOLERANCE * size[:, 0]
        differ |= spread[:, 1:].norm(dim=1) > _TOLERANCE * size[:, 1:].norm(dim=1)
        names += [shared[i].route.param.name for i, x in zip(same, differ, strict=True) if x]
        is_shown = is_shown or bool(size.any())
    return names, is_shown


def _fingerprint(grad: torch.Tensor) -> torch.Tensor:
    """Returns the mean magnitude, and entries from all over the gradient."""
    flat = grad.flatten()
    sample = flat[:: -(-len(flat) // _SAMPLE) | 1].float()
    size = torch.linalg.vector_norm(flat, 1, dtype=torch.promote_types(flat.dtype, torch.float32))
    both = torch.cat([size.float().reshape(1) / len(flat), sample])
    return nn.functional.pad(both, (0, _SAMPLE - len(sample))).nan_to_num(0, 0, 0)
