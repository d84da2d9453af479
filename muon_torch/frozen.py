"""The gradients of parameters with the rule "frozen", which are in no parameter group."""

import sys
from collections.abc import Iterable
from types import FrameType

import torch

from muon_torch.params import owners

_WRAPPERS = 3  # How many calls of a trainer's optimizer may lie between the scaler and us.


def is_scaler_asking() -> bool:
    """Says whether a `GradScaler` is reading `param_groups`, to unscale their gradients.

    It has no hook, and any other reader must not see the frozen parameters: a checkpoint would
    demand their state, and a scheduler one more rate.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(1 + _WRAPPERS):
        if frame is None or frame.f_code.co_name == "_unscale_grads_":
            return frame is not None
        frame = frame.f_back
    return False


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
