"""The part of the optimizer that keeps its groups, and the route of each parameter."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from muon_core.options import Options
from muon_core.routing import FROZEN, Route, Router
from muon_torch import callers, flat, replaced
from muon_torch.checkpoints import Arrangement
from muon_torch.engine import Engine
from muon_torch.params import groups, layers, owners
from muon_torch.params.groups import Group
from muon_torch.params.keys import ParamGroup
from muon_torch.params.localized import WholeTensors
from muon_torch.params.rates import SharedRate


class GroupedOptimizer(torch.optim.Optimizer):
    """An optimizer that knows the route of each parameter in its groups."""

    _router: Router
    _engine: Engine
    _routes: list[list[Route]]
    _frozen: dict[torch.Tensor, Route]
    _shared_rates: tuple[SharedRate, ...] = ()
    _capturable = False
    _ungrouped: tuple[tuple[str, Any], ...] = ()  # Those of `groups.UNGROUPED` that were given.
    _model: weakref.ref[nn.Module] | None = None
    _first_param: torch.Tensor | None = None
    _only_ours: list[torch.Tensor] | None = None  # The frozen ones that no other optimizer holds.

    @property
    def param_groups(self) -> list[Group]:
        """The groups. A `GradScaler` also gets the frozen parameters, since a clip sees them.

        Nobody else must: a checkpoint would demand their state, and a scheduler one more rate.
        """
        held = vars(self)["param_groups"]
        if not (self._frozen and callers.is_unscaling()):
            return held
        self._follow_frozen()
        if self._only_ours is None and any(param.grad is not None for param in self._frozen):
            self._only_ours = owners.in_no_optimizer(self._frozen)
        for param in self._only_ours or ():
            if param.grad is not None and param.grad.dtype not in (torch.float32, torch.float64):
                param.grad = None  # A scaler would refuse it.
        return [*held, {"params": self._only_ours or []}]

    @param_groups.setter
    def param_groups(self, value: list[Group]) -> None:
        vars(self)["param_groups"] = value

    def add_param_group(self, param_group: Group) -> None:
        """Routes more parameters, and adds a group for each rule that they need."""
        if isinstance(param_group, dict) and "routed" in param_group:
            self._add_routed(param_group["routed"], is_later=False)
        else:
            self._catch_up()
            self._add_routed(self._route_later(param_group), is_later=True)

    def _route_later(self, group: Group, look_up: bool = False) -> groups.Routed:
        count = sum(map(len, self._routes)) + len(self._frozen)
        (routed,) = groups.route([group], self._router, self._sample.params(), count, look_up)
        groups.check_once([routed], {p for group in self.param_groups for p in group["params"]})
        return routed

    def _add_routed(self, routed: groups.Routed, is_later: bool) -> None:
        split = functools.partial(
            groups.split,
            defaults=self.defaults,
            own_no_decay=self._router.no_decay is not None,
            ungrouped=dict(self._ungrouped),
        )
        halves = groups.joined(routed, split(routed)) if is_later else split(routed)
        self._sample.add(route.param for route in routed.routes.values())
        self._watch.add(routed.given["params"], {x: r.param.name for x, r in routed.routes.items()})
        self._only_ours = None
        rate = halves[0][0]["lr"]
        if torch.is_tensor(rate) and len(halves) == 2 and halves[1][0]["lr"] is rate:
            first = len(self.param_groups)
            shared = SharedRate(rate, (first, first + 1))
            self._shared_rates += (shared,)
            for (group, _), copy in zip(halves, shared.copies.values(), strict=True):
                group["lr"] = copy
        self._frozen |= {param: r for param, r in routed.routes.items() if r.rule == FROZEN}
        # This may put flat tensors into the halves, so it comes before they are copied.
        self._flat.note(halves, self._frozen, self.state)
        for group, routes in halves:
            self.param_groups.append(self._as_param_group(group))
            self._routes.append(routes)

    def _catch_up(self) -> None:
        """Routes groups that were put straight into `param_groups`, as Lightning does to resume."""
        self._follow_frozen()
        extra = self.param_groups[len(self._routes) :]
        if not extra or not all("param_names" in group and "use_muon" in group for group in extra):
            return
        everything, self.param_groups = self.param_groups, self.param_groups[: len(self._routes)]
        try:
            for group in extra:
                is_named = not all(map(layers.is_bare, group["param_names"]))
                kept = {key: group[key] for key in ("params", "use_muon", "lr")}
                self._add_routed(self._route_later(kept, is_named), is_later=True)
        finally:
            self.param_groups = everything

    def _follow_frozen(self) -> None:
        """Replaces the frozen tensors once a wrapper has replaced those in the groups."""
        first = next(
            (param for group in vars(self)["param_groups"] for param in group["params"]), None
        )
        before, self._first_param = self._first_param, first
        model = self._model() if self._model else None
        if self._frozen and first is not before and model is not None:
            self._only_ours = None
            now = {name: tensor for name, tensor, _ in layers.walk(model)}
            self._frozen = {
                now[route.param.name] if _is_like(now.get(route.param.name), old) else old: route
                for old, route in self._frozen.items()
            }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        self.param_groups[:] = map(self._as_param_group, self.param_groups)

    def _as_param_group(self, group: Group) -> ParamGroup:
        if isinstance(group, ParamGroup):
            return group
        made = ParamGroup(group)
        made.capturable = self._capturable
        return made

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, those of frozen parameters too."""
        super().zero_grad(set_to_none)
        self._follow_frozen()
        for param in self._frozen:
            param.grad = None

    def _stepping(self) -> Arrangement:
        """Returns the groups that a step works on."""
        return Arrangement(self._whole.groups(self.param_groups), self._routes)

    @functools.cached_property
    def _watch(self) -> replaced.Watch:
        return replaced.Watch()

    @functools.cached_property
    def _flat(self) -> flat.FlatEngine:
        return flat.FlatEngine()

    @functools.cached_property
    def _whole(self) -> WholeTensors:
        return WholeTensors()

    @functools.cached_property
    def _sample(self) -> groups.Sample:
        sample = groups.Sample()
        sample.add(route.param for route in (*self._all_routes(), *self._frozen.values()))
        return sample

    def _all_routes(self) -> list[Route]:
        return [route for routes in self._routes for route in routes]

    def _options(self, group: Group) -> Options:
        """Reads a group's options. The drop-ins spell them differently."""
        ungrouped = dict(self._ungrouped)
        groups.check_unused_keys(group, self.defaults, ungrouped)
        return groups.options({**group, **ungrouped})


def _is_like(new: torch.Tensor | None, old: torch.Tensor) -> bool:
    return new is not None and new.shape == old.shape
