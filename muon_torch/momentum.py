"""The first stage: momentum."""

from collections.abc import Sequence

import torch

from muon_torch.entry import Entry
from muon_torch.exact import EXACT


def advance(entries: Sequence[Entry]) -> None:
    """Moves each momentum towards its gradient."""
    momenta, grads, weights = [], [], []
    for entry in entries:
        momentum, options = entry.state["momentum"], entry.settings.options
        if _is_plain(entry):
            momenta.append(momentum)
            grads.append(entry.grad)
            weights.append(1 - options.momentum)
        elif momentum.numel():
            momentum.copy_(_average(entry))
    if momenta:
        torch._foreach_lerp_(momenta, grads, weights)


def look_ahead(entry: Entry) -> torch.Tensor:
    """Returns what to orthogonalize, after `advance`. It may be the momentum itself."""
    if entry.settings.options.nesterov:
        return _average(entry)
    return entry.state["momentum"].to(entry.dtype)


def look_ahead_into(entry: Entry, out: torch.Tensor) -> None:
    """Writes `look_ahead(entry)` to `out`, in one pass where it can."""
    options = entry.settings.options
    if options.nesterov and _is_plain(entry) and not torch.compiler.is_compiling():
        torch.lerp(entry.state["momentum"], entry.grad, 1 - options.momentum, out=out)
    else:
        out.copy_(look_ahead(entry))


def _is_plain(entry: Entry) -> bool:
    one_type = entry.state["momentum"].dtype == entry.grad.dtype == entry.dtype
    return one_type and not entry.settings.options.reproducible


def _average(entry: Entry) -> torch.Tensor:
    momentum, grad = entry.state["momentum"].to(entry.dtype), entry.grad.to(entry.dtype)
    options = entry.settings.options
    if options.reproducible:
        return EXACT.average(momentum, grad, options.momentum)
    return momentum.lerp(grad, 1 - options.momentum)
