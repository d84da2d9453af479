"""Which parameters Triton's element-wise kernels cover. This file does not need Triton."""

import torch

from muon_core.backends import TRITON
from muon_core.options import HALF_DTYPES
from muon_core.routing import Route
from muon_torch.devices import platform
from muon_torch.params.shard import Settings


def is_fused(weights: torch.Tensor, route: Route, settings: Settings) -> bool:
    """Covers plain tensors whose matrices have one axis a side, if they iterate in 16 bits."""
    view, iteration = route.matrix_view, settings.iteration
    return (
        type(weights) in (torch.Tensor, torch.nn.Parameter)
        and len(view.inputs) == len(view.outputs) == 1
        and "float64" not in (route.param.dtype, settings.options.momentum_dtype)
        and iteration.dtype_on(platform(weights.device), route.param.dtype) in HALF_DTYPES
        and (iteration.preconditioning, iteration.optax_eps) == ("frobenius", False)
        and all(TRITON in variant.backends for variant in settings.variants)
    )
