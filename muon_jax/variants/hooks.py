"""What a variant may do to the step. The torch twin has these hooks too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from muon_core.routing import Route
from muon_core.variants import Variant
from muon_jax.params.layout import Layout
from muon_jax.params.shard import ParamShard, Update


class Context(NamedTuple):
    """What a variant knows of the whole model.

    Attributes:
        routes: Each parameter's route, by name.
        layouts: Each parameter's layout, by name.
        qk_clip: The attention layers to clip.
        rates: Each whole parameter's learning rate in this step, by name.
    """

    routes: Mapping[str, Route]
    layouts: Mapping[str, Layout]
    qk_clip: Any
    rates: Mapping[str, Any]


class Hooks:
    """A variant that changes nothing. Each variant's file has a subclass, named `Hooks` too.

    An instance lives for one step. A hook changes state by assigning to `shard.state[slot]`.
    """

    def __init__(self, variant: Variant, model: Context) -> None:
        self.variant, self.model = variant, model

    def inspect(self, params: Mapping[str, jax.Array]) -> None:
        """Runs in `init`, and raises if it cannot start from these weights."""

    def begin(self, inputs: Mapping[str, Any]) -> None:
        """Runs once, before the stages, with the keywords that `update` was given."""

    def applies_to(self, shard: ParamShard) -> bool:
        """Says whether the hooks below should see this parameter."""
        return True

    def load_momentum(self, shard: ParamShard, momentum: jax.Array) -> jax.Array:
        """Returns the values that the stored momentum stands for."""
        return momentum

    def advance(self, shard: ParamShard, momentum: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Returns the new momentum and what to orthogonalize, or None to leave that to Muon."""
        return None

    def store_momentum(self, shard: ParamShard, momentum: jax.Array) -> jax.Array:
        """Undoes `load_momentum`."""
        return momentum

    def before(self, shard: ParamShard, x: jax.Array) -> jax.Array:
        """Returns what to orthogonalize in place of x."""
        return x

    def sums(self, shard: ParamShard, direction: jax.Array, weights: Any) -> Sequence[jax.Array]:
        """Returns the declared number of arrays, summed over `shard.view.inputs` with keepdims.

        `weights` is None unless the declaration asks for them.
        """
        return ()

    def after(self, shard: ParamShard, update: Update, sums: Sequence[jax.Array]) -> Update:
        """Returns the update to make. `sums` are now complete, in `shard.view.neuron_shape`."""
        return update

    def measure(self, shard: ParamShard, update: Update, momentum: Callable[[], jax.Array]) -> None:
        """Sees the update that is about to be made. `momentum` returns the values now stored."""
