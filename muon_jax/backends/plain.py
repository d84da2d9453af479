"""The plain back end: ordinary XLA operations, which the compiler fuses."""

from typing import Any

import jax
import jax.numpy as jnp

from muon_core.newton_schulz.iteration import newton_schulz
from muon_core.newton_schulz.plan import NSPlan
from muon_core.options import Iteration, working_dtype
from muon_jax.backends.products import Products
from muon_jax.params import weights
from muon_jax.params.shard import ParamShard, Update
from muon_jax.scalars import is_zero, like


class Plain:
    """The arithmetic of a step. Other back ends replace parts of it."""

    def check(self, platform: str) -> None:
        """Raises if it cannot run on "cpu", "gpu" or "tpu"."""

    def advance(self, shard: ParamShard) -> jax.Array:
        """Moves the momentum towards the gradient, and returns what to orthogonalize."""
        old, grad, decay = shard.state["momentum"], shard.grad, shard.options.momentum
        new = self._average(old.astype(grad.dtype), grad, decay).astype(old.dtype)
        shard.state["momentum"] = new
        new = new.astype(grad.dtype)
        return self._average(new, grad, decay) if shard.options.nesterov else new

    def iterate(
        self, u: jax.Array, eps: Any, iteration: Iteration, plan: NSPlan, ops: Products
    ) -> jax.Array:
        """Runs Newton-Schulz on a batch of wide matrices. `ops` are the plain products for it."""
        wide = u.astype("float64" if plan.dtype == "float64" else working_dtype(u.dtype.name))
        return newton_schulz(wide, eps, iteration, plan, ops).astype(u.dtype)

    def apply(self, shard: ParamShard, update: Update) -> jax.Array:
        """Returns what Optax should add to the weights. Without a rate, that is gain direction."""
        x = self._times(update.gain, update.direction)
        if shard.rate is None:
            return x
        decays, factor = not is_zero(update.decay), update.factor
        reads = decays or factor is not None or "master" in shard.state
        w: Any = weights.load(shard) if reads else None
        if decays:
            mask = update.decay_mask
            x = self._add(x, update.decay, jnp.where(mask(x, w), w, 0) if mask else w)
        change = self._times(-like(shard.rate, x), x)
        if factor is not None:
            factor = factor.astype(change.dtype)
            change = factor * change + (factor - 1) * w  # Exact where the factor is 1.
        if update.at_random:
            return weights.step_at_random(shard, change)
        return weights.store(shard, w, change)

    def _average(self, old: jax.Array, new: jax.Array, decay: Any) -> jax.Array:
        decay = like(decay, new)
        return decay * old + (1 - decay) * new

    def _times(self, a: Any, x: jax.Array) -> jax.Array:
        return a * x

    def _add(self, x: jax.Array, a: Any, y: jax.Array) -> jax.Array:
        return x + like(a, x) * y
