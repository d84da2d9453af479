"""What the ranks have agreed on about the flat tensors of one call of `step`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from muon_core.backends import PLAIN
from muon_core.options import working_dtype
from muon_core.routing import MUON, Route
from muon_torch import devices
from muon_torch.backends.newton_schulz import check_supported
from muon_torch.distributed import agreement
from muon_torch.engine import triton_vote
from muon_torch.flat import plan, state
from muon_torch.flat.slices import Member
from muon_torch.params.layout import Layout, Peers
from muon_torch.params.shard import ParamShard, Settings, Traits
from muon_torch.state import State


class Binding:
    """The members in some flat tensors, and every rank's slice of each. Making one is collective.

    Attributes:
        members: The parameters.
        bounds: For each, where every rank's slice begins, and then its size.
        needs: The state of each flat tensor.
        routes: Each member's route by name, with the type of its flat tensor.
        signature: The options that `needs` and the traits were made for.
        plan: The members that stepped last, and their exchanges.
        triton_works: Whether Triton has passed the check of `ns_kernel="auto"` on all ranks.
    """

    def __init__(self, members: list[Member], error: Exception | None) -> None:
        """Raises on every rank if any has an `error`."""
        self.members = members
        self._groups = _sync_groups(members)
        self.agree(lambda member: f"{member.route.param.name!r}, {member.route.param.shape}", error)
        self.bounds = self._find_bounds()
        self.needs: state.Needs = {}
        self.routes: dict[str, Route] = {}
        self.signature: Any = None
        self.plan: tuple[list[int], list[plan.Exchange]] | None = None
        self.triton_works = False
        self._traits: list[Traits] = []
        self._slots: list[list[str]] = []

    @property
    def is_always_heard(self) -> bool:
        """Whether the other ranks read the flags of every step, and so hear of our errors."""
        return all(group.device.type == "cpu" for group in self._groups)

    def agree(self, describe: Callable[[Member], str], error: Exception | None) -> None:
        """Raises on every rank if any has an error, or if they describe a member differently."""
        agreement.agree(
            self._groups, lambda group: [describe(self.members[i]) for i in group.members], error
        )

    def configure(self, settings: Sequence[Settings]) -> None:
        """Works out what follows from the options, or raises if they do not fit."""
        self.needs = state.needs(self.members, [s.options for s in settings])
        self.plan, self._traits, self._slots = None, [], []
        for member in self.members:
            route, ours = state.as_held(member), settings[member.group]
            self.routes[route.param.name] = route
            backend, scale = PLAIN, 1.0
            if route.rule == MUON:
                check_supported(ours.iteration, plan.work_device(member.slice), route.param.dtype)
                # A back end that falls back does only the products.
                backend = PLAIN if ours.iteration.backend.falls_back else ours.iteration.backend
                scales = route.matrix_view.scales(ours.options.scaling)
                scale = scales[0] if len(set(scales)) == 1 else 1.0  # Else the owner scales.
            layout = Layout((member.slice.length,), None, ((),))
            dtype = getattr(torch, working_dtype(route.param.dtype))
            self._traits.append(Traits(route, layout, dtype, backend, scale, member.slice.start))
            self._slots.append([*route.state(ours.options)])

    def vote(
        self,
        check: triton_vote.Check | None,
        settings: Sequence[Settings],
        warn: Callable[[str], None],
    ) -> None:
        """Has all ranks `check` Triton's products, which are all that it does here."""
        uses = triton_vote.product_uses(
            (state.as_held(member), settings[member.group], plan.work_device(member.slice))
            for member in self.members
            if member.route.rule == MUON
        )
        self.plan = None
        self.triton_works = check is not None and triton_vote.passes(
            check, uses, self._groups, warn
        )

    def share_flags(self, trouble: bool) -> tuple[bool, list[int], list[int]]:
        """Compares the ranks' gradients.

        A rank that has them all knows that every member steps, and waits for no accelerator.

        Returns:
            Whether any rank has `trouble`, the members that have a gradient on some rank, and
            those of them that lack it for some slice.
        """
        rows = [
            [ours.held.grad is not None, ours.held.grad is None and ours.length > 0]
            for ours, _, _ in self.members
        ]
        for peers, device, members in self._groups:
            message = torch.tensor([trouble, *(x for i in members for x in rows[i])], device="cpu")
            message = message.to(device, torch.int32, non_blocking=True)
            dist.all_reduce(message, dist.ReduceOp.MAX, group=peers.group)
            if device.type != "cpu" and not trouble and all(has for has, _ in rows):
                continue
            answers = iter(message.bool().tolist())
            trouble = next(answers)
            for i in members:
                rows[i] = [next(answers), next(answers)]
        stepping = [i for i, (has, _) in enumerate(rows) if has]
        return trouble, stepping, [i for i in stepping if rows[i][1]]

    def shard(self, index: int, settings: Sequence[Settings], stored: State) -> ParamShard:
        """Returns a member's slices for this step."""
        (ours, _, group), traits = self.members[index], self._traits[index]
        weights, grad = ours.of(ours.held), ours.held.grad
        if grad is None or not ours.length:
            return ParamShard(traits, settings[group], weights, weights, {}, {}, weights)
        arrays = {slot: ours.of(stored[state.KEYS[slot]]) for slot in self._slots[index]}
        # AdamW's kernel counts for each slice, and the slices of a flat tensor share one counter.
        counter = stored["step"] if traits.route.rule == MUON else stored["step"].clone()
        grad = ours.of(grad, writable=False)
        return ParamShard(traits, settings[group], weights, grad, arrays, {}, counter)

    def _find_bounds(self) -> list[list[int]]:
        runs = [[(ours.start, ours.length)] for ours, _, _ in self.members]
        for peers, device, members in self._groups:
            sharded = [i for i in members if self.members[i].slice.shards is peers.group]
            everyone: list[Any] = [None] * len(peers.ranks)
            with devices.made_current(device):
                dist.all_gather_object(everyone, [runs[i][0] for i in sharded], peers.group)
            for i, theirs in zip(sharded, zip(*everyone, strict=True), strict=True):
                runs[i] = list(theirs)
        found = []
        for (_, route, _), slices in zip(self.members, runs, strict=True):
            bounds = [0, *itertools.accumulate(length for _, length in slices)]
            in_order = all(at == x or not n for (x, n), at in zip(slices, bounds, strict=False))
            if not in_order or bounds[-1] != math.prod(route.param.shape):
                raise ValueError(
                    f"The ranks' slices of {route.param.name!r}, as (start, length), are {slices}, "
                    f"which do not make up its shape {route.param.shape}. Do not reshape or shard "
                    "it in any other way after building the optimizer, or use FSDP2."
                )
            found.append(bounds)
        return found


def _sync_groups(members: Sequence[Member]) -> list[agreement.SyncGroup]:
    """Returns the groups of shards, and then those of replicas."""
    positions: dict[Any, list[int]] = {}
    for side in "shards", "replicas":
        for index, member in enumerate(members):
            if plan.size(group := getattr(member.slice, side)) > 1:
                positions.setdefault(group, []).append(index)
    found = []
    for group, same in positions.items():
        ranks = tuple(dist.get_process_group_ranks(group))
        peers = Peers(group, ranks, tuple((i,) for i in range(len(ranks))), plan.rank(group))
        device = agreement.message_device(group, plan.work_device(members[same[0]].slice))
        found.append(agreement.SyncGroup(peers, device, tuple(same)))
    return found
