"""The plain back end: torch's own operations, on any device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from muon_core.backends import Backend
from muon_core.newton_schulz import products
from muon_core.routing import Route
from muon_torch import private
from muon_torch.backends import encoding
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.products import Products, by_columns
from muon_torch.params import weights
from muon_torch.params.batch import Batch, Update, slab_box
from muon_torch.params.layout import Box, extent
from muon_torch.params.ops import store_at_random
from muon_torch.params.shard import ParamShard, Settings

Tensors = Sequence[torch.Tensor]
# What an owner has received of a batch: each peer's part of a slab, and its piece of each range.
Received = Sequence[tuple[Box, Tensors]]
# Orthogonalizes (count, fan_out, fan_in) tensors with the products of the batch's iteration.
Iterate = Callable[[Tensors], Tensors]


class Plain:
    """The arithmetic of a step. Other back ends replace parts of it."""

    def check(self, device: torch.device, ns_dtype: str) -> None:
        """Raises if it cannot run on this device with products of this type."""

    def check_tables(self, device: torch.device) -> None:
        """Raises if the tables through which it finds tensors are faulty. This one has none."""

    def for_param(self, weights: torch.Tensor, route: Route, settings: Settings) -> Backend:
        """Returns the back end that does the element-wise stages of this parameter's shard."""
        return settings.iteration.backend

    def local_buffer(self, batch: Batch, last: torch.Tensor | None) -> tuple[torch.Tensor, Tensors]:
        """Returns a buffer for slabs that need not travel, and the `places` in it.

        It is laid out like the weights. Reusing the last one saves a CPU its page faults.
        """
        like, dtype = batch.pieces[0].param, batch.first.traits.dtype
        shape = list(batch.view.shape)
        if transposed := by_columns(like):
            shape[-2:] = shape[-1], shape[-2]
        if last is not None and (last.numel(), last.dtype) == (math.prod(shape), dtype):
            buffer = (last if last.is_contiguous() else last.mT).view(shape)
        else:
            buffer = like.new_empty(shape, dtype=dtype)
        buffer = buffer.mT if transposed else buffer
        return buffer, batch.divide(buffer)

    def sent_shape(self, shard: ParamShard, box: Box, dtype: torch.dtype) -> tuple[int, ...]:
        """Returns the shape in which this part of some slabs goes to their owner."""
        return encoding.encoded_shape(extent(box), len(shard.route.matrix_view.inputs), dtype)

    def send(
        self, batch: Batch, places: Tensors, advance: Callable[[Batch, Tensors], None]
    ) -> None:
        """Has `advance` fill the places in a send buffer, which have the `sent_shape`."""
        if places[0].dtype != torch.float16 or not places[0].numel():
            advance(batch, places)
            return
        shape = extent(slab_box(batch.first, batch.slabs))
        x = places[0].new_empty(shape, dtype=batch.first.traits.dtype)
        advance(batch, batch.divide(x))
        encoding.copy(batch.divide(encoding.encode(x, places[0].shape[1:])), places)

    def receive(self, batch: Batch, received: Received) -> Any:
        """Returns what `orthogonalize` takes in place of a `local_buffer`."""
        slabs = received[0][1][0].new_empty(batch.view.shape, dtype=batch.first.traits.dtype)
        wholes = batch.divide(slabs)
        encoding.decode(
            [piece for _, pieces in received for piece in pieces],
            [whole[:, *box] for box, _ in received for whole in wholes],
        )
        return slabs

    def returned_shape(self, shard: ParamShard, box: Box, dtype: torch.dtype) -> tuple[int, ...]:
        """Returns the shape in which this part of some slabs comes back."""
        return extent(box)

    def for_return(self, batch: Batch, direction: torch.Tensor) -> Tensors:
        """Returns the stacked tensors that `returned_part` cuts from."""
        return (direction,)

    def returned_part(self, shard: ParamShard, whole: Tensors, box: Box) -> torch.Tensor:
        """Returns what one rank gets of one range of slabs, in the `returned_shape`."""
        return whole[0][box]

    def directions(self, batch: Batch, returned: Tensors) -> Tensors:
        """Returns our part of each piece's direction, from what came back."""
        return returned

    def orthogonalize(self, batch: Batch, slabs: Any, iterate: Iterate) -> torch.Tensor:
        """Returns the stacked direction of the whole slabs, which it may overwrite."""
        view = batch.first.route.matrix_view
        parts = iterate(view.cut(slabs.reshape(-1, view.fan_out, view.fan_in)))
        return view.join(parts, torch.cat).reshape(slabs.shape)

    def advance(self, batch: Batch, places: Sequence[torch.Tensor] | None) -> None:
        """Moves the momentum towards the gradient, and writes what to orthogonalize to `places`."""
        options, dtype = batch.options, batch.first.traits.dtype
        momenta = [piece.state["momentum"] for piece in batch.pieces]
        grads = [piece.grad for piece in batch.pieces]
        in_place = self._moves_in_place(momenta + grads, dtype)
        if in_place and places and options.nesterov and places[0].dtype == dtype:
            weight = 1 - options.momentum
            for momentum, grad, place in zip(momenta, grads, places, strict=True):
                torch.lerp(momentum.lerp_(grad, weight), grad, weight, out=place)  # Still in cache.
            return

        def average(momentum: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
            return self._average(momentum.to(dtype), grad.to(dtype), options.momentum)

        if in_place:
            private.foreach_lerp_(momenta, grads, 1 - options.momentum)
        else:
            for momentum, grad in zip(momenta, grads, strict=True):
                momentum.copy_(average(momentum, grad))
        for momentum, grad, place in zip(momenta, grads, places or (), strict=False):
            place.copy_(average(momentum, grad) if options.nesterov else momentum)

    def check_state(self, shard: ParamShard) -> None:
        """Raises if it would misread a parameter's state. Torch's operations check their own."""

    def products(self, blocks: Blocks) -> products.Products:
        """Returns the operations of Newton-Schulz, which may keep their buffers in `blocks`."""
        return Products(blocks)

    def apply(self, batch: Batch, update: Update) -> None:
        """Changes the weights, and may overwrite the directions."""
        rate, gain, dtype = batch.first.rate, update.gain, batch.first.traits.dtype
        ws = [weights.load(piece) for piece in batch.pieces]
        xs = [weights.as_dtype(x, dtype) for x in update.directions]
        if isinstance(gain, torch.Tensor):
            private.foreach_mul_(xs, list(batch.divide(gain)))
            gain = 1.0
        if update.decay:  # A gain that is a number joins the rate, which saves a pass.
            mask = update.decay_mask
            decayed = [w.where(mask(x, w), 0) for x, w in zip(xs, ws, strict=True)] if mask else ws
            private.foreach_add_(xs, decayed, alpha=update.decay / gain)
        if isinstance(rate, torch.Tensor):
            private.foreach_mul_(xs, rate.reshape(()))
            rate = 1.0
        private.foreach_add_(ws, xs, alpha=-rate * gain)
        if update.factor is not None:
            private.foreach_mul_(ws, list(batch.divide(update.factor)))
        for i, (piece, w) in enumerate(zip(batch.pieces, ws, strict=True)):
            if update.dice:
                store_at_random(piece.param, w, update.dice[i])
            else:
                weights.store(piece, w)

    def _moves_in_place(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> bool:
        return all(x.dtype == dtype for x in tensors)

    def _average(self, old: torch.Tensor, new: torch.Tensor, decay: float) -> torch.Tensor:
        return old.lerp(new, 1 - decay)
