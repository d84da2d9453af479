"""Binds routes to the tensors that the groups hold, for as long as those and the options stay."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.errors import state_misfit
from muon_core.options import NUMBERS, OPTION_NAMES, Iteration, Options
from muon_core.qk_clip import QKClip
from muon_core.routing import ADAMW, Route
from muon_core.variants import NEURON_SLOTS, VARIANTS
from muon_torch import offload, private, variants
from muon_torch.backends.newton_schulz import check_supported
from muon_torch.engine import gradients
from muon_torch.engine.reader import Reader
from muon_torch.placement.source import Held
from muon_torch.placement.sources import Sources
from muon_torch.plan import schedule
from muon_torch.plan.member import STEP, Member
from muon_torch.ranks.agreement import SyncGroup
from muon_torch.ranks.grid import Grid
from muon_torch.state import adam_form, slots
from muon_torch.state.on_demand import peek
from muon_torch.variants.hooks import Context

# Schedulers may move the numbers, and a plan depends at most on whether one is zero.
_FIXED = operator.attrgetter(*(name for name in OPTION_NAMES if name not in NUMBERS))
_TRAINABLE = operator.attrgetter("requires_grad")


class Call(NamedTuple):
    """What an optimizer holds when it is asked to step."""

    groups: list[dict[str, Any]]  # ZeRO shows only one flat tensor in each call.
    held: list[torch.Tensor]  # Their tensors.
    routes: list[list[Route]]  # Those of every group.
    sources: Sources
    state: dict[torch.Tensor, Any]
    options: Callable[[], tuple[list[Options], list[Any]]]  # Reads each group's, and its rate.
    iteration: Callable[[Options, bool], Iteration]  # It is told whether Triton works.
    kernel: str | None
    optimizer: Any  # The class, with which Triton's first-use check takes steps of its own.
    capturable: bool
    clip: QKClip | None
    strict: bool  # Whether each layer of `clip` must exist.
    bucket_bytes: int
    packs: bool  # Whether even a state that is not flat is saved in `adam_form`.
    inputs: Mapping[str, Any]  # The keywords of `step` that are for variants.


class Binding:
    """The `members` of which this rank holds a part, and the plan for their present gradients."""

    def __init__(
        self,
        call: Call,
        found: Sequence[Held],
        placements: Sequence[Any],
        sync_groups: list[SyncGroup],
        triton_works: bool,
    ) -> None:
        """Raises if they cannot step. A parameter that is on other ranks has no placement."""
        self.sync_groups, self.triton_works = sync_groups, triton_works
        self.has_compared = False  # Whether the replicas have seen that their gradients agree.
        self.settings = options, _ = call.options()  # Those of the latest step.
        self.signature, self._slots = _signature(call, options), slots.by_tensor(found, options)
        self._reader = Reader(self._slots)
        self._packed = [x for x in self._slots if x.is_flat or call.packs]
        where = {}
        for index, x in enumerate(self._slots):
            for param, starts in zip(x.params, x.starts, strict=True):
                positions = self._reader.positions(index, {slot: x.keys[slot] for slot in starts})
                where[id(param)] = positions, {s: starts[s] for s in NEURON_SLOTS if s in starts}
        self.members: list[Member] = []
        for param, placement in (x for x in zip(found, placements, strict=True) if x[1]):
            (source, route, group), chosen = param, options[param.group]
            steps = chosen, call.iteration(chosen, triton_works), *where[id(param)]
            self.members.append(member := Member(route, group, source, placement, *steps))
            _check_subclass(member)
            if member.is_muon:
                check_supported(member.iteration, member.device, route.param.dtype)
        shared = (x.device for x in self.members if x.placement.grid)
        self.device = next(shared, found[0].source.device if found else torch.device("cpu"))
        self.hooks: list[variants.Hooks] = []
        self._check_state(call.state)
        self.gradients = gradients.describe(self.members)
        self._forms: list[Any] = []  # Those of the tensors of the latest step.
        self._plan: tuple[list[int], list[Member], schedule.Plan] | None = None

    def load_variants(self, call: Call, replicas: Grid | None, unknown_replicas: bool) -> None:
        """Gives each member its hooks, or raises if one objects."""
        enabled = [options.variants(call.kernel, call.clip) for options in self.settings[0]]
        routes = {route.param.name: route for routed in call.routes for route in routed}
        routes |= {member.name: member.route for member in self.members}
        by_name = {member.name: member for member in self.members}
        context = Context(routes, by_name, replicas, unknown_replicas, call.clip, call.strict)
        wanted = [v for v in VARIANTS if any(v in x for x in enabled)]
        dtypes = {member.route.param.dtype for member in self.members}
        self.hooks = variants.load(wanted, dtypes, context)
        for member in self.members:
            member.hooks = variants.acting_on(member, enabled[member.group], self.hooks)
        self._check_inputs(call)

    def describe(self, index: int) -> str:
        """Returns all that ranks must agree on about one member."""
        member = self.members[index]
        route, held, options = member.route, member.source.held, dict(vars(member.options))
        words = f"{member.name!r} of shape {route.param.shape} and dtype {route.param.dtype}"
        words += f", requires_grad={held.requires_grad}, rule {route.rule!r}, decay={route.decay}"
        words += f", lr_scale {route.lr_scale}, weight_decay_scale {route.decay_scale}"
        if member.source.spec or member.placement.along() or member.source.slice:
            cuts = [f"dim {x.dim} cut by {x.widths or x.ranks}" for _, x in member.placement.cuts]
            words += f", placements {getattr(held, 'placements', cuts)}"
        elif member.is_muon and private.has_values(held):
            # Equal shapes do not make replicas: ZeroRedundancyOptimizer deals out different ones.
            words += f", values like {held.detach().flatten()[:: -(-held.numel() // 4)].tolist()}"
        if member.is_muon:
            words += f", {member.backend} stages and {member.iteration.backend} products"
        if callable(scaling := options["scaling"]):  # Its address differs from rank to rank.
            options["scaling"] = member.is_muon and member.view.scales(scaling)
        return ", ".join([words, str(route.view), *(f"{k}={x!r}" for k, x in options.items())])

    def read(self, call: Call) -> list[torch.Tensor] | None:
        """Returns the step's tensors, or None if so much has changed that the ranks must agree."""
        self.settings = options, _ = call.options()
        if _signature(call, options) != self.signature:
            return None
        self._check_inputs(call)
        tensors, forms = self._reader.read(call.state)
        known, weights = self._forms, self._reader.weights
        if known and forms == known:
            return tensors
        if known and forms[weights] != known[weights]:
            return None
        found = gradients.describe(self.members)
        has_new_state = not known or forms[weights.stop :] != known[weights.stop :]
        if known and has_new_state and self._check_state(call.state):
            return None
        self.gradients, self._plan = found, None
        self._fill_state(call.state)
        tensors, self._forms = self._reader.read(call.state)
        return tensors

    def plan(
        self, call: Call, stepping: list[int], tensors: list[torch.Tensor], keep: bool
    ) -> schedule.Plan:
        """Returns the plan for these members, and mends their gradients among the `tensors`."""
        if keep and self._plan and self._plan[0] == stepping:
            gradients.mend(self._plan[1], tensors)
            return self._plan[2]
        members = [self.members[i] for i in stepping]
        others = {*range(len(self.members))}.difference(stepping)
        mended = gradients.mend(members, tensors)
        idle = [x for i in sorted(others) if (x := _idle(self.members[i])).hooks]
        plan = schedule.make(members, idle, tensors, call.bucket_bytes)
        self._plan = (stepping, mended, plan) if keep else self._plan
        return plan

    def _check_inputs(self, call: Call) -> None:
        if call.inputs["max_logits"] is not None and call.clip is None:
            raise ValueError("step got max_logits, but qk_clip is None. Pass qk_clip to Muon.")
        for hooks in self.hooks:
            hooks.check(call.inputs)

    def _check_state(self, state: dict[torch.Tensor, Any]) -> bool:
        """Raises if the state does not fit. Says whether some of it had to be unpacked."""
        loaded = [x for x in self._packed if adam_form.is_packed(x, peek(state, x.held))]
        for x in self._packed:
            adam_form.check(x)
        for x in loaded:
            state[x.held] = adam_form.unpacked(x, state[x.held])
        if problems := [p for x in self._slots for p in x.misfits(peek(state, x.held))]:
            raise state_misfit(problems)
        return bool(loaded)

    def _fill_state(self, state: dict[torch.Tensor, Any]) -> None:
        """Gives every trainable parameter its state, so that the keys never differ or change."""
        pageable = []
        for x in self._slots:
            if x.held.requires_grad or x.held.grad is not None or STEP in peek(state, x.held):
                x.fill(state.setdefault(x.held, {}))
                arrays = (private.local(state[x.held][key]) for key in x.arrays)
                pageable += [y for y in arrays if x.held.is_cuda and y.is_cpu and not y.is_pinned()]
        offload.pin([x for x in pageable if x.numel()])


def _signature(call: Call, options: Sequence[Options]) -> Any:
    """Returns what the members depend on, beside the forms of their weights."""
    return (
        [*map(id, call.held), *map(_TRAINABLE, call.held)],
        [len(group["params"]) for group in call.groups],
        [
            (_FIXED(x), x.cautious_weight_decay and x.weight_decay > 0, x.adam_eps_root is None)
            for x in options
        ],
        call.clip,
        call.bucket_bytes,
    )


def _idle(member: Member) -> Member:
    """Returns what stands for a parameter with no gradient: entries that a variant may rescale."""
    hooks = tuple(hooks for hooks in member.hooks if member.name in hooks.always_updates)
    route = dataclasses.replace(member.route, rule=ADAMW, lr_scale=1.0, decay_scale=1.0)
    return dataclasses.replace(member, route=route, hooks=hooks)


def _check_subclass(member: Member) -> None:
    """Tries the stages' operations on a tensor subclass, such as quantized weights."""
    weights = private.local(member.source.held)
    if member.is_plain_tensor or not (member.route.param.trainable and weights.numel()):
        return
    try:
        x = weights.detach().clone()
        x = x.as_strided((1, *x.shape), (x.numel(), *x.stride()), x.storage_offset())
        private.foreach_add_([x], [torch.zeros(x.shape, dtype=x.dtype, device=x.device)])
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"{member.name!r} is a {type(weights).__name__}, which lacks an operation of Muon's "
            f"step ({error}). Keep it in floating point, or train it with another optimizer."
        ) from error
