"""Unrolls torch's own control flow, whose bodies a dispatch mode would not see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from muon_torch import private

Body = Callable[..., Any]


class Unrolling(TorchFunctionMode):
    """Runs `scan`, `map`, `cond` and `while_loop` as plain Python."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator) and func.name() in _UNROLLED:
            with self:
                return _UNROLLED[func.name()](*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _scan(
    body: Body, init: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Any, **_: Any
) -> list[Tensor]:
    carry, rows = init, []
    for x in zip(*xs, strict=True):
        found = body(*carry, *x, *additional_inputs)
        carry = found[: len(init)]
        rows.append(found[len(init) :])
    return [*carry, *map(torch.stack, zip(*rows, strict=True))]


def _map(body: Body, xs: Sequence[Tensor], others: Any) -> Any:
    rows = [body(*x, *others) for x in zip(*xs, strict=True)]
    return private.map_leaves(lambda *x: torch.stack(x), *rows)


def _cond(_: Any, first: Body, second: Body, operands: Any) -> Any:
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
