"""The stock layers that keep several matrices in one weight.

Flax's attention and Linen's recurrent cells have a parameter for each projection and gate. The
layers that fuse those are split, so that all get one update.
"""

import re

from muon_core.matrix import Matrix
from muon_core.routing.module_tree import ModuleTree, leaf

_ATTENTION = "in_proj_weight"
_CELL = re.compile(r"weight_[ih]h(_l\d+(?:_reverse)?|)")  # Torch's and Equinox's.
_NNX_CELL = re.compile(r"(.*\.|)dense_[ih]\.kernel")
_GATES = 3, 4  # Those of a GRU and of an LSTM.


def is_stock(name: str) -> bool:
    """Says whether a weight has the name of one that `split` may divide."""
    return leaf(name) == _ATTENTION or bool(_CELL.fullmatch(leaf(name)) or _NNX_CELL.match(name))


def split(name: str, model: ModuleTree) -> Matrix | None:
    """Returns the split of one layer's weight into its projections or its gates, if it has any."""
    shape = model.shapes[name]
    if len(shape) != 2:
        return None
    if leaf(name) == _ATTENTION:
        return Matrix(split=3) if shape[0] == 3 * shape[1] else None
    if found := _CELL.fullmatch(leaf(name)):
        # An LSTM that projects its state shows its width only in that projection.
        recurrent = model.beside(name, f"weight_hr{found[1]}", f"weight_hh{found[1]}") or ()
        outputs, width = shape[0], recurrent[-1:]
    elif found := _NNX_CELL.fullmatch(name):
        pair = [model.shapes.get(f"{found[1]}dense_{x}.kernel", ()) for x in "ih"]
        outputs, width = shape[1], pair[1][:1] if pair[0][1:] == pair[1][1:] else ()
    else:
        return None
    return next((Matrix(split=n) for n in _GATES for size in width if n * size == outputs), None)
