"""From a call of `step` to a step that every rank has agreed to run."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from muon_core.backends import wants_check
from muon_torch.batch import Operands
from muon_torch.engine import capture, gradients, replicas, triton_vote
from muon_torch.engine.binding import Binding, Call
from muon_torch.exchange import neurons
from muon_torch.placement import dtensor, sources
from muon_torch.placement.ddp import Replicas
from muon_torch.placement.placement import Placement, gather_slices
from muon_torch.plan.member import GRAD, Member
from muon_torch.ranks import agreement, grid
from muon_torch.ranks.ordering import Ordering
from muon_torch.step import Step

Tensors = list[torch.Tensor]


class Engine:
    """Keeps the binding from step to step. Under ZeRO there is one for each flat tensor."""

    def __init__(self, *told: Any) -> None:
        """Takes the fields of `Replicas`."""
        self.replicas = self._stepping = Replicas(*told)
        self.bindings: dict[tuple[int, ...], Binding] = {}
        self.rates = capture.DeviceRates()
        self._grids = grid.Grids()
        self._warned: set[str] = set()

    def forget(self) -> None:
        """Has the next step bind afresh. The old bindings still say which ranks to tell."""
        for binding in self.bindings.values():
            binding.signature = None

    def prepare(self, call: Call, capturing: bool) -> Step | None:
        """Returns the step, or None if it is skipped for a non-finite gradient.

        Raises:
            ValueError: On every rank, with no weight or state changed.
        """
        if (stepping := self.replicas.stepping()) != self._stepping:
            self._stepping, self.bindings = stepping, {}
        key = tuple(map(id, call.held))
        key = key if key in self.bindings or call.sources.is_zero(call.groups) else ()
        binding, tensors, members = (self._for_capture if capturing else self._agree)(call, key)
        options, rates = binding.settings
        # A graph must write its own tables, and no ordinary step may count on those.
        plan = binding.plan(call, members, tensors, keep=not capturing)
        skips = any(x.skip_nonfinite for x in options)
        if skips and _any_nonfinite(plan.members, tensors, binding.device):
            for group in call.groups:
                group["skipped_steps"] = group.get("skipped_steps", 0) + 1
            return None
        if binding.sync_groups and not binding.has_compared and not capturing:
            error, is_shown = replicas.compare(plan.members, tensors)
            binding.has_compared = agreement.unanimous(binding.sync_groups, is_shown and not error)
            if not binding.has_compared:
                agreement.agree(binding.sync_groups, lambda _: [], error)
        # Neither a fused kernel nor a write to a local shard tells autograd of the change.
        torch.autograd.graph.increment_version(plan.written)
        ordering = Ordering(binding.device)
        operands = Operands(tensors, options, rates, call.inputs, ordering, plan.cache, {})
        return Step(plan, operands, binding.hooks)

    def _agree(self, call: Call, key: tuple[int, ...]) -> tuple[Binding, Tensors, list[int]]:
        """Returns the step's tensors and the members that step, as all ranks see them."""
        if binding := self.bindings.get(key):
            known = binding.gradients
            try:
                tensors = binding.read(call)
            except ValueError:  # `_bind` meets it again, and tells the other ranks.
                if any(group.device.type != "cpu" for group in binding.sync_groups):
                    raise  # On accelerators the other ranks do not read the flags.
                tensors = None
            now, groups = binding.gradients, binding.sync_groups
            has_new_forms = now is not known and not np.array_equal(now.form, known.form)
            flags = agreement.all_reduce_flags(groups, tensors is None, now, has_new_forms)
            if tensors is not None and not flags.trouble:
                return binding, tensors, gradients.stepping(binding.members, flags)
        self.bindings.pop(key, None)
        binding = self._bind(call)
        tensors, error, groups = binding.read(call), _inspect(binding), binding.sync_groups
        assert tensors is not None
        flags = agreement.all_reduce_flags(groups, bool(error), binding.gradients, True)
        if flags.trouble:
            agreement.agree(groups, lambda _: [], error)
        # A state in `adam_form` has given each rank only its own neurons.
        trained = (x for x in binding.members if x.route.param.trainable)
        packed = [x for x in trained if x.source.slice or call.packs]
        neurons.share(packed, tensors, Ordering(binding.device))
        self.bindings[key] = binding
        return binding, tensors, gradients.stepping(binding.members, flags)

    def _for_capture(self, call: Call, key: tuple[int, ...]) -> tuple[Binding, Tensors, list[int]]:
        """Is `_agree` for a CUDA graph. A replay cannot react to flags, so none are sent."""
        binding = self.bindings.get(key)
        if binding is None or (tensors := binding.read(call)) is None:
            raise ValueError(capture.NOT_WARM)
        having, lacking, _, _, unsure = (x > 0 for x in binding.gradients)
        for options in (*map(vars, binding.settings[0]), *call.groups):
            capture.check(options)
        # Without capturable=True a local step may leave parameters out, as torch's optimizers do.
        for i in np.flatnonzero(unsure & lacking) if call.capturable or binding.sync_groups else ():
            raise ValueError(capture.NO_GRADIENT.format(binding.members[i].name))
        if self.rates.capture(call.groups, call.capturable):
            self._warn_once(capture.FROZEN_RATE)
        return binding, tensors, np.flatnonzero(having | unsure & ~lacking).tolist()

    def _bind(self, call: Call) -> Binding:
        """Binds for the plain back end first, so that ranks vote only once they agree to."""
        binding = self._bind_once(call, triton_works=False)
        if wants_check(call.kernel) and triton_vote.is_held_on(binding.device):
            uses = triton_vote.uses_of(binding.members, binding.settings[1], call.clip is not None)
            if triton_vote.passes(call.optimizer, uses, binding.sync_groups, self._warn_once):
                return self._bind_once(call, triton_works=True)
        return binding

    def _bind_once(self, call: Call, triton_works: bool) -> Binding:
        """Looks at everything afresh, and has the ranks compare what they see."""
        told, error, found = self._stepping, None, []
        try:
            found = call.sources.find(call.groups, call.routes, told)
            listed = [x.source for x in found]
        except ValueError as raised:  # The tensors still show whom to tell.
            error = raised
            listed = [dtensor.source_of(x) for x in call.held]
        grids = [self._grids[x.factors] for x in listed]
        slices = gather_slices(listed, grids)
        everyone = self._grids[(told.group,)]
        here = [(x.device, grids[i]) for i, x in enumerate(listed) if x.is_here]
        sync_groups = agreement.sync_groups(here, everyone)
        try:
            if error:
                raise error
            placements = []
            for param, *spread in zip(found, grids, slices, strict=True):
                sources.check_slice(param)
                arguments: Any = param.route.param.name, param.source, *spread
                placements.append(Placement.of(*arguments) if param.source.is_here else None)
            binding = Binding(call, found, placements, sync_groups, triton_works)
            is_untold = not told.group and dist.is_initialized() and dist.get_world_size() > 1
            binding.load_variants(call, everyone, is_untold)
        except ValueError as raised:
            error = raised

        def describe(group: agreement.SyncGroup) -> list[str]:
            words = [binding.describe(index) for index in group.members]
            words.append("ns_kernel='auto'" if wants_check(call.kernel) else "another ns_kernel")
            return [*words, f"bucket_bytes={call.bucket_bytes} and qk_clip={call.clip}"]

        agreement.agree(sync_groups, describe, error)
        return binding

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _inspect(binding: Binding) -> ValueError | None:
    """Shows each variant its matrices, and returns the first objection."""
    errors = []
    for hooks in binding.hooks:
        matrices = (x for x in binding.members if x.is_muon and x.source.held.requires_grad)
        try:
            hooks.inspect([member for member in matrices if hooks in member.hooks])
        except ValueError as error:
            errors.append(error)
    return next(iter(errors), None)


def _any_nonfinite(members: Sequence[Member], tensors: Tensors, device: torch.device) -> bool:
    """All ranks of the job skip together, other pipeline stages too. The host waits for that."""
    found = torch.zeros(1, dtype=torch.int32, device=device)
    for member in members:
        grad = member.source.entries(tensors[member.positions[GRAD]])
        if member.options.skip_nonfinite and grad.numel():
            found += ~torch.stack(grad.aminmax()).isfinite().all().to(device)
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(found)
    return bool(found)
