"""NorMuon (arXiv 2510.05491): evens out the output neurons.

It keeps each matrix's norm, as the authors' code does. Their paper sets the RMS to 0.2 instead.
"""

from typing import Any

from muon_core.arithmetic.ops import Array
from muon_core.matrix import View
from muon_core.options import Options


def mean_square(old: Array, moved: Array, squares: Array, options: Options, xp: Any) -> Array:
    """Returns the mean squares to store. Under Dion3 a neuron that was not chosen keeps its own.

    Args:
        old: Each neuron's stored mean square.
        moved: Its moving average with this step's, which torch takes in a single `lerp`.
        squares: Each neuron's sum of squares in this step.
        options: The options.
        xp: The framework's array functions.
    """
    return xp.where(squares == 0, old, moved) if options.dion_fraction else moved


def gain(mean_square: Array, squares: Array, eps: Any, view: View, xp: Any) -> Array:
    """Returns each neuron's gain: one over its root mean square, scaled to keep the norm."""
    gain = 1 / (xp.sqrt(mean_square) + eps)
    before, after = (view.matrix_sums(x, xp) for x in (squares, squares * gain * gain))
    return gain * xp.sqrt(before / after.clip(min=xp.finfo(gain.dtype).tiny))
