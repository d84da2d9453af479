"""The ranks on which plain tensors are replicas, as a DDP module or `process_group` tells."""

import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from muon_core.errors import bad_value
from muon_torch import private
from muon_torch.placement import megatron


class Replicas(NamedTuple):
    """What the optimizer was told of its plain tensors."""

    group: Any = None  # The ranks on which they are replicas.
    unshared: frozenset[str] = frozenset()  # The names of any that are not.
    wrapper: weakref.ref[nn.Module] | None = None  # Torch's DDP module, if that said so.
    experts: Any = None  # The ranks that have the same experts under expert parallelism.

    @classmethod
    def of(cls, params: Any, process_group: Any) -> "Replicas":
        """Reads the arguments of `Muon`."""
        if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
            raise bad_value("process_group", process_group, "a process group that has this rank")
        module = private.uncompiled(params)
        if groups := megatron.data_parallel_groups(module):
            return cls(process_group or groups[0], experts=groups[1])
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            return cls(process_group)
        ignored = frozenset(map(private.clean_name, module.parameters_to_ignore))
        return cls(process_group or module.process_group, ignored, weakref.ref(module))

    def stepping(self) -> "Replicas":
        """Returns no replicas once the wrapper allows uneven inputs, and so uneven steps."""
        wrapper = self.wrapper() if self.wrapper else None
        return Replicas() if wrapper is not None and private.is_joining(wrapper) else self
