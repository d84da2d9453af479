"""An ordinary Optax training loop on a 2-D mesh. Any optimizer runs in it unchanged."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from examples.demo import text
from examples.demo.model import Transformer


class Step(NamedTuple):
    """A run just after one update."""

    number: int
    grads: nnx.State
    params: nnx.State
    opt_state: optax.OptState


def make_mesh() -> Mesh:
    """Arranges as many devices as divide the batch: FSDP on one axis, tensor parallel on one."""
    devices = jax.devices()[: 2 ** int(math.log2(min(jax.device_count(), text.BATCH)))]
    shape = (len(devices) // 2, 2) if len(devices) > 1 else (1, 1)
    return jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2, devices=devices)


def _layout(path: jax.tree_util.KeyPath, param: jax.Array) -> P:
    """Cuts matrices along both mesh axes, with heads and hidden units on the model axis."""
    if param.ndim < 2:
        return P()
    layer = jax.tree_util.keystr(path[:-2], simple=True, separator=".")
    return P("model", "data") if layer.endswith((".out", ".down")) else P("data", "model")


class Task:
    """A text, and a freshly initialized model sharded over a mesh.

    Attributes:
        params: The initial parameters. Every run starts from them and sees the same batches.
        shardings: Where each parameter lives.
        gradient: Returns the gradient of the loss, given parameters and a batch.
    """

    def __init__(self, corpus: bytes, mesh: Mesh) -> None:
        self.tokens, self.held_out = text.split(corpus)
        self._graph, params = nnx.split(Transformer(nnx.Rngs(0)))
        self.shardings = jax.tree.map_with_path(
            lambda path, param: NamedSharding(mesh, _layout(path, param)), params
        )
        self.params = jax.device_put(params, self.shardings)
        self._by_row = NamedSharding(mesh, P("data"))
        self._evaluate = jax.jit(self._loss)
        self.gradient = jax.jit(jax.grad(self._loss), out_shardings=self.shardings)

    def _loss(self, params: nnx.State, batch: np.ndarray) -> jax.Array:
        tokens = jax.lax.with_sharding_constraint(batch, self._by_row)
        logits = nnx.merge(self._graph, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def evaluate(self, params: nnx.State) -> float:
        """Returns the loss on held-out text, in nats per byte."""
        return float(self._evaluate(params, self.held_out))

    def runs_on(self, optimizer: optax.GradientTransformation) -> str:
        """Names the devices, and the back end that shows in the optimizer's program."""
        state = optimizer.init(self.params)
        program = jax.jit(optimizer.update).lower(self.params, state, self.params).as_text()
        devices = self._by_row.mesh.devices
        backend = "triton" if "triton_kernel_call" in program else "plain"
        return f"{devices.size} x {devices.flat[0].device_kind}, {backend} back end"

    def train(self, optimizer: optax.GradientTransformation, steps: int) -> Iterator[Step]:
        """Trains from the initial parameters, and yields after each step."""

        @jax.jit
        def apply(
            grads: nnx.State, opt_state: optax.OptState, params: nnx.State
        ) -> tuple[nnx.State, optax.OptState]:
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        params, opt_state = self.params, optimizer.init(self.params)
        for number, batch in zip(range(1, steps + 1), text.batches(self.tokens), strict=False):
            grads = self.gradient(params, batch)
            # Simulated devices share threads: steps queued far ahead can starve their collectives.
            params, opt_state = jax.block_until_ready(apply(grads, opt_state, params))
            yield Step(number, grads, params, opt_state)
