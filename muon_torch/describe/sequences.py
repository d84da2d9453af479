"""Which layers cannot end a model, because of what follows them."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from muon_torch import private
from muon_torch.describe.layers import class_of

# A head may end in a softmax, a sigmoid or a tanh, but not in one of these.
_RECTIFIER = re.compile(r"(?i).*(elu|silu|swish|mish|glu)(6|activation)?")


def feeding(model: nn.Module) -> Iterator[Tensor]:
    """Yields the parameters of each step before a matrix, a rectifier or a removed last module."""
    for module in model.modules():
        steps = private.child_slots(module)
        if steps and steps[-1] is None:  # As on a pipeline stage.
            yield from module.parameters()
        elif issubclass(class_of(module), nn.Sequential):
            held = [step for step in steps if step is not None]
            last = max((i for i, step in enumerate(held) if _goes_on(step)), default=0)
            yield from (x for step in held[:last] for x in step.parameters())


def _goes_on(step: nn.Module) -> bool:
    has_matrix = any(x.ndim > 1 for x in step.parameters())
    return has_matrix or bool(_RECTIFIER.fullmatch(class_of(step).__name__))
