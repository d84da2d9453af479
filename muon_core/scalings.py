"""The `scaling` keyword: how large the update of a matrix is, given its shape."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from muon_core.errors import bad_value

Scaling = str | float | Callable[[int, int], float]

# Name: the scale of a matrix's update, from (fan_out, fan_in).
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda fan_out, fan_in: 0.2 * math.sqrt(max(fan_out, fan_in)),
    "original": lambda fan_out, fan_in: math.sqrt(max(1, fan_out / fan_in)),
    "spectral": lambda fan_out, fan_in: math.sqrt(fan_out / fan_in),
    "none": lambda fan_out, fan_in: 1.0,
}


def plain(scaling: Any) -> Scaling:
    """Validates the keyword. A number that is being traced has no value to check."""
    if callable(scaling) or (isinstance(scaling, str) and scaling in SCALINGS):
        return scaling
    if is_traced(scaling) and scaling.size == 1:
        return scaling
    if _is_positive(scaling):
        return float(scaling)
    wanted = "a number above 0, a function of fan_in and fan_out, or one of "
    raise bad_value("scaling", scaling, wanted + ", ".join(map(repr, SCALINGS)))


def scale(scaling: Scaling, fan_out: int, fan_in: int) -> float:
    """Returns the factor of an orthogonalized matrix."""
    if isinstance(scaling, str):
        return SCALINGS[scaling](fan_out, fan_in)
    if not callable(scaling):  # The RMS of an orthogonal matrix is 1 / sqrt(its longer side).
        return scaling * math.sqrt(max(fan_out, fan_in))
    # Going by the names keeps a function of (fan_out, fan_in) from getting them the wrong way.
    takes_names = {"fan_in", "fan_out"} <= _parameters(scaling)
    function: Any = scaling
    value = function(fan_in=fan_in, fan_out=fan_out) if takes_names else function(fan_in, fan_out)
    if not _is_positive(value):
        wanted = "a function that returns a Python number above 0"
        raise bad_value(f"scaling(fan_in={fan_in}, fan_out={fan_out})", value, wanted)
    return float(value)


def is_traced(x: Any) -> bool:
    """Says whether it is one of JAX's tracers."""
    return any(kind.__name__ == "Tracer" for kind in type(x).__mro__)


def _parameters(function: Any) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # A builtin, such as max.
        return set()


def _is_positive(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and 0 < float(x) < math.inf
