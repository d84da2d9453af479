"""The keywords of both twins: their defaults, their ranges, and what follows from them."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from muon_core import backends, coefficients, scalings
from muon_core.errors import FLOAT_DTYPES, bad_value, check_choice
from muon_core.errors import HALF_DTYPES as HALF_DTYPES
from muon_core.tuning import Tiles
from muon_core.variants import Variant, enabled

# A number, or a function that gives it from the number of steps taken.
Scheduled = float | Callable[[Any], Any]

# The ranges of numbers: a test, and the words for it.
_Range = tuple[Callable[[float], bool], str]
_DECAY_RATE: _Range = lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1"
_POSITIVE: _Range = lambda x: 0 < x < math.inf, "a finite number above 0"
_NOT_NEGATIVE: _Range = lambda x: 0 <= x < math.inf, "a finite number of at least 0"

# Momentum and AdamW's moments need the range of the gradients, which float16 lacks.
_DTYPES = {
    "ns_dtype": FLOAT_DTYPES,
    "momentum_dtype": ("bfloat16", "float32", "float64", "int8"),
    "adam_dtype": ("bfloat16", "float32"),
    "wire_dtype": ("int8",),
}

_WIDER_MOMENTUM = (
    "'bfloat16', which has the same size, or None: float16 would lose gradients below about 1e-3, "
    "and overflow above 6e4"
)

# The matrix units of AMD's MI200 flush float16 subnormals, which normalized matrices are full of.
_DEFAULT_NS_DTYPE = {
    "cpu": "float32",
    "torch cpu": "float32",
    "gpu": "float16",
    "mi200": "bfloat16",
    "tpu": "bfloat16",
}


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The options that shape the Newton-Schulz program.

    Attributes:
        rows: One (a, b, c) for each step.
        dtype: The type of the products, or None to let the platform decide.
        method: "auto", "standard" or "gram".
        preconditioning: "frobenius", "aol" or "schatten".
        backend: What supplies the arithmetic.
        optax_eps: Whether eps acts as in Optax, which the drop-in must follow: it is added to the
            norm, and it bounds the preconditioner of the matrix before normalization.
        tried: The form of the symmetric kernel that the first-use check is trying.
    """

    rows: tuple[coefficients.Row, ...]
    dtype: str | None
    method: str
    preconditioning: str
    backend: backends.Backend
    optax_eps: bool = False
    tried: Tiles | None = None

    def dtype_on(self, platform: str, param_dtype: str) -> str:
        """Returns the type of the products for such a parameter on a platform."""
        if dtype := self.dtype or self.backend.dtype:
            return dtype
        return "float64" if param_dtype == "float64" else _DEFAULT_NS_DTYPE[platform]

    def shares_on(self, platform: str, param_dtype: str) -> bool:
        """Says whether such parameters share their n x n products with those of one short side."""
        is_half = self.dtype_on(platform, param_dtype) in HALF_DTYPES
        return self.backend.shares and is_half and self.preconditioning == "frobenius"


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that both twins take; docs/options.md describes them.

    Construction validates them and reduces them to plain data. A number may also be a framework's
    scalar, and one that is being traced has no value to check. New keywords go at the end.
    """

    momentum: Any = field(default=0.95, metadata={"range": _DECAY_RATE})
    nesterov: bool = True
    weight_decay: Any = field(default=0.0, metadata={"range": _NOT_NEGATIVE})
    scaling: Any = "match_rms_adamw"
    ns_coefficients: Any = "original"
    ns_steps: int | None = None
    eps: Any = field(default=1e-15, metadata={"range": _POSITIVE})
    ns_dtype: Any = None
    ns_method: str = "auto"
    momentum_dtype: Any = None
    adam_b1: Any = field(default=0.9, metadata={"range": _DECAY_RATE})
    adam_b2: Any = field(default=0.95, metadata={"range": _DECAY_RATE})
    adam_eps: Any = field(default=1e-8, metadata={"range": _POSITIVE})
    adam_weight_decay: Any = field(default=0.0, metadata={"range": _NOT_NEGATIVE})
    preconditioning: str = "frobenius"
    normuon: bool = False
    normuon_b2: Any = field(default=0.95, metadata={"range": _DECAY_RATE})
    normuon_eps: Any = field(default=1e-8, metadata={"range": _POSITIVE})
    cautious_weight_decay: bool = False
    master_weights: bool = False
    skip_nonfinite: bool = False
    reproducible: bool = False
    share_replicas: bool = True
    dion_fraction: float | None = None
    hyperball: bool = False
    adam_dtype: Any = None
    wire_dtype: Any = None
    stochastic_rounding: bool | None = None
    offload_state: bool = False
    diagnostics: bool = False
    # Not 0.0, which `optax.inject_hyperparams` would add to its state and to the program.
    adam_eps_root: Any = field(default=None, metadata={"range": _NOT_NEGATIVE})

    def __post_init__(self) -> None:
        cleaned: dict[str, Any] = {
            name: check_number(name, getattr(self, name))
            for name in NUMBERS
            if name != "adam_eps_root" or self.adam_eps_root is not None
        }
        if type(root := cleaned.get("adam_eps_root")) is float:
            cleaned["adam_eps_root"] = root or None
        cleaned["ns_coefficients"] = coefficients.plain(self.ns_coefficients)
        cleaned["scaling"] = scalings.plain(self.scaling)
        for name, choices in _DTYPES.items():
            value = getattr(self, name)
            cleaned[name] = None if value is None else dtype_name(value)
            if (name, cleaned[name]) == ("momentum_dtype", "float16"):
                raise bad_value(name, "float16", _WIDER_MOMENTUM)
            check_choice(name, cleaned[name], (None, *choices))
        if self.dion_fraction is not None:
            cleaned["dion_fraction"] = _check_fraction(self.dion_fraction)
        if self.ns_steps is not None:
            cleaned["ns_steps"] = check_count("ns_steps", self.ns_steps)
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

        for option in dataclasses.fields(self):
            if option.type is bool:
                check_flag(option.name, getattr(self, option.name))
        check_choice("ns_method", self.ns_method, ("auto", "standard", "gram"))
        check_choice("preconditioning", self.preconditioning, ("frobenius", "aol", "schatten"))
        if not isinstance(self.stochastic_rounding, bool | None):
            raise bad_value("stochastic_rounding", self.stochastic_rounding, "None, True or False")
        if self.stochastic_rounding and self.master_weights:
            raise ValueError(
                "stochastic_rounding=True is for half-precision weights that have no master "
                "copies. Use either it or master_weights=True."
            )
        self.variants()

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, tuple(getattr(self, name) for name in OPTION_NAMES)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Opens a pickle of fields, not of arguments. Its False stands for the default rounding."""
        fields = fields | {"stochastic_rounding": fields.get("stochastic_rounding") or None}
        if fields["momentum_dtype"] == "float16":
            fields["momentum_dtype"] = None  # Which holds every float16 exactly.
        vars(self).update(vars(DEFAULTS) | fields)

    def backend(self, ns_kernel: str | None = None, triton_works: bool = False) -> backends.Backend:
        """Returns the back end. `ns_kernel` belongs to a whole optimizer, not to a group."""
        return backends.select(self._keywords(ns_kernel=ns_kernel, triton_works=triton_works))

    def variants(self, ns_kernel: str | None = None, qk_clip: Any = None) -> tuple[Variant, ...]:
        """Returns the variants that are on. `qk_clip` belongs to a whole model, not to a group.

        Each acts only on parameters of its `param_dtypes`.
        """
        return enabled(self._keywords(qk_clip=qk_clip), self.backend(ns_kernel))

    def iteration(self, ns_kernel: str | None = None, triton_works: bool = False) -> Iteration:
        """Returns the part of the options that Newton-Schulz depends on."""
        rows = coefficients.rows_for(self.ns_coefficients, self.ns_steps)
        backend = self.backend(ns_kernel, triton_works)
        return Iteration(rows, self.ns_dtype, self.ns_method, self.preconditioning, backend)

    def stored(self) -> dict[str, Any]:
        """Returns the options that a checkpoint holds.

        A keyword after `share_replicas` is left out while it has its default, because
        `torch.distributed.checkpoint` refuses a checkpoint that lacks one of our keys.
        """
        return {
            name: value
            for name, value in vars(self).items()
            if name in _ALWAYS_STORED or value != getattr(DEFAULTS, name)
        }

    def _keywords(self, **more: Any) -> dict[str, Any]:
        """Returns the options by name. Torch 2.11 could not compile `vars`, in `orthogonalize`."""
        return {name: getattr(self, name) for name in OPTION_NAMES} | more


def dtype_name(dtype: Any) -> str:
    """Returns the name of a NumPy, JAX or torch dtype, such as "bfloat16"."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")


def dtype_bytes(name: str) -> int:
    """Returns the size of one entry of a type."""
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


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


def _check_fraction(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise bad_value("dion_fraction", value, "a number above 0 and up to 1, or None")
    return float(value)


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
    is_valid, wanted = _RANGES.get(name, _NOT_NEGATIVE)
    if not is_valid(x):
        raise bad_value(name, value, wanted)
    return x


OPTION_NAMES = tuple(option.name for option in dataclasses.fields(Options))
_ALWAYS_STORED = OPTION_NAMES[: OPTION_NAMES.index("share_replicas") + 1]
_RANGES = {f.name: f.metadata["range"] for f in dataclasses.fields(Options) if f.metadata}
NUMBERS = tuple(_RANGES)
DECAY_RATES = tuple(name for name, valid in _RANGES.items() if valid is _DECAY_RATE)
DEFAULTS = Options()
