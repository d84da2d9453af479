"""A fresh optimizer's state, which is made when somebody asks for it.

Checkpoint code takes a step with zeros to make missing state appear, and loads only into state that
exists. Making it in the constructor would not do: the model may yet be moved or sharded.
"""

import collections
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch


class States(dict[Any, Any]):
    """`optimizer.state`. A lookup or a test for emptiness has the optimizer `fill` it first."""

    def __init__(self, entries: Mapping[Any, Any], fill: Callable[[], None]) -> None:
        super().__init__(entries)
        self._fill = weakref.WeakMethod(fill)  # A cycle would keep the state alive.

    def __bool__(self) -> bool:
        self._complete()
        return len(self) > 0

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self.get(key, {}))

    def __reduce__(self) -> Any:
        return collections.defaultdict, (dict,), None, None, iter(self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        """Returns an entry, or else `default`."""
        if isinstance(key, torch.Tensor) and key.requires_grad and not peek(self, key):
            self._complete()
        return super().get(key, default)

    def _complete(self) -> None:
        if fill := self._fill():
            fill()


def peek(states: dict[Any, Any], key: Any) -> dict[str, Any]:
    """Returns an entry as it is, without making it."""
    return dict.get(states, key, {})
