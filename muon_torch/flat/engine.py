"""From the flat tensors that an optimizer holds to a step that every rank has agreed to run."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from muon_core.errors import check_array, state_misfit
from muon_core.options import Options, dtype_name
from muon_core.routing import MUON, Route
from muon_torch import checkpoints, variants
from muon_torch.engine import Request, skipping
from muon_torch.flat import limits, plan, private, schedulers, state
from muon_torch.flat.binding import Binding
from muon_torch.flat.exchange import FlatStep
from muon_torch.flat.slices import Member
from muon_torch.flat.sources import Routes, Sources, held_by
from muon_torch.params.groups import Group, options
from muon_torch.params.rates import SharedRate
from muon_torch.params.shard import Settings
from muon_torch.state import State, group_problems
from muon_torch.variants.hooks import Model


class FlatEngine:
    """Takes the place of `Engine` once the parameters are flat.

    DeepSpeed calls `step` once for each of its flat tensors, so each has a binding of its own.
    """

    def __init__(self) -> None:
        self._sources = Sources()
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self._rates: list[float] = []
        self._warned: set[str] = set()

    @property
    def triton_works(self) -> bool:
        """Whether Triton's products have passed the check of `ns_kernel="auto"`."""
        return any(binding.triton_works for binding in self._bindings.values())

    def forget(self) -> None:
        """Has the next step bind afresh, after a change of routes."""
        self._bindings.clear()

    def note(
        self,
        halves: checkpoints.Halves,
        frozen: dict[torch.Tensor, Route],
        states: dict[torch.Tensor, State],
    ) -> None:
        """Takes note of new groups, and gives them real tensors for their stand-ins.

        FSDP1's slices get their state at once, and an empty slice an empty one. A sharded
        checkpoint loads only the keys that the optimizer has, and steps one that has no state.
        """
        self._rates += [g["lr"] for g, _ in halves if g["params"] and not torch.is_tensor(g["lr"])]
        members = self._sources.note(halves, frozen)
        chosen = [options(group) for group, _ in halves] if members else []
        shapes = {member.slice.held: private.sharded_shape(member.slice) for member in members}
        for held, keys in state.needs(members, chosen).items():
            if held.requires_grad:
                like = held if held.shape == shapes[held] else held.new_zeros(shapes[held])
                # A lookup would drop the other new entries, whose tensors are in no group yet.
                state.fill(states.setdefault(held, {}), like, keys)

    def applies(self, groups: Sequence[Group]) -> bool:
        """Says whether these groups hold flat parameters."""
        return self._sources.is_fsdp1 or self._sources.is_zero(groups)

    def is_start_up(self, routes: list[list[Route]], states: Mapping[torch.Tensor, State]) -> bool:
        """Says whether DeepSpeed steps only to make state, as stage 0 does in half precision.

        It has then filled the groups with float32 copies of just the trainable parameters, so the
        others are taken out of `routes`.

        Raises:
            ValueError: If the engine would lose state, cut matrices or merge the groups' rates.
        """
        if (caller := private.deepspeed_caller()) is None:
            return False
        schedulers.check_scheduler(caller.scheduler, self._rates)
        if caller.is_starting:
            self._sources.check_whole(route for routed in routes for route in routed)
            self._check_no_state(states)
            for routed in routes:
                routed[:] = [route for route in routed if route.param.trainable]
        return caller.is_starting

    def read(
        self,
        saved: Mapping[str, Any],
        groups: list[Group],
        routes: Routes,
        options_of: Callable[[Group], Options],
    ) -> tuple[list[Group], dict[torch.Tensor, State]]:
        """Returns the groups and each flat tensor's state, ready to use, or raises at a misfit."""
        if problems := group_problems(saved["param_groups"], groups):
            raise state_misfit(problems)
        merged = [*map(checkpoints.merged, saved["param_groups"], groups)]
        members = self._sources.members(groups, routes)
        needs = state.needs(members, [*map(options_of, merged)])
        pairs = zip(held_by(groups), held_by(merged), strict=True)
        found = {held: saved["state"].get(key) for held, key in pairs}
        if strays := saved["state"].keys() - {*held_by(merged)}:
            raise state_misfit([f"no group has its key {key!r}" for key in sorted(strays, key=str)])
        state.check_saved(found, members, needs)
        # Torch would step a rank alone whose state has no entry, not even an empty one.
        kept = [held for held in needs if found[held] or held.requires_grad]
        return merged, {held: state.placed(found[held], held, needs[held]) for held in kept}

    def prepare(self, request: Request, rates: Sequence[SharedRate]) -> FlatStep | None:
        """Returns the step, or None if it is skipped.

        Raises:
            ValueError: On every rank, with no weight or state changed.
        """
        key = tuple(map(id, held_by(request.groups)))
        if key not in self._bindings:
            members = self._sources.members(request.groups, request.routes)
            self._bindings[key] = Binding(members, self._sources.misplaced(members))
        binding = self._bindings[key]
        settings, stepping = self._agree(request, binding, rates)

        active = dict.fromkeys(binding.members[i].slice.held for i in stepping)
        for held, keys in binding.needs.items():
            if held.requires_grad or held in active:
                state.fill(request.state[held], held, keys)
        for rate in rates:
            rate.follow(request.groups)

        model = Model(binding.routes, {}, False, None, request.strict)
        hooks = variants.load([*dict.fromkeys(v for s in settings for v in s.variants)], model)
        muon, adamw = [], []
        for i in stepping:
            ours = binding.members[i].slice
            shard = binding.shard(i, settings, request.state[ours.held])
            shard = shard._replace(variants=variants.acting_on(shard, hooks))
            if shard.route.rule == MUON:
                muon.append(plan.Placed(shard, ours, binding.bounds[i]))
            elif ours.length:
                adamw.append(shard)
        if any(s.options.skip_nonfinite for s in settings):
            device = plan.work_device(binding.members[0].slice)
            if skipping.any_nonfinite([*(x.shard for x in muon), *adamw], device):
                for group in request.groups:
                    group["skipped_steps"] = group.get("skipped_steps", 0) + 1
                return None

        if binding.plan is None or binding.plan[0] != stepping:
            binding.plan = stepping, plan.exchanges(muon, request.bucket_bytes)
        torch.autograd.graph.increment_version(list(active))
        counters = [request.state[held]["step"] for held in active if held.numel()]
        return FlatStep(muon, adamw, binding.plan[1], counters)

    def _agree(
        self, request: Request, binding: Binding, rates: Sequence[SharedRate]
    ) -> tuple[list[Settings], list[int]]:
        """Returns the groups' options and the members that step."""
        error, plain, signature = None, [], None
        try:
            plain = request.settings(False)
            limits.check(request, plain, rates, self._sources.is_fsdp1)
            signature = _signature(request, plain)
            if signature != binding.signature:
                binding.configure(plain)
            self._check_tensors(request, binding)
        except ValueError as raised:
            if binding.signature is not None and not binding.is_always_heard:
                raise
            error = raised
        trouble = error is not None or signature != binding.signature
        trouble, stepping, lacking = binding.share_flags(trouble)
        if trouble:
            binding.signature = None
            binding.agree(functools.partial(_describe, request, plain), error)
            binding.vote(request.check_triton, plain, self._warn_once)
            binding.signature = signature
        if lacking:
            names = ", ".join(repr(binding.members[i].route.param.name) for i in lacking)
            raise ValueError(
                f"{names} has a gradient for only some of its slices, so its matrices are not "
                "whole. Keep the gradient on all ranks, or set it to None on all of them."
            )
        return request.settings(True) if binding.triton_works else plain, stepping

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _check_tensors(self, request: Request, binding: Binding) -> None:
        state.check(request.state, binding.members, binding.needs)
        is_fsdp1 = self._sources.is_fsdp1
        for ours, route, _ in binding.members:
            name, grad = route.param.name, ours.held.grad
            if is_fsdp1 and private.is_gathered(ours):
                raise ValueError(
                    f"FSDP1 has gathered {name!r}, so Muon cannot reach its slice. Step after the "
                    "backward pass, and outside no_sync and summon_full_params."
                )
            if grad is not None and not ours.is_contiguous:
                raise ValueError(
                    f"{name!r} is not contiguous, as with channels_last, and FSDP1's checkpoints "
                    "would put its state in another order. Make it contiguous before wrapping."
                )
            if grad is not None:
                is_sparse = grad.layout != torch.strided
                check_array(f"The gradient of {name!r}", dtype_name(grad.dtype), is_sparse)
                if grad.shape != ours.held.shape:
                    raise ValueError(
                        f"The gradient of {name!r} has not been reduced to this rank's slice. Run "
                        "the last backward pass of a step outside no_sync."
                    )
        if not is_fsdp1:
            self._check_no_state(request.state)

    def _check_no_state(self, states: Mapping[torch.Tensor, State]) -> None:
        if any(states[x].get("step") for x in self._sources.among(states)):
            raise ValueError(
                "The optimizer had state before DeepSpeed replaced its parameters, which would be "
                "lost. Give DeepSpeed a new optimizer, and resume with engine.load_checkpoint."
            )


def _signature(request: Request, settings: Sequence[Settings]) -> Any:
    """Returns all that a binding's traits and plan depend on."""
    return (
        [(x.dtype, x.device) for x in held_by(request.groups)],
        [s.signature for s in settings],
        request.bucket_bytes,
    )


def _describe(request: Request, settings: Sequence[Settings], member: Member) -> str:
    """Returns all that ranks must agree on about one member."""
    ours, route, group = member
    return (
        f"{route.param.name!r} of dtype {ours.held.dtype}, rule {route.rule!r}, "
        f"decay={route.decay}, lr_scale {route.lr_scale}, weight_decay_scale {route.decay_scale}, "
        f"{route.view}, {settings[group].iteration.backend} products, "
        f"{'with' if request.check_triton else 'without'} ns_kernel='auto', "
        f"{settings[group].describe(route)}, bucket_bytes={request.bucket_bytes}"
    )
