"""Whether `ns_kernel="auto"` takes Triton. All ranks must agree, as it has its own encoding."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch.distributed.tensor import DTensor

from muon_core.arithmetic import dion
from muon_core.backends import check_failed, stand_in_shape
from muon_core.routing import MUON, Route
from muon_torch import devices, first_use, private
from muon_torch.backends.coverage import is_fused
from muon_torch.distributed import agreement
from muon_torch.engine.binding import Member
from muon_torch.first_use import Stages, Use
from muon_torch.params.shard import Settings

Uses = Collection[Use]
Check = Callable[[Uses], tuple[bool, str | None]]


def uses_of(members: Sequence[Member], settings: Sequence[Settings]) -> Uses | None:
    """Returns what the members would ask of Triton, or None if it is of no use to one of them."""
    uses: list[Use] = []
    for param, route, group in (member for member in members if member.route.rule == MUON):
        if not (products := _products(route, settings[group], param.device)):
            return None
        weights = param.to_local() if isinstance(param, DTensor) else param
        if not private.has_values(weights):
            return None
        if weights.ndim != param.ndim:  # Its mesh does not have this rank.
            continue
        view, stages = route.matrix_view, _stages(param, weights, route, settings[group])
        if stages and weights.numel():  # The element-wise tiles go by the width of a shard.
            shape = stand_in_shape(view.matrices[0][1], weights.shape[view.inputs[0]])
            products.append(products[0]._replace(shape=shape))
        by_columns = weights.stride(view.outputs[-1]) == 1
        if route.param.trainable:
            uses += (use._replace(by_columns=by_columns, stages=stages) for use in products)
    return dict.fromkeys(uses)


def product_uses(matrices: Iterable[tuple[Route, Settings, torch.device]]) -> Uses | None:
    """Is `uses_of` for Muon's parameters of which Triton would do only the products."""
    found = [_products(*matrix) for matrix in matrices]
    return dict.fromkeys(use for uses in found for use in uses) if all(found) else None


def _products(route: Route, settings: Settings, device: torch.device) -> list[Use]:
    """Returns a use for each part of a split, or none if Triton is no candidate."""
    view, iteration = route.matrix_view, settings.iteration
    dtype = iteration.dtype_on(devices.platform(device), route.param.dtype)
    if not first_use.is_candidate(device, dtype):
        return []
    uses, by_columns = [], max(view.inputs) < max(view.outputs)
    for _, rows, columns in view.matrices:
        kept = dion.kept(settings.options.dion_fraction or 1, rows, columns)
        sides = (kept, columns) if dion.by_rows(rows, columns) else (rows, kept)
        uses.append(Use(device, dtype, iteration.method, stand_in_shape(*sides), by_columns))
    return uses


def _stages(
    param: torch.Tensor, weights: torch.Tensor, route: Route, settings: Settings
) -> Stages | None:
    """Describes the element-wise kernels of a parameter of which this rank holds `weights`."""
    if not is_fused(weights, route, settings):
        return None
    view, rate = route.matrix_view, settings.rate
    return Stages(
        param.dtype,
        param.dtype if param.grad is None else param.grad.dtype,
        rate.dtype if isinstance(rate, torch.Tensor) and rate.device == param.device else None,
        inputs_first=view.inputs < view.outputs,
        split=min(2, len(view.split)),
        has_row_scales=len({*view.scales(settings.options.scaling)}) > 1,
        is_clipped=any(variant.keyword == "qk_clip" for variant in settings.variants),
        keywords=first_use.kernel_keywords(settings.options),
    )


def is_held_on(device: torch.device) -> bool:
    """Says whether ranks with this kind of device have anything to vote on."""
    return device.type == "cuda" or first_use.is_candidate(device, "float16")


def passes(
    check: Check,
    uses: Uses | None,
    groups: Sequence[agreement.SyncGroup],
    warn: Callable[[str], None],
) -> bool:
    """Says whether Triton works on all ranks. Warns if it failed, or works only on some."""
    if agreement.unanimous(groups, not uses):
        return False
    works, fault = (False, None) if uses is None else check(uses)
    if agreement.unanimous(groups, works):
        return True
    warn(check_failed(fault or "another rank cannot use Triton"))
    return False
