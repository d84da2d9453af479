"""Whether `ns_kernel="auto"` takes Triton. All ranks must agree, as it has its own encoding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from muon_core.arithmetic import dion
from muon_core.backends import check_failed, stand_in_shape
from muon_core.options import NUMBERS, dtype_name
from muon_torch import private
from muon_torch.engine import first_use
from muon_torch.engine.first_use import Stages, Use
from muon_torch.engine.reader import ABSENT, gradient
from muon_torch.plan.member import Member
from muon_torch.ranks.agreement import SyncGroup, unanimous

# These reach no kernel, or as numbers only.
_UNCHECKED = (*NUMBERS, "scaling", "ns_coefficients", "ns_steps", "skip_nonfinite", "offload_state")


def uses_of(members: Sequence[Member], rates: Sequence[Any], is_clipped: bool) -> list[Use] | None:
    """Returns what the members would ask of Triton, or None if it is of no use to one of them."""
    uses: list[Use] = []
    for member in (member for member in members if member.is_muon):
        weights, view = private.local(member.source.held), member.view
        if not ((products := _products(member)) and private.has_values(weights)):
            return None
        stages = _stages(member, rates[member.group], is_clipped)
        by_columns = products[0].by_columns
        for box in member.placement.ours:
            by_columns = member.source.window(box, weights).strides[view.outputs[-1]] == 1
        if stages:  # The element-wise tiles go by the width of a box.
            widths = {box.shape[view.inputs[0]] for box in member.placement.ours}
            shapes = (stand_in_shape(view.matrices[0][1], width) for width in sorted(widths))
            products += [products[0]._replace(shape=shape) for shape in shapes]
        if member.route.param.trainable:
            uses += (use._replace(by_columns=by_columns, stages=stages) for use in products)
    return [*dict.fromkeys(uses)]


def _products(member: Member) -> list[Use]:
    """Returns a use for each part of a split, or none if Triton is no candidate."""
    view, iteration, device = member.view, member.iteration, member.device
    dtype = dtype_name(member.ns_dtype)
    if not first_use.is_candidate(device, dtype):
        return []
    uses, by_columns = [], max(view.inputs) < max(view.outputs)
    for _, rows, columns in view.matrices:
        kept = dion.kept(member.options.dion_fraction or 1, rows, columns)
        sides = (kept, columns) if dion.by_rows(rows, columns) else (rows, kept)
        uses.append(Use(device, dtype, iteration.method, stand_in_shape(*sides), by_columns))
    return uses


def _stages(member: Member, rate: Any, is_clipped: bool) -> Stages | None:
    """Describes the element-wise kernels of a parameter."""
    if not member.fits_triton:
        return None
    view, held = member.view, member.source.held
    grad = gradient(held)
    return Stages(
        held.dtype,
        (held if grad is ABSENT else grad).dtype,
        rate.dtype if isinstance(rate, torch.Tensor) and rate.device == held.device else None,
        inputs_first=view.inputs < view.outputs,
        split=min(2, len(view.split)),
        has_row_scales=len({*view.scales(member.options.scaling)}) > 1,
        is_clipped=is_clipped,
        keywords=tuple(x for x in vars(member.options).items() if x[0] not in _UNCHECKED),
    )


def is_held_on(device: torch.device) -> bool:
    """Says whether ranks with this kind of device have anything to vote on."""
    return device.type == "cuda" or first_use.is_candidate(device, "float16")


def passes(
    build: Any, uses: list[Use] | None, groups: Sequence[SyncGroup], warn: Callable[[str], None]
) -> bool:
    """Says whether Triton works on all ranks. Warns if it failed, or works only on some."""
    if unanimous(groups, not uses):
        return False
    works, fault = (False, None) if uses is None else first_use.check(build, uses)
    if unanimous(groups, works):
        return True
    warn(check_failed(fault or "another rank cannot use Triton"))
    return False
