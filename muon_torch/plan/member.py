"""One parameter, with all that stays true of it from step to step."""

import dataclasses
import functools
import math
from typing import Any

import torch

from muon_core.backends import PLAIN, Backend
from muon_core.matrix import View
from muon_core.options import Iteration, Options, working_dtype
from muon_core.routing import MUON, Route
from muon_torch.devices import platform
from muon_torch.placement.placement import Placement
from muon_torch.placement.source import Source

# What a step reads of each parameter, beside the slots of its state.
GRAD, WEIGHT, STEP = "grad", "weight", "step"


@dataclasses.dataclass(eq=False)
class Member:
    """A parameter of which this rank holds a part, which may be empty.

    Attributes:
        route: Its route.
        group: The number of its parameter group.
        source: The tensor that has our part.
        placement: Every rank's part.
        options: Its group's options. Only a step knows the present values of their numbers.
        iteration: Its Newton-Schulz program.
        positions: Where each of its tensors is among those that a step reads, by slot.
        starts: Where its entries begin in each array of neuron state.
        backend: What does its element-wise stages.
        hooks: The variants that act on it.
    """

    route: Route
    group: int
    source: Source
    placement: Placement
    options: Options
    iteration: Iteration
    positions: dict[str, int]
    starts: dict[str, int]
    backend: Backend = PLAIN
    hooks: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        """Its name."""
        return self.route.param.name

    @property
    def is_muon(self) -> bool:
        """Whether Muon trains it."""
        return self.route.rule == MUON

    @functools.cached_property
    def view(self) -> View:
        """Its matrices. Under AdamW it is one slab, each of whose entries is a neuron."""
        shape = self.placement.shape
        entries = View(shape, tuple(range(len(shape))), (), (math.prod(shape),))
        return self.route.matrix_view if self.is_muon else entries

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The type of its element-wise stages."""
        return getattr(torch, working_dtype(self.route.param.dtype))

    @functools.cached_property
    def home(self) -> torch.device:
        """The device of its weights."""
        return self.source.held.device

    @functools.cached_property
    def device(self) -> torch.device:
        """The device that exchanges and orthogonalizes it."""
        return self.source.device

    @functools.cached_property
    def products(self) -> tuple[Iteration, str, str]:
        """What the cost model needs beside a shape."""
        return self.iteration, platform(self.device), self.route.param.dtype

    @functools.cached_property
    def ns_dtype(self) -> torch.dtype:
        """The type of its products."""
        return getattr(torch, self.iteration.dtype_on(*self.products[1:]))

    @functools.cached_property
    def scale(self) -> float | torch.Tensor:
        """The scale of its update: a number, or a tensor that broadcasts to whole slabs."""
        scale: Any = self.view.scale(self.options.scaling) if self.is_muon else 1.0
        if isinstance(scale, float):
            return scale
        ordered = torch.tensor(scale, dtype=self.dtype, device=self.home).permute(self.view.order)
        return ordered.reshape(1, *ordered.shape[len(self.view.batch) :])

    @functools.cached_property
    def likeness(self) -> tuple[Any, ...]:
        """What the parameters of one batch share, beside the shapes of their slabs."""
        route = self.route
        rates = self.group, route.decay, route.lr_scale, route.decay_scale
        return rates, route.param.dtype, self.home, self.backend, self.hooks

    @functools.cached_property
    def changes_exchange(self) -> bool:
        """Whether what travels is other than all of its entries in floating point."""
        return any(variant.in_exchange for variant in self.options.variants())

    @functools.cached_property
    def has_reduces(self) -> bool:
        """Whether its variants may make small reduces between the exchanges."""
        variants = [hooks.variant for hooks in self.hooks]
        return self.changes_exchange or any(v.advances or v.sums_read_weights for v in variants)

    def summing(self, on_owner: bool) -> list[Any]:
        """Returns the hooks whose sums the owner takes, or else the others that have any.

        The owner has no weights, and its result may yet be rounded or spread out.
        """
        return [
            hooks
            for hooks in self.hooks
            if hooks.variant.sums
            if on_owner != (hooks.variant.sums_read_weights or self.changes_exchange)
        ]
