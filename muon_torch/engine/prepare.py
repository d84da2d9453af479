"""From what an optimizer holds to a step that every rank has agreed to run."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_core.errors import state_misfit
from muon_core.qk_clip import QKClip
from muon_core.routing import MUON, Route
from muon_core.variants import NEURON_SLOTS, VARIANTS
from muon_torch import backends, devices, state, variants
from muon_torch.distributed import agreement, plan
from muon_torch.engine import binding, capture, replicas, skipping, triton_vote
from muon_torch.params import packing
from muon_torch.params.layout import Meshes
from muon_torch.params.shard import ParamShard, Settings
from muon_torch.step import Step
from muon_torch.variants.hooks import Hooks, Model

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Request:
    """What an optimizer holds when it is asked to step.

    Attributes:
        groups: Its parameter groups.
        routes: The routes of each group's parameters.
        state: Its state.
        settings: Returns the groups' options, or raises if something is wrong. It is told whether
            Triton has passed its first-use check.
        check_triton: Runs that check for some devices and types of the products. None if
            `ns_kernel` does not ask for it.
        capturable: Whether the user means to capture the step in a CUDA graph.
        clip: The attention layers to clip.
        strict: Whether each of those must exist.
        bucket_bytes: The cap of an exchange.
        inputs: The keywords of `step` that are for variants.
    """

    groups: list[dict[str, Any]]
    routes: list[list[Route]]
    state: dict[torch.Tensor, state.State]
    settings: Callable[[bool], list[Settings]]
    check_triton: triton_vote.Check | None
    capturable: bool
    clip: QKClip | None
    strict: bool
    bucket_bytes: int
    inputs: Mapping[str, Any]

    @property
    def device(self) -> torch.device:
        """The device of its first parameter."""
        return next((p.device for group in self.groups for p in group["params"]), _CPU)


class Engine:
    """Keeps the binding and the plan from step to step, for as long as they hold."""

    def __init__(self, process_group: Any, unshared: Any, wrapper: Any = None) -> None:
        """Takes the fields of `replicas.Replicas`."""
        self.replicas = replicas.Replicas(process_group, unshared, wrapper)
        self._has_compared = False
        self._meshes: Meshes | None = None
        self._sync_groups: list[agreement.SyncGroup] = []
        self._signature: Any = None
        self._binding: binding.Binding
        self.hooks: list[Hooks] = []
        self._plan: tuple[Any, list[plan.ExchangeGroup | plan.LocalGroup]] | None = None
        self._forms: Mapping[int, int] = {}
        self.triton_works = False
        self._warned: set[str] = set()
        self.rates = capture.DeviceRates()

    @property
    def process_group(self) -> Any:
        """The ranks that step together on replicas of the plain tensors, or None."""
        return None if self.replicas.may_leave else self.replicas.group

    def forget(self) -> None:
        """Has the next step bind afresh, after a change of routes."""
        self._signature = None

    def prepare(self, request: Request) -> Step | None:
        """Returns the step, or None if it is skipped for a non-finite gradient.

        Raises:
            ValueError: On every rank, with no weight or state changed.
        """
        if self._meshes and self._meshes.group is not self.process_group:
            self._meshes, self._signature, self._sync_groups = None, None, []
        capturing = devices.is_capturing(request.device)
        settings, stepping = self._for_capture(request) if capturing else self._agree(request)
        members, layouts = self._binding.members, self._binding.layouts
        shards = {i: self._shard(request, settings, i) for i in stepping}
        skips = any(group.get("skip_nonfinite") for group in request.groups)
        if skips and skipping.any_nonfinite([*shards.values()], request.device):
            for group in request.groups:
                group["skipped_steps"] = group.get("skipped_steps", 0) + 1
            return None
        if self._sync_groups and not self._has_compared:
            error, is_shown = replicas.compare([*shards.values()])
            self._has_compared = agreement.unanimous(self._sync_groups, is_shown and not error)
            if not self._has_compared:
                agreement.agree(self._sync_groups, lambda _: [], error)

        idle = {}
        for hooks in self.hooks:
            hooks.begin(request.inputs)
        for i, member in enumerate(members if self.hooks else ()):
            if i in shards:
                shards[i] = shards[i]._replace(variants=variants.acting_on(shards[i], self.hooks))
            elif layouts[i]:
                name = member.route.param.name
                if acting := tuple(h for h in self.hooks if name in h.always_updates):
                    idle[i] = self._shard(request, settings, i)._replace(variants=acting)
        for hooks in self.hooks:
            hooks.start([shard for shard in shards.values() if hooks in shard.variants])
        # Neither a fused kernel nor a write to a local shard tells autograd of the change.
        torch.autograd.graph.increment_version([members[i].param for i in (*shards, *idle)])

        muon = [shard for shard in shards.values() if shard.route.rule == MUON]
        adamw = [shard for shard in shards.values() if shard.route.rule != MUON]
        key, sent = (stepping, [shard.variants for shard in muon]), [*map(packing.stand_in, muon)]
        if self._plan is None or self._plan[0] != key:
            self._plan = key, plan.groups(sent, request.bucket_bytes)
        parts = muon, sent, adamw, [*idle.values()], self._plan[1], self.hooks
        return Step(*parts, request.bucket_bytes)

    def _agree(self, request: Request) -> tuple[list[Settings], list[int]]:
        """Returns the groups' options and the members that step, as all ranks see them."""
        try:
            settings = request.settings(self.triton_works)
            ready = self._signature == _signature(request, settings)
            gradients = self._read(request) if ready else agreement.Gradients()
        except ValueError:  # `_bind` meets it again, and tells the other ranks.
            if any(group.device.type != "cpu" for group in self._sync_groups):
                raise  # On accelerators the other ranks do not read the flags.
            ready, gradients = False, agreement.Gradients()
        changed = gradients.forms != self._forms
        flags = agreement.all_reduce_flags(self._sync_groups, not ready, gradients, changed)
        if flags.trouble:
            settings = self._bind(request)
            gradients = self._read(request)
            error = self._inspect(settings)
            flags = agreement.all_reduce_flags(self._sync_groups, bool(error), gradients, True)
            if flags.trouble:
                self._signature = None
                agreement.agree(self._sync_groups, lambda _: [], error)
        stepping = self._binding.stepping(flags)
        self._forms = gradients.forms
        return settings, stepping

    def _inspect(self, settings: Sequence[Settings]) -> ValueError | None:
        """Shows each variant its matrices, and returns the first objection."""
        errors, held = [], [*zip(self._binding.members, self._binding.layouts, strict=True)]
        for hooks in self.hooks:
            params = [
                (route, layout, layout.local(param))
                for (param, route, group), layout in held
                if layout and route.rule == MUON and param.requires_grad
                if hooks.variant in settings[group].variants
            ]
            try:
                hooks.inspect(params)
            except ValueError as error:
                errors.append(error)
        return next(iter(errors), None)

    def _for_capture(self, request: Request) -> tuple[list[Settings], list[int]]:
        """Is `_agree` for a CUDA graph. A replay cannot react to flags, so none are sent."""
        settings = request.settings(self.triton_works)
        if self._signature != _signature(request, settings):
            raise ValueError(capture.NOT_WARM)
        members, layouts = self._binding.members, self._binding.layouts
        missing = sorted(i for i in self._read(request).missing if layouts[i])
        # Without capturable=True a local step may leave parameters out, as torch's optimizers do.
        refused = missing if request.capturable or self._sync_groups else []
        names = [members[i].route.param.name for i in refused]
        capture.check(request.groups, names, any(s.options.offload_state for s in settings))
        if capture.has_host_rate(request.groups):
            if request.capturable:
                raise ValueError(capture.REPLACED_RATE)
            if any("initial_lr" in group for group in request.groups):
                raise ValueError(capture.SCHEDULED_RATE)
            self._warn_once(capture.FROZEN_RATE)
        self.rates.keep_alive(request.groups)
        return settings, self._binding.stepping(agreement.Flags(False, {}, [], [], False))

    def _shard(self, request: Request, settings: Sequence[Settings], index: int) -> ParamShard:
        param, route, group = self._binding.members[index]
        stored = request.state[param]
        if not stored.keys() >= self._binding.keys[index]:
            state.fill(stored, param, route, settings[group].options)
        shard = self._binding.shard(index, settings, stored)
        backends.of(shard.traits.backend).check_state(shard)
        return shard

    def _read(self, request: Request) -> agreement.Gradients:
        """Checks what is new in each step: the variants' inputs and the gradients."""
        loaded = [hooks.variant for hooks in self.hooks]
        for variant in VARIANTS:
            for name in () if variant in loaded else variant.inputs:
                if request.inputs[name] is not None:
                    raise ValueError(
                        f"step got {name}, but {variant.keyword} is None. Pass {variant.keyword} "
                        "to Muon."
                    )
        for hooks in self.hooks:
            hooks.check(request.inputs)
        return self._binding.gradients()

    def _connect(self, request: Request) -> tuple[Meshes, list[bool], list[agreement.SyncGroup]]:
        """Returns the meshes, which plain tensors are replicas, and the ranks to agree with."""
        meshes = self._meshes = self._meshes or Meshes(self.process_group)
        params = [param for group in request.groups for param in group["params"]]
        names = [route.param.name for routes in request.routes for route in routes]
        names = (names + [""] * len(params))[: len(params)]  # `members` reports a mismatch.
        shared = [name not in self.replicas.unshared for name in names]
        return meshes, shared, agreement.sync_groups(params, meshes, shared)

    def _bind(self, request: Request) -> list[Settings]:
        """Binds for the plain back end first, so that ranks vote only once they agree to."""
        self.triton_works = False
        settings = self._bind_once(request)
        if (
            request.check_triton
            and triton_vote.is_held_on(request.device)
            and triton_vote.passes(
                request.check_triton,
                triton_vote.uses_of(self._binding.members, settings),
                self._sync_groups,
                self._warn_once,
            )
        ):
            self.triton_works = True
            settings = self._bind_once(request)
        return settings

    def _bind_once(self, request: Request) -> list[Settings]:
        """Looks at everything afresh, has the ranks compare what they see, and makes the state."""
        self._signature, self._plan, self._sync_groups = None, None, []
        self._has_compared = False
        meshes, shared, sync_groups = self._connect(request)

        error, settings = None, []
        try:
            members = binding.members(request.groups, request.routes)
            settings = request.settings(self.triton_works)
            self._binding = binding.Binding(members, settings, meshes, shared)
            _check_state(request, members, settings)
            enabled = [v for v in VARIANTS if any(v in s.variants for s in settings)]
            self.hooks = variants.load(enabled, self._model(request, meshes))
            self._read(request)
        except ValueError as raised:
            error = raised

        def describe(group: agreement.SyncGroup) -> list[str]:
            words = [self._binding.describe(index, settings) for index in group.members]
            words.append("ns_kernel='auto'" if request.check_triton else "another ns_kernel")
            return [*words, f"bucket_bytes={request.bucket_bytes} and qk_clip={request.clip}"]

        agreement.agree(sync_groups, describe, error)
        _fill_state(request, members, settings)
        self._sync_groups, self._signature = sync_groups, _signature(request, settings)
        return settings

    def _model(self, request: Request, meshes: Meshes) -> Model:
        routes, places = {}, {}
        for member, layout in zip(self._binding.members, self._binding.layouts, strict=True):
            name, grids = (
                member.route.param.name,
                (layout.grid if layout else None, meshes.replicas),
            )
            routes[name] = member.route
            places[name] = member.param.device, tuple(dict.fromkeys(filter(None, grids)))
        untold = not self.process_group and dist.is_initialized() and dist.get_world_size() > 1
        return Model(routes, places, untold, request.clip, request.strict)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _fill_state(
    request: Request, members: Sequence[binding.Member], settings: Sequence[Settings]
) -> None:
    """Gives every trainable parameter its state, so that the keys never differ or change."""
    for param, route, group in members:
        if route.param.trainable:
            state.fill(request.state[param], param, route, settings[group].options)


def _check_state(
    request: Request, members: Sequence[binding.Member], settings: Sequence[Settings]
) -> None:
    problems = []
    for param, route, group in members:
        stored = request.state.get(param, {})
        problems += state.problems(stored, route, settings[group].options)
        problems += [
            f"{route.param.name!r} is sharded unlike its {key}"
            for key, value in state.ours(stored).items()
            if key not in ("step", *NEURON_SLOTS) and not state.same_sharding(value, param)
        ]
    if problems:
        raise state_misfit(problems)


def _signature(request: Request, settings: Sequence[Settings]) -> Any:
    """Returns all that the binding and the plan depend on."""
    return (
        [
            [(id(p), p.shape, p.dtype, p.device, p.requires_grad) for p in group["params"]]
            for group in request.groups
        ],
        [s.signature for s in settings],
        request.clip,
        request.bucket_bytes,
    )
