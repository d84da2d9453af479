"""Reads the tensors of a step, and their forms, with no Python for each of them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from muon_torch import private
from muon_torch.placement import megatron
from muon_torch.plan.member import GRAD, STEP, WEIGHT
from muon_torch.state.slots import Slots

# It stands for a gradient or an array of state that is not there.
ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")

_GRAD = operator.attrgetter("grad")
_FORM = operator.attrgetter("__class__", "dtype", "device", "shape")


class Reader:
    """Lists all gradients, then all weights, and then all of the state."""

    def __init__(self, slots: Sequence[Slots]) -> None:
        self.held = [x.held for x in slots]
        self.weights = slice(len(slots), 2 * len(slots))
        places = [(i, key) for i, x in enumerate(slots) for key in (STEP, *x.arrays)]
        self._owners, self._keys = [i for i, _ in places], [key for _, key in places]
        self._positions = {place: at for at, place in enumerate(places, start=2 * len(slots))}
        self._last: tuple[Any, list[Any], list[Any]] | None = None

    def positions(self, index: int, keys: dict[str, str]) -> dict[str, int]:
        """Returns where a tensor's gradient, weights and these slots are, given their keys."""
        state = {slot: self._positions[index, key] for slot, key in (keys | {STEP: STEP}).items()}
        return {GRAD: index, WEIGHT: len(self.held) + index} | state

    def read(self, state: dict[torch.Tensor, Any]) -> tuple[list[torch.Tensor], list[Any]]:
        """Returns this rank's part of every tensor, and all about them that a plan depends on.

        The second is empty if one is no dense tensor.
        """
        repeat = itertools.repeat
        entries: list[Any] = [*map(dict.get, repeat(state), self.held, repeat({}))]
        arrays = map(dict.get, map(entries.__getitem__, self._owners), self._keys, repeat(ABSENT))
        pairs = zip(map(_GRAD, self.held), self.held, strict=True)
        grads = [gradient(x) if grad is None else grad for grad, x in pairs]
        tensors, specs = private.shards([*grads, *self.held, *arrays])
        is_there = [*map(operator.is_not, tensors, repeat(ABSENT))]  # A guard takes none twice.
        present = [*itertools.compress(tensors, is_there)]
        rest = [specs, is_there, *map(len, entries)]
        if self._last and self._last[1] == rest and self._last[0](*present):
            return tensors, self._last[2]
        if not all(torch.is_tensor(x) and x.layout == torch.strided for x in tensors):
            return tensors, []
        shardings = zip(specs, specs[len(tensors) :], strict=False)
        forms = [(_FORM(x), x.stride(), y) for x, y in zip(tensors, shardings, strict=True)]
        self._last = private.guard(present), rest, [*forms, *map(len, entries)]
        return tensors, self._last[2]


def gradient(param: torch.Tensor) -> torch.Tensor:
    """Returns a parameter's gradient, or else `ABSENT`."""
    return ABSENT if (grad := megatron.gradient(param)) is None else grad
