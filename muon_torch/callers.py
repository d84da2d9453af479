"""Two callers that need another answer than everyone else, and offer no way to say who they are.

A test of each fails if its library renames the function.
"""

import inspect

_DEPTH = 8  # Trainers wrap an optimizer in a few objects of their own.


def is_unscaling() -> bool:
    """Says whether a `GradScaler` is looking for the gradients to unscale."""
    return _is_inside("GradScaler._unscale_grads_")


def is_placing() -> bool:
    """Says whether accelerate is copying the state to the device, before it shards the model."""
    return _is_inside("AcceleratedOptimizer.__init__")


def _is_inside(function: str) -> bool:
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None or frame.f_code.co_qualname.endswith(function):
            return frame is not None
        frame = frame.f_back
    return False
