"""The table that `explain` prints."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from muon_core.arithmetic import dion
from muon_core.newton_schulz.plan import slab_flops
from muon_core.options import Options, dtype_bytes
from muon_core.routing import factors
from muon_core.routing.records import FROZEN, MUON, Route


class Entry(NamedTuple):
    """What a twin would do with one parameter.

    Attributes:
        route: Its route.
        options: Its options.
        rate: The learning rate of its rule, or None if that is a schedule or was not given.
        decay: The weight decay of its rule, in the first step if that is a schedule.
        sharding: How it is sharded, in words.
    """

    route: Route
    options: Options
    rate: float | None
    decay: float
    sharding: str


@dataclasses.dataclass(frozen=True)
class Row:
    """What happens to one parameter.

    Attributes:
        shape: Its global shape.
        rule: "muon", "adamw" or "frozen".
        reason: Why, in words.
        matrices: The (count, fan_out, fan_in) of each kind of matrix that Muon sees in it.
        lr_scale: The factor of its learning rate. This, `rate` and `decay` are nested tuples that
            broadcast to the parameter if they differ from layer to layer.
        rate: Its learning rate with that factor, or None if no number was given.
        decay: Its weight decay, or None if it is exempt.
        sharding: How it is sharded, in words.
    """

    shape: tuple[int, ...]
    rule: str
    reason: str
    matrices: tuple[tuple[int, int, int], ...]
    lr_scale: factors.Factor = 1.0
    rate: factors.Factor | None = None
    decay: factors.Factor | None = None
    sharding: str = ""


class _Rows(dict[str, Row]):
    """Rows by path where a parameter has one, as in Keras and Haliax. Its name finds it too."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._paths, seen = {}, collections.Counter[str]()
        for entry in entries:
            param = entry.route.param
            path = self._paths[param.name] = param.facts.path or param.name
            seen[path] += 1  # Modules in separate groups can repeat a name.
            self[path if seen[path] == 1 else f"{path} ({seen[path]})"] = _row(entry)

    def __missing__(self, name: str) -> Row:
        return self[self._paths[name]]


class Explanation:
    """How a model's parameters are routed. Printing it gives the table.

    Attributes:
        routes: The `Row` of each parameter, by name.
        state_bytes: The size of the optimizer state.
        flops: The cost of one step's Newton-Schulz products.
    """

    _columns = ("name", "shape", "rule", "reason", "matrices (out x in)")

    def __init__(self, entries: Iterable[Entry], platform: str) -> None:
        entries = [entry._replace(route=_as_it_stands(entry.route)) for entry in entries]
        self.routes = _Rows(entries)
        self.state_bytes = sum(
            math.prod(shape) * dtype_bytes(dtype)
            for route, options, *_ in entries
            for shape, dtype in route.state(options).values()
        )
        self.flops = sum(_flops(x.route, x.options, platform) for x in entries)
        is_sharded = any(row.sharding for row in self.routes.values())
        self._columns += ("rate", "decay", "sharding")[: 2 + is_sharded]  # type: ignore[assignment]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Takes a pickle that holds whole routes."""
        rows = {n: _base(x) if isinstance(x, Route) else x for n, x in fields["routes"].items()}
        vars(self).update(fields, routes=rows)

    def __repr__(self) -> str:
        rows = [self._columns, *(_cells(*x)[: len(self._columns)] for x in self.routes.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        state, flops = _with_prefix(self.state_bytes), _with_prefix(self.flops)
        return "\n".join([*lines, "", f"state memory: {state}B", f"FLOPs a step: {flops}FLOP"])


def _flops(route: Route, options: Options, platform: str) -> int:
    if route.rule != MUON:
        return 0
    view = route.matrix_view
    kept = [dion.kept(options.dion_fraction or 1, n, m) for _, n, m in view.matrices]
    return view.slabs * slab_flops(view, options.iteration(), platform, route.param.dtype, kept)


def _base(route: Route) -> Row:
    matrices = tuple(route.matrix_view.matrices) if route.rule == MUON else ()
    return Row(route.param.shape, route.rule, route.reason, matrices)


def _row(entry: Entry) -> Row:
    route, options, rate, decay, sharding = entry
    decays = route.decay and not (options.hyperball and route.rule == MUON)
    if route.rule == FROZEN:
        return dataclasses.replace(_base(route), sharding=sharding)
    return dataclasses.replace(
        _base(route),
        lr_scale=route.lr_scale,
        rate=None if rate is None else factors.times(rate, route.lr_scale),
        decay=factors.times(decay, route.decay_scale) if decays else None,
        sharding=sharding,
    )


def _cells(name: str, row: Row) -> tuple[str, ...]:
    matrices = ", ".join(f"{count} of {n} x {m}" for count, n, m in row.matrices)
    rate = f"{factors.words(row.lr_scale)} x" if row.rate is None else factors.words(row.rate)
    decay = "exempt" if row.decay is None else factors.words(row.decay)
    numbers = ("", "") if row.rule == FROZEN else (rate, decay)
    return name, str(row.shape), row.rule, row.reason, matrices, *numbers, row.sharding


def _as_it_stands(route: Route) -> Route:
    """Shows a parameter that gets no gradient as frozen, whatever it would get with one."""
    if route.param.trainable:
        return route
    return dataclasses.replace(route, rule=FROZEN, reason="not trainable", decay=False)


def _with_prefix(amount: float) -> str:
    power = min(int(math.log10(max(amount, 1))) // 3, 5)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}"
