"""The part of the optimizer that keeps its state: making it on demand, saving it and loading it."""

import itertools
from typing import Any

import torch

from muon_torch import callers
from muon_torch.checkpoint import resume
from muon_torch.groups.clock import Clock
from muon_torch.groups.optimizer import GroupedOptimizer
from muon_torch.groups.options import Group
from muon_torch.placement.ddp import Replicas
from muon_torch.placement.sources import held_by
from muon_torch.state import adam_form, slots
from muon_torch.state.on_demand import States, peek


class StoredOptimizer(GroupedOptimizer):
    """An optimizer whose state is there whenever it is asked for, so that no step is hidden."""

    _has_stepped = False
    _is_lent = False  # Whether a `state_dict` from before the first step shares our tensors.
    _packs = False  # Whether even a state that is not flat is saved in `adam_form`.

    state: dict[Any, Any]  # type: ignore[assignment]

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self.state = States(self.state, self._fill_state)
        self._fill_flat_state()

    def add_param_group(self, param_group: Group) -> None:
        """Routes more parameters, and adds a group for each rule that they need."""
        super().add_param_group(param_group)
        if isinstance(self.state, States):  # Else the constructor has yet to add the others.
            self._fill_flat_state()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        self.state = States(self.state, self._fill_state)

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups, as data that `weights_only=True` can load."""
        self._catch_up()
        if not callers.is_placing():
            self._fill_state()
        is_flat = self._sources.is_flat(self.param_groups)
        self._is_lent = not (self._has_stepped or is_flat)

        def pack(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            entries = saved["state"]
            needed = {} if is_flat else self._needed(entries)
            if is_flat or self._packs:
                ours, packed = held_by(self.param_groups), held_by(saved["param_groups"])
                keys = dict(zip(ours, packed, strict=True))
                for x in self._slots() if entries else ():
                    if keys[x.held] in entries and (x.is_flat or not x.params[0].source.spec):
                        entries[keys[x.held]] = adam_form.packed(x, entries[keys[x.held]])
            if "offload_state" in dict(self._ungrouped):
                entries = {key: slots.on_host(entry) for key, entry in entries.items()}
            routes = itertools.chain(self._routes, itertools.repeat(()))
            pairs = zip(saved["param_groups"], routes, strict=False)
            groups = [resume.packed(*pair, needed, self._clock.taken) for pair in pairs]
            if self._capturable:  # A distributed checkpoint loads a tensor only into a tensor.
                groups = [group | {"lr": torch.as_tensor(group["lr"])} for group in groups]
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
            resume.check_form(state_dict)
        self._catch_up()

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            resume.check_form(saved)
            ours = self.param_groups
            run = resume.resumed(saved["param_groups"], ours, self._routes, self._router)
            found = self._sources.find(ours, run.routes, Replicas())
            # Torch would round float32 state to the type of a half-precision parameter.
            arguments = saved["state"], run, ours, found, self._options, self._packs
            merged, placed = resume.read(*arguments)
            if run.routes != self._routes or self._packs or self._sources.is_flat(ours):
                self._routes = run.routes
                self._engine.forget()
            loaded.update(placed)
            self._is_lent, self._clock = False, Clock(run.steps)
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
        self._fill_flat_state()

    def _needed(self, entries: dict[Any, Any]) -> dict[int, Any]:
        """Returns those of a `state_dict`'s entries without which the run could not go on."""
        params = held_by(self.param_groups)
        found = {i: entries.get(i, {}) for i, param in enumerate(params) if param.requires_grad}
        return {i: x for i, x in found.items() if self._has_stepped or not slots.is_blank(x)}

    def _settle_state(self) -> None:
        """Readies for a step the state that was made on demand."""
        self._drop_stale_state()
        if self._is_lent:  # As with torch's optimizers, that `state_dict` can start a run anew.
            self._is_lent = False
            for param in held_by(self.param_groups):
                if entry := peek(self.state, param):
                    copies = {k: x.clone() for k, x in entry.items() if torch.is_tensor(x)}
                    self.state[param] = entry | copies

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fill_state(self) -> None:
        """Gives every trainable parameter all of its state, with no word to any other rank."""
        self._drop_stale_state()
        for x in self._whole_slots():
            entry = self.state.setdefault(x.held, {}) if x.held.requires_grad else None
            if entry is not None and not entry.keys() >= {"step", *x.arrays}:
                x.fill(entry)

    def _fill_flat_state(self) -> None:
        """FSDP1's checkpoints load only the keys that we have, and step us if we have none."""
        if self._sources.is_fsdp1:
            for x in self._slots():
                adam_form.check(x)
            self._fill_state()

    def _drop_stale_state(self) -> None:
        """Drops what was made on demand for parameters that have been replaced or changed since."""
        if self._has_stepped or not len(self.state) or self._sources.is_fsdp1:
            return
        ours = {*held_by(self.param_groups)}
        stale = [x for x in self.state if isinstance(x, torch.Tensor) and x not in ours]
        stale += [x.held for x in self._whole_slots() if x.misfits(peek(self.state, x.held))]
        for param in stale:
            if slots.is_blank(peek(self.state, param)):
                del self.state[param]

    def _slots(self) -> list[slots.Slots]:
        """Returns what the state of each of the groups' tensors consists of."""
        groups, routes = self._stepping()
        found = self._sources.find(groups, routes, Replicas())
        return slots.by_tensor(found, [*map(self._options, groups)])

    def _whole_slots(self) -> list[slots.Slots]:
        """Is `_slots`, but has none under ZeRO, nor while a step would raise and explain why."""
        try:
            return [] if self._sources.is_zero(self.param_groups) else self._slots()
        except ValueError:
            return []
