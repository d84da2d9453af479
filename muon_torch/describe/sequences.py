"""Which layers cannot end a model, because of what follows them."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from muon_torch import private
from muon_torch.describe.layers import class_of

# A head may end in a softmax, a sigmoid or a tanh, but not in one of these.
_RECTIFIER = re.compile(r"(?i).*(elu|silu|swish|mish|glu)(6|activation)?")


def feeding(model: nn.Module) -> Iterator[tuple[Tensor, dict[str, bool]]]:
    """Marks the parameters of each step before a matrix, a rectifier or a removed last module."""
    for module in model.modules():
        steps, last = private.child_slots(module), 0
        if steps[-1:] == [None]:  # As on a pipeline stage.
            last = len(steps)
        elif issubclass(class_of(module), nn.Sequential):
            last = max((i for i, x in enumerate(steps) if x is not None and _goes_on(x)), default=0)
        params = (x for step in steps[:last] if step is not None for x in step.parameters())
        yield from ((x, {"feeds": True}) for x in params)


def _goes_on(step: nn.Module) -> bool:
    has_matrix = any(x.ndim > 1 for x in step.parameters())
    return has_matrix or bool(_RECTIFIER.fullmatch(class_of(step).__name__))
