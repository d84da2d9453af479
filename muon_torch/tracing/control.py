"""Shows a trace what a dispatch mode misses: control flow, folded batches and custom functions."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from muon_torch import private

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
Body = Callable[..., Any]


class Unrolling(TorchFunctionMode):
    """Runs `scan`, `map`, `cond` and `while_loop` as plain Python."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator) and func.name() in _UNROLLED:
            with self:
                return _UNROLLED[func.name()](*args, **kwargs or {})
        if func in _PRODUCTS and len(args) == 2:
            args = _with_batch(*args)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def around_functions(around: Body) -> Iterator[None]:
    """Has this thread run each custom autograd function as `around(forward, *arguments)`."""
    thread = threading.get_ident()

    def watched(forward: Body) -> Body:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            is_watched = threading.get_ident() == thread
            return around(forward, *args, **kwargs) if is_watched else forward(*args, **kwargs)

        return staticmethod(run)

    with contextlib.ExitStack() as stack:
        todo: list[Any] = torch.autograd.Function.__subclasses__()
        while todo:
            todo += (cls := todo.pop()).__subclasses__()
            own = vars(cls).get("forward")
            is_plain = isinstance(own, staticmethod | types.FunctionType)
            if is_plain and not cls.__module__.startswith("torch."):
                stack.callback(setattr, cls, "forward", own)
                cls.forward = watched(cls.forward)
        yield


def _with_batch(a: Any, b: Any) -> tuple[Any, Any]:
    """Keeps torch from folding a stack of matrices into one, as it does if `a` has a gradient."""
    is_dense = all(torch.is_tensor(x) and x.layout is torch.strided for x in (a, b))
    if is_dense and not b.is_nested and 1 < a.ndim <= b.ndim == 3 and a.shape[:-2].numel() == 1:
        a = a.expand(len(b), -1, -1)
    return a, b


def _scan(
    body: Body, init: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Any, **_: Any
) -> list[Tensor]:
    carry, rows = init, []
    for x in zip(*xs, strict=True):
        found = body(*carry, *x, *additional_inputs)
        carry = found[: len(init)]
        rows.append(found[len(init) :])
    return [*carry, *map(torch.stack, zip(*rows, strict=True))]


def _map(body: Body, xs: Sequence[Tensor], others: Any, **_: Any) -> Any:
    rows = [body(*x, *others) for x in zip(*xs, strict=True)]
    return private.map_leaves(lambda *x: torch.stack(x), *rows)


def _cond(_: Any, first: Body, second: Body, operands: Any, **__: Any) -> Any:
    """Takes both branches."""
    others = iter(private.leaves(second(*operands)))

    def either(x: Any) -> Any:
        y = next(others)
        return torch.where(x.isnan(), y, x) if torch.is_tensor(x) and x.shape == y.shape else x

    return private.map_leaves(either, first(*operands))


def _while(_: Body, body: Body, carried: Any, others: Any, **__: Any) -> Any:
    """Two rounds show what each round reads of the one before."""
    return body(*body(*carried, *others), *others)


_UNROLLED: dict[str, Body] = {"scan": _scan, "map_impl": _map, "cond": _cond, "while_loop": _while}
