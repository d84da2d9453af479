"""The half of the optimizer that keeps its groups: adding to them, saving them and loading them."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from muon_core.errors import FLOAT_DTYPES
from muon_core.options import Options, dtype_name
from muon_core.routing import FROZEN, Route, Router
from muon_torch import checkpoints, flat, frozen, replaced, state
from muon_torch.checkpoints import Arrangement
from muon_torch.engine import Engine
from muon_torch.on_demand import FreshState, States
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
    _has_begun = False  # Whether it has stepped or loaded a state.
    _only_ours: list[torch.Tensor] | None = None  # The frozen ones that no other optimizer holds.

    @property  # type: ignore[override]
    def state(self) -> States:
        """Each parameter's state. That of a trainable one is there whenever it is looked up."""
        if not isinstance(held := vars(self)["state"], States):
            held = vars(self)["state"] = States(held, self._fill_state)
        return held

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value

    @property
    def param_groups(self) -> list[Group]:
        """The groups. A `GradScaler` also gets the frozen parameters, since a clip sees them."""
        held = vars(self)["param_groups"]
        if not (self._frozen and frozen.is_scaler_asking()):
            return held
        self._follow_frozen()
        if self._only_ours is None and any(param.grad is not None for param in self._frozen):
            self._only_ours = frozen.in_no_optimizer(self._frozen)
        return [*held, {"params": frozen.to_unscale(self._only_ours or [])}]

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
        self._watch.add(routed.given["params"], routed.routes)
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

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups, as data that `weights_only=True` can load."""
        self._catch_up()
        self._drop_stale_state()
        is_fresh = not (len(self.state) or self._flat.applies(self.param_groups))
        if not is_fresh:
            self._fill_state()
        params = [param for group in self.param_groups for param in group["params"]]

        def numbered() -> dict[Any, Any]:
            numbers = {param: index for index, param in reversed([*enumerate(params)])}
            found = {} if self._has_begun else {i: self.state.get(x) for x, i in numbers.items()}
            return self._to_save({i: entry for i, entry in sorted(found.items()) if entry})

        def pack(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            entries = {} if self._flat.applies(self.param_groups) else saved["state"]
            pairs = itertools.zip_longest(saved["param_groups"], self._routes, fillvalue=())
            return {
                "state": FreshState(make=numbered) if is_fresh else self._to_save(saved["state"]),
                "param_groups": [checkpoints.packed(g, x, entries) for g, x in pairs if g],
            }

        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    def _to_save(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        offloads = "offload_state" in dict(self._ungrouped)
        return {key: state.on_host(x) for key, x in entries.items()} if offloads else entries

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, whole or sharded, after checking that all of it fits.

        The saved run goes on: its options replace ours, and so do its splits, decays and factors
        wherever no keyword says otherwise. If one does, that is an error.
        """
        loaded: dict[Any, Any] = {}
        if not isinstance(state_dict, dict):
            checkpoints.check_form(state_dict)
        self._catch_up()

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            checkpoints.check_form(saved)
            ours = Arrangement(self._whole.groups(self.param_groups), self._routes)
            run, entries = (
                checkpoints.resumed(saved["param_groups"], ours, self._router),
                saved["state"],
            )
            entries = {} if isinstance(entries, FreshState) and entries.is_unread else entries
            if self._flat.applies(self.param_groups):
                whole = {"state": entries, "param_groups": run.groups}
                merged, placed = self._flat.read(whole, ours.groups, run.routes, self._options)
            else:
                # Torch would round float32 state to the type of a half-precision parameter.
                merged, placed = checkpoints.read(entries, run, ours.groups, self._options)
            if run.routes != self._routes:
                self._routes = run.routes
                self._engine.forget()
                self._flat.forget()
            self._has_begun |= not all(
                state.is_blank(placed[x]) for x in placed if torch.is_tensor(x)
            )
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

    def _stepping(self) -> Arrangement:
        """Returns the groups that a step works on."""
        return Arrangement(self._whole.groups(self.param_groups), self._routes)

    def _members(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, Route, Options]]:
        """Yields each parameter that is not flat: its key in the state, and its whole self."""
        if self._flat.applies(self.param_groups):
            return
        whole = self._whole.groups(self.param_groups)
        for group, held, routes in zip(whole, self.param_groups, self._routes, strict=False):
            options = self._options(group)
            for key, param, route in zip(held["params"], group["params"], routes, strict=False):
                dtype = dtype_name(param.dtype)
                if param.shape == route.param.shape and dtype in FLOAT_DTYPES:
                    now = dataclasses.replace(route.param, dtype=dtype)
                    yield key, param, dataclasses.replace(route, param=now), options

    @torch.no_grad()
    def _fill_state(self) -> None:
        """Gives every trainable parameter all of its state, with no word to any other rank."""
        self._drop_stale_state()
        for key, param, route, options in self._members():
            if param.requires_grad:
                stored = self.state.setdefault(key, {})
                if not stored.keys() >= {"step", *map(state.KEYS.get, route.state(options))}:
                    state.fill(stored, param, route, options)

    def _drop_stale_state(self) -> None:
        """Drops what was made on demand for parameters that have been replaced or changed since."""
        if self._has_begun or not len(self.state):
            return
        ours = {param for group in self.param_groups for param in group["params"]}
        stale = [x for x in self.state if isinstance(x, torch.Tensor) and x not in ours]
        stale += [x for x, *rest in self._members() if not state.fits(self.state.peek(x), *rest)]
        for param in stale:
            if state.is_blank(self.state.peek(param)):
                del self.state[param]

    @property
    def _states(self) -> dict[Any, Any]:
        return self.state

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
