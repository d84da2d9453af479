"""Newton-Schulz coefficients: each row (a, b, c) is the polynomial a x + b x^3 + c x^5."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from muon_core.errors import bad_value

Row = tuple[float, float, float]
Coefficients = str | Sequence[float] | Sequence[Sequence[float]]

_ORIGINAL: Row = (3.4445, -4.7750, 2.0315)
_STEPS_OF_ONE_ROW = 5

# Name: (default number of steps, rows).
PRESETS: dict[str, tuple[int, tuple[Row, ...]]] = {
    # Jordan et al. 2024.
    "original": (5, (_ORIGINAL,)),
    # arXiv 2505.16932, with its safety factor of 1.01.
    "polar_express": (
        5,
        (
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.5250),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.875, -1.25, 0.375),
        ),
    ),
    # You Jiacheng. Optax calls it "dion".
    "you": (
        5,
        (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
    ),
    # The DeepSeek-V4 report.
    "deepseek_v4": (10, (_ORIGINAL,) * 8 + ((2.0, -1.5, 0.5),) * 2),
}


def plain(coefficients: Any) -> str | Row | tuple[Row, ...]:
    """Validates `ns_coefficients` and returns it as a name or as tuples of floats."""
    value = coefficients.tolist() if hasattr(coefficients, "tolist") else coefficients
    if isinstance(value, str):
        if value in PRESETS:
            return value
    elif isinstance(value, Sequence) and value:
        if row := _row(value):
            return row
        rows = tuple(row for item in value if (row := _row(item)))
        if len(rows) == len(value):
            return rows
    raise bad_value(
        "ns_coefficients",
        coefficients,
        f"one of {', '.join(map(repr, PRESETS))}, a triple (a, b, c) of finite numbers, "
        "or a list of such triples",
    )


def rows_for(coefficients: Any, steps: int | None) -> tuple[Row, ...]:
    """Returns one row for each step: fewer steps take the first rows, more repeat the last."""
    if isinstance(coefficients, str):
        default, rows = PRESETS[coefficients]
    elif isinstance(coefficients[0], float):
        default, rows = _STEPS_OF_ONE_ROW, (coefficients,)
    else:
        default, rows = len(coefficients), coefficients
    return tuple(rows[min(step, len(rows) - 1)] for step in range(steps or default))


def _row(value: Any) -> Row | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (isinstance(value, Sequence) and len(value) == 3):
        return None
    if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in value):
        return None
    return float(value[0]), float(value[1]), float(value[2])
