"""The back ends: what each covers, how it is tuned, and the one function that selects.

Each twin implements them in its own `backends/`. Other code reads these fields, and never asks
which back end is in use.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from muon_core import tuning
from muon_core.errors import FLOAT_DTYPES, check_choice


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """One kind of arithmetic for the step.

    Attributes:
        name: The key of its implementation in each twin.
        chosen_by: The keyword that selects it, for messages.
        left_by: The keyword that selects the plain one instead.
        option_values: For the options that it limits, the values that it covers.
        param_dtypes: The types of parameter that it covers.
        dtype: The default type of its products; None lets the platform decide.
        tile: The side of the tiles of its symmetric products; None lets the platform decide.
        workspace: The bytes that one batch may fill. None leaves that to `bucket_bytes`.
        shares: Whether matrices with one short side share their n x n products in half precision.
        built_in: The variants that its first stage does by itself, without their hooks.
        gpu_only: Whether a JAX program gets the plain one when it is compiled for a CPU or a TPU.
        falls_back: Whether a variant that it does not cover gets the plain stages, and no error.
        fixed_order: Whether the bits must not depend on the platform or on how a matrix is stored.
            Matrices are then never cut into blocks, turned or divided among cores.
    """

    name: str
    chosen_by: str = ""
    left_by: str = ""
    option_values: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    param_dtypes: tuple[str, ...] = FLOAT_DTYPES
    dtype: str | None = None
    tile: int | None = None
    workspace: int | None = None
    shares: bool = False
    built_in: tuple[str, ...] = ()
    gpu_only: bool = False
    falls_back: bool = False
    fixed_order: bool = False

    def __repr__(self) -> str:
        return self.name

    def on(self, platform: str) -> "Backend":
        """Returns what takes its place when JAX compiles for this platform."""
        return PLAIN if self.gpu_only and platform in ("cpu", "tpu") else self

    def check_dtype(self, what: str, dtype: str) -> None:
        """Raises unless it covers the array that `what` names."""
        if dtype not in self.param_dtypes:
            raise self.refusal(f"the dtype of {what}", dtype, self.param_dtypes[0])

    def refusal(self, name: str, value: Any, instead: Any) -> ValueError:
        """Returns the error for a value that it does not cover."""
        return ValueError(
            f"{self.chosen_by} does not cover {name}={value!r}. Use {instead!r}, or {self.left_by}."
        )


PLAIN = Backend("plain")
TRITON = Backend(
    "triton",
    tile=tuning.PLANNED_TILE,
    workspace=tuning.WORKSPACE,
    shares=True,
    built_in=("int8_momentum",),
    gpu_only=True,
    falls_back=True,
)
EXACT = Backend(
    "exact",
    "reproducible=True",
    "reproducible=False",
    option_values={
        "ns_kernel": (None, "auto", "plain"),
        "ns_dtype": (None, "float32"),
        "momentum_dtype": (None, "float32"),
        "preconditioning": ("frobenius",),
        "master_weights": (False,),
    },
    param_dtypes=("float32",),
    dtype="float32",
    fixed_order=True,
)
BACKENDS = {backend.name: backend for backend in (PLAIN, TRITON, EXACT)}


def select(keywords: Mapping[str, Any]) -> Backend:
    """Returns the back end that the keywords ask for, or raises if it does not cover them.

    `triton_works` among them is the outcome of the first-use check, which "auto" goes by.
    """
    kernel = keywords["ns_kernel"]
    check_choice("ns_kernel", kernel, (None, "auto", "plain", "triton"))
    takes_triton = kernel == "triton" or (wants_check(kernel) and keywords["triton_works"])
    backend = EXACT if keywords["reproducible"] else TRITON if takes_triton else PLAIN
    for name, covered in backend.option_values.items():
        if keywords[name] not in covered:
            raise backend.refusal(name, keywords[name], covered[0])
    return backend


def wants_check(ns_kernel: str | None) -> bool:
    """Says whether the choice depends on the first-use check."""
    return ns_kernel in (None, "auto")


CHECK_STEPS = 3  # Two on the Gram matrix and a standard one launch every kind of product.
# Several times what rounding does to a Gaussian matrix, and far less than a misplaced tile would.
CHECK_LIMITS = {"float16": 2e-2, "bfloat16": 1e-1}


def stand_in_shape(rows: int, columns: int) -> tuple[int, int]:
    """Returns the shape on which the first-use check tries the kernels for such a matrix.

    Schedules and element-wise tiles change only at powers of two, so each side stays between the
    same two, up to a little over 512 for the shorter and 1024 for the longer. It also keeps whether
    8 and 16 divide it. The sides move apart, so that an oblong matrix stays oblong.
    """
    short, long = sorted((rows, columns))
    floor, ceiling = 2 ** (short.bit_length() - 1), 2 ** (long - 1).bit_length()
    if short > 16 and (short > 512 or short != floor):
        short = min(floor, 512) + (_excess(short) or 16)
    if rows == columns:
        return short, short
    if long > 16:
        long = ceiling - _excess(long) if long <= 1024 else 1024 + (_excess(long) or 16)
    return (short, long) if rows < columns else (long, short)


def _excess(side: int) -> int:
    return 3 if side % 8 else side % 16


def check_failed(why: str) -> str:
    """Returns the warning for a first-use check that Triton did not pass."""
    return (
        f"ns_kernel='auto' takes the plain back end on every device, because {why}. The update is "
        "the same, but slower. Pass ns_kernel='plain' to skip the check."
    )
