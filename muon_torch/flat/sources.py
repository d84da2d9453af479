"""Remembers what each route was made from, and finds its slice in what the groups hold now."""

import sys
from collections.abc import Iterable, Sequence

import torch
from torch.distributed.tensor import DTensor

from muon_core.errors import state_misfit
from muon_core.routing import MUON, Route
from muon_torch.checkpoints import Halves
from muon_torch.flat import private
from muon_torch.flat.slices import Member, Slice
from muon_torch.flat.stand_ins import StandIn
from muon_torch.params import layers
from muon_torch.params.groups import Group
from muon_torch.private import is_tensor_parallel

Routes = Sequence[Sequence[Route]]

_FOREIGN = (
    "The optimizer holds a flat tensor that DeepSpeed has not made from its parameters. Build Muon "
    "on the model, and give both to one call of deepspeed.initialize."
)


class Sources:
    """The parameters that an optimizer was built on, by the `id` of their routes' `Param`."""

    def __init__(self) -> None:
        self._slices: dict[int, Slice] = {}
        # DeepSpeed takes the parameters out of the groups, and writes to their attributes. Keeping
        # only those lets a parameter be freed if another wrapper replaces it.
        self._attributes: dict[int, private.Attributes] = {}

    def note(self, halves: Halves, frozen: dict[torch.Tensor, Route]) -> list[Member]:
        """Takes note of new groups and their routes, and replaces their stand-ins.

        A flat tensor goes to the first group that trains a part of it, so a group may end up with
        options and no tensors.

        Returns:
            The parameters that FSDP1 has flattened, with positions in `halves` for groups.
        """
        taken = {ours.held for ours in self._slices.values()}
        flattened = []
        for index, (group, routed) in enumerate(halves):
            held = []
            for param, route in zip(group["params"], routed, strict=True):
                if isinstance(param, StandIn) and param.slice:
                    self._slices[id(route.param)] = param.slice
                    flattened.append(Member(param.slice, route, index))
                param = param.held if isinstance(param, StandIn) else param
                self._attributes[id(route.param)] = vars(param)
                if not (private.is_fsdp1_buffer(param) and param in taken):
                    held.append(param)
                    taken.add(param)
            group["params"] = held
        for stand_in in [param for param in frozen if isinstance(param, StandIn)]:
            frozen[stand_in.held] = frozen.pop(stand_in)
        return flattened

    @property
    def is_fsdp1(self) -> bool:
        """Whether FSDP1 had flattened any of them."""
        return bool(self._slices)

    def is_zero(self, groups: Sequence[Group]) -> bool:
        """Says whether DeepSpeed has put flat tensors in their place."""
        known = self._attributes.values()
        if "deepspeed" not in sys.modules or not any(map(private.has_zero_records, known)):
            return False
        held = held_by(groups)
        return all(x.ndim == 1 for x in held) and not self.among(held)

    def among(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those of the tensors that the optimizer was built on."""
        known = {*map(id, self._attributes.values())}
        return [x for x in tensors if id(vars(x)) in known]

    def members(self, groups: Sequence[Group], routes: Routes) -> list[Member]:
        """Lists the parameters that the groups' tensors have slices of, empty ones too."""
        if self.is_fsdp1:
            return self._under_fsdp1(groups, routes)
        found = [
            Member(ours, route, index)
            for index, group in enumerate(groups)
            for held in group["params"]
            for ours, route in self._under_zero(held, group, routes)
        ]
        self.check_whole(member.route for member in found)
        return found

    def check_whole(self, routes: Iterable[Route]) -> None:
        """Raises if tensor parallelism has cut a matrix, which DeepSpeed's copies do not show."""
        for route in routes:
            if route.rule == MUON and is_tensor_parallel(self._attributes.get(id(route.param), {})):
                raise layers.shard_error(route.param.name)

    def misplaced(self, members: Sequence[Member]) -> ValueError | None:
        """Returns an error if DeepSpeed's copy of a matrix is not where we take it to be."""
        for ours, route, _ in () if self.is_fsdp1 else members:
            if route.rule != MUON or not ours.length:
                continue
            if (real := private.zero_weights(self._attributes[id(route.param)], ours)) is None:
                continue
            copy = ours.of(ours.held).to(real)
            differs = ~copy.isclose(real, torch.finfo(real.dtype).eps, 0, equal_nan=True)
            # A model may clamp some of its weights, which DeepSpeed's copy does not follow.
            if 2 * differs.sum() > ours.length:
                return ValueError(
                    f"DeepSpeed's flat copy of {route.param.name!r} does not have the model's "
                    "values. If you changed them after deepspeed.initialize, this step would undo "
                    "that: change them before, or use engine.load_checkpoint. Otherwise DeepSpeed "
                    "lays them out in a way that Muon does not know: use FSDP2."
                )
        return None

    def _under_fsdp1(self, groups: Sequence[Group], routes: Routes) -> list[Member]:
        held = {id(vars(x)): x for x in held_by(groups)}
        sources = [self._attributes.get(id(route.param)) for routed in routes for route in routed]
        if len(groups) != len(routes) or held.keys() != {*map(id, sources)}:
            raise state_misfit(["the groups do not hold the flat parameters they were built on"])
        found = []
        for index, routed in enumerate(routes):
            for route in routed:
                if (ours := self._slices.get(id(route.param))) is None:
                    ours = _ignored(route, held[id(self._attributes[id(route.param)])])
                found.append(Member(ours, route, index))
        return found

    def _under_zero(
        self, held: torch.Tensor, group: Group, routes: Routes
    ) -> list[tuple[Slice, Route]]:
        known = [(self._attributes.get(id(r.param), {}), r) for routed in routes for r in routed]
        if partitioned := [x for x, _ in known if private.is_zero3(x)]:
            route_of = {id(x): route for x, route in known}
            slices = private.zero3_slices(partitioned, held)
            if not slices or any(id(x) not in route_of for x, _ in slices):
                raise ValueError(_FOREIGN)
            return [(ours, route_of[id(x)]) for x, ours in slices]

        # ZeRO-1 and ZeRO-2 hide the other groups in a step, so only its names tell this one.
        names = group.get("param_names")
        alike = [routed for routed in routes if [r.param.name for r in routed] == names]
        if len(alike) != 1:
            raise ValueError(
                "Under ZeRO-1 and ZeRO-2, Muon tells its groups apart by the names of their "
                f"parameters, and {names} does not name one group. Use muon_torch.Muon(model), or "
                "groups of the model's named_parameters()."
            )
        if any(id(route.param) not in self._attributes for route in alike[0]):
            raise ValueError(_FOREIGN)
        # DeepSpeed leaves out what is not trainable.
        taken = [r for r in alike[0] if private.has_zero_records(self._attributes[id(r.param)])]
        records = [self._attributes[id(route.param)] for route in taken]
        if not (taken and (found := private.zero2_slices(records, held))):
            raise ValueError(_FOREIGN)
        return list(zip(found, taken, strict=True))


def held_by(groups: Sequence[Group]) -> list[torch.Tensor]:
    """Lists the tensors of all groups."""
    return [tensor for group in groups for tensor in group["params"]]


def _ignored(route: Route, param: torch.Tensor) -> Slice:
    """Returns the slice of a parameter that FSDP1 has left alone. Each rank trains its own."""
    layers.check_not_flat(route.param.name, param)
    if isinstance(param, DTensor):
        raise ValueError(
            f"{route.param.name!r} is a DTensor, in one optimizer with flat parameters of FSDP1, "
            "which take another kind of exchange. Give it a Muon of its own, or use FSDP2."
        )
    return Slice.whole(param)
