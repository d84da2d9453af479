"""Which parameters Triton's element-wise kernels cover. This file does not need Triton."""

import torch

from muon_core.backends import TRITON
from muon_torch import private
from muon_torch.plan.member import Member


def is_fused(member: Member) -> bool:
    """Covers plain tensors whose matrices have one axis a side, if they iterate in 16 bits."""
    view, iteration, options = member.view, member.iteration, member.options
    return (
        type(private.local(member.source.held)) in (torch.Tensor, torch.nn.Parameter)
        and member.home == member.device
        and len(view.inputs) == len(view.outputs) == 1
        and "float64" not in (member.route.param.dtype, options.momentum_dtype)
        and member.ns_dtype.itemsize == 2
        and (iteration.preconditioning, iteration.optax_eps) == ("frobenius", False)
        and all(TRITON in variant.backends for variant in options.variants())
    )
