"""The table that `explain` prints."""

import dataclasses
import math
from collections.abc import Iterable

from muon_core.options import DEFAULTS
from muon_core.routing import FROZEN, MUON, Route
from muon_core.schedule import slab_flops


class Explanation:
    """How a model's parameters are routed. Printing it gives the table.

    Attributes:
        routes: The `Route` of each parameter, by name.
        state_bytes: The size of the optimizer state with the default options.
        flops: The cost of one step's Newton-Schulz products with the default options.
    """

    def __init__(self, routes: Iterable[Route], platform: str) -> None:
        self.routes = {route.param.name: _as_it_stands(route) for route in routes}
        self.state_bytes = sum(
            math.prod(shape) * (8 if dtype == "float64" else 4)
            for route in self.routes.values()
            for shape, dtype in route.state(DEFAULTS).values()
        )
        self.flops = sum(
            r.view.slabs * slab_flops(r.view, DEFAULTS.iteration(), platform, r.param.dtype)
            for r in self.routes.values()
            if r.rule == MUON and r.view
        )

    def __repr__(self) -> str:
        rows = [("name", "shape", "rule", "reason", "matrices (out x in)")]
        for name, route in self.routes.items():
            matrices = route.matrix_view.matrices if route.rule == MUON else []
            listed = ", ".join(
                f"{count} of {rows} x {columns}" for count, rows, columns in matrices
            )
            rows.append((name, str(route.param.shape), route.rule, route.reason, listed))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        state, flops = _with_prefix(self.state_bytes), _with_prefix(self.flops)
        return "\n".join([*lines, "", f"state memory: {state}B", f"FLOPs a step: {flops}FLOP"])


def _as_it_stands(route: Route) -> Route:
    """Shows a parameter that gets no gradient as frozen, whatever it would get with one."""
    if route.param.trainable:
        return route
    return dataclasses.replace(route, rule=FROZEN, reason="not trainable", decay=False)


def _with_prefix(amount: float) -> str:
    power = min(int(math.log10(max(amount, 1))) // 3, 5)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}"
