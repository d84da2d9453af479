"""The part of the optimizer that keeps its groups, and the route of each parameter."""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from muon_core.options import Options
from muon_core.routing import FROZEN, Route, Router
from muon_torch import callers
from muon_torch.describe import layers, owners
from muon_torch.engine import Engine
from muon_torch.groups import deepspeed, halves, options, replaced, routing
from muon_torch.groups.clock import Clock
from muon_torch.groups.keys import ParamGroup
from muon_torch.groups.options import Group
from muon_torch.groups.rates import SharedRate
from muon_torch.placement import stand_ins
from muon_torch.placement.sources import Sources, held_by
from muon_torch.state.on_demand import peek
from muon_torch.state.slots import is_blank


class GroupedOptimizer(torch.optim.Optimizer):
    """An optimizer that knows the route of each parameter in its groups."""

    _router: Router
    _engine: Engine
    _routes: list[list[Route]]
    _frozen: dict[torch.Tensor, Route]
    _shared_rates: tuple[SharedRate, ...] = ()
    _capturable = False
    _ungrouped: tuple[tuple[str, Any], ...] = ()  # Those of `UNGROUPED` that were given.
    _model: weakref.ref[nn.Module] | None = None
    _first_param: torch.Tensor | None = None
    _only_ours: list[torch.Tensor] | None = None  # The frozen ones that no other optimizer holds.
    _first_rates: tuple[float, ...] = ()
    _has_deepspeed = False
    _dealt: list[int] | None = None  # The `id`s of Megatron's tensors when they were last seen.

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

    def _route_later(self, group: Group, look_up: bool = False) -> routing.Routed:
        count = sum(map(len, self._routes)) + len(self._frozen)
        (routed,) = routing.route([group], self._router, self._sample.params(), count, look_up)
        routing.check_once([routed], {p for group in self.param_groups for p in group["params"]})
        return routed

    def _add_routed(self, routed: routing.Routed, is_later: bool) -> None:
        own_no_decay = self._router.no_decay is not None
        made = halves.split(routed, self.defaults, own_no_decay, dict(self._ungrouped))
        made = halves.joined(routed, made) if is_later else made
        self._sample.add(route.param for route in routed.routes.values())
        self._watch.add(routed.given["params"], {x: r.param.name for x, r in routed.routes.items()})
        self._only_ours = None
        rates = [group["lr"] for group, _ in made if group["params"]]
        self._first_rates += tuple(rate for rate in rates if not torch.is_tensor(rate))
        if len(rates) == 2 and torch.is_tensor(rates[0]) and rates[0] is rates[1]:
            first = len(self.param_groups)
            shared = SharedRate(rates[0], (first, first + 1))
            self._shared_rates += (shared,)
            for (group, _), copy in zip(made, shared.copies.values(), strict=True):
                group["lr"] = copy
        self._frozen |= {stand_ins.held(x): r for x, r in routed.routes.items() if r.rule == FROZEN}
        for group, routes in made:
            self._sources.note(group, routes, routed.shards)
            self.param_groups.append(self._as_param_group(group))
            self._routes.append(routes)

    def _catch_up(self) -> None:
        """Routes groups that were put straight into `param_groups`, as Lightning does to resume."""
        self._follow_frozen()
        self._follow_trainers()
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

    def _follow_trainers(self) -> None:
        """Follows the trainers that take things out of the groups."""
        groups = self.param_groups
        if len(self._routes) > len(groups) == sum(map(bool, self._routes)):
            self._routes = [*filter(None, self._routes)]  # DeepSpeed drops empty groups.
        if not self._sources.is_megatron or len(groups) != len(self._routes):
            return
        # Megatron's layer-wise optimizer leaves each data-parallel rank some of the parameters.
        before, self._dealt = self._dealt, [*map(id, held_by(groups))]
        if self._dealt == before or not any(self._routes):
            return
        pairs = zip(groups, self._routes, strict=True)
        kept = [self._sources.routes_of(group["params"], routes) for group, routes in pairs]
        if sum(map(len, kept)) != len(self._dealt):
            return
        for copy in set(held_by(groups)).difference(self._sources.among(held_by(groups))):
            copy.requires_grad_()  # Or its float32 copies would have no state to load into.
        if kept != self._routes:
            self._routes, self._engine = kept, Engine()

    def _assigning(self, group: Group, key: str, value: Any) -> Any:
        """Sees what is about to be put into a group, and returns what is to be put there."""
        if key == "lr":
            return self._engine.rates.assigned(self.param_groups, group, value)
        if key == "skipped_steps":
            self._clock = Clock(json.loads(value).get("steps", 0))
        else:
            self._is_deepspeed_starting()  # It is the first that we hear of being wrapped.
        return value

    def _is_deepspeed_starting(self) -> bool:
        """Says whether a DeepSpeed engine is being built around us. Raises if that cannot work."""
        engine, is_starting = (None, False) if self._has_deepspeed else callers.deepspeed_engine()
        if engine is None:
            return False
        chosen = [*map(self._options, self.param_groups)]
        deepspeed.check(engine, chosen, [*self._first_rates], bool(self._shared_rates))
        self._sources.check_reachable(self._all_routes())
        whole = [x for x in held_by(self.param_groups) if isinstance(x, nn.Parameter)]
        if 0 < len(self._sources.among(whole)) < len(whole):
            raise ValueError(deepspeed.REPLACED)
        states = (peek(self.state, x) for x in self._sources.among(self.state))
        if is_starting and not all(map(is_blank, states)):
            raise ValueError(
                "The optimizer had state before DeepSpeed replaced its parameters, which would be "
                "lost. Give DeepSpeed a new optimizer, and resume with engine.load_checkpoint."
            )
        self._has_deepspeed = not is_starting
        return is_starting

    def _follow_frozen(self) -> None:
        """Replaces the frozen tensors once a wrapper has replaced those in the groups."""
        first = next((x for group in vars(self)["param_groups"] for x in group["params"]), None)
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
        made = group if isinstance(group, ParamGroup) else ParamGroup(group)
        made.capturable, made.watcher = self._capturable, weakref.WeakMethod(self._assigning)
        return made

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, those of frozen parameters too."""
        super().zero_grad(set_to_none)
        self._follow_frozen()
        for param in self._frozen:
            param.grad = None

    def _stepping(self) -> tuple[list[Group], list[list[Route]]]:
        """Returns the groups that a step works on, and their routes."""
        return self.param_groups, self._routes

    def _steps_taken(self) -> int:
        """Returns the argument of the schedules in the step that is about to be taken."""
        entries = (peek(self.state, x) for x in held_by(self.param_groups))
        return self._clock.read(self._flat_key(), (x["step"] for x in entries if "step" in x))

    def _flat_key(self) -> int | None:
        held = held_by(self.param_groups)
        return id(held[0]) if held and self._sources.is_zero(self.param_groups) else None

    @functools.cached_property
    def _clock(self) -> Clock:
        return Clock()

    @functools.cached_property
    def _watch(self) -> replaced.Watch:
        return replaced.Watch()

    @functools.cached_property
    def _sources(self) -> Sources:
        return Sources()

    @functools.cached_property
    def _sample(self) -> routing.Sample:
        sample = routing.Sample()
        sample.add(route.param for route in (*self._all_routes(), *self._frozen.values()))
        return sample

    def _all_routes(self) -> list[Route]:
        return [route for routes in self._routes for route in routes]

    def _options(self, group: Group, steps: Callable[[], int] = lambda: 0) -> Options:
        """Reads a group's options, with any schedules at `steps()`. The drop-ins have their own."""
        ungrouped = dict(self._ungrouped)
        options.check_unused_keys(group, self.defaults, ungrouped)
        return options.options({**group, **ungrouped}, steps)


def _is_like(new: torch.Tensor | None, old: torch.Tensor) -> bool:
    return new is not None and new.shape == old.shape
