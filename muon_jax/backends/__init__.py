"""The arithmetic of the step. `muon_core.backends` selects a back end, and `of` looks it up."""

from muon_core.backends import EXACT, PLAIN, TRITON, Backend
from muon_jax.backends.exact import Exact
from muon_jax.backends.plain import Plain

_implementations = {PLAIN: Plain(), EXACT: Exact()}


def of(backend: Backend) -> Plain:
    """Returns this twin's implementation of a back end. Triton is imported only on request."""
    if backend not in _implementations:
        try:
            from muon_jax.backends.triton import Triton
        except ImportError as error:
            raise ValueError(
                "ns_kernel='triton' needs jax-triton. Install muon-twins[jax-triton], which needs "
                "Python 3.12, or use 'auto'."
            ) from error
        _implementations[TRITON] = Triton()
    return _implementations[backend]
