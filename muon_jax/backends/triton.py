"""The Triton back end: the kernel of the torch twin, launched through `jax-triton`.

XLA fuses the element-wise stages by itself, so only the norm and the products change. This module
is imported only once it is chosen, so that Triton stays optional.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jax import lax
from jax.custom_batching import sequential_vmap

from muon_core import tuning
from muon_core.newton_schulz.iteration import together
from muon_core.newton_schulz.plan import NSPlan
from muon_core.newton_schulz.products import Factors, Shifted, unshifted
from muon_core.options import Iteration
from muon_jax.backends import target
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
        ops = dataclasses.replace(ops, edges=(0, plan.edges[-1]))
        if plan.dtype != "float64":
            ops = _KernelProducts(ops.edges, ops.by_columns, tried=iteration.tried)
        return super().iterate(u, eps, iteration, plan, ops)

    @staticmethod
    @jax.jit(static_argnames=("iteration", "plan"))
    def normalized(x: jax.Array, eps: Any, iteration: Iteration, plan: NSPlan) -> jax.Array:
        """Divides each matrix by its norm, and returns it in the type of the products."""
        if x.dtype.itemsize > 4:
            return Products(()).normalize(x, eps, iteration.optax_eps)[0].astype(plan.dtype)
        x, eps = x.astype(jnp.float32), jnp.asarray(eps, jnp.float32)
        return _over_norm(x, eps, iteration.optax_eps).astype(plan.dtype)

    def together(
        self,
        xs: Sequence[jax.Array],
        by_columns: Sequence[bool],
        iteration: Iteration,
        plan: NSPlan,
    ) -> Sequence[jax.Array]:
        """Iterates on normalized, wide batches with one short side, in shared launches."""
        each = [_KernelProducts((0, plan.edges[-1]), x, tried=iteration.tried) for x in by_columns]

        def grams(xs: Sequence[jax.Array]) -> jax.Array:
            return jnp.concatenate([ops.gram(x) for ops, x in zip(each, xs, strict=True)])

        return together(xs, plan, each, grams)


@dataclasses.dataclass(frozen=True)
class _KernelProducts(Products):
    tried: tuning.Tiles | None = None

    def gram(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        stored, entry = x.mT if self.by_columns else x, self._entry(x, self.by_columns)
        if entry.dense_gram:
            return _matmul(x, x.mT)
        return _product(stored, stored, Factors(), self.by_columns, entry.tiling)

    def symmetric(  # type: ignore[override]
        self, a: Any, b: jax.Array, alpha: float, beta: float, exactly: bool = False
    ) -> jax.Array:
        a, factors = unshifted(a, alpha, beta)
        return _product(a, b, factors, False, self._entry(b, False).tiling)

    def add_identity(self, z: jax.Array, a: float) -> Any:
        return Shifted(z, a)

    def product(self, q: jax.Array, x: jax.Array, beta: float = 0.0) -> jax.Array:
        """A result in float32 would cost a pass of its own, unless a term is to be added to it."""
        if beta or x.dtype.itemsize > 2:
            return super().product(q, x, beta)
        return _matmul(x.mT, q).mT if self.by_columns else _matmul(q, x)

    def _entry(self, x: jax.Array, by_columns: bool) -> tuning.Product:
        (count, size, inner), itemsize = x.shape, x.dtype.itemsize
        is_aligned = (size if by_columns else inner) * itemsize % 16 == 0
        card = target.architecture()
        return tuning.product(card, count, size, 8 * itemsize, is_aligned, self.tried)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _over_norm(x: jax.Array, eps: jax.Array, add_eps: bool) -> jax.Array:
    """Sums in float64, where no square overflows. XLA then does that in the pass that makes x."""

    @sequential_vmap  # A batched one would be made outside the float64 context.
    def divide(x: jax.Array, eps: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            wide, floor = x.astype(jnp.float64), eps.astype(jnp.float64)
            norm = jnp.sqrt(jnp.square(wide).sum((1, 2), keepdims=True))
            norm = norm + floor if add_eps else jnp.maximum(norm, floor)
            return (wide * (1 / norm.clip(min=1e-300))).astype(x.dtype)

    return divide(x, eps)


@_over_norm.defjvp
def _(add_eps: bool, primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda x, eps: Products(()).normalize(x, eps, add_eps)[0], primals, tangents)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=lax.Precision.DEFAULT)


@jax.jit(static_argnums=(2, 3, 4))
def _product(
    a: jax.Array, b: jax.Array, factors: Factors, by_columns: bool, tiling: tuning.Tiles
) -> jax.Array:
    """Returns alpha a b^T + beta a + gamma b + delta I, or alpha a^T b if `by_columns`."""

    @jax.custom_jvp
    @sequential_vmap
    def call(a: jax.Array, b: jax.Array) -> jax.Array:
        count, size, inner = a.mT.shape if by_columns else a.shape
        operands: Any = a, b
        if tiling.tma:
            describe = jax_triton.TensorDescriptor.from_array
            operands = map(describe, operands, tiling.blocks(by_columns))
        out = jax_triton.triton_call(
            *(*operands, a if factors.beta else None, b if any(factors[2:]) else None),
            a_strides=None,
            b_strides=None,
            size=size,
            inner=inner,
            **factors._asdict(),
            **tiling._asdict(),
            dense=math.gcd(size, inner, 16),
            by_columns=by_columns,
            backend_options={"enable_fp_fusion": True},  # As in torch, whatever the version.
            kernel=symmetric.kernel,
            name="muon_symmetric",
            out_type=jax.ShapeDtypeStruct((count, size, size), a.dtype),
            grid=count * tiling.programs(size),
        )
        # Inside a shard_map, jax-triton would have its result count as the same on every device.
        axes = tuple(sorted(varying_axes(a) - varying_axes(out)))
        return lax.pcast(out, axes, to="varying") if axes else out

    def plain(a: jax.Array, b: jax.Array) -> jax.Array:
        product = factors.alpha * (a.mT @ b if by_columns else a @ b.mT)
        return product + factors.beta * a + factors.gamma * b if any(factors[1:]) else product

    # The kernel has no derivative, so XLA's products supply it.
    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(plain, primals, tangents)[1]))
    return call(a, b)
