"""The first stage: momentum."""

import jax

from muon_core.options import Options
from muon_jax import exact
from muon_jax.scalars import like


def advance(grad: jax.Array, momentum: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """Returns what to orthogonalize and the new momentum."""

    def average(old: jax.Array) -> jax.Array:
        old = old.astype(grad.dtype)
        if options.reproducible:
            with exact.arithmetic() as ops:
                return ops.average(old, grad, options.momentum)
        decay = like(options.momentum, grad)
        return decay * old + (1 - decay) * grad

    momentum = average(momentum).astype(momentum.dtype)
    return average(momentum) if options.nesterov else momentum.astype(grad.dtype), momentum
