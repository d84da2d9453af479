"""The check behind `ns_kernel="auto"`: small stand-ins for the run's matrices, against plain XLA.

Each process checks alone, so none ever waits for another.
"""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from muon_core import tuning
from muon_core.arithmetic import dion
from muon_core.backends import CHECK_LIMITS, CHECK_STEPS, check_failed, stand_in_shape, wants_check
from muon_core.errors import HALF_DTYPES
from muon_core.matrix import Matrix, View
from muon_core.newton_schulz.plan import ns_plan
from muon_core.options import Iteration, Options
from muon_jax.backends import target
from muon_jax.backends.newton_schulz import orthogonalize_slabs
from muon_jax.backends.target import default_platform


class _Case(NamedTuple):
    """A matrix that needs the same kernels as some of the run's.

    Attributes:
        shape: Its outputs and inputs.
        inputs_first: Whether it is stored as its transpose.
        options: The type, method and preconditioning of its iteration.
        tiling: One of the kernel's forms that it could get, in a launch of any size.
    """

    shape: tuple[int, int]
    inputs_first: bool
    options: Options
    tiling: tuning.Tiles


def iteration(
    options: Options, ns_kernel: str | None, matrices: Iterable[tuple[View, str]]
) -> Iteration:
    """Returns the iteration for these views and types, after the check if the keywords want it."""
    plain = options.iteration(ns_kernel)
    if not wants_check(ns_kernel) or options.reproducible or not is_candidate():
        return plain
    tuned = options.iteration(ns_kernel, triton_works=True)
    cases = dict.fromkeys(_cases(matrices, tuned, options.dion_fraction))
    return tuned if cases and _triton_works(tuple(cases)) else plain


def is_candidate() -> bool:
    """Says whether jax-triton is installed, and Triton supports all cards of the job."""
    if jax.default_backend() != "gpu" or importlib.util.find_spec("jax_triton") is None:
        return False
    capabilities = {str(getattr(card, "compute_capability", "0")) for card in jax.devices()}
    return all(x.startswith("gfx") or float(x) >= 8 for x in capabilities)


def _cases(
    matrices: Iterable[tuple[View, str]], tuned: Iteration, fraction: float | None
) -> Iterator[_Case]:
    """Yields a stand-in for each matrix whose products are in half precision."""
    for view, dtype in dict.fromkeys(matrices):
        for _, rows, columns in view.matrices:
            # An owner gets its slabs with the outputs first, and a mesh may show only later.
            orders = {False, max(view.outputs) > max(view.inputs) and not fraction}
            if fraction:
                kept = dion.kept(fraction, rows, columns)
                rows, columns = (kept, columns) if dion.by_rows(rows, columns) else (rows, kept)
            if not rows * columns:
                continue
            plan = ns_plan(rows, columns, tuned, default_platform(), dtype)
            if plan.dtype in HALF_DTYPES:
                options = Options(
                    ns_dtype=plan.dtype,
                    ns_method="gram" if max(map(len, plan.segments)) > 1 else "standard",
                    ns_steps=CHECK_STEPS,
                    preconditioning=tuned.preconditioning,
                )
                shape = stand_in_shape(rows, columns)
                for tiling in tuning.forms(target.architecture(), rows, columns):
                    yield from (_Case(shape, x, options, tiling) for x in orders)


@functools.cache
def _triton_works(cases: tuple[_Case, ...]) -> bool:
    # The caller may be tracing, on a mesh or with other settings. A new thread has none of that.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        fault = pool.submit(next, filter(None, map(_fault, cases)), None).result()
    if fault and jax.process_count() > 1:
        raise ValueError(
            f"{fault} in process {jax.process_index()}. It cannot fall back alone, since all "
            "processes must compile the same step. Pass ns_kernel='plain'."
        )
    if fault:
        warnings.warn(check_failed(fault), stacklevel=4)
    return not fault


@functools.cache
def _fault(case: _Case) -> str | None:
    # The diagonal keeps a tiny matrix from being singular, which would magnify the rounding.
    x = np.random.default_rng(0).standard_normal(case.shape) / 4 + np.eye(*case.shape)
    stored = case.shape[::-1] if case.inputs_first else case.shape
    view = View.of("", stored, Matrix(0, 1) if case.inputs_first else Matrix(1, 0))

    def run(kernel: str) -> np.ndarray:
        iteration = dataclasses.replace(case.options.iteration(kernel), tried=case.tiling)
        rest = [view], case.options.eps, iteration, default_platform()
        batch = np.stack([x, -x]).astype(np.float32)
        return np.asarray(jax.jit(lambda x: orthogonalize_slabs([x], *rest)[0])(batch))

    try:
        ours = run("triton")
    except Exception as raised:  # Compilers and drivers raise all kinds.
        return f"Triton failed ({raised!r})"
    plain = run("plain")
    error = np.linalg.norm(ours - plain) / np.linalg.norm(plain)
    if error < CHECK_LIMITS[case.options.ns_dtype]:
        return None
    return f"Triton's result differs from the plain one by {error:.0e}"
