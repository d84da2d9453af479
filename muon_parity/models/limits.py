"""How far a twin's update may be from the oracle's.

These relative errors are allowed, plus the rounding of the weights:

                                            float32         float16         bfloat16
    usual                                   2e-5            1e-2            8e-2
    a side under 64, or Dion2               2e-4            4e-2            3e-1
    more than five Newton-Schulz steps      up to 50 times  up to twice     up to twice
    cautious decay, or `reproducible`       at least 1e-3
    int8, or AdamW's moments in bfloat16    at least 2e-2   at least 2e-2

Whatever has 16 bits is also run in float32, since its own limit could hide a small difference.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from muon_core.interop.record import Record
from muon_core.options import HALF_DTYPES, OPTION_NAMES, Options
from muon_parity import checks

_LARGE = {"float64": checks.FLOAT64_LIMIT, "float32": checks.GAUSSIAN_LIMIT} | checks.HALF_LIMITS
# In a small matrix, one singular value near zero is a good part of the whole.
_SMALL = {"float64": checks.FLOAT64_LIMIT, "float32": 2e-4} | checks.HALF_REAL_LIMITS
_SMALL_SIDE = 64
# About the most that five steps of any preset multiply a singular value by.
_USUAL_GAIN = 1000


class Limits:
    """The limits of one twin, with parameters of one type on one platform."""

    def __init__(self, options: Mapping[str, Any], platform: str, dtype: str) -> None:
        fixed = {k: x for k, x in options.items() if k in OPTION_NAMES and not callable(x)}
        dtypes = {k: x for k, x in options.items() if k.endswith("_dtype")}
        self._options, self._dtype = Options(**fixed | dtypes), dtype
        iteration = self._options.iteration()
        self._products = iteration.dtype_on(platform, dtype)
        self._gain = math.prod(max(1, abs(a)) for a, _, _ in iteration.rows) / _USUAL_GAIN

    def has_half_precision(self, record: Record) -> bool:
        """Says whether anything in a parameter's step has 16 bits."""
        return any(dtype in HALF_DTYPES for dtype in (self._dtype, *self._steps_in(record)))

    def allowed(self, record: Record, update: np.ndarray, weight: np.ndarray) -> float:
        """Returns the largest norm that the error of one step's update may have."""
        size, number = float(np.linalg.norm(update)), jnp.finfo(self._dtype)
        rounding = float(number.eps) * (float(np.linalg.norm(weight)) + size)
        rounding += float(number.smallest_subnormal) * update.size**0.5
        return self._relative(record) * size + rounding

    def _steps_in(self, record: Record) -> list[str]:
        """Lists the types of the arithmetic and of the state."""
        options, working = self._options, "float64" if self._dtype == "float64" else "float32"
        if record.view is None:
            return [working, options.adam_dtype or working]
        return [working, self._products, options.momentum_dtype or working]

    def _relative(self, record: Record) -> float:
        options, dtypes = self._options, self._steps_in(record)
        # An entry within rounding of zero may fall on either side of the cautious mask.
        limits = [checks.ILL_CONDITIONED_LIMIT if options.cautious_weight_decay else 0.0]
        if record.view is None:
            return max(*limits, *(min(_LARGE[x], checks.ROUNDED_LIMIT) for x in dtypes))
        is_small = min(min(sides) for _, *sides in record.view.matrices) < _SMALL_SIDE
        table = _SMALL if is_small or options.dion_fraction else _LARGE
        for dtype in dtypes:
            if dtype != "int8":
                most = 2 if dtype in HALF_DTYPES else 50
                limits.append(table[dtype] * min(max(1, self._gain), most))
        if "int8" in (*dtypes, options.wire_dtype):
            limits.append(checks.ROUNDED_LIMIT)
        return max(*limits, checks.REPRODUCIBLE_LIMIT if options.reproducible else 0.0)
