"""The plain back end: torch's own operations, on any device."""

import torch

from muon_core.newton_schulz import products
from muon_torch import private
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.products import Products
from muon_torch.batch import Batch, Pieces, Update, copy
from muon_torch.ops import store_at_random
from muon_torch.plan.member import GRAD, WEIGHT


class Plain:
    """The arithmetic of a step. Other back ends replace parts of it."""

    def check(self, device: torch.device, ns_dtype: str) -> None:
        """Raises if it cannot run on this device with products of this type."""

    def advance(self, batch: Batch, out: Pieces | None) -> None:
        """Moves the momentum towards the gradient, and writes what to orthogonalize to `out`."""
        options, dtype = batch.options, batch.first.dtype
        momenta, grads = batch.pieces("momentum"), batch.pieces(GRAD)
        places = out.views() if out else []
        in_place = self._moves_in_place(momenta + grads, dtype)
        if in_place and places and options.nesterov and places[0].dtype == dtype:
            weight = 1 - options.momentum
            for momentum, grad, place in zip(momenta, grads, places, strict=True):
                torch.lerp(momentum.lerp_(grad, weight), grad, weight, out=place)  # Still in cache.
            return

        def average(momentum: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
            return self._average(momentum.to(dtype), grad.to(dtype), options.momentum)

        if in_place and momenta:
            private.foreach_lerp_(momenta, grads, 1 - options.momentum)
        else:
            for momentum, grad in zip(momenta, grads, strict=True):
                momentum.copy_(average(momentum, grad))
        for momentum, grad, place in zip(momenta, grads, places, strict=False):
            place.copy_(average(momentum, grad) if options.nesterov else momentum)

    def products(self, blocks: Blocks) -> products.Products:
        """Returns the operations of Newton-Schulz, which may keep their buffers in `blocks`."""
        return Products(blocks)

    def apply(self, batch: Batch, update: Update) -> None:
        """Changes the weights, and may overwrite the direction."""
        rate, gain, dtype = batch.rate, update.gain, batch.first.dtype
        ws = batch.weights()
        xs = [x if x.dtype == dtype else x.to(dtype) for x in update.direction.views()]
        if isinstance(gain, torch.Tensor):
            private.foreach_mul_(xs, batch.divide(gain).views())
            gain = 1.0
        decay, mask = update.decay, update.decay_mask
        if type(decay) is not float or decay:
            decayed = [w.where(mask(x, w), 0) for x, w in zip(xs, ws, strict=True)] if mask else ws
            if type(decay) is float:  # A gain that is a number joins the rate, which saves a pass.
                private.foreach_add_(xs, decayed, alpha=decay / gain)
            else:
                for x, w, own in zip(xs, decayed, batch.divide(decay).views(), strict=True):
                    x.addcmul_(w, own, value=1 / gain)
        if isinstance(rate, torch.Tensor):
            is_one = rate.numel() == 1
            private.foreach_mul_(xs, rate.reshape(()) if is_one else batch.divide(rate).views())
            rate = 1.0
        private.foreach_add_(ws, xs, alpha=-rate * gain)
        if update.factor is not None:
            private.foreach_mul_(ws, batch.divide(update.factor).views())
        if update.at_random:
            store_at_random(batch, WEIGHT, ws)
        elif batch.first.source.held.dtype != dtype:
            copy(ws, batch.pieces(WEIGHT))

    def _moves_in_place(self, tensors: list[torch.Tensor], dtype: torch.dtype) -> bool:
        return {x.dtype for x in tensors} <= {dtype}

    def _average(self, old: torch.Tensor, new: torch.Tensor, decay: float) -> torch.Tensor:
        return old.lerp(new, 1 - decay)
