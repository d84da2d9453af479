"""The Newton-Schulz iteration, over products that a twin supplies."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from muon_core.newton_schulz.householder import normal_for, reflect
from muon_core.newton_schulz.plan import NSPlan, Segment
from muon_core.newton_schulz.products import Array, Products
from muon_core.options import Iteration, working_dtype

# A preconditioner divides by entries of the Gram matrix, which must not underflow in float16 first.
# This exact factor moves them up to 2^14 at most.
_HEADROOM = 128.0
_FLOAT16_TINY = 2.0**-14


def newton_schulz(u: Array, eps: Any, iteration: Iteration, plan: NSPlan, ops: Products) -> Array:
    """Pushes the singular values of each (n, m) matrix in `u`, n <= m, towards 1."""
    x, norm = ops.normalize(u, eps, iteration.optax_eps)
    if iteration.preconditioning == "frobenius":
        x, gram = ops.cast(x, plan.dtype), None
    else:
        floor = eps / norm / norm if iteration.optax_eps else eps
        x, gram = _precondition(x, floor, iteration.preconditioning, plan.dtype, ops)
    if plan.householder:
        normal = normal_for(x, ops)
        x = reflect(x, normal, ops)
        if gram is not None:
            gram = reflect(reflect(gram, normal, ops).mT, normal, ops)
            gram = (gram + gram.mT) / 2
    for segment in plan.segments:
        q, beta = _polynomial(ops.gram(x) if gram is None else gram, segment, ops)
        x, gram = ops.product(q, x, beta), None
        del q
    return reflect(x, normal, ops) if plan.householder else x


def together(
    xs: Sequence[Array],
    plan: NSPlan,
    each: Sequence[Products],
    grams: Callable[[Sequence[Array]], Array],
) -> Sequence[Array]:
    """Iterates on normalized batches with one short side, which share every n x n product.

    Args:
        xs: Wide matrices in the type of the products.
        plan: That of any of them.
        each: The operations for each batch.
        grams: Returns x x^T for all of their matrices, as one batch.
    """
    spans = [*itertools.pairwise(itertools.accumulate([x.shape[0] for x in xs], initial=0))]
    for segment in plan.segments:
        q, beta = _polynomial(grams(xs), segment, each[0])
        xs = [ops.product(q[i:j], x, beta) for x, ops, (i, j) in zip(xs, each, spans, strict=True)]
        del q
    return xs


def _polynomial(r: Array, rows: Segment, ops: Products) -> tuple[Array, float]:
    """Returns q and beta such that these steps turn x into q x + beta x, from r = x x^T alone.

    A step multiplies x by H = a I + Z, with Z = b R + c R R, and so turns R into H R H (Zhang,
    Amsel, Chen and Dao 2026). Keeping a I apart from Z halves the error in half precision.
    """
    q = None
    for step, (a, b, c) in enumerate(rows, start=1):
        z = ops.symmetric(r, r, c, b)
        if len(rows) == 1:
            return z, a
        q = ops.add_identity(z, a) if q is None else ops.symmetric(q, z, 1.0, a)
        if step < len(rows):
            # Each later step would multiply an asymmetry in R by up to a^2.
            r = ops.symmetric(ops.symmetric(r, z, 1.0, a), z, 1.0, a, exactly=True)
    return q, 0.0


def _precondition(
    x: Array, floor: Any, kind: str, dtype: str, ops: Products
) -> tuple[Array, Array]:
    """Rescales x by a tighter bound on its spectral norm, and returns it with its Gram matrix.

    "aol" bounds each row (arXiv 2512.04632) and "schatten" the whole matrix (arXiv 2506.10935).
    """
    x = x * _HEADROOM
    rounded = ops.cast(x, dtype)
    gram = ops.cast(ops.gram(rounded), working_dtype(dtype))
    if kind == "aol":
        bound = abs(gram).sum(axis=-1, keepdims=True)
    else:
        bound = (gram * gram).sum(axis=(-2, -1), keepdims=True) ** 0.5
    bound = bound.clip(min=floor * _HEADROOM**2)
    scale = bound.clip(min=_FLOAT16_TINY if dtype == "float16" else 1e-30) ** -0.5
    return ops.cast(x * scale, dtype), ops.cast(gram * scale * scale.mT, dtype)
