"""The operations that a back end supplies to the iteration."""

from typing import Any, NamedTuple, Protocol

Array = Any


class Products(Protocol):
    """The arithmetic of the iteration. Every array is a batch of matrices.

    `gram`, `add_identity` and `symmetric(a, a, ...)` may each overwrite their own last result.
    """

    def normalize(self, x: Array, eps: Any, add_eps: bool) -> tuple[Array, Array]:
        """Returns x / max(norm, eps), or x / (norm + eps) if `add_eps`, and the divisor.

        x may be overwritten.
        """

    def cast(self, x: Array, dtype: str) -> Array:
        """Returns x in the type of that name."""

    def gram(self, x: Array) -> Array:
        """Returns x x^T."""

    def symmetric(
        self, a: Array, b: Array, alpha: float, beta: float, exactly: bool = False
    ) -> Array:
        """Returns alpha a b + beta a, for symmetric a and b that commute.

        With `exactly`, the result is symmetric to the last bit, in the diagonal blocks too.
        Unless a is b, a may be overwritten.
        """

    def product(self, q: Array, x: Array, beta: float = 0.0) -> Array:
        """Returns q x + beta x."""

    def add_identity(self, z: Array, a: float) -> Array:
        """Returns z + a I."""

    def add_outer(self, x: Array, column: Array, row: Array) -> Array:
        """Returns x + column * row. x may be overwritten."""

    def ramp(self, like: Array) -> Array:
        """Returns the row 1, 2, ..., n, once for each (n, m) matrix of `like`."""

    def best_column(self, x: Array, scores: Array) -> Array:
        """Returns, as a row, the first column of x that has the highest score."""


class Shifted(NamedTuple):
    """z + shift I. The symmetric kernel adds that up in its next product, which saves a pass."""

    z: Array
    shift: float


class Factors(NamedTuple):
    """Those of the symmetric kernel's alpha a b^T + beta a + gamma b + delta I."""

    alpha: float = 1.0
    beta: float = 0.0
    gamma: float = 0.0
    delta: float = 0.0


def unshifted(a: Array | Shifted, alpha: float, beta: float) -> tuple[Array, Factors]:
    """Returns the operand and the factors with which the kernel computes alpha a b + beta a."""
    if type(a) is Shifted:
        return a.z, Factors(alpha, beta, alpha * a.shift, beta * a.shift)
    return a, Factors(alpha, beta)
