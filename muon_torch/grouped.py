"""The half of the optimizer that keeps its groups: adding to them, saving them and loading them."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from muon_core.options import Options
from muon_core.routing import FROZEN, Route, Router
from muon_torch import checkpoints, flat, state
from muon_torch.checkpoints import Arrangement
from muon_torch.engine import Engine
from muon_torch.params import groups, layers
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

    @torch.compiler.disable
    def _follow_frozen(self) -> None:
        """Replaces the frozen tensors once a wrapper has replaced those in the groups."""
        first = next((param for group in self.param_groups for param in group["params"]), None)
        before, self._first_param = self._first_param, first
        model = self._model() if self._model else None
        if self._frozen and first is not before and model is not None:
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

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups, as data that `weights_only=True` can load."""

        def pack(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if "offload_state" in dict(self._ungrouped):
                saved = saved | {"state": {k: state.on_host(x) for k, x in saved["state"].items()}}
            return checkpoints.packed(saved)

        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, whole or sharded, after checking that all of it fits."""
        loaded: dict[Any, Any] = {}
        if not isinstance(state_dict, dict):
            checkpoints.check_form(state_dict)
        self._catch_up()

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            checkpoints.check_form(saved)
            if self._flat.applies(self.param_groups):
                merged, placed = self._flat.read(
                    saved, self.param_groups, self._routes, self._options
                )
                loaded.update(placed)
                return {"state": {}, "param_groups": merged}
            # A hook of the user's may have renumbered the state.
            is_as_saved = saved["state"] is state_dict.get("state")
            metadata = getattr(state_dict, "_metadata", {}) if is_as_saved else {}
            ours = Arrangement(self._whole.groups(self.param_groups), self._routes)
            # Torch would round float32 state to the type of a half-precision parameter.
            merged, placed = checkpoints.read(saved, metadata, ours, self._options)
            loaded.update(self._whole.by_parameter(placed))
            return {"state": {}, "param_groups": merged}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)
            for rate in self._shared_rates:
                rate.take_loaded(self.param_groups)
            if self._capturable:
                self._engine.rates.place(self.param_groups, loaded=True)

    @property
    def _states(self) -> dict[Any, Any]:
        return self.state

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
