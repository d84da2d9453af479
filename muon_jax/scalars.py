"""Options that may be schedules, or arrays and tracers, as under `optax.inject_hyperparams`."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from muon_core.errors import bad_schedule, bad_value
from muon_core.options import DECAY_RATES, HALF_DTYPES, NUMBERS, Options, check_number
from muon_core.routing.factors import Factor
from muon_core.scalings import is_traced

# Keywords, each with its function of the number of steps taken.
Schedules = tuple[tuple[str, Callable[[Any], Any]], ...]

_TRACEABLE = (*NUMBERS, "scaling")


def options(**keywords: Any) -> Options:
    """Validates the shared keywords, as far as their values are known.

    A schedule leaves its option at the default, until `options_at` has a step for it.
    """
    for name, _ in schedules(keywords):
        del keywords[name]
    for name, value in keywords.items():
        if not isinstance(value, jax.Array):
            _check_untraced(name, value)
            continue
        _check_real(name, value)
        if name in DECAY_RATES and value.dtype.name in HALF_DTYPES:
            raise ValueError(
                f"{name} is a {value.dtype} array, which rounds 0.999 to 1. Give it as a float; "
                "under inject_hyperparams, pass hyperparam_dtype=jnp.float32."
            )
        if name.endswith("_dtype") or (name not in _TRACEABLE and is_traced(value)):
            raise ValueError(
                f"{name} shapes the program, so it cannot be traced or scheduled. Under "
                f"inject_hyperparams, pass static_args={name!r}."
            )
        keywords[name] = _concrete(value)
    made = Options(**keywords)
    for name in ("ns_dtype", "momentum_dtype"):
        if getattr(made, name) == "float64" and not jax.config.read("jax_enable_x64"):
            raise ValueError(f"{name}='float64' needs x64. Turn jax_enable_x64 on, or use float32.")
    return made


def schedules(keywords: Mapping[str, Any]) -> Schedules:
    """Returns those of the numbers that follow a schedule."""
    return tuple((name, keywords[name]) for name in NUMBERS if callable(keywords.get(name)))


def options_at(fixed: Options, scheduled: Schedules, count: Any) -> Options:
    """Returns the options of the step that follows `count` steps."""
    if not scheduled:
        return fixed
    return options(**vars(fixed) | {name: value_at(name, x, count) for name, x in scheduled})


def rate(name: str, value: Any) -> Any:
    """Validates a learning rate, which may also be a schedule."""
    _check_real(name, value)
    return value if callable(value) else check_number(name, _concrete(value))


def value_at(name: str, given: Any, count: Any) -> Any:
    """Returns the value of a number or schedule after `count` steps."""
    if not callable(given):
        return given
    value = given(count)
    if math.prod(getattr(value, "shape", ())) != 1 or not _is_real(value):
        raise bad_schedule(name, value)
    return value.reshape(()) if np.ndim(value) else value


def factors(given: Any) -> Any:
    """Returns a dict of factors with one array in place of each list that holds traced numbers."""
    if not isinstance(given, Mapping):
        return given
    return {
        glob: jnp.asarray(x) if any(map(is_traced, jax.tree.leaves(x))) else x
        for glob, x in given.items()
    }


def scaled(value: Any, factor: Factor, chosen: Options, layout: Any) -> Any:
    """Multiplies a rate or a decay by the factor of a parameter that has this `Layout`."""
    if value is None or is_zero(value) or (type(factor) is float and factor == 1):
        return value
    if isinstance(factor, tuple):
        factor = np.array(factor)
    elif np.ndim(factor):  # The caller may have sharded it in another way than the parameter.
        factor = layout.replicated(factor.ndim).constrain(factor)
    if not (isinstance(value, jax.Array) or is_traced(factor)):
        return (value if type(value) is float else np.asarray(value).item()) * factor
    value = value.reshape(()) if np.ndim(value) else value
    if not chosen.reproducible:
        return value * factor
    with jax.enable_x64(True):  # Torch rounds the product once. XLA might drop a mere cast.
        product = jnp.asarray(value, "float64") * jnp.asarray(factor, "float64")
        return jax.lax.reduce_precision(product, 8, 23).astype("float32")


def like(value: Any, array: jax.Array) -> Any:
    """Returns a number, or one for each layer, that leaves the type of `array` alone."""
    if type(value) is float:
        return value
    value = jnp.asarray(value, array.dtype)
    return value.reshape(()) if value.size == 1 else value


def is_zero(value: Any) -> bool:
    """Says whether a scalar is known to be zero."""
    return type(value) is float and value == 0


def _check_untraced(name: str, value: Any) -> None:
    if any(map(is_traced, jax.tree.leaves(value))):
        raise ValueError(
            f"{name} shapes the program, so it cannot hold numbers that jit or vmap is tracing. "
            "Give it Python numbers."
        )


def _is_real(value: Any) -> bool:
    if hasattr(value, "dtype"):
        return not jnp.issubdtype(value.dtype, jnp.complexfloating)
    return isinstance(value, numbers.Real)


def _check_real(name: str, value: Any) -> None:
    if isinstance(value, jax.Array) and not _is_real(value):
        raise bad_value(name, value, "a real number")


def _concrete(value: Any) -> Any:
    return value.tolist() if isinstance(value, jax.Array) and not is_traced(value) else value
