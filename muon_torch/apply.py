"""The last stage: from a direction to new weights."""

from collections.abc import Sequence

import torch

from muon_core.grouping import positions_by
from muon_core.routing import MUON
from muon_torch.entry import Entry
from muon_torch.exact import EXACT


def step(entries: Sequence[Entry], directions: Sequence[torch.Tensor]) -> None:
    """Does W -= rate (direction + decay W), and may overwrite the directions."""
    for same in positions_by((e.settings.group, e.route.decay) for e in entries).values():
        first = entries[same[0]]
        rate, decay, options = first.settings.rate, first.decay, first.settings.options
        weights = [load(entries[i]) for i in same]
        steps = [_in_working_type(directions[i], entries[i]) for i in same]
        decayed = weights
        if decay and options.cautious_weight_decay:
            # arXiv 2510.12402: decay never opposes the direction.
            decayed = [
                w.where(x.sign() * w.sign() >= 0, 0) for w, x in zip(weights, steps, strict=True)
            ]

        if options.reproducible and first.route.rule == MUON:
            for weight, x, w in zip(weights, steps, decayed, strict=True):
                update = EXACT.times(-rate, EXACT.combine(1.0, x, decay, w) if decay else x)
                weight.copy_(EXACT.flush(EXACT.flush(weight) + update))
        else:
            if decay:
                torch._foreach_add_(steps, decayed, alpha=decay)
            if isinstance(rate, torch.Tensor):
                torch._foreach_mul_(steps, rate.reshape(()))
            torch._foreach_add_(
                weights, steps, alpha=-1 if isinstance(rate, torch.Tensor) else -rate
            )
        for i, weight in zip(same, weights, strict=True):
            store(entries[i], weight)


def load(entry: Entry) -> torch.Tensor:
    """Returns the weights in the working type, to be changed in place and handed to `store`.

    Master weights are corrected wherever something else has changed the parameter.
    """
    if (master := entry.state.get("master")) is None:
        return _in_working_type(entry.param, entry)
    return master.copy_(master.where(master.to(entry.param.dtype) == entry.param, entry.param))


def store(entry: Entry, weight: torch.Tensor) -> None:
    """Rounds what `load` gave back into a half-precision parameter."""
    if weight.dtype != entry.param.dtype:
        entry.param.copy_(weight)


def _in_working_type(x: torch.Tensor, entry: Entry) -> torch.Tensor:
    return x if x.dtype == entry.dtype else x.to(entry.dtype)  # An idle `to` still takes its time.
