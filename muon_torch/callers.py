"""The callers that need another answer than everyone else, and offer no way to say who they are.

A test of each fails if its library renames the function.
"""

import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DEPTH = 9  # Trainers wrap an optimizer in a few objects of their own.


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


def deepspeed_engine() -> tuple[Any, bool]:
    """Returns the DeepSpeed engine that is calling, if one is, and whether it is being built."""
    frames = _frames() if "deepspeed" in sys.modules else ()
    ours = (x for x in frames if x.f_globals.get("__name__") == "deepspeed.runtime.engine")
    calls = [(x.f_locals["self"], x.f_code.co_name) for x in ours if "self" in x.f_locals]
    return (calls[-1][0], calls[-1][1] == "__init__") if calls else (None, False)


def _frame_of(function: str) -> FrameType | None:
    near = itertools.islice(_frames(), _DEPTH)
    return next((frame for frame in near if frame.f_code.co_qualname.endswith(function)), None)


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
