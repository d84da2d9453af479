"""Labels that many models share."""

from muon_torch import Matrix
from tests.census.specimen import Either

INPUT = Either("muon")


def transposed(dimensions):
    """A transposed convolution of torch, stored as (inputs, outputs, *kernel)."""
    return Matrix(inputs=(0, *range(2, 2 + dimensions)), outputs=1)


def channels_first(dimensions):
    """A layer of Equinox, stored as (outputs, inputs, *kernel)."""
    return Matrix(inputs=tuple(range(1, 2 + dimensions)), outputs=0)
