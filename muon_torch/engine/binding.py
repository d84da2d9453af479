"""Binds routes to the tensors that the groups hold at step time, and reads their gradients.

Wrappers may shard or replace parameters after the optimizer is built, so nothing here is known
before the first step.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from muon_core.backends import PLAIN
from muon_core.errors import check_array, state_misfit
from muon_core.options import dtype_name
from muon_core.routing import MUON, Route
from muon_core.variants import NEURON_SLOTS
from muon_torch import backends, private, state
from muon_torch.backends.newton_schulz import check_supported
from muon_torch.distributed import agreement
from muon_torch.params import layers
from muon_torch.params.batch import cut
from muon_torch.params.layout import Layout, Meshes, is_here
from muon_torch.params.shard import ParamShard, Settings, Traits


class Member(NamedTuple):
    """A parameter as the groups hold it now."""

    param: torch.Tensor
    route: Route
    group: int


def members(groups: Sequence[dict[str, Any]], routes: Sequence[Sequence[Route]]) -> list[Member]:
    """Pairs the groups' tensors with their routes, or raises if they no longer correspond."""
    if len(groups) != len(routes):
        raise state_misfit(
            [f"there are {len(groups)} groups, not the {len(routes)} that were added"]
        )
    found = []
    for index, (group, routed) in enumerate(zip(groups, routes, strict=True)):
        params = group["params"]
        shapes, expected = [tuple(p.shape) for p in params], [r.param.shape for r in routed]
        if shapes != expected:
            if params and routed:
                layers.check_not_flat(routed[0].param.name, params[0], {*map(len, shapes)} == {1})
            raise state_misfit(
                [f"group {index} holds shapes {shapes}, but was built on {expected}"]
            )
        for param, route in zip(params, routed, strict=True):
            layers.check_not_flat(route.param.name, param)
            trainable = param.requires_grad or param.grad is not None
            now = dataclasses.replace(
                route.param, dtype=dtype_name(param.dtype), trainable=trainable
            )
            route = dataclasses.replace(route, param=now)
            check_array(f"Parameter {route.param.name!r}", route.param.dtype)
            found.append(Member(param, route, index))
    return found


class Binding:
    """The members of an optimizer, each with its layout; None for one that is on other ranks."""

    def __init__(
        self,
        bound: list[Member],
        settings: Sequence[Settings],
        meshes: Meshes,
        shared: Sequence[bool],
    ) -> None:
        self.members = bound
        self.layouts: list[Layout | None] = []
        for (param, route, group), is_shared in zip(bound, shared, strict=True):
            here = is_here(param)
            self.layouts.append(meshes.layout(route.param.name, param, is_shared) if here else None)
            if route.rule == MUON:
                check_supported(settings[group].iteration, param.device, route.param.dtype)
        self._traits = [
            _traits(member, layout, settings[member.group]) if layout else None
            for member, layout in zip(bound, self.layouts, strict=True)
        ]
        self._fragile = {i for i, x in enumerate(self.layouts) if x and x.replica_axes}
        self._slots = [route.state(settings[group].options) for _, route, group in bound]
        self.keys = [{"step", *(state.KEYS[slot] for slot in slots)} for slots in self._slots]

    def describe(self, index: int, settings: Sequence[Settings]) -> str:
        """Returns all that ranks must agree on about one member."""
        (param, route, group), layout = self.members[index], self.layouts[index]
        assert layout is not None
        words = f"{route.param.name!r} of shape {route.param.shape} and dtype {route.param.dtype}"
        words += f", requires_grad={param.requires_grad}, rule {route.rule!r}, decay={route.decay}"
        words += f", lr_scale {route.lr_scale}, weight_decay_scale {route.decay_scale}"
        if isinstance(param, DTensor):
            words += f", placements {param.placements}"
        elif route.rule == MUON and not param.is_meta:
            # Equal shapes do not make replicas: ZeroRedundancyOptimizer deals out different ones.
            sample = param.detach().flatten()[:: -(-param.numel() // 4)]
            words += f", values like {sample.tolist()}"
        if route.rule == MUON and (traits := self._traits[index]):
            words += f", {traits.backend} stages and {settings[group].iteration.backend} products"
        return f"{words}, {route.view}, {settings[group].describe(route)}"

    def gradients(self) -> agreement.Gradients:
        """Checks the gradients, and returns what the other ranks must know of them."""
        missing, fragile, forms = set(), set(self._fragile), {}
        for index, (param, route, _) in enumerate(self.members):
            grad = param.grad
            if grad is None:
                if param.requires_grad:
                    layers.check_no_main_grad(route.param.name, param)
                    missing.add(index)
                continue
            if type(grad) is torch.Tensor and _is_ordinary(grad, param):
                continue
            what = f"The gradient of {route.param.name!r}"
            check_array(what, dtype_name(grad.dtype), grad.layout != torch.strided)
            in_place = state.same_sharding(grad, param)
            if not in_place or grad.dtype != param.dtype:
                form = f"{grad.dtype} {getattr(grad, 'placements', ())}"
                forms[index] = zlib.crc32(form.encode()) % (2**20 - 1) + 1
            if not in_place:
                if getattr(grad, "device_mesh", None) != getattr(param, "device_mesh", None):
                    raise ValueError(
                        f"{what} is not on its parameter's mesh. Make both DTensors on one mesh, "
                        "or both plain tensors."
                    )
                fragile.add(index)  # Moving it takes a collective.
            elif isinstance(grad, DTensor) and is_here(grad):
                assert isinstance(param, DTensor)
                if grad.to_local().numel() != param.to_local().numel():
                    raise ValueError(
                        f"{what} has a shard of shape {tuple(grad.to_local().shape)}, and the "
                        f"parameter one of {tuple(param.to_local().shape)}. Shard both alike."
                    )
        return agreement.Gradients(missing, fragile, forms)

    def stepping(self, flags: agreement.Flags) -> list[int]:
        """Returns the members that have a gradient on some rank."""
        if flags.unlike and not flags.unreduced:
            names = [repr(self.members[i].route.param.name) for i in flags.unlike]
            raise ValueError(
                f"The gradient of {', '.join(names)} does not have the same dtype and placements "
                "on all of its ranks. Convert or redistribute it on all of them, or on none."
            )
        if flags.failed and not flags.unreduced:
            raise ValueError(
                "On another mesh, a parameter has no gradient on some of its ranks, or its "
                "gradients differ in dtype or placements. The error on those ranks names it."
            )
        if flags.failed:
            names = [repr(self.members[i].route.param.name) for i in flags.unreduced]
            raise ValueError(
                f"{', '.join(names)} has no gradient on some of its ranks, so the "
                "gradient was not reduced over them and replicas would drift apart. Reduce it (DDP "
                "does with find_unused_parameters=True), or set it to None on all ranks."
            )
        found = []
        for index, (member, layout) in enumerate(zip(self.members, self.layouts, strict=True)):
            ranks = layout.grid.ranks.size if layout and layout.grid else 1
            if layout and (
                member.param.grad is not None or 0 < flags.missing.get(index, 0) < ranks
            ):
                found.append(index)
        return found

    def shard(self, index: int, settings: Sequence[Settings], stored: state.State) -> ParamShard:
        """Returns a member's shard for this step. A gradient that only we lack counts as zeros."""
        (param, _, group), traits = self.members[index], self._traits[index]
        assert traits is not None
        layout, grad = traits.layout, param.grad
        weights = layout.local(param)
        if grad is None:
            grad = torch.zeros_like(weights)
        elif state.same_sharding(grad, param):
            grad = layout.local(grad)
        else:
            grad = _moved(grad, param, layout)
        sharded, neurons = {}, {}
        for slot in self._slots[index]:
            if slot in NEURON_SLOTS:
                neurons[slot] = stored[slot]
            else:
                sharded[slot] = layout.local(stored[state.KEYS[slot]])
        return ParamShard(traits, settings[group], weights, grad, sharded, neurons, stored["step"])


def _traits(member: Member, layout: Layout, settings: Settings) -> Traits:
    param, route, _ = member
    dtype = torch.float64 if param.dtype == torch.float64 else torch.float32
    if route.rule != MUON:
        return Traits(route, layout, dtype, PLAIN, 1.0)
    view = route.matrix_view
    scale: Any = view.scale(settings.options.scaling)
    if not isinstance(scale, float):  # The matrices of a split differ.
        ours = cut(torch.tensor(scale, dtype=dtype, device=param.device), layout.box())
        ordered = ours.permute(view.order)
        scale = ordered.reshape(1, *ordered.shape[len(view.batch) :])
    backend = backends.of(settings.iteration.backend).for_param(
        layout.local(param), route, settings
    )
    return Traits(route, layout, dtype, backend, scale)


def _is_ordinary(grad: torch.Tensor, param: torch.Tensor) -> bool:
    """Lets the usual plain gradient pass at little cost, since a model may have thousands."""
    dense = grad.layout == torch.strided
    return dense and grad.dtype == param.dtype and not isinstance(param, DTensor)


def _moved(grad: Any, param: Any, layout: Layout) -> torch.Tensor:
    """Returns our shard of a gradient that is still partial, or is placed unlike its parameter."""
    mesh, placements = param.device_mesh, param.placements
    if layout.grid is None or all(len(axes) < 2 for axes in layout.axes):
        return layout.local(grad.redistribute(mesh, placements))
    # Torch would cut an axis that is sharded twice in its own way, so only let it sum and gather.
    pairs = list(zip(grad.placements, placements, strict=True))
    if any(g != p and not (g.is_partial() and p.is_replicate()) for g, p in pairs):
        return grad.full_tensor()[layout.box()]
    shard = layout.local(grad)
    for axis, (placement, _) in enumerate(pairs):
        if placement.is_partial():
            shard = private.all_reduce(shard.contiguous(), placement.reduce_op, mesh, axis)
    return shard
