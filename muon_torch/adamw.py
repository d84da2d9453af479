"""The AdamW half, on torch's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from muon_core.grouping import positions_by
from muon_torch import apply
from muon_torch.entry import Entry


def step(entries: Sequence[Entry]) -> None:
    """Updates the moments, the step counters and the weights."""
    plain = []
    for entry in entries:
        if (
            entry.param.dtype != entry.dtype
            or entry.grad.dtype != entry.dtype
            or _is_cautious(entry)
        ):
            # One at a time, so that the wider copies stay small. From zero at rate -1, the kernel
            # leaves Adam's direction.
            direction = torch.zeros_like(entry.state["adam_mu"])
            _kernel([entry], [direction], rate=-1.0, decay=0.0)
            apply.step([entry], [direction])
        else:
            plain.append(entry)
    for same in positions_by((e.settings.group, e.route.decay) for e in plain).values():
        alike = [plain[i] for i in same]
        _kernel(alike, [e.param for e in alike], alike[0].settings.rate, alike[0].decay)


def _is_cautious(entry: Entry) -> bool:
    return entry.settings.options.cautious_weight_decay and entry.decay > 0


def _kernel(entries: list[Entry], weights: list[torch.Tensor], rate: Any, decay: float) -> None:
    options = entries[0].settings.options
    grads = [e.grad.to(e.dtype) for e in entries]
    mus, nus = ([e.state[slot] for e in entries] for slot in ("adam_mu", "adam_nu"))
    # The fused kernel walks memory, and would silently pair the wrong elements of other layouts.
    tensors = *weights, *grads, *mus, *nus
    compiling = torch.compiler.is_compiling()
    fused = not compiling and all((x.is_cpu or x.is_cuda) and x.is_contiguous() for x in tensors)
    adamw(
        weights,
        grads,
        mus,
        nus,
        [],
        [e.step for e in entries],
        foreach=False,
        fused=fused,
        capturable=not fused and (compiling or not weights[0].is_cpu),
        amsgrad=False,
        beta1=options.adam_b1,
        beta2=options.adam_b2,
        lr=rate,
        weight_decay=decay,
        eps=options.adam_eps,
        maximize=False,
    )
