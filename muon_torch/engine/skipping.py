"""`skip_nonfinite`: all ranks of the job skip a step together, other pipeline stages too."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from muon_torch.params.shard import ParamShard


def any_nonfinite(shards: Sequence[ParamShard], device: torch.device) -> bool:
    """Says whether any rank has an infinite or NaN gradient. The host waits for the answer."""
    found = torch.zeros(1, dtype=torch.int32, device=device)
    for shard in shards:
        if shard.settings.options.skip_nonfinite and shard.grad.numel():
            found += ~torch.stack(shard.grad.aminmax()).isfinite().all().to(device)
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(found)
    return bool(found)
