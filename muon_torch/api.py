"""The public functions."""

import dataclasses
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muon_core.backends import wants_check
from muon_core.coefficients import Coefficients
from muon_core.errors import check_matrices, explains_unknown_options
from muon_core.options import DEFAULTS, Options, check_flag, dtype_name
from muon_core.routing import Rules
from muon_core.routing.explain import Entry, Explanation
from muon_torch import standalone
from muon_torch.devices import platform
from muon_torch.groups import halves, routing
from muon_torch.groups.options import options as options_of
from muon_torch.optimizer import Muon
from muon_torch.placement import dtensor, stand_ins


@explains_unknown_options
def orthogonalize(
    x: torch.Tensor,
    *,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: float = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    preconditioning: str = DEFAULTS.preconditioning,
    reproducible: bool = DEFAULTS.reproducible,
    ns_kernel: str | None = None,
) -> torch.Tensor:
    """Pushes the singular values of each matrix in the last two axes of `x` towards 1.

    The keywords are those of `Muon`. The result has the shape, dtype and sharding of `x`, and no
    gradient. A DTensor is gathered, and every rank does all of the work.
    """
    options = Options(
        ns_coefficients=ns_coefficients,
        ns_steps=ns_steps,
        eps=eps,
        ns_dtype=ns_dtype,
        ns_method=ns_method,
        preconditioning=preconditioning,
        reproducible=reproducible,
    )
    iteration, dtype = options.iteration(ns_kernel), dtype_name(x.dtype)
    check_matrices(x.shape, dtype, x.layout != torch.strided)
    iteration.backend.check_dtype("x", dtype)
    x = x.detach()
    if x.numel() == 0:
        return x.clone()
    whole = x.full_tensor() if isinstance(x, DTensor) else x
    batch = whole.reshape(-1, *x.shape[-2:])
    result = standalone.orthogonalize(batch, float(options.eps), iteration, wants_check(ns_kernel))
    return dtensor.like(result.reshape(x.shape), x, x.dtype, "x")


def explain(
    model: Any, rules: Rules | None = None, *, strict_rules: bool = True, **options: Any
) -> Explanation:
    """Shows what `Muon` would do with each parameter of `model`: print the result to get a table.

    Args:
        model: Whatever `Muon` takes as its first argument.
        rules: As for `Muon`.
        strict_rules: As for `Muon`.
        **options: Any other keywords of `Muon`.
    """
    check_flag("strict_rules", strict_rules)
    # An optimizer with no parameters checks the keywords, and gives their defaults.
    keywords: dict[str, Any] = options | {"rules": rules, "strict_rules": False, "qk_clip": None}
    given, optimizer = routing.as_groups(model), Muon([{"params": []}], **keywords)
    router = dataclasses.replace(optimizer._router, strict=strict_rules)
    routed = routing.route(stand_ins.unflattened_groups(given), router)
    router.check_globs(routing.spellings(r.param for g in routed for r in g.routes.values()))

    entries: dict[torch.Tensor, Entry] = {}
    for group in routed:
        entries |= {x: Entry(r, DEFAULTS, None, 0.0, _sharding(x)) for x, r in group.routes.items()}
        for half, routes in halves.split(group, optimizer.defaults, router.no_decay is not None):
            chosen = options_of(half)
            keys = {"lr"} if half["use_muon"] else {"lr", "adam_lr"}
            rate = float(half["lr"]) if keys & {*options, *group.given} else None
            for x, route in zip(half["params"], routes, strict=True):
                entries[x] = Entry(route, chosen, rate, chosen.weight_decay, _sharding(x))
    devices = (stand_ins.held(x).device for x in entries)
    return Explanation(entries.values(), next(map(platform, devices), "cpu"))


def _sharding(param: torch.Tensor) -> str:
    if not isinstance(param, DTensor):
        return ""
    axes = param.device_mesh.mesh_dim_names or range(param.device_mesh.ndim)
    return ", ".join(f"{axis}: {x!r}" for axis, x in zip(axes, param.placements, strict=True))
