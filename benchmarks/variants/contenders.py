"""The optimizers that the benchmark compares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import muon_jax
from benchmarks.variants import one_bit
from examples.demo import recipe


@dataclasses.dataclass(frozen=True)
class Contender:
    """One row of the table.

    Attributes:
        options: The keywords of `muon`, beside the demo's own.
        dtype: The type of the weights. The model always computes in float32.
        kind: "muon", "adamw" or "one bit".
        trains_as: The row whose updates it has, so that it needs no runs of its own.
    """

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    kind: str = "muon"
    trains_as: str | None = None

    def build(self, rate: Any, adam_rate: Any, **more: Any) -> optax.GradientTransformation:
        """Returns the optimizer without the clipping, given a schedule for each half."""
        if self.kind == "adamw":
            return recipe.unclipped_adamw(rate)
        if self.kind == "one bit":
            return one_bit.muon(rate, adam_rate, **recipe.OPTIONS)
        options = recipe.OPTIONS | self.options | more
        return muon_jax.muon(rate, adam_learning_rate=adam_rate, **options)

    def cast(self, tree: Any) -> Any:
        """Gives weights or gradients its type."""
        return jax.tree.map(lambda x: jnp.astype(x, self.dtype), tree)


ADAMW, MUON = "AdamW", "Muon"
_LEAN = {"momentum_dtype": "int8", "adam_dtype": "bfloat16", "stochastic_rounding": True}

CONTENDERS = {
    ADAMW: Contender(kind="adamw"),
    MUON: Contender(),
    "int8 momentum": Contender({"momentum_dtype": "int8"}),
    "int8 wire": Contender({"wire_dtype": "int8"}),
    "bfloat16 weights, stochastic": Contender({"stochastic_rounding": True}, "bfloat16"),
    "bfloat16 weights, master": Contender({"master_weights": True}, "bfloat16"),
    "bfloat16 weights, nearest": Contender({"stochastic_rounding": False}, "bfloat16"),
    "bfloat16 AdamW moments": Contender({"adam_dtype": "bfloat16"}),
    "all four savings": Contender(_LEAN | {"wire_dtype": "int8"}, "bfloat16"),
    "1-bit wire (not offered)": Contender(kind="one bit"),
    "NorMuon": Contender({"normuon": True}),
    "MuonH": Contender({"hyperball": True}),
    "Muon, no Nesterov": Contender({"nesterov": False}),
    "Dion2, 1/2": Contender({"dion_fraction": 0.5}),
    "Dion2, 1/4": Contender({"dion_fraction": 0.25}),
    # A line decays only when it is chosen, so this forgets as fast as Muon's 0.95.
    "Dion2, 1/4, momentum 0.8": Contender({"dion_fraction": 0.25, "momentum": 0.8}),
    "Dion3, 1/4": Contender({"dion_fraction": 0.25, "normuon": True}),
    "offloaded state": Contender({"offload_state": True}, trains_as=MUON),
    "diagnostics": Contender({"diagnostics": True}, trains_as=MUON),
}
