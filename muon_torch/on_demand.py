"""A fresh optimizer's state, which is made when somebody asks for it.

Checkpoint code takes a step with zeros to make missing state appear, and loads only into state that
exists. Making it in the constructor would not do: the model may yet be moved or sharded.
"""

import collections
import functools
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
        if isinstance(key, torch.Tensor) and key.requires_grad and not self.peek(key):
            self._complete()
        return super().get(key, default)

    def peek(self, key: Any) -> dict[str, Any]:
        """Returns an entry as it is, without making it."""
        return super().get(key, {})

    def _complete(self) -> None:
        if fill := self._fill():
            fill()


class FreshState(collections.UserDict[Any, Any]):
    """The "state" in a fresh optimizer's `state_dict`, which is made when it is first read.

    It is no `dict`, because accelerate copies every tensor of a `dict` to the accelerator, before
    it shards the model.
    """

    def __init__(self, entries: Any = (), make: Callable[[], dict[Any, Any]] | None = None) -> None:
        self._make = make or functools.partial(dict, entries)

    @functools.cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        """The entries."""
        return self._make()

    @property
    def is_unread(self) -> bool:
        """Whether nothing can have been written to it."""
        return "data" not in vars(self)

    def __reduce__(self) -> Any:
        return collections.OrderedDict, (), None, None, iter(self.items())  # For `weights_only`.

    def __copy__(self) -> dict[Any, Any]:
        return dict(self.data)

    copy = __copy__  # type: ignore[assignment]
