"""Options that `optax.inject_hyperparams` may have turned into arrays or tracers."""

from typing import Any

import jax
import jax.numpy as jnp

from muon_core.options import DECAY_RATES, HALF_DTYPES, NUMBERS, Options, check_number


def options(**keywords: Any) -> Options:
    """Validates the shared keywords, as far as their values are known."""
    for name, value in keywords.items():
        if not isinstance(value, jax.Array):
            continue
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
    return value if callable(value) else check_number(name, _concrete(value))


def like(value: Any, array: jax.Array) -> Any:
    """Returns a scalar that leaves the type of `array` alone in arithmetic."""
    return value if type(value) is float else jnp.asarray(value, array.dtype).reshape(())


def is_zero(value: Any) -> bool:
    """Says whether a scalar is known to be zero."""
    return type(value) is float and value == 0


def _concrete(value: Any) -> Any:
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return value.tolist() if known else value
