"""The AdamW half, on torch's fused kernel wherever that can run."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from muon_core.grouping import positions_by
from muon_torch.params.batch import Batch
from muon_torch.params.ops import store_at_random
from muon_torch.params.shard import ParamShard


def can_fuse(shard: ParamShard) -> bool:
    """Says whether torch's kernel can do this shard's whole update."""
    one_type = shard.param.dtype == shard.grad.dtype == shard.traits.dtype
    one_type = one_type and shard.state["adam_mu"].dtype == shard.traits.dtype
    in_place = one_type and not shard.settings.options.offload_state
    return in_place and all(hooks.variant.only_rescales for hooks in shard.variants)


def fused_step(shards: Sequence[ParamShard]) -> None:
    """Updates the moments, the step counters and the weights."""
    for same in positions_by(s.rate_key for s in shards).values():
        alike = [shards[i] for i in same]
        _kernel(alike, [s.param for s in alike], alike[0].rate, alike[0].decay)


def direction(batch: Batch) -> torch.Tensor:
    """Moves the two moments and the step counter of one shard, and returns Adam's direction."""
    (shard,) = batch.pieces
    wide = {slot: shard.state[slot].to(shard.traits.dtype) for slot in ("adam_mu", "adam_nu")}
    x = torch.zeros_like(wide["adam_mu"])
    # A step from zero at rate -1 leaves just that.
    _kernel([shard._replace(state=wide)], [x], rate=-1.0, decay=0.0)
    for slot, moment in wide.items():
        stored = shard.state[slot]
        if stored.dtype == torch.bfloat16:  # To the nearest, a decay by 0.999 would never show.
            store_at_random(stored, moment, *batch.dice(slot))
        elif stored.dtype != moment.dtype:
            stored.copy_(moment)
    return x


def _kernel(shards: list[ParamShard], weights: list[torch.Tensor], rate: Any, decay: float) -> None:
    options = shards[0].settings.options
    grads = [s.grad.to(s.traits.dtype) for s in shards]
    mus, nus = ([s.state[slot] for s in shards] for slot in ("adam_mu", "adam_nu"))
    # The fused kernel walks memory, and would silently pair the wrong elements of other layouts.
    tensors = *weights, *grads, *mus, *nus
    if all((x.is_cpu or x.is_cuda) and x.is_contiguous() for x in tensors):
        adamw(
            weights,
            grads,
            mus,
            nus,
            [],
            [s.step for s in shards],
            fused=True,
            amsgrad=False,
            beta1=options.adam_b1,
            beta2=options.adam_b2,
            lr=rate,
            weight_decay=decay,
            eps=options.adam_eps,
            maximize=False,
        )
        return
    # Torch's other paths either read the step counter on the host or refuse some devices.
    b1, b2 = options.adam_b1, options.adam_b2
    rate = rate.reshape(()) if torch.is_tensor(rate) else rate
    for shard, w, grad, mu, nu in zip(shards, weights, grads, mus, nus, strict=True):
        step = shard.step.add_(1).to(mu.dtype)
        mu.lerp_(grad, 1 - b1)
        nu.mul_(b2).addcmul_(grad, grad, value=1 - b2)
        root = nu.div(_weight_so_far(b2, step)).sqrt_().add_(options.adam_eps)
        w.sub_(mu.div(root.mul_(_weight_so_far(b1, step))).add_(w, alpha=decay).mul_(rate))


def _weight_so_far(decay: float, step: torch.Tensor) -> torch.Tensor:
    """Returns 1 - decay^step, which computed as written loses three digits for 0.999."""
    return -torch.expm1(step * (math.log(decay) if decay else -math.inf))
