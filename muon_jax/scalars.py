"""Options that `optax.inject_hyperparams` may have turned into arrays or tracers."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from muon_core.errors import bad_value
from muon_core.options import DECAY_RATES, HALF_DTYPES, NUMBERS, Options, check_number


def options(**keywords: Any) -> Options:
    """Validates the shared keywords, as far as their values are known."""
    for name, value in keywords.items():
        if not isinstance(value, jax.Array):
            check_untraced(name, value)
            continue
        _check_real(name, value)
        if name in DECAY_RATES and value.dtype.name in HALF_DTYPES:
            raise ValueError(
                f"{name} is a {value.dtype} array, which rounds 0.999 to 1. Give it as a float; "
                "under inject_hyperparams, pass hyperparam_dtype=jnp.float32."
            )
        if name.endswith("_dtype") or (name not in NUMBERS and isinstance(value, jax.core.Tracer)):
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


def rate(name: str, value: Any) -> Any:
    """Validates a learning rate, which may also be a schedule."""
    _check_real(name, value)
    return value if callable(value) else check_number(name, _concrete(value))


def rate_at(rate: Any, count: jax.Array) -> Any:
    """Returns the value of a learning rate or schedule after `count` steps."""
    if not callable(rate):
        return rate
    value = rate(count)
    if math.prod(getattr(value, "shape", ())) != 1 or not _is_real(value):
        raise ValueError(
            f"The schedule of a learning rate returned {value!r}. Make it return one real number."
        )
    return value


def check_untraced(name: str, value: Any) -> None:
    """Raises if an option that shapes the program holds a traced number."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        raise ValueError(
            f"{name} shapes the program, so it cannot hold numbers that jit or vmap is tracing. "
            "Give it Python numbers."
        )


def like(value: Any, array: jax.Array) -> Any:
    """Returns a scalar that leaves the type of `array` alone in arithmetic."""
    return value if type(value) is float else jnp.asarray(value, array.dtype).reshape(())


def is_zero(value: Any) -> bool:
    """Says whether a scalar is known to be zero."""
    return type(value) is float and value == 0


def _is_real(value: Any) -> bool:
    if hasattr(value, "dtype"):
        return not jnp.issubdtype(value.dtype, jnp.complexfloating)
    return isinstance(value, numbers.Real)


def _check_real(name: str, value: Any) -> None:
    if isinstance(value, jax.Array) and not _is_real(value):
        raise bad_value(name, value, "a real number")


def _concrete(value: Any) -> Any:
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return value.tolist() if known else value
