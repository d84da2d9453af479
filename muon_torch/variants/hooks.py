"""What a variant may do to the step. The JAX twin has most of these hooks too."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from muon_core.routing import Route
from muon_core.variants import Variant
from muon_torch.batch import Batch, Operands, Update
from muon_torch.plan.member import Member
from muon_torch.ranks.grid import Grid


class Context(NamedTuple):
    """What a variant knows of the whole model."""

    routes: Mapping[str, Route]  # By name.
    members: Mapping[str, Member]  # The parameters that this call of `step` is for.
    replicas: Grid | None  # The ranks on which plain tensors are replicas.
    unknown_replicas: bool  # Whether other ranks might hold replicas that we were not told of.
    qk_clip: Any
    strict: bool  # Whether a glob that matches nothing is an error.


class Hooks:
    """A variant that changes nothing. Each variant's file has a subclass, named `Hooks` too.

    An instance lives until the parameters or the options change. A hook changes state by assigning
    to `batch.state[slot]`. Only `__init__`, `inspect` and `check` may raise on one rank alone:
    every rank then does.
    """

    always_updates: Collection[str] = ()  # The parameters that it changes even with no gradient.

    def __init__(self, variant: Variant, model: Context) -> None:
        self.variant, self.model = variant, model

    def inspect(self, members: Sequence[Member]) -> None:
        """Runs before its first step, and raises if it cannot start from these weights."""

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Raises a ValueError if the keywords that `step` was given are wrong."""

    def begin(self, operands: Operands, members: Sequence[Member]) -> None:
        """Runs on every rank before the stages, with all parameters that step."""

    def applies_to(self, member: Member) -> bool:
        """Says whether the hooks below should see this parameter."""
        return True

    def load_momentum(self, batch: Batch, momentum: torch.Tensor) -> torch.Tensor:
        """Returns the values that the stored, stacked momentum stands for."""
        return momentum

    def advance(
        self, batch: Batch, momentum: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns the new momentum and what to orthogonalize, or None to leave that to Muon."""
        return None

    def store_momentum(self, batch: Batch, momentum: torch.Tensor) -> torch.Tensor:
        """Undoes `load_momentum`."""
        return momentum

    def before(self, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """Returns what to orthogonalize in place of the stacked x."""
        return x

    def on_owner(self, batch: Batch, direction: torch.Tensor) -> None:
        """Sees the result of Newton-Schulz on whole slabs, or on what Dion2 has sent of them."""

    def sums(self, batch: Batch, direction: torch.Tensor, weights: Any) -> Sequence[torch.Tensor]:
        """Returns the declared number of tensors, summed over `batch.view.inputs` with keepdim.

        Both arguments are stacked. `weights` is None unless the declaration asks for them.
        """
        return ()

    def after(self, batch: Batch, update: Update, sums: Sequence[torch.Tensor]) -> Update:
        """Returns the update to make. `sums` are now complete, in `batch.view.neuron_shape`."""
        return update

    def measure(self, batch: Batch, update: Update, momentum: Callable[[], torch.Tensor]) -> None:
        """Sees the update that is about to be made. `momentum` returns the values now stored."""

    def end(self, operands: Operands) -> None:
        """Runs once after the stages, on every rank that has a shard of its parameters."""
