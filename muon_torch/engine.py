"""One step: first everything that can fail, agreed among the ranks, then the stages."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_core.errors import state_misfit
from muon_core.options import NUMBERS
from muon_core.qk_clip import NO_MAXIMA, QKClip, find_layers, micro_batches
from muon_core.routing import MUON, Route
from muon_torch import adamw, agreement, binding, exchange, local, plan, scale, state
from muon_torch.entry import Entry, Settings
from muon_torch.mesh import Meshes
from muon_torch.qk_clip import Clipper


@dataclasses.dataclass(frozen=True)
class Step:
    """A step that is ready to run."""

    muon: list[Entry]
    adamw: list[Entry]
    teams: list[plan.Team | plan.Local]
    bucket_bytes: int
    clipper: Clipper | None
    maxima: dict[str, list[Any]]
    resting: list[Entry]  # What QK-Clip may scale although it has no gradient.
    compilable: bool

    def run(self) -> None:
        """Changes the state and the weights."""
        if self.muon:
            _count([entry.step for entry in self.muon])
            for team in self.teams:
                if isinstance(team, plan.Local):
                    local.run(team, self.muon)
                else:
                    exchange.run(team, self.muon, self.bucket_bytes)
            scale.share_neurons(self.muon)
        adamw.step(self.adamw)
        if self.clipper is not None:
            self.clipper.clip(self.muon + self.adamw + self.resting, self.maxima)

    def has_nonfinite(self) -> bool:
        """Says whether any rank has an infinite or NaN gradient. The host waits for the answer."""
        entries = [e for e in self.muon + self.adamw if e.settings.options.skip_nonfinite]
        device = entries[0].grad.device if entries else torch.accelerator.current_accelerator()
        found = torch.zeros((), dtype=torch.int32, device=device)
        for entry in entries:
            if entry.grad.numel():
                found += ~torch.stack(entry.grad.aminmax()).isfinite().all().to(device)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(found)  # Over the default group, so that pipeline stages skip together.
        return bool(found)


@dataclasses.dataclass(frozen=True)
class Request:
    """What an optimizer holds when it is asked to step.

    Attributes:
        groups: Its parameter groups.
        routes: The routes of each group's parameters.
        state: Its state.
        settings: Returns the groups' options, or raises if something is wrong.
        clip: The attention layers to clip.
        strict: Whether each of those must exist.
        bucket_bytes: The cap of an exchange.
    """

    groups: list[dict[str, Any]]
    routes: list[list[Route]]
    state: dict[torch.Tensor, state.State]
    settings: Callable[[], list[Settings]]
    clip: QKClip | None
    strict: bool
    bucket_bytes: int


class Engine:
    """Keeps the binding and the plan from step to step, for as long as they hold."""

    def __init__(self, process_group: Any, unshared: Collection[str]) -> None:
        """Plain tensors are replicas within `process_group`, except those named in `unshared`."""
        self._process_group, self._unshared = process_group, unshared
        self._meshes: Meshes | None = None
        self._circles: list[agreement.Circle] = []
        self._signature: Any = None
        self._binding: binding.Binding
        self._clipper: Clipper | None = None
        self._plan: tuple[list[int], list[plan.Team | plan.Local]] | None = None
        self._warned = False

    def __reduce__(self) -> Any:
        return Engine, (self._process_group, self._unshared)

    def __deepcopy__(self, _: Any) -> "Engine":
        return Engine(self._process_group, self._unshared)

    def prepare(self, request: Request, max_logits: Any) -> Step:
        """Returns the step, or raises on every rank with no weight or state changed."""
        try:
            settings = request.settings()
            ready = self._signature == _signature(request, settings)
            missing, fragile, maxima = (
                self._read(request, max_logits) if ready else (set(), set(), {})
            )
        except ValueError:  # `_bind` meets it again, and tells the other ranks.
            if any(circle.device.type != "cpu" for circle in self._circles):
                raise  # They are not listening.
            ready, missing, fragile = False, set(), set()
        roll = agreement.roll_call(self._circles, not ready, missing, fragile)
        if roll.trouble:
            settings = self._bind(request, max_logits)
            missing, fragile, maxima = self._read(request, max_logits)
            roll = agreement.roll_call(self._circles, False, missing, fragile)
        stepping = self._binding.stepping(roll)
        if self._clipper and max_logits is None and not self._warned:
            self._warned = True
            warnings.warn(NO_MAXIMA, stacklevel=2)

        members, layouts = self._binding.members, self._binding.layouts
        entries = {i: self._entry(request, settings, i) for i in stepping}
        muon = [entry for entry in entries.values() if entry.route.rule == MUON]
        adam = [entry for entry in entries.values() if entry.route.rule != MUON]
        targets = self._clipper.targets if self._clipper else ()
        resting = [
            self._entry(request, settings, i)
            for i, member in enumerate(members)
            if member.route.param.name in targets and i not in entries and layouts[i]
        ]
        # Neither a fused kernel nor a write to a local shard tells autograd of the change.
        torch.autograd.graph.increment_version([members[i].param for i in stepping])
        if self._plan is None or self._plan[0] != stepping:
            self._plan = stepping, plan.teams(muon, request.bucket_bytes)
        # A compiler would reorder collectives, and may drop the casts that exactness rests on.
        compilable = not (self._circles or any(s.options.reproducible for s in settings))
        teams, cap = self._plan[1], request.bucket_bytes
        return Step(muon, adam, teams, cap, self._clipper, maxima, resting, compilable)

    def _entry(self, request: Request, settings: Sequence[Settings], index: int) -> Entry:
        param, route, group = self._binding.members[index]
        stored = request.state[param]
        if not stored.keys() >= self._binding.keys[index]:
            state.fill(stored, param, route, settings[group].options)
        return self._binding.entry(index, settings, stored)

    def _read(self, request: Request, max_logits: Any) -> tuple[set[int], set[int], dict[str, Any]]:
        """Checks what is new in each step: the gradients and the maxima."""
        if max_logits is not None and self._clipper is None:
            raise ValueError("step got max_logits, but qk_clip is None. Pass qk_clip=QKClip(...).")
        given = {} if max_logits is None else max_logits
        maxima = micro_batches(given, self._clipper.layers) if self._clipper else {}
        return *self._binding.gradients(), maxima

    def _bind(self, request: Request, max_logits: Any) -> list[Settings]:
        """Looks at everything afresh, has the ranks compare what they see, and makes the state."""
        self._signature, self._plan, self._circles = None, None, []
        meshes = self._meshes = self._meshes or Meshes(self._process_group)
        params = [param for group in request.groups for param in group["params"]]
        names = [route.param.name for routes in request.routes for route in routes]
        shared = [
            name not in self._unshared for name in (names + [""] * len(params))[: len(params)]
        ]
        circles = binding.circles(params, meshes, shared)

        error, settings = None, []
        try:
            members = binding.members(request.groups, request.routes)
            settings = request.settings()
            self._binding = binding.Binding(members, settings, meshes, shared)
            _check_state(request, members, settings)
            self._clipper = self._find_layers(request, meshes)
            self._read(request, max_logits)
        except ValueError as raised:
            error = raised

        def describe(circle: agreement.Circle) -> list[str]:
            lines = [self._binding.describe(index, settings) for index in circle.members]
            return [*lines, f"bucket_bytes={request.bucket_bytes} and qk_clip={request.clip}"]

        agreement.agree(circles, describe, error)
        fill_state(request, members, settings)
        self._circles, self._signature = circles, _signature(request, settings)
        return settings

    def _find_layers(self, request: Request, meshes: Meshes) -> Clipper | None:
        if request.clip is None:
            return None
        members, places = self._binding.members, {}
        for (param, route, _), layout in zip(members, self._binding.layouts, strict=True):
            grids = (layout.grid if layout else None, meshes.replicas)
            places[route.param.name] = param.device, tuple(dict.fromkeys(filter(None, grids)))
        layers = find_layers(request.clip, [member.route for member in members], request.strict)
        alone = [
            t.name for layer in layers.values() for t in layer.targets if not places[t.name][1]
        ]
        if (
            alone
            and self._process_group is None
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            warnings.warn(
                f"qk_clip sees only this rank's maxima for {alone[0]!r}. If other ranks hold "
                "replicas, they will drift apart: give Muon the DDP module or process_group.",
                stacklevel=2,
            )
        return Clipper(layers, request.clip.threshold, places)


def _count(steps: list[torch.Tensor]) -> None:
    if steps[0].is_cpu and not torch.compiler.is_compiling():
        # Given a Python number, it would make a tensor of it for each step.
        torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)
    else:
        torch._foreach_add_(steps, 1)


def fill_state(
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
            for key, value in stored.items()
            if key not in ("step", "normuon") and not state.same_sharding(value, param)
        ]
    if problems:
        raise state_misfit(problems)


def _signature(request: Request, settings: Sequence[Settings]) -> Any:
    """Returns all that the binding and the plan depend on. Schedulers may move the numbers."""
    return (
        [
            [(id(p), p.shape, p.dtype, p.device, p.requires_grad) for p in group["params"]]
            for group in request.groups
        ],
        [
            (s.iteration, [value for name, value in vars(s.options).items() if name not in NUMBERS])
            for s in settings
        ],
        request.clip,
        request.bucket_bytes,
    )
