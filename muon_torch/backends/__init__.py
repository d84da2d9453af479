"""The arithmetic of the step. `muon_core.backends` selects a back end, and `of` looks it up."""

import functools
from typing import Any

from muon_core.backends import EXACT, PLAIN, Backend
from muon_torch.backends.exact import Exact
from muon_torch.backends.plain import Plain

_BUILT_IN = {PLAIN.name: Plain(), EXACT.name: Exact()}


def of(backend: Backend) -> Plain:
    """Returns this twin's implementation of a back end."""
    return _BUILT_IN.get(backend.name) or with_kernels()


@functools.cache
def with_kernels() -> Any:
    """Returns the Triton back end, which is imported only on request."""
    try:
        from muon_torch.backends.triton.backend import Triton
    except ImportError as error:
        raise ValueError("ns_kernel='triton' needs Triton. Install it, or use None.") from error
    return Triton()
