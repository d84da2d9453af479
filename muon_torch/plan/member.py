"""One parameter, with all that stays true of it from step to step."""

import dataclasses
import functools
import math
from typing import Any

import torch

from muon_core.backends import PLAIN, TRITON, Backend
from muon_core.matrix import View
from muon_core.options import Iteration, Options, working_dtype
from muon_core.routing import MUON, Route
from muon_torch import private
from muon_torch.devices import platform
from muon_torch.placement.placement import Placement
from muon_torch.placement.source import Source

# What a step reads of each parameter, beside the slots of its state.
GRAD, WEIGHT, STEP = "grad", "weight", "step"


@dataclasses.dataclass(eq=False)
class Member:
    """A parameter of which this rank holds a part, which may be empty."""

    route: Route
    group: int
    source: Source
    placement: Placement
    options: Options  # Only a step knows the present values of their numbers.
    iteration: Iteration
    positions: dict[str, int]  # By slot, where its tensors are among those that a step reads.
    starts: dict[str, int]  # Where its entries begin in each array of neuron state.
    hooks: tuple[Any, ...] = ()  # The variants that act on it.

    def __post_init__(self) -> None:
        self.name, self.is_muon = self.route.param.name, self.route.rule == MUON
        # Its element-wise stages run in this type, on the device of its weights.
        self.dtype: torch.dtype = getattr(torch, working_dtype(self.route.param.dtype))
        self.home, self.device = self.source.held.device, self.source.device
        # Whether its rate or its decay differs from layer to layer.
        self.has_layers = tuple in (type(self.route.lr_scale), type(self.route.decay_scale))
        # What the cost model needs beside a shape.
        self.products = self.iteration, platform(self.device), self.route.param.dtype
        self.ns_dtype: torch.dtype = getattr(torch, self.iteration.dtype_on(*self.products[1:]))
        # Whether what travels is other than all of its entries in floating point.
        self.changes_exchange = any(variant.in_exchange for variant in self.options.variants())

    @functools.cached_property
    def view(self) -> View:
        """Its matrices. Under AdamW it is one slab, each of whose entries is a neuron."""
        shape = self.placement.shape
        entries = View(shape, tuple(range(len(shape))), (), (math.prod(shape),))
        return self.route.matrix_view if self.is_muon else entries

    @functools.cached_property
    def is_plain_tensor(self) -> bool:
        """Whether our part of it is no tensor subclass."""
        return type(private.local(self.source.held)) in (torch.Tensor, torch.nn.Parameter)

    @functools.cached_property
    def fits_triton(self) -> bool:
        """Whether its element-wise kernels cover it: one axis a side, and 16-bit products."""
        view, iteration, options = self.view, self.iteration, self.options
        return (
            self.is_plain_tensor
            and self.home == self.device
            and len(view.inputs) == len(view.outputs) == 1
            and "float64" not in (self.route.param.dtype, options.momentum_dtype)
            and self.ns_dtype.itemsize == 2
            and (iteration.preconditioning, iteration.optax_eps) == ("frobenius", False)
            and all(TRITON in variant.backends for variant in options.variants())
        )

    @functools.cached_property
    def backend(self) -> Backend:
        """What does its element-wise stages."""
        backend = self.iteration.backend
        return backend if self.is_muon and (backend is not TRITON or self.fits_triton) else PLAIN

    @functools.cached_property
    def scale(self) -> float | torch.Tensor:
        """The scale of its update: a number, or a tensor that broadcasts to whole slabs."""
        scale: Any = self.view.scale(self.options.scaling) if self.is_muon else 1.0
        if isinstance(scale, float):
            return scale
        ordered = torch.tensor(scale, dtype=self.dtype, device=self.home).permute(self.view.order)
        return ordered.reshape(1, *ordered.shape[len(self.view.batch) :])

    @functools.cached_property
    def factors(self) -> list[torch.Tensor]:
        """Its `lr_scale` and `weight_decay_scale`, which broadcast to the whole parameter."""
        dtype = torch.float64 if self.options.reproducible else self.dtype
        given = self.route.lr_scale, self.route.decay_scale
        return [torch.tensor(x, dtype=dtype, device=self.home) for x in given]

    @functools.cached_property
    def likeness(self) -> tuple[Any, ...]:
        """What the parameters of one batch share, beside the shapes of their slabs."""
        route = self.route
        rates = self.group, route.decay, route.lr_scale, route.decay_scale
        return rates, route.param.dtype, self.home, self.backend, self.hooks

    @functools.cached_property
    def has_reduces(self) -> bool:
        """Whether its variants may make small reduces between the exchanges."""
        variants = [hooks.variant for hooks in self.hooks]
        return self.changes_exchange or any(v.advances or v.sums_read_weights for v in variants)

    def summing(self, on_owner: bool) -> list[Any]:
        """Returns the hooks whose sums the owner takes, or else the others that have any.

        The owner has no weights, and its result may yet be rounded or spread out.
        """
        summing, is_late = (x for x in self.hooks if x.variant.sums), self.changes_exchange
        return [x for x in summing if on_owner != (is_late or x.variant.sums_read_weights)]
