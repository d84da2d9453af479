"""Binds routes to the tensors that the groups hold at step time, and reads their gradients.

Wrappers may shard or replace parameters after the optimizer is built, so nothing here is known
before the first step.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor

from muon_core.errors import check_array, state_misfit
from muon_core.grouping import positions_by
from muon_core.options import dtype_name
from muon_core.routing import MUON, Route
from muon_torch import agreement, routing, state
from muon_torch.entry import Entry, Neurons, Settings
from muon_torch.mesh import Layout, Meshes, is_here
from muon_torch.newton_schulz import check_supported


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
                routing.check_not_flat(routed[0].param.name, params[0], {*map(len, shapes)} == {1})
            raise state_misfit(
                [f"group {index} holds shapes {shapes}, but was built on {expected}"]
            )
        for param, route in zip(params, routed, strict=True):
            routing.check_not_flat(route.param.name, param)
            trainable = param.requires_grad or param.grad is not None
            now = dataclasses.replace(
                route.param, dtype=dtype_name(param.dtype), trainable=trainable
            )
            route = dataclasses.replace(route, param=now)
            check_array(f"Parameter {route.param.name!r}", route.param.dtype)
            found.append(Member(param, route, index))
    return found


def circles(
    params: Sequence[torch.Tensor], meshes: Meshes, shared: Sequence[bool]
) -> list[agreement.Circle]:
    """Returns each set of ranks that this one must agree with, smallest first."""
    grids = [meshes.grid(p, s) if is_here(p) else None for p, s in zip(params, shared, strict=True)]
    peers = {frozenset(g.everyone.ranks): g.everyone for g in (meshes.replicas, *grids) if g}
    held = positions_by(frozenset(g.everyone.ranks) if g else None for g in grids)
    found = []
    for ranks, everyone in peers.items():
        positions = held.get(ranks, [])
        device = params[positions[0] if positions else 0].device if params else torch.device("cpu")
        device = agreement.talking_device(everyone.group, device)
        found.append(agreement.Circle(everyone, device, tuple(positions)))
    return sorted(found, key=lambda circle: len(circle.peers.ranks))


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
        self._fragile = {i for i, x in enumerate(self.layouts) if x and x.replica_axes}
        self._slots = [route.state(settings[group].options) for _, route, group in bound]
        self.keys = [{"step", *(state.KEYS[slot] for slot in slots)} for slots in self._slots]

    def describe(self, index: int, settings: Sequence[Settings]) -> str:
        """Returns all that ranks must agree on about one member."""
        (param, route, group), layout = self.members[index], self.layouts[index]
        assert layout is not None
        words = f"{route.param.name!r} of shape {route.param.shape} and dtype {route.param.dtype}"
        words += f", requires_grad={param.requires_grad}, rule {route.rule!r}, decay={route.decay}"
        if isinstance(param, DTensor):
            words += f", placements {param.placements}"
        elif route.rule == MUON and not param.is_meta:
            # Equal shapes do not make replicas: ZeroRedundancyOptimizer deals out different ones.
            sample = param.detach().flatten()[:: -(-param.numel() // 4)]
            words += f", values like {sample.tolist()}"
        return f"{words}, {route.view}, {settings[group].options}"

    def gradients(self) -> tuple[set[int], set[int]]:
        """Checks the gradients, and returns `roll_call`'s missing and fragile ones."""
        missing, fragile = set(), set(self._fragile)
        for index, (param, route, _) in enumerate(self.members):
            grad = param.grad
            if grad is None:
                if param.requires_grad:
                    missing.add(index)
                continue
            if type(grad) is torch.Tensor and _is_ordinary(grad, param):
                continue
            what = f"The gradient of {route.param.name!r}"
            check_array(what, dtype_name(grad.dtype), grad.layout != torch.strided)
            if not state.same_sharding(grad, param):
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
        return missing, fragile

    def stepping(self, roll: agreement.Roll) -> list[int]:
        """Returns the members that have a gradient on some rank."""
        if roll.failed:
            names = [repr(self.members[i].route.param.name) for i in roll.unreduced]
            raise ValueError(
                f"{', '.join(names) or 'A parameter'} has no gradient on some of its ranks, so the "
                "gradient was not reduced over them and replicas would drift apart. Reduce it (DDP "
                "does with find_unused_parameters=True), or set it to None on all ranks."
            )
        found = []
        for index, (member, layout) in enumerate(zip(self.members, self.layouts, strict=True)):
            ranks = layout.grid.ranks.size if layout and layout.grid else 1
            if layout and (member.param.grad is not None or 0 < roll.missing.get(index, 0) < ranks):
                found.append(index)
        return found

    def entry(self, index: int, settings: Sequence[Settings], stored: state.State) -> Entry:
        """Returns a member's shards for this step. A gradient that only we lack counts as zeros."""
        (param, route, group), layout = self.members[index], self.layouts[index]
        assert layout is not None
        weights, grad, slots = layout.local(param), param.grad, self._slots[index]
        if grad is None:
            grad = torch.zeros_like(weights)
        elif state.same_sharding(grad, param):
            grad = layout.local(grad)
        else:
            grad = _moved(grad, param, layout)
        shards = {s: layout.local(stored[state.KEYS[s]]) for s in slots if s != "normuon"}
        neurons = None
        if "normuon" in slots:
            old = stored["normuon"]
            neurons = Neurons(old, torch.zeros_like(old) if layout.grid else old)
        return Entry(route, layout, settings[group], weights, grad, shards, stored["step"], neurons)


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
            shard = funcol.wait_tensor(
                funcol.all_reduce(shard.contiguous(), placement.reduce_op, (mesh, axis))
            )
    return shard
