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
from muon_torch.plan import chunks
from muon_torch.plan.member import Member
from muon_torch.ranks.agreement import SyncGroup, unanimous

# These reach no kernel, or as numbers only.
_UNCHECKED = (*NUMBERS, "scaling", "ns_coefficients", "ns_steps", "skip_nonfinite", "offload_state")
_LARGE_ROOT = 0.25  # An `adam_eps_root` that shows beside the stand-ins' gradients.


def uses_of(members: Sequence[Member], rates: Sequence[Any], is_clipped: bool) -> list[Use] | None:
    """Returns what the members would ask of Triton, or None if it is of no use to one of them."""
    uses: list[Use] = []
    for member in (x for x in members if x.is_muon or chunks.has_kernel(x)):
        dtype = dtype_name(member.ns_dtype) if member.is_muon else "float16"
        is_real = private.has_values(private.local(member.source.held))
        if not (is_real and first_use.is_candidate(member.device, dtype)):
            return None
        if not member.route.param.trainable:
            continue
        stages = _stages(member, rates[member.group])
        if member.is_muon:
            uses += _matrix_uses(member, stages._replace(is_clipped=is_clipped))
        else:  # Several programs each, with and without alignment.
            where, stages = (member.home, dtype, "auto"), stages._replace(split=0)
            uses += (Use(*where, shape, False, stages) for shape in ((72, 128), (71, 127)))
    return [*dict.fromkeys(uses)]


def _matrix_uses(member: Member, stages: Stages) -> list[Use]:
    """Returns those of the products of each part, and of any element-wise kernels."""
    view, weights = member.view, private.local(member.source.held)
    where = member.device, dtype_name(member.ns_dtype), member.iteration.method
    by_columns = max(view.inputs) < max(view.outputs)
    for box in member.placement.ours:
        by_columns = member.source.window(box, weights).strides[view.outputs[-1]] == 1
    # An owner, and the element-wise kernels, lay out their matrices by rows.
    orders = {False} if member.fits_triton else {False, by_columns}
    uses: list[Use] = []
    shapes = []
    for _, rows, columns in view.matrices:
        kept = dion.kept(member.options.dion_fraction or 1, rows, columns)
        shapes.append((kept, columns) if dion.by_rows(rows, columns) else (rows, kept))
        uses += (use for x in sorted(orders) for use in first_use.products(*where, shapes[-1], x))
    if not member.fits_triton:
        return uses
    stages = stages._replace(
        inputs_first=view.inputs < view.outputs,
        split=min(2, len(view.split)),
        has_row_scales=len({*view.scales(member.options.scaling)}) > 1,
    )
    # The element-wise tiles go by the width of a box.
    widths = {box.shape[view.inputs[0]] for box in member.placement.ours}
    shapes += ((shapes[0][0], width) for width in sorted(widths))
    return uses + [Use(*where, stand_in_shape(*x), by_columns, stages) for x in shapes]


def _stages(member: Member, rate: Any) -> Stages:
    """Describes the types and the options of a parameter's element-wise kernels."""
    held = member.source.held
    grad, hooks = gradient(held), [hooks.variant.name for hooks in member.hooks]
    # The stand-in always decays, and a parameter that does not gets the kernel without the mask.
    options = vars(member.options) | {"cautious_weight_decay": "cautious" in hooks}
    has_root = member.options.adam_eps_root and not member.is_muon
    root = [("adam_eps_root", _LARGE_ROOT)] if has_root else []
    return Stages(
        held.dtype,
        (held if grad is ABSENT else grad).dtype,
        rate.dtype if isinstance(rate, torch.Tensor) and rate.device == held.device else None,
        (*(x for x in options.items() if x[0] not in _UNCHECKED), *root),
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
