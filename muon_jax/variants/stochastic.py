"""Stochastic rounding: a half-precision weight now and then takes a step too small for it."""

from collections.abc import Sequence

import jax

from muon_jax.params.shard import ParamShard, Update
from muon_jax.variants import hooks


class Hooks(hooks.Hooks):
    """Has the last stage round at random."""

    def applies_to(self, shard: ParamShard) -> bool:
        """Leaves out `scale_by_muon`, which returns directions and no steps."""
        return shard.rate is not None

    def after(self, shard: ParamShard, update: Update, sums: Sequence[jax.Array]) -> Update:
        """Asks for the rounding."""
        return update._replace(at_random=True)
