"""Rates, weights and gradients under which every term of an update shows."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from muon_core.interop.record import Record
from muon_core.options import DEFAULTS, HALF_DTYPES
from muon_core.routing import MUON
from muon_parity.oracle import Rule, rate_at

_PEAK = 0.125


def rate(given: Any, steps: int) -> Any:
    """Returns a rate, or a table of a schedule's first rates, times a power of two.

    That brings it near 0.1 with the same digits. A smaller rate would hide the decay in the
    rounding of the weights.
    """
    rates = np.array([rate_at(given, step) for step in range(steps)])
    if not rates.any():
        return _PEAK
    rates *= 2.0 ** round(math.log2(_PEAK / rates.max()))
    return rates.astype(np.float32) if callable(given) else float(rates[0])


def rule(record: Record) -> Rule:
    """Returns the oracle's words for a parameter's route."""
    view, decay = record.view, record.decay_scale != 0
    if view is None:
        return Rule(record.rule, decay=decay)
    return Rule(MUON, view.inputs, view.outputs, view.split, view.interleave, decay)


def weight(record: Record, options: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
    """Draws weights about as large as their update."""
    size = 1.0
    if view := record.view:
        scales = view.scales(options.get("scaling", DEFAULTS.scaling))
        size = min(x / max(m[1:]) ** 0.5 for x, m in zip(scales, view.matrices, strict=True))
    factor = np.array(record.lr_scale, np.float32)
    return (
        rng.standard_normal(record.shape, np.float32) * np.where(factor, factor, 1) * size * _PEAK
    )


def gradient(
    record: Record, options: Mapping[str, Any], rng: np.random.Generator, step: int
) -> np.ndarray:
    """Draws a Gaussian gradient. For AdamW its entries span ten decades, so that epsilons count."""
    x = np.array(rng.standard_normal(record.shape, np.float32))
    if record.view is None:
        decades = np.arange(x.size).reshape(x.shape) % 11
        return x * np.float32(0.1) ** decades.astype(np.float32)
    if fraction := options.get("dion_fraction"):
        # Some lines stand out, or the rounding could decide which ones Dion2 chooses.
        for where in rule(record).matrices(record.shape):
            lines = where if where.shape[0] <= where.shape[1] else where.T
            chosen = rng.permutation(len(lines))[: math.ceil(round(fraction * len(lines), 6))]
            x.flat[lines[chosen]] *= 4 ** (step + 1)
    return x


def rounded(x: Any, dtypes: Any) -> np.ndarray:
    """Returns float32 values that all of these types hold exactly."""
    for dtype in sorted(set(dtypes) & set(HALF_DTYPES), reverse=True):
        x = x.astype(jnp.dtype(dtype))
    return np.asarray(x, np.float32)
