"""Starts collectives so that two communicators are never at work on a device at once.

NCCL may deadlock otherwise. Torch's documentation asks that a collective of one process group be
waited for before one of another is started. On a GPU that wait is made on a stream of its own, so
that it holds up the next collective and not the computation.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class Ordering:
    """Remembers the collectives of the process group that was used last."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._group: Any = None
        self._started: list[Any] = []

    def start(self, collective: Callable[..., Any], *args: Any, group: Any) -> Any:
        """Starts `collective(*args)`, and returns what `finish` takes."""
        if group is self._group or not self._started:
            work = collective(*args, group=group, async_op=True)
        else:
            with self._side_stream():
                while self._started:
                    self._started.pop(0).wait()
                work = collective(*args, group=group, async_op=True)
        self._group = group
        self._started.append(work)
        return work

    def finish(self, work: Any) -> None:
        """Waits for a collective. With NCCL this orders two streams, and the host goes on."""
        work.wait()
        self._started = [other for other in self._started if other is not work]

    def all_reduce(self, x: torch.Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Returns the reduction of x over a group, or x if there is none. It may overwrite x."""
        if group is None:
            return x
        moved = x.to(self._device)
        self.finish(self.start(dist.all_reduce, moved, op, group=group))
        return moved.to(x.device)

    def _side_stream(self) -> contextlib.AbstractContextManager[Any]:
        if self._device.type != "cuda":
            return contextlib.nullcontext()
        side = torch.cuda.Stream(self._device)
        side.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(side)
