"""Newton-Schulz outside an optimizer, as one operator wherever a tracer may be looking."""

import dataclasses
import functools
import warnings

import torch

from muon_core.backends import BACKENDS, TRITON, check_failed
from muon_core.options import Iteration, dtype_name, working_dtype
from muon_torch.backends.newton_schulz import check_supported, orthogonalize_batches
from muon_torch.backends.products import by_columns
from muon_torch.devices import platform
from muon_torch.engine import first_use


def orthogonalize(x: torch.Tensor, eps: float, iteration: Iteration, is_auto: bool) -> torch.Tensor:
    """Orthogonalizes (count, n, m) matrices. `is_auto` takes Triton if it passes its check."""
    if not (torch.compiler.is_compiling() or (is_auto and _is_candidate(x, iteration))):
        return _run(x, eps, iteration)
    coefficients = [value for row in iteration.rows for value in row]
    words = iteration.dtype, iteration.method, iteration.preconditioning, iteration.backend.name
    return _as_one_operator(x, eps, coefficients, *words, is_auto)


def _run(x: torch.Tensor, eps: float, iteration: Iteration) -> torch.Tensor:
    dtype = dtype_name(x.dtype)
    check_supported(iteration, x.device, dtype)
    batch = x.to(getattr(torch, working_dtype(dtype)), copy=True)
    return orthogonalize_batches([batch], eps, iteration)[0]


def _ns_dtype(x: torch.Tensor, iteration: Iteration) -> str:
    return iteration.dtype_on(platform(x.device), dtype_name(x.dtype))


def _is_candidate(x: torch.Tensor, iteration: Iteration) -> bool:
    if type(x) is not torch.Tensor or not first_use.is_candidate(x.device, _ns_dtype(x, iteration)):
        return False
    try:
        return bool(x.data_ptr())
    except RuntimeError:  # Under `torch.func` a tensor has no memory of its own.
        return False


@torch.library.custom_op("muon_twins::orthogonalize", mutates_args=())
def _as_one_operator(
    x: torch.Tensor,
    eps: float,
    coefficients: list[float],
    dtype: str | None,
    method: str,
    preconditioning: str,
    backend: str,
    is_auto: bool,
) -> torch.Tensor:
    """Hides the iteration from tracers, which would miss the kernels or lower the precision."""
    rows = tuple(zip(*(coefficients[i::3] for i in range(3)), strict=True))
    iteration = Iteration(rows, dtype, method, preconditioning, BACKENDS[backend])
    if is_auto and _is_candidate(x, iteration):
        where = x.device, _ns_dtype(x, iteration), method
        uses = first_use.products(*where, (x.shape[1], x.shape[2]), by_columns(x))
        works, fault = first_use.check(None, uses)
        if works:
            iteration = dataclasses.replace(iteration, backend=TRITON)
        elif fault:
            _warn_once(fault)
    return x.new_empty(x.shape).copy_(_run(x, eps, iteration))


@_as_one_operator.register_fake
def _(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(check_failed(fault), stacklevel=2)
