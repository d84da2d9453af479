"""`lr_scale` and `weight_decay_scale`: a factor for a parameter, or for each layer of a stack."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from muon_core.errors import bad_value
from muon_core.matrix import View
from muon_core.routing.records import Param, Shape
from muon_core.scalings import is_traced

# A float, floats in nested tuples, or an array that JAX is tracing. In a route it is one number, or
# else has the rank of its parameter and broadcasts to it.
Factor = Any

_WANTED = "a finite number of at least 0, or an array of them with one for each scanned layer"


def parse(option: str, given: Any) -> tuple[tuple[str, Factor], ...]:
    """Validates a dict from globs to factors."""
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(glob, str) for glob in given)):
        raise bad_value(option, given, "a dict from globs to factors")
    return tuple((glob, plain(f"{option}[{glob!r}]", x)) for glob, x in given.items())


def plain(what: str, given: Any) -> Factor:
    """Returns a factor as hashable data, or as it is if it has no value yet."""
    if is_traced(given):
        if given.dtype.kind in "bc" or not given.size:
            raise bad_value(what, given, _WANTED)
        return given
    try:
        x = np.array(given.tolist() if hasattr(given, "tolist") else given)
    except (TypeError, ValueError):
        raise bad_value(what, given, _WANTED) from None
    if x.dtype.kind not in "iuf" or not x.size or not ((x >= 0) & (x < math.inf)).all():
        raise bad_value(what, given, _WANTED)
    return _nested(x.astype(float))


def placed(option: str, factor: Factor, param: Param, stacked: Shape, view: View | None) -> Factor:
    """Lays an array of factors along a parameter's layers.

    Args:
        option: The keyword that gave it.
        factor: What `plain` returned.
        param: The parameter.
        stacked: The axes that hold its scanned layers, as far as those are known.
        view: Its matrices, if Muon trains it.
    """
    if type(factor) is float or not (shape := np.shape(factor)):
        return factor
    gives = f"{option} gives {param.name!r} of shape {param.shape} an array of shape {shape}"
    if len(shape) < len(param.shape):
        axes = stacked or (view.batch if view else ())
        if shape != (layers := tuple(param.shape[axis] for axis in axes)):
            found = f"its layers have the shape {layers}" if axes else "it shows no scanned layers"
            raise ValueError(
                f"{gives}, but {found}. Give it a number, with a glob for each unscanned layer. "
                "Or show which axis is meant, by an array that has length 1 on all others."
            )
        shape = tuple(n if axis in axes else 1 for axis, n in enumerate(param.shape))
    if not _broadcasts(shape, param.shape):
        raise ValueError(f"{gives}, which does not fit. Give one factor for each scanned layer.")
    if view and any(shape[axis] > 1 for axis in view.inputs + view.outputs):
        raise ValueError(f"{gives}, which varies within a matrix. Give each matrix one factor.")
    if is_traced(factor):
        return factor.reshape(shape if math.prod(shape) > 1 else ())
    return _simplest(np.reshape(factor, shape))


def stored(what: str, given: Any, shape: Shape) -> Factor:
    """Reads from JSON the factor of a route whose parameter has this shape."""
    with contextlib.suppress(ValueError):
        if type(factor := plain(what, given)) is float or _broadcasts(np.shape(factor), shape):
            return factor
    raise ValueError(f"{what} is {given!r:.50}, which is no factor")


def times(number: float, factor: Factor) -> Factor:
    """Multiplies a factor that is not traced."""
    return _simplest(number * np.array(factor))


def words(factor: Factor) -> str:
    """Returns a short text for a number, or for the first and last of several."""
    first, *rest = np.ravel(factor)
    return f"{first:g} .. {rest[-1]:g}" if rest else f"{first:g}"


def _broadcasts(shape: Shape, whole: Shape) -> bool:
    return len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole, strict=True))


def _simplest(x: np.ndarray) -> Factor:
    return float(x.flat[0]) if (x == x.flat[0]).all() else _nested(x)


def _nested(x: np.ndarray) -> Factor:
    return tuple(map(_nested, x)) if x.ndim else float(x)
