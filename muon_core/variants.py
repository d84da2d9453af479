"""The variants of the update, declared once for both twins.

State, checkpoints and interop files all follow from a declaration. The arithmetic is in the file of
the same name in each twin's `variants/`. docs/architecture.md shows how to add one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from muon_core.backends import EXACT, PLAIN, TRITON, Backend
from muon_core.errors import FLOAT_DTYPES, HALF_DTYPES


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """A change to the update that a keyword turns on.

    Attributes:
        name: The name of its file in each twin.
        keyword: The keyword that turns it on, with anything but None and False.
        settings: Its other keywords.
        inputs: The keywords that it adds to each step.
        for_adamw: Whether it also acts on the parameters that AdamW trains.
        slots: Its state arrays that have the shape and sharding of their parameter.
        neuron_slots: Its state arrays that have one value for each output neuron of a matrix.
            Every device holds all of one. Slots of both kinds start as zeros.
        sums: How many sums over each neuron's inputs it needs.
        sums_read_weights: Whether those involve the weights, and not only the direction.
        only_rescales: Whether all that it does is to multiply the updated weights by a factor.
        backends: The back ends that cover it.
        must_agree: Whether an interop file can be loaded only with the keywords that it was saved
            with.
        value: The only value of its keyword that turns it on, if others mean something else.
        advances: Whether it changes how the momentum moves or is stored.
        in_exchange: Whether it changes what is sent to the owner and back.
        is_final: Whether it has to know the weights that result, so nothing may rescale its update.
        has_hooks: Whether it has files in `variants/`. Without, the exchange does all of its work.
        conflicts: The names of variants that it cannot run with, each with the reason.
        param_dtypes: The types of parameter that it acts on. A model with none never loads it.
        on_unless: If None turns it on too, the keyword that then turns it off.
    """

    name: str
    keyword: str
    settings: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    for_adamw: bool = False
    slots: tuple[str, ...] = ()
    neuron_slots: tuple[str, ...] = ()
    sums: int = 0
    sums_read_weights: bool = False
    only_rescales: bool = False
    backends: tuple[Backend, ...] = (PLAIN,)
    must_agree: bool = True
    value: str | None = None
    advances: bool = False
    in_exchange: bool = False
    is_final: bool = False
    has_hooks: bool = True
    conflicts: tuple[tuple[str, str], ...] = ()
    param_dtypes: tuple[str, ...] = FLOAT_DTYPES
    on_unless: str | None = None

    def __repr__(self) -> str:
        return self.name

    def is_on(self, keywords: Mapping[str, Any]) -> bool:
        """Says whether these keywords turn it on."""
        value = keywords.get(self.keyword)
        if value is None and self.on_unless:
            return not keywords.get(self.on_unless)
        return value == self.value if self.value else value is not None and value is not False


# In the order in which they act.
VARIANTS = (
    Variant(
        "int8_momentum",
        "momentum_dtype",
        value="int8",
        neuron_slots=("momentum_scale",),
        advances=True,
        backends=(PLAIN, TRITON),
    ),
    Variant("dion", "dion_fraction", advances=True, in_exchange=True),
    Variant("int8_wire", "wire_dtype", in_exchange=True, has_hooks=False, must_agree=False),
    Variant(
        "normuon",
        "normuon",
        ("normuon_b2", "normuon_eps"),
        neuron_slots=("normuon",),
        sums=1,
        backends=(PLAIN, TRITON),
    ),
    Variant("cautious", "cautious_weight_decay", for_adamw=True, backends=(PLAIN, TRITON, EXACT)),
    Variant(
        "hyperball",
        "hyperball",
        neuron_slots=("radius",),
        sums=3,
        sums_read_weights=True,
        is_final=True,
        backends=(PLAIN, TRITON),
        conflicts=(("qk_clip", "each return to the first norm would undo the clip before it"),),
    ),
    Variant(
        "qk_clip",
        "qk_clip",
        inputs=("max_logits",),
        for_adamw=True,
        only_rescales=True,
        is_final=True,
        backends=(PLAIN, TRITON),
        must_agree=False,
    ),
    Variant(
        "stochastic",
        "stochastic_rounding",
        for_adamw=True,
        is_final=True,
        backends=(PLAIN, TRITON, EXACT),  # The exact one has only AdamW's parameters to round.
        must_agree=False,
        param_dtypes=HALF_DTYPES,
        on_unless="master_weights",
    ),
    Variant("diagnostics", "diagnostics", backends=(PLAIN, TRITON, EXACT), must_agree=False),
)

NEURON_SLOTS = tuple(slot for variant in VARIANTS for slot in variant.neuron_slots)
SLOTS = (*(slot for variant in VARIANTS for slot in variant.slots), *NEURON_SLOTS)


def enabled(keywords: Mapping[str, Any], backend: Backend = PLAIN) -> tuple[Variant, ...]:
    """Returns the variants that the keywords turn on, or raises if they cannot run."""
    found = tuple(variant for variant in VARIANTS if variant.is_on(keywords))
    for variant in found:
        if backend not in variant.backends and not backend.falls_back:
            value = keywords[variant.keyword]
            raise backend.refusal(variant.keyword, value, False if value is True else None)
        for other in found:
            if reason := dict(variant.conflicts).get(other.name):
                raise ValueError(
                    f"{variant.keyword} does not combine with {other.keyword}: {reason}. Leave "
                    "one of them out."
                )
    return found


def slot_shapes(
    keywords: Mapping[str, Any], shape: tuple[int, ...], neuron_shape: tuple[int, ...] | None
) -> dict[str, tuple[int, ...]]:
    """Returns the state that variants add to a parameter. AdamW's have no `neuron_shape`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for variant in enabled(keywords):
        if neuron_shape is not None or variant.for_adamw:
            shapes |= dict.fromkeys(variant.slots, shape)
        if neuron_shape is not None:
            shapes |= dict.fromkeys(variant.neuron_slots, neuron_shape)
    return shapes
