"""The part of the optimizer that keeps its state: making it on demand, saving it and loading it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from muon_core.errors import FLOAT_DTYPES
from muon_core.options import Options, dtype_name
from muon_core.routing import Route
from muon_torch import callers, checkpoints, state
from muon_torch.checkpoints import Arrangement
from muon_torch.grouped import GroupedOptimizer
from muon_torch.on_demand import States, peek


class StoredOptimizer(GroupedOptimizer):
    """An optimizer whose state is there whenever it is asked for, so that no step is hidden."""

    _has_stepped = False
    _is_lent = False  # Whether a `state_dict` from before the first step shares our tensors.

    state: dict[Any, Any]  # type: ignore[assignment]

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self.state = States(self.state, self._fill_state)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        self.state = States(self.state, self._fill_state)

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups, as data that `weights_only=True` can load."""
        self._catch_up()
        if not callers.is_placing():
            self._fill_state()
        is_flat = self._flat.applies(self.param_groups)
        self._is_lent = not (self._has_stepped or is_flat)

        def pack(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            entries = saved["state"]
            if "offload_state" in dict(self._ungrouped):
                entries = {key: state.on_host(entry) for key, entry in entries.items()}
            routes = itertools.chain(self._routes, itertools.repeat(()))
            pairs = zip(saved["param_groups"], routes, strict=False)
            needed = {} if is_flat else self._needed(entries)
            groups = [checkpoints.packed(*pair, needed) for pair in pairs]
            return {"state": entries, "param_groups": groups}

        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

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
            run = checkpoints.resumed(saved["param_groups"], ours, self._router)
            if self._flat.applies(self.param_groups):
                saved = saved | {"param_groups": run.groups}
                merged, placed = self._flat.read(saved, ours.groups, run.routes, self._options)
            else:
                # Torch would round float32 state to the type of a half-precision parameter.
                merged, placed = checkpoints.read(saved["state"], run, ours.groups, self._options)
            if run.routes != self._routes:
                self._routes = run.routes
                self._engine.forget()
                self._flat.forget()
            loaded.update(self._whole.by_parameter(placed))
            self._is_lent = False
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

    def _needed(self, entries: dict[Any, Any]) -> dict[int, Any]:
        """Returns those of a `state_dict`'s entries without which the run could not go on."""
        params = (param for group in self.param_groups for param in group["params"])
        found = {i: entries.get(i, {}) for i, param in enumerate(params) if param.requires_grad}
        return {i: x for i, x in found.items() if self._has_stepped or not state.is_blank(x)}

    def _settle_state(self) -> None:
        """Readies for a step the state that was made on demand."""
        self._drop_stale_state()
        if self._is_lent:  # As with torch's optimizers, that `state_dict` can start a run anew.
            self._is_lent = False
            for param, *_ in self._members():
                if entry := peek(self.state, param):
                    copies = {k: x.clone() for k, x in entry.items() if torch.is_tensor(x)}
                    self.state[param] = entry | copies

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fill_state(self) -> None:
        """Gives every trainable parameter all of its state, with no word to any other rank."""
        self._drop_stale_state()
        for key, param, route, options in self._members():
            if param.requires_grad:
                entry = self.state.setdefault(key, {})
                if not entry.keys() >= {"step", *map(state.KEYS.get, route.state(options))}:
                    state.fill(entry, param, route, options)

    def _drop_stale_state(self) -> None:
        """Drops what was made on demand for parameters that have been replaced or changed since."""
        if self._has_stepped or not len(self.state):
            return
        ours = {param for group in self.param_groups for param in group["params"]}
        stale = [x for x in self.state if isinstance(x, torch.Tensor) and x not in ours]
        for key, param, route, options in self._members():
            if not state.fits(peek(self.state, key), param, route, options):
                stale.append(key)
        for param in stale:
            if state.is_blank(peek(self.state, param)):
                del self.state[param]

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
