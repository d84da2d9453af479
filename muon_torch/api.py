"""The public functions."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muon_core.coefficients import Coefficients
from muon_core.errors import check_matrices, explains_unknown_options
from muon_core.explain import Explanation
from muon_core.options import DEFAULTS, Options, dtype_name, working_dtype
from muon_core.routing import Router, Rules
from muon_torch import groups, state
from muon_torch.newton_schulz import check_supported, orthogonalize_batches, platform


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
    options.check_reproducible("the dtype of x", dtype, "float32")
    check_supported(iteration, x.device, dtype)
    x = x.detach()
    if x.numel() == 0:
        return x.clone()
    whole = x.full_tensor() if isinstance(x, DTensor) else x
    batch = whole.reshape(-1, *x.shape[-2:]).to(getattr(torch, working_dtype(dtype)), copy=True)
    (result,) = orthogonalize_batches([batch], float(options.eps), iteration)
    return state.like(result.reshape(x.shape), x, x.dtype, "x")


def explain(model: Any, rules: Rules | None = None, *, strict_rules: bool = True) -> Explanation:
    """Shows how `Muon` would route `model`: print the result to get a table.

    Args:
        model: Whatever `Muon` takes as its first argument.
        rules: As for `Muon`.
        strict_rules: As for `Muon`.
    """
    router = Router.of(rules, None, strict_rules)
    routed = groups.route(groups.as_groups(model), router)
    routes = {param: route for group in routed for param, route in group.routes.items()}
    router.check_globs(groups.spellings(route.param for route in routes.values()))
    return Explanation(routes.values(), next((platform(param.device) for param in routes), "cpu"))
