"""Finds what a model and its inputs hold, and puts it back after a trace."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CONTAINERS = (list, set, collections.deque)
_ATOMS = (str, int, float, type(None), torch.dtype, logging.Logger, type)


def reachable(root: Any, depth: int) -> Iterator[Any]:
    """Yields what `root` holds, through containers and modules and `depth` other objects."""
    seen, todo = {}, collections.deque([(root, depth)])
    while todo:
        x, left = todo.popleft()
        if isinstance(x, _ATOMS) or id(x) in seen or inspect.ismodule(x) or inspect.isroutine(x):
            continue
        seen[id(x)] = x
        yield x
        if isinstance(x, (dict, tuple, *_CONTAINERS)):
            todo += [(item, left) for item in (dict.values(x) if isinstance(x, dict) else x)]
        if isinstance(x, nn.Module):
            todo.append((vars(x), depth))
        elif left and hasattr(x, "__dict__") and not isinstance(x, Tensor):
            todo.append((vars(x), left - 1))
        elif left and dataclasses.is_dataclass(x):
            todo += [(getattr(x, field.name, None), left - 1) for field in dataclasses.fields(x)]


def tensors_in(root: Any, depth: int = 5) -> list[Tensor]:
    """Lists the tensors in any object, such as a dataclass, a graph or a distribution."""
    return [x for x in reachable(root, depth) if isinstance(x, Tensor)]


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Undoes any change to the attributes, the caches and the generators that some objects hold."""
    with contextlib.ExitStack() as stack:
        for undo in filter(None, map(_snapshot, reachable(roots, depth=2))):
            stack.callback(undo)
        yield


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Draws the same numbers on every rank and in every trace, and then restores the generators."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        try:
            torch.default_generator.manual_seed(0)
            for x in devices:
                state = torch.Generator(x).manual_seed(0).get_state()
                torch.get_device_module(x).set_rng_state(state, x)
            random.seed(0)
            np.random.seed(0)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _snapshot(x: Any) -> Callable[[], Any] | None:
    if isinstance(x, dict):
        return functools.partial(_restore_dict, x, dict(x))
    if isinstance(x, _CONTAINERS):
        return functools.partial(_restore_items, x, list(x))
    if isinstance(x, torch.Generator):
        return functools.partial(x.set_state, x.get_state())
    if isinstance(x, np.random.RandomState):
        return functools.partial(x.set_state, x.get_state())
    if isinstance(x, np.random.Generator):
        return functools.partial(setattr, x.bit_generator, "state", x.bit_generator.state)
    return functools.partial(x.setstate, x.getstate()) if type(x) is random.Random else None


def _restore_dict(x: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if _differ([*x, *x.values()], [*saved, *saved.values()]):
        x.clear()
        for key, value in saved.items():
            x[key] = value


def _restore_items(x: Any, saved: list[Any]) -> None:
    if _differ(list(x), saved):
        x.clear()
        (x.update if isinstance(x, set) else x.extend)(saved)


def _differ(now: list[Any], saved: list[Any]) -> bool:
    return [*map(id, now)] != [*map(id, saved)]
