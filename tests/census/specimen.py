"""How a model of the development half or the held-out half is written down.

A half is a folder with a file for each library. Each function that `specimen` decorates builds one
whole model, as a user would train it, and returns it with example inputs:

    @specimen(labels={"head.weight": "adamw", "stem.weight": Either("muon"), "*": "muon"})
    def small():
        return Torch(library.Small(classes=10), torch.randn(2, 3, 32, 32))

`labels` are optional and model-labelled: what the model's source says that each parameter must
get. `trace` is scored against them. The first glob that matches a name gives its label:

- "adamw".
- "muon": one matrix, whose outputs are the first axis in torch and the last in JAX.
- A `Matrix` with `inputs` and `outputs`, for any other layout. Its other axes are a stack.
- `Either(label)`: a layer that reads the model's raw input, which may also get AdamW.
- "unused": the forward pass does not use it.

Vectors, which have fewer than two sides above 1, and frozen parameters take no label. Every other
parameter needs one, and every glob must match a parameter.
"""

import dataclasses
from collections.abc import Callable, Mapping


class Torch:
    """A module in training mode, and what to call it with. The loss reads all that it returns.

    `forward(model, *inputs, **keywords)` replaces the call, for a model that is trained through
    another method or whose loss reads only a part of what it returns.
    """

    def __init__(self, model, /, *inputs, forward=None, **keywords):
        self.model, self.inputs, self.keywords, self.forward = model, inputs, keywords, forward


class Jax:
    """The loss reads all that `function(params, *inputs)` returns. `params` may be abstract.

    `params` is what a user would give the optimizer: a tree, or an NNX or Equinox model.
    """

    def __init__(self, function, params, *inputs):
        self.function, self.params, self.inputs = function, params, inputs


@dataclasses.dataclass(frozen=True)
class Either:
    label: object


@dataclasses.dataclass(frozen=True)
class Specimen:
    build: Callable[[], Torch | Jax]
    labels: Mapping[str, object] | None


def specimen(build=None, /, *, labels=None):
    """Marks a function that builds a model, as `@specimen` or `@specimen(labels=...)`."""
    return Specimen(build, labels) if build else lambda build: Specimen(build, labels)
