"""Keeps the two halves of a split group on the tensor that the user gave as their rate."""

from collections.abc import Sequence
from typing import Any

import torch

from muon_torch import private


class SharedRate:
    """The user's tensor, and the groups that hold copies of it.

    They cannot hold the tensor itself: schedulers write each group's rate in place, and may give
    the two different ones.
    """

    def __init__(self, rate: torch.Tensor, groups: Sequence[int]) -> None:
        self._rate, self._seen = rate, rate.detach().clone()
        self._writes = private.write_count(rate)
        self.copies = {index: rate.detach().clone() for index in groups}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _writes=private.write_count(fields["_rate"]))

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "SharedRate":
        """Returns the one whose `vars` a pickle holds."""
        made = cls.__new__(cls)
        made.__setstate__(fields)
        return made

    @property
    def is_on_host(self) -> bool:
        """Whether the user's tensor is out of a CUDA graph's reach."""
        return self._rate.is_cpu

    def follow(self, groups: Sequence[dict[str, Any]]) -> None:
        """Passes a new rate on to the copies, on the device, so that the host does not wait.

        A rate is new if its value has changed, by whatever means. So is the same value written
        again, which is how a user overrules a scheduler or a checkpoint.
        """
        writes = private.write_count(self._rate)
        is_new = (self._rate != self._seen) | (writes != self._writes)
        for index, copy in self.copies.items():
            if groups[index]["lr"] is copy:
                copy.copy_(torch.where(is_new, self._rate, copy))
            elif is_new:
                groups[index]["lr"] = copy.copy_(self._rate)
        self._seen.copy_(self._rate)
        self._writes = writes

    def take_loaded(self, groups: Sequence[dict[str, Any]]) -> None:
        """Moves the rates that a checkpoint has put into the groups to the copies."""
        for index, copy in self.copies.items():
            if torch.is_tensor(loaded := groups[index]["lr"]):
                groups[index]["lr"] = copy.copy_(loaded.reshape(copy.shape))
