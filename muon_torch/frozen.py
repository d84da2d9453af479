"""The gradients of parameters with the rule "frozen", which are in no parameter group."""

from collections.abc import Iterable

import torch

from muon_torch.params import owners


def in_no_optimizer(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Leaves out the parameters that another optimizer trains, and so has unscaled."""
    groups = (
        g for x in owners.alive(torch.optim.Optimizer) for g in vars(x).get("param_groups", ())
    )
    taken = {param for group in groups for param in group["params"]}
    return [param for param in params if param not in taken]


def to_unscale(params: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the parameters after dropping the gradients of types that a scaler refuses."""
    for param in params:
        if param.grad is not None and param.grad.dtype not in (torch.float32, torch.float64):
            param.grad = None
    return params
