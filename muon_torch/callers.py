"""The callers that need another answer than everyone else, and offer no way to say who they are.

A test of each fails if its library renames the function.
"""

import inspect
from types import FrameType
from typing import Any

_DEPTH = 8  # Trainers wrap an optimizer in a few objects of their own.


def is_unscaling() -> bool:
    """Says whether a `GradScaler` is looking for the gradients to unscale."""
    return _frame_of("GradScaler._unscale_grads_") is not None


def is_placing() -> bool:
    """Says whether accelerate is copying the state to the device, before it shards the model."""
    return _frame_of("AcceleratedOptimizer.__init__") is not None


def groups_being_dealt() -> list[dict[str, Any]]:
    """Returns the groups of all ranks if `ZeroRedundancyOptimizer` is building us, or else none."""
    frame = _frame_of("ZeroRedundancyOptimizer._init_local_optimizer")
    return frame.f_locals["self"].param_groups if frame else []


def _frame_of(function: str) -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None or frame.f_code.co_qualname.endswith(function):
            return frame
        frame = frame.f_back
    return None
