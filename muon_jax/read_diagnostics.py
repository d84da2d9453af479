"""Reads what `diagnostics=True` has left in a state."""

from typing import Any

import jax

from muon_core.arithmetic.diagnostics import NOT_MEASURED
from muon_jax import chain, state


def diagnostics(opt_state: Any) -> dict[str, dict[str, jax.Array]]:
    """Returns the figures of each Muon parameter's latest step, or zeros before its first.

    They are `update_rms`, `weight_rms`, `momentum_norm` and `orthogonality_error`, as scalars on
    the device. Nothing waits until you convert one, and this also works under `jit`.

    Args:
        opt_state: The state of `muon(..., diagnostics=True)`, or of any chain or wrapper that
            holds it.

    Example:
        >>> import jax.numpy as jnp, muon_jax
        >>> tx, params = muon_jax.muon(3e-4, diagnostics=True), {"kernel": jnp.ones((4, 8))}
        >>> _, opt_state = tx.update(params, tx.init(params), params)
        >>> float(diagnostics(opt_state)["kernel"]["weight_rms"])
        1.0
    """
    found = [x for x in map(state.figures_of, chain.find(opt_state, state.State)) if x is not None]
    if not found:
        raise ValueError(NOT_MEASURED)
    return {
        name: {figure: jax.tree.leaves(x)[0] for figure, x in figures.items()}  # NNX boxes them.
        for by_name in found
        for name, figures in by_name.items()
    }
