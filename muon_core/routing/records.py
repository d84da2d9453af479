"""What routing starts from, and what it decides for each parameter."""

import dataclasses
from typing import Any

from muon_core import variants
from muon_core.matrix import Matrix, View
from muon_core.options import HALF_DTYPES, Options, working_dtype
from muon_core.routing.names import EMBEDDING

MUON, ADAMW, FROZEN, AUTO = "muon", "adamw", "frozen", "auto"
IN_OUT, OUT_IN = Matrix(inputs=0, outputs=1), Matrix(inputs=1, outputs=0)
EXPERTS, CONVOLUTION, TRANSPOSED = "experts", "convolution", "transposed convolution"

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of one parameter. A twin gives what its model says, and routing adds the rest.

    Attributes:
        role: What keeps it from Muon.
        layout: The axes of its matrices.
        split: How their outputs divide, as a `Matrix` without axes.
        layer: The kind of layer that multiplies by it. A table or a bare parameter has none.
        stacked: The axes that hold scanned layers; None if that is not known.
        axes: The names of its axes.
        path: Its path in the model, where that says more than its name.
        undecayed: Whether the model exempts it from weight decay.
        unnamed: Whether its name is made up.
        looked_up: Whether it came without a name, and its model was found.
        modules: In torch, the class of the module that holds each step of its name.
        order: Its position among the parameters of a torch model.
        heads: For an attention projection, the sizes of its heads as `projections` gives them.
        feeds: Whether its layer is followed by another, or by a hidden activation.
        has_declared_heads: Whether its model says which layers are its heads.
    """

    role: str | None = None
    layout: Matrix | None = None
    split: Matrix | None = None
    layer: str | None = None
    stacked: Shape | None = None
    axes: tuple[str | None, ...] = ()
    path: str | None = None
    undecayed: bool = False
    unnamed: bool = False
    looked_up: bool = False
    modules: tuple[str, ...] = ()
    order: int | None = None
    heads: Shape | None = None
    feeds: bool = False
    has_declared_heads: bool = False

    @property
    def is_lookup(self) -> bool:
        """Whether it is the table of an embedding layer, going by that layer's type."""
        return self.role == EMBEDDING and self.layout is not None and self.layer is None


@dataclasses.dataclass(frozen=True)
class Param:
    """What a twin knows of one parameter.

    Attributes:
        name: Its dotted name.
        shape: Its global shape.
        dtype: The name of its type.
        inputs_first: Whether its framework would store (in, out).
        aliases: The other names of a tied parameter.
        trainable: False if it gets no gradient for now.
        facts: What its model says of it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    inputs_first: bool = False
    aliases: tuple[str, ...] = ()
    trainable: bool = True
    facts: Facts = Facts()

    @property
    def spellings(self) -> tuple[str, ...]:
        """Every name that a glob could match."""
        return self.name, *self.aliases, *filter(None, [self.facts.path])


@dataclasses.dataclass(frozen=True)
class Route:
    """What happens to one parameter.

    Attributes:
        param: The parameter.
        rule: "muon", "adamw" or "frozen".
        reason: Why, in words.
        decay: Whether weight decay applies.
        view: Its matrices. Muon always has them, and the other rules where the layout is known.
        automatic: Whether the defaults chose the rule.
        unreadable: Whether it is frozen only because it was not trainable and its matrices or its
            type were beyond Muon. A gradient for it is then an error.
        lr_scale: The factor of its learning rate: a number, or an array as `factors` has them.
        decay_scale: The factor of its weight decay.
        stacked: The axes that hold scanned layers, if the defaults found its matrices.
        layer: The kind of its layer, whatever the rule, or None if that is not recognised.
        layout: The axes of that layer's matrices, or None if they are not known.
        per_head: Whether that keyword split its matrices.
        matrix_given: Whether its rule, or its group's, is a `Matrix`.
    """

    param: Param
    rule: str
    reason: str
    decay: bool = False
    view: View | None = None
    automatic: bool = False
    unreadable: bool = False
    lr_scale: Any = 1.0
    decay_scale: Any = 1.0
    stacked: Shape | None = None
    layer: str | None = None
    layout: Matrix | None = None
    per_head: bool = False
    matrix_given: bool = False

    @property
    def matrix_view(self) -> View:
        """The view of a parameter that must have one."""
        assert self.view is not None, self.param.name
        return self.view

    def state(self, options: Options) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns the shape and dtype of each array of this parameter's state, by slot."""
        shape, dtype = self.param.shape, working_dtype(self.param.dtype)
        if self.rule == FROZEN:
            return {}
        if self.rule == ADAMW:
            moment = shape, options.adam_dtype or dtype
            slots, neurons = {"adam_mu": moment, "adam_nu": moment}, None
        else:
            options.backend().check_dtype(repr(self.param.name), self.param.dtype)
            if callable(options.scaling):
                self.matrix_view.scales(options.scaling)  # Raises if it gives no number.
            slots = {"momentum": (shape, options.momentum_dtype or dtype)}
            neurons = self.matrix_view.neuron_shape
        added = variants.slot_shapes(vars(options), shape, neurons)
        slots |= {slot: (size, dtype) for slot, size in added.items()}
        if options.master_weights and self.param.dtype in HALF_DTYPES:
            slots["master"] = shape, dtype
        return slots
