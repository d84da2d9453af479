"""Remembers what each route was made from, and finds that in what the groups hold now.

Wrappers shard, copy or flatten parameters after the optimizer is built, so this asks anew whenever
the groups have changed.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from muon_core.errors import check_array, state_misfit
from muon_core.options import dtype_name
from muon_core.routing import MUON, Route
from muon_torch import private
from muon_torch.placement import dtensor, fsdp1, megatron, stand_ins, zero
from muon_torch.placement.ddp import Replicas
from muon_torch.placement.source import UNKNOWN, Held, Shard, Slice, Source
from muon_torch.ranks import grid

Group = dict[str, Any]
Routes = Sequence[Sequence[Route]]

_FOREIGN = (
    "The optimizer holds a flat tensor that DeepSpeed has not made from its parameters. Build Muon "
    "on the model, and give both to one call of deepspeed.initialize."
)
_UNRECORDED = (
    "{!r} has been replaced by a flat tensor, as under FSDP1 or DeepSpeed ZeRO, and this optimizer "
    "has no record of where its matrices lie. Use muon_torch.Muon itself, not a copy or a drop-in, "
    "with DeepSpeed 0.20.4 or on FSDP1's wrapper. Or use FSDP2."
)


class _Origin(NamedTuple):
    """A parameter that the optimizer was built on. Keeping only its `vars` lets it be freed."""

    attributes: Mapping[str, Any] = {}  # DeepSpeed and Megatron write to these.
    shard: Shard | None = None  # What its layer says of tensor parallelism.
    flattened: Source | None = None  # Where FSDP1 has put it.


class Sources:
    """The parameters that an optimizer was built on, by the `id` of their routes' `Param`."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}
        self._buffers: set[torch.Tensor] = set()
        self.is_fsdp1 = self.is_megatron = False

    def note(self, group: Group, routes: Sequence[Route], shards: Mapping[Any, Shard]) -> None:
        """Takes note of a new group, and gives it real tensors for its stand-ins.

        A flat tensor goes to the first group that trains a part of it, so a group may end up with
        options and no tensors.
        """
        given, group["params"] = group["params"], []
        for param, route in zip(given, routes, strict=True):
            held = stand_ins.held(param)
            source = param.source if held is not param and param.source.slice else None
            zero.check_uncut(route.param.name, vars(held))
            self._origins[id(route.param)] = _Origin(vars(held), shards.get(param), source)
            self.is_fsdp1 |= source is not None
            self.is_megatron |= param in shards
            if held not in self._buffers:
                group["params"].append(held)
            if fsdp1.is_buffer(held):
                self._buffers.add(held)
        self.check_reachable(routes)

    def check_reachable(self, routes: Iterable[Route]) -> None:
        """Raises if tensor parallelism has cut a matrix in a way that is not known."""
        for route in routes:
            _check_reachable(route, self._shard(route, route.param.shape))

    def is_zero(self, groups: Sequence[Group]) -> bool:
        """Says whether DeepSpeed has put flat tensors in their place."""
        known = (origin.attributes for origin in self._origins.values())
        if "deepspeed" not in sys.modules or not any(map(zero.has_records, known)):
            return False
        held = held_by(groups)
        return all(x.ndim == 1 for x in held) and not self.among(held)

    def is_flat(self, groups: Sequence[Group]) -> bool:
        """Says whether these groups hold flat tensors of either engine."""
        return self.is_fsdp1 or self.is_zero(groups)

    def among(self, tensors: Iterable[Any]) -> list[torch.Tensor]:
        """Returns those of the tensors that the optimizer was built on."""
        known = {id(origin.attributes) for origin in self._origins.values()}
        return [x for x in tensors if torch.is_tensor(x) and id(vars(x)) in known]

    def routes_of(self, tensors: Sequence[torch.Tensor], routes: Sequence[Route]) -> list[Route]:
        """Finds each of Megatron's parameters, or its float32 copy. Returns none if one is not."""
        found = {}
        for route in routes:
            attributes = self._origin(route).attributes
            found[id(attributes)] = found[id(attributes.get("main_param"))] = route
        picked = [found.get(id(vars(x))) or found.get(id(x)) for x in tensors]
        return [route for route in picked if route] if all(picked) else []

    def find(self, groups: Sequence[Group], routes: Routes, replicas: Replicas) -> list[Held]:
        """Lists the parameters that the groups' tensors hold a part of, empty parts too."""
        if self.is_zero(groups):
            found = self._under_zero(groups, routes)
        elif len(groups) != len(routes):
            raise state_misfit([f"there are {len(groups)} groups, but {len(routes)} were added"])
        elif self.is_fsdp1:
            found = self._under_fsdp1(groups, routes)
        else:
            found = self._in_order(groups, routes, replicas)
        return [*map(_as_held, found)]

    def _origin(self, route: Route) -> _Origin:
        return self._origins.get(id(route.param), _Origin())

    def _shard(self, route: Route, shape: tuple[int, ...]) -> Shard:
        attributes, shard, _ = self._origin(route)
        return shard or marked(attributes, shape) or Shard()

    def _source(self, route: Route, held: torch.Tensor, replicas: Replicas) -> Source:
        """Describes a tensor that is not flat."""
        check_not_flat(route.param.name, held)
        source = dtensor.source_of(held)
        shard = self._shard(route, source.shape)
        told = replicas.group
        if private.is_local_expert(self._origin(route).attributes or vars(held)):
            told = replicas.experts
        if isinstance(held, DTensor) or route.param.name in replicas.unshared:
            told = None
        groups = told, None if shard.is_cut else shard.group, *source.replicas
        groups = () if shard.dim == UNKNOWN else groups
        return source._replace(shape=shard.whole(source.shape), shard=shard, replicas=groups)

    def _in_order(self, groups: Sequence[Group], routes: Routes, told: Replicas) -> Iterator[Held]:
        for index, (group, routed) in enumerate(zip(groups, routes, strict=True)):
            pairs = zip(group["params"], routed, strict=False)
            found = [Held(self._source(route, x, told), route, index) for x, route in pairs]
            shapes = [tuple(x.shape) for x in group["params"]]
            built = [route.param.shape for route in routed]
            if len(shapes) == len(built) and all(map(_has_its_shape, found)):
                yield from found
            elif routed and {*map(len, shapes)} == {1}:
                raise ValueError(_UNRECORDED.format(routed[0].param.name))
            else:
                raise state_misfit(
                    [f"group {index} holds shapes {shapes}, but was built on {built}"]
                )

    def _under_fsdp1(self, groups: Sequence[Group], routes: Routes) -> Iterator[Held]:
        held = {id(vars(x)): x for x in held_by(groups)}
        if held.keys() != {id(self._origin(r).attributes) for routed in routes for r in routed}:
            raise state_misfit(["the groups do not hold the flat parameters they were built on"])
        for index, routed in enumerate(routes):
            for route in routed:
                attributes, shard, source = self._origin(route)
                if source is None:  # FSDP1 has left it alone, and each rank trains its own.
                    source = self._source(route, held[id(attributes)], Replicas())
                    whole = Slice(None, 0, 0, source.held.numel())
                    source = source if source.spec else source._replace(slice=whole)
                elif shard:
                    source = source._replace(shape=shard.whole(source.shape), shard=shard)
                yield Held(source, route, index)

    def _under_zero(self, groups: Sequence[Group], routes: Routes) -> Iterator[Held]:
        every = [route for routed in routes for route in routed]
        is_third = any(zero.is_partitioned(self._origin(route).attributes) for route in every)
        for index, group in enumerate(groups):
            # ZeRO-1 and ZeRO-2 hide the other groups in a step, so only its names tell this one.
            names = group.get("param_names")
            named = [x for x in routes if [route.param.name for route in x] == names]
            alike = [every] if is_third else named
            if len(alike) != 1:
                raise ValueError(
                    "Under ZeRO-1 and ZeRO-2, Muon tells its groups apart by the names of their "
                    f"parameters, and {names} does not name one group. Use muon_torch.Muon(model), "
                    "or groups of the model's named_parameters()."
                )
            known = [self._origin(route).attributes for route in alike[0]]
            route_of = dict(zip(map(id, known), alike[0], strict=True))
            for held in group["params"]:
                slices = zero.slices(known, held)
                if not slices or any(id(ours.records) not in route_of for ours in slices):
                    raise ValueError(_FOREIGN)
                for ours in slices:
                    route, shape = route_of[id(ours.records)], zero.shape(ours.records)
                    shard = self._shard(route, shape)
                    yield Held(Source(held, shard.whole(shape), shard, slice=ours), route, index)


def marked(attributes: Mapping[str, Any], shape: tuple[int, ...]) -> Shard | None:
    """Returns what the attributes of a parameter say of tensor parallelism, if anything."""
    return zero.auto_shard(attributes, shape) or megatron.marked(attributes, shape)


def held_by(groups: Sequence[Group]) -> list[torch.Tensor]:
    """Lists the tensors of all groups."""
    return [tensor for group in groups for tensor in group["params"]]


def check_slice(found: Held) -> None:
    """Raises unless a flat tensor has this parameter where we take it to be."""
    source, route, _ = found
    if source.slice and source.slice.records is None:
        fsdp1.check_sharded(route.param.name, source)
    elif source.slice and route.rule == MUON:
        zero.check_copy(route.param.name, source)


def check_not_flat(name: str, tensor: torch.Tensor) -> None:
    """Raises if a sharding wrapper has taken the parameter's shape away."""
    if private.is_flat(tensor):
        raise ValueError(
            f"{name!r} is a flat parameter of FSDP1, and only the wrapper knows its matrices. Wrap "
            "the model first, and then give Muon the wrapper itself: Muon(FSDP(model))."
        )
    if zero.is_partitioned(vars(tensor)):
        raise ValueError(
            f"{name!r} is a partition of DeepSpeed ZeRO-3, which only DeepSpeed can step. Build "
            "Muon with all of its groups, and give it to deepspeed.initialize as the optimizer."
        )


def _check_reachable(route: Route, shard: Shard) -> None:
    is_meant = not route.automatic and shard.group is not None and grid.size(shard.group) == 1
    if route.rule == MUON and route.param.trainable and shard.dim == UNKNOWN and not is_meant:
        raise ValueError(
            f"{route.param.name!r} is a tensor-parallel shard, and neither its layer nor its "
            "attributes say which part of its matrices it holds. Give Muon the whole model, with "
            "column and row layers in place of Megatron's GroupedMLP. Or give it the rule 'adamw'."
        )


def _has_its_shape(held: Held) -> bool:
    """AdamW does not need to know which part a shard is."""
    return held.source.shard.dim == UNKNOWN or held.source.shape == held.route.param.shape


def _as_held(found: Held) -> Held:
    (source, route, _), held = found, found.source.held
    trainable = held.requires_grad or held.grad is not None
    dtype = dtype_name(held.dtype)
    check_array(f"Parameter {route.param.name!r}", dtype)
    now = dataclasses.replace(route.param, shape=source.shape, dtype=dtype, trainable=trainable)
    if not _has_its_shape(found):
        raise state_misfit([f"{now.name!r} has the shape {now.shape}, not {route.param.shape}"])
    found = found._replace(route=dataclasses.replace(route, param=now))
    _check_reachable(found.route, source.shard)
    return found
