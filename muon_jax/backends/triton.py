"""The Triton back end: the kernel of the torch twin, launched through `jax-triton`.

XLA fuses the element-wise stages by itself, so only the symmetric products change. This module is
imported only once it is chosen, so that Triton stays optional.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax_triton
from jax import lax
from jax.custom_batching import sequential_vmap

from muon_core.newton_schulz.plan import NSPlan
from muon_core.options import Iteration
from muon_jax.backends.plain import Plain
from muon_jax.backends.products import Products
from muon_jax.params.layout import varying_axes
from muon_kernels import symmetric


class Triton(Plain):
    """It is used only when the target is a GPU."""

    def iterate(
        self, u: jax.Array, eps: Any, iteration: Iteration, plan: NSPlan, ops: Products
    ) -> jax.Array:
        """Runs Newton-Schulz with the kernel, which has no float64."""
        whole = dataclasses.replace(ops, edges=(0, plan.edges[-1]))
        ops = whole if plan.dtype == "float64" else _KernelProducts(whole.edges, ops.by_columns)
        return super().iterate(u, eps, iteration, plan, ops)


class _KernelProducts(Products):
    @jax.jit(static_argnames="self")
    def gram(self, x: jax.Array) -> jax.Array:
        stored = x.mT if self.by_columns else x
        return _product(stored, stored, 1.0, 0.0, self.by_columns)

    @jax.jit(static_argnames=("self", "alpha", "beta", "exactly"))
    def symmetric(
        self, a: jax.Array, b: jax.Array, alpha: float, beta: float, exactly: bool = False
    ) -> jax.Array:
        return _product(a, b, alpha, beta, False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _product(a: jax.Array, b: jax.Array, alpha: float, beta: float, by_columns: bool) -> jax.Array:
    """Returns alpha a b^T + beta a, or alpha a^T b if `by_columns`."""

    @sequential_vmap
    def call(a: jax.Array, b: jax.Array) -> jax.Array:
        count, size, inner = a.mT.shape if by_columns else a.shape
        tiling = symmetric.choose_tiling(size, a.dtype.itemsize)
        out = jax_triton.triton_call(
            *(a, b, a if beta else None),
            **dict.fromkeys(("a_strides", "b_strides", "c_strides", "gamma", "delta")),
            size=size,
            inner=inner,
            alpha=alpha,
            beta=beta,
            dense=math.gcd(size, inner, 16),
            by_columns=by_columns,
            **tiling._asdict(),
            backend_options={"enable_fp_fusion": True},  # As in torch, whatever the version.
            kernel=symmetric.kernel,
            name="muon_symmetric",
            out_type=jax.ShapeDtypeStruct((count, size, size), a.dtype),
            grid=count * symmetric.tile_count(size, tiling),
        )
        # Inside a shard_map, jax-triton would have its result count as the same on every device.
        axes = tuple(sorted(varying_axes(a) - varying_axes(out)))
        return lax.pcast(out, axes, to="varying") if axes else out

    return call(a, b)


@_product.defjvp
def _derivative(alpha: float, beta: float, by_columns: bool, primals: Any, tangents: Any) -> Any:
    """The kernel has none, so XLA's products supply it."""

    def plain(a: jax.Array, b: jax.Array) -> jax.Array:
        product = alpha * (a.mT @ b if by_columns else a @ b.mT)
        return product + beta * a if beta else product

    return _product(*primals, alpha, beta, by_columns), jax.jvp(plain, primals, tangents)[1]
