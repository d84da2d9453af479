"""The AdamW half, on torch's fused kernel wherever that can run."""

import math
from typing import Any

import torch

from muon_core.options import Options
from muon_torch import private
from muon_torch.batch import Batch, copy
from muon_torch.ops import store_at_random
from muon_torch.plan.chunks import Fused
from muon_torch.plan.member import GRAD

_MOMENTS = "adam_mu", "adam_nu"


def fused_step(batch: Batch, fused: Fused) -> None:
    """Updates the moments and the weights of chunks that have the rate and decay of `batch`."""
    tensors = batch.operands.tensors
    arrays = [
        [tensors[at] if window is None else window.of(tensors[at]) for at, window in places]
        for places in fused.places
    ]
    _kernel(arrays, batch.options, batch.rate, batch.decay)


def direction(batch: Batch) -> torch.Tensor:
    """Moves the two moments of one chunk, and returns Adam's direction."""
    dtype = batch.first.dtype
    grads, *wide = ([x.to(dtype) for x in batch.pieces(slot)] for slot in (GRAD, *_MOMENTS))
    x = batch.blank().zero_()
    # A step from zero at rate -1 leaves just that.
    _kernel([[x], grads, *wide, batch.counters()], batch.options, rate=-1.0, decay=0.0)
    for slot, moments in zip(_MOMENTS, wide, strict=True):
        (stored,) = batch.pieces(slot)
        if stored.dtype == torch.bfloat16:  # To the nearest, a decay by 0.999 would never show.
            store_at_random(batch, slot, moments)
        elif stored.dtype != dtype:
            copy(moments, [stored])
    return x


def _kernel(arrays: list[list[torch.Tensor]], options: Options, rate: Any, decay: float) -> None:
    """Takes the weights, gradients, both moments and steps. The steps have been counted."""
    weights, grads, mus, nus, steps = arrays
    b1, b2, first = options.adam_b1, options.adam_b2, weights[0]
    if torch.is_tensor(rate):
        rate = rate.reshape(()) if rate.is_cpu else rate.reshape(()).to(first.device, torch.float32)
    # The fused kernel walks memory, and would silently pair the wrong elements of other layouts.
    is_dense = all(map(torch.Tensor.is_contiguous, (*weights, *grads, *mus, *nus)))
    if is_dense and (first.is_cpu or first.is_cuda) and not options.adam_eps_root:
        numbers = {"beta1": b1, "beta2": b2, "weight_decay": decay, "eps": options.adam_eps}
        tensors: Any = weights, grads, mus, nus, [], steps
        private.fused_adamw_(*tensors, lr=rate, amsgrad=False, maximize=False, **numbers)
        return
    # Torch's other paths either read the step counter on the host or refuse some devices.
    for w, grad, mu, nu, counter in zip(*arrays, strict=True):
        step = counter.to(mu.dtype)
        mu.lerp_(grad, 1 - b1)
        nu.mul_(b2).addcmul_(grad, grad, value=1 - b2)
        square = nu.div(_weight_so_far(b2, step))
        if options.adam_eps_root:
            square.add_(options.adam_eps_root)
        root = square.sqrt_().add_(options.adam_eps)
        w.sub_(mu.div(root.mul_(_weight_so_far(b1, step))).add_(w, alpha=decay).mul_(rate))


def _weight_so_far(decay: float, step: torch.Tensor) -> torch.Tensor:
    """Returns 1 - decay^step, which computed as written loses three digits for 0.999."""
    return -torch.expm1(step * (math.log(decay) if decay else -math.inf))
