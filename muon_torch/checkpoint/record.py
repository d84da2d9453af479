"""What a saved group says of its run: each parameter's route and state, and the newer options.

The record is JSON, and takes the place of the group's count of `skipped_steps`, which it includes.
It cannot have a key of its own: `torch.distributed.checkpoint` refuses a checkpoint that lacks one
of the optimizer's keys, and trainers drop the keys that the live groups do not have.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from muon_core.errors import state_misfit
from muon_core.matrix import Matrix, View
from muon_core.options import check_count
from muon_core.routing import MUON, Route, Router, factors, rules

VERSION = 3
KEY = "skipped_steps"


class Entry(NamedTuple):
    """One parameter of a run, as its `Route` was."""

    shape: Sequence[int]
    rule: str
    matrix: Sequence[Any] | None  # The fields of the `Matrix` that gives its matrices, under Muon.
    decay: bool
    lr_scale: factors.Factor
    weight_decay_scale: factors.Factor
    keys: Sequence[str]  # Those of its state.

    @classmethod
    def of(cls, route: Route, keys: Sequence[str] = ()) -> "Entry":
        """Describes a route."""
        matrix = dataclasses.astuple(rules.spell(route.matrix_view)) if route.rule == MUON else None
        scales = route.lr_scale, route.decay_scale
        return cls(route.param.shape, route.rule, matrix, route.decay, *scales, tuple(keys))

    @property
    def as_rule(self) -> rules.Rule:
        """The rule that gives this route."""
        return Matrix(*self.matrix) if self.matrix else self.rule


class Record(NamedTuple):
    """One group of a run."""

    skipped_steps: int
    options: dict[str, Any]  # Those that a group has a key for only while they are on.
    params: dict[str, Entry]  # By name, in their order.
    steps: int = 0  # How many its schedules have counted.

    def encode(self) -> str:
        """Returns terse JSON, since a flattened checkpoint repeats it for each parameter."""
        kinds = {entry: index for index, entry in enumerate(dict.fromkeys(self.params.values()))}
        fields = self._asdict() | {
            "kinds": [entry._asdict() for entry in kinds],
            "params": {name: kinds[entry] for name, entry in self.params.items()},
        }
        if not self.steps:
            del fields["steps"]
        return json.dumps({"version": VERSION} | fields, separators=(",", ":"))

    def entries(self, routes: Sequence[Route]) -> list[Entry | None]:
        """Finds the entry of each route. Another split into pipeline stages leaves some without."""
        found = [self.params.get(route.param.name) for route in routes]
        if not any(found) and len(routes) == len(self.params):  # They were renamed.
            found = [*self.params.values()]
        pairs = zip(found, routes, strict=True)
        return [x if x and tuple(x.shape) == route.param.shape else None for x, route in pairs]


def decode(text: str) -> Record:
    """Undoes `Record.encode`."""
    try:
        fields = json.loads(text)
        if (version := fields["version"]) <= VERSION:
            kinds = [_entry(kind) for kind in fields["kinds"]]
            params = {name: kinds[index] for name, index in fields["params"].items()}
            return Record(int(fields[KEY]), dict(fields["options"]), params, _steps(fields))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise state_misfit([f"a group's record in {KEY!r} is damaged ({error!r})"]) from None
    raise ValueError(
        f"The state has format version {version}, and this release reads up to version {VERSION}. "
        "Upgrade muon-twins."
    )


def _entry(fields: Mapping[str, Any]) -> Entry:
    entry, names = Entry(**fields), ("lr_scale", "weight_decay_scale")
    return entry._replace(**{x: factors.stored(x, fields[x], tuple(entry.shape)) for x in names})


def _steps(fields: Mapping[str, Any]) -> int:
    return check_count("steps", fields["steps"]) if "steps" in fields else 0


def resumed(route: Route, saved: Entry, router: Router) -> tuple[Route, Mapping[str, Any]]:
    """Returns the route with which the saved run goes on, and the keywords that forbid it.

    What the optimizer left to the defaults follows the checkpoint. Each keyword that says otherwise
    comes with the value that it had in the saved run.
    """
    name, rule = route.param.name, saved.as_rule
    view = View.of(name, route.param.shape, rule) if isinstance(rule, Matrix) else route.view
    is_ruled = isinstance(router.rule_for(route.param)[0], Matrix)
    conflicts: dict[str, Any] = {}
    if saved.rule != route.rule or (is_ruled and view != route.view):
        conflicts["rules"] = rule
    if router.no_decay is not None and saved.decay != route.decay:
        conflicts["no_decay"] = not saved.decay
    if router.lr_scale and saved.lr_scale != route.lr_scale:
        conflicts["lr_scale"] = saved.lr_scale
    if router.decay_scale and saved.weight_decay_scale != route.decay_scale:
        conflicts["weight_decay_scale"] = saved.weight_decay_scale
    scales: dict[str, Any] = {"lr_scale": saved.lr_scale, "decay_scale": saved.weight_decay_scale}
    return dataclasses.replace(route, view=view, decay=saved.decay, **scales), conflicts
