"""The number of steps taken, for the options that are functions of it."""

from collections.abc import Iterable

import torch

from muon_torch import private


class Clock:
    """Counts on the host, so that a schedule never waits for a device.

    It starts when a schedule first asks. ZeRO steps one flat tensor at a time, so there each has a
    count of its own, under its `id`. Otherwise the only key is None.
    """

    def __init__(self, saved: int = 0) -> None:
        self.counts: dict[int | None, int] = {}
        self._saved = saved

    @property
    def taken(self) -> int:
        """The count that a checkpoint should hold."""
        return max(self.counts.values(), default=self._saved)

    def read(self, key: int | None, counters: Iterable[torch.Tensor]) -> int:
        """Returns the steps taken. The state's `counters` cover those that it has not seen."""
        if key not in self.counts:
            steps = (int(x) for x in map(torch.as_tensor, counters) if private.has_values(x))
            self.counts[key] = max([self._saved, *steps])
        return self.counts[key]

    def advance(self, key: int | None) -> None:
        """Counts a step, if it has started."""
        if key in self.counts:
            self.counts[key] += 1
