"""The keywords of both twins: their defaults, their ranges, and what follows from them."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from muon_core import coefficients
from muon_core.errors import FLOAT_DTYPES, bad_value, check_choice

HALF_DTYPES = ("float16", "bfloat16")

# Name: the scale of a matrix's update, from (fan_out, fan_in).
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda fan_out, fan_in: 0.2 * math.sqrt(max(fan_out, fan_in)),
    "original": lambda fan_out, fan_in: math.sqrt(max(1, fan_out / fan_in)),
    "spectral": lambda fan_out, fan_in: math.sqrt(fan_out / fan_in),
    "none": lambda fan_out, fan_in: 1.0,
}

DECAY_RATES = ("momentum", "adam_b1", "adam_b2", "normuon_b2")
_EPSILONS = ("eps", "adam_eps", "normuon_eps")
NUMBERS = (*DECAY_RATES, *_EPSILONS, "weight_decay", "adam_weight_decay")

_DEFAULT_NS_DTYPE = {"cpu": "float32", "torch cpu": "float32", "gpu": "float16", "tpu": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The options that shape the Newton-Schulz program.

    Attributes:
        rows: One (a, b, c) for each step.
        dtype: The type of the products, or None to let the platform decide.
        method: "auto", "standard" or "gram".
        preconditioning: "frobenius", "aol" or "schatten".
        reproducible: Whether the products are the exact ones of `muon_core.exact`.
        kernel: "triton", or None for the framework's own products.
        optax_eps: Whether eps acts as in Optax, which the drop-in must follow: it is added to the
            norm, and it bounds the preconditioner of the matrix before normalization.
    """

    rows: tuple[coefficients.Row, ...]
    dtype: str | None
    method: str
    preconditioning: str
    reproducible: bool
    kernel: str | None = None
    optax_eps: bool = False

    def dtype_on(self, platform: str, param_dtype: str) -> str:
        """Returns the type of the products for such a parameter on "cpu", "gpu" or "tpu"."""
        if self.dtype:
            return self.dtype
        if self.reproducible or param_dtype == "float64":
            return working_dtype(param_dtype)
        return _DEFAULT_NS_DTYPE[platform]


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that both twins take; docs/options.md describes them.

    Construction validates them and reduces them to plain data. A number may also be a framework's
    scalar, and one that is being traced has no value to check.
    """

    momentum: Any = 0.95
    nesterov: bool = True
    weight_decay: Any = 0.0
    scaling: str = "match_rms_adamw"
    ns_coefficients: Any = "original"
    ns_steps: int | None = None
    eps: Any = 1e-15
    ns_dtype: Any = None
    ns_method: str = "auto"
    momentum_dtype: Any = None
    adam_b1: Any = 0.9
    adam_b2: Any = 0.95
    adam_eps: Any = 1e-8
    adam_weight_decay: Any = 0.0
    preconditioning: str = "frobenius"
    normuon: bool = False
    normuon_b2: Any = 0.95
    normuon_eps: Any = 1e-8
    cautious_weight_decay: bool = False
    master_weights: bool = False
    skip_nonfinite: bool = False
    reproducible: bool = False
    share_replicas: bool = True

    def __post_init__(self) -> None:
        cleaned: dict[str, Any] = {n: check_number(n, getattr(self, n)) for n in NUMBERS}
        cleaned["ns_coefficients"] = coefficients.plain(self.ns_coefficients)
        for name in ("ns_dtype", "momentum_dtype"):
            value = getattr(self, name)
            cleaned[name] = None if value is None else dtype_name(value)
            check_choice(name, cleaned[name], (None, *FLOAT_DTYPES))
        if self.ns_steps is not None:
            cleaned["ns_steps"] = check_count("ns_steps", self.ns_steps)
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

        for field in dataclasses.fields(self):
            if field.type is bool:
                check_flag(field.name, getattr(self, field.name))
        check_choice("scaling", self.scaling, SCALINGS)
        check_choice("ns_method", self.ns_method, ("auto", "standard", "gram"))
        check_choice("preconditioning", self.preconditioning, ("frobenius", "aol", "schatten"))
        for name in ("ns_dtype", "momentum_dtype"):
            self.check_reproducible(name, getattr(self, name), None, "float32")
        self.check_reproducible("preconditioning", self.preconditioning, "frobenius")
        self.check_reproducible("normuon", self.normuon, False)
        self.check_reproducible("master_weights", self.master_weights, False)

    def check_reproducible(self, name: str, value: Any, *covered: Any) -> None:
        """Raises if `reproducible` is on and `value` is none of those that it covers."""
        if self.reproducible and value not in covered:
            raise ValueError(
                f"reproducible=True does not cover {name}={value!r}. Use {covered[0]!r}, "
                "or reproducible=False."
            )

    def iteration(self, kernel: str | None = None) -> Iteration:
        """Returns the part of the options that Newton-Schulz depends on."""
        check_choice("ns_kernel", kernel, (None, "triton"))
        self.check_reproducible("ns_kernel", kernel, None)
        rows = coefficients.rows_for(self.ns_coefficients, self.ns_steps)
        return Iteration(
            rows, self.ns_dtype, self.ns_method, self.preconditioning, self.reproducible, kernel
        )


def dtype_name(dtype: Any) -> str:
    """Returns the name of a NumPy, JAX or torch dtype, such as "bfloat16"."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")


def working_dtype(dtype: str) -> str:
    """Returns the type in which element-wise steps treat an array of this type."""
    return "float64" if dtype == "float64" else "float32"


def check_flag(name: str, value: Any) -> None:
    """Raises unless `value` is True or False."""
    if not isinstance(value, bool):
        raise bad_value(name, value, "True or False")


def check_count(name: str, value: Any) -> int:
    """Returns `value` as an int, or raises unless it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise bad_value(name, value, "a whole number of at least 1")
    return int(value)


def check_number(name: str, value: Any) -> Any:
    """Checks the range of a rate, decay or epsilon, and returns it as a float.

    A framework's scalar comes back as it is: reading it is for the twin to decide.
    """
    if hasattr(value, "shape") and not isinstance(value, np.ndarray | np.generic):
        if math.prod(value.shape) != 1:
            raise bad_value(name, value, "a single number")
        return value
    number = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    x = float(number) if isinstance(number, numbers.Real) and type(number) is not bool else math.nan
    if name in DECAY_RATES:
        valid, wanted = 0 <= x < 1, "a number from 0 up to, but not including, 1"
    elif name in _EPSILONS:
        valid, wanted = 0 < x < math.inf, "a finite number above 0"
    else:
        valid, wanted = 0 <= x < math.inf, "a finite number of at least 0"
    if not valid:
        raise bad_value(name, value, wanted)
    return x


DEFAULTS = Options()
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
