"""Drives the JAX twin through the oracle's interface: named NumPy arrays in and out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import muon_jax
from muon_parity.oracle import Rule, as_float64
from muon_parity.problem import Arrays, twin_options


class JaxDriver:
    """`muon_jax.muon` and the parameters that it updates, on the class's `device`.

    Args:
        params: The initial weights, under dotted names.
        rules: Every parameter's rule, or None for the twin's own routing.
        learning_rate: A number, or an array with one rate per step.
        dtype: The name of the dtype of the weights and gradients.
        jit: Whether the update and its application are compiled together.
        x64: Whether 64-bit types are enabled even for a narrower dtype.
        **options: Keywords of `muon_jax.muon`.
    """

    name = "jax"
    package = muon_jax
    device: Any = None  # JAX's default.

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Mapping[str, Rule] | None = None,
        learning_rate: Any = 1e-3,
        *,
        dtype: str = "float32",
        jit: bool = True,
        x64: bool = False,
        **options: Any,
    ) -> None:
        if rules is not None:
            options = twin_options(rules, muon_jax.Matrix) | options
        if "adam_learning_rate" in options:
            options["adam_learning_rate"] = _schedule(options["adam_learning_rate"])
        self.dtype, self._x64 = dtype, x64 or dtype == "float64"
        self._advance = jax.jit(self._update_and_apply) if jit else self._update_and_apply
        with jax.enable_x64(self._x64):
            self.transformation = muon_jax.muon(_schedule(learning_rate), **options)
            self.weights = self._tree(params)
            self.state = self.transformation.init(self.weights)

    @classmethod
    def on(cls, device: Any) -> type["JaxDriver"]:
        """Returns the driver for a device; None means JAX's default."""
        return type(cls.__name__, (cls,), {"device": device})

    @classmethod
    def platform(cls) -> str:
        """Returns the kind of device in use: "cpu", "gpu" or "tpu"."""
        return cls.device.platform if cls.device else jax.default_backend()

    @staticmethod
    def describe() -> str:
        """Returns the versions and the device."""
        return f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}"

    @property
    def params(self) -> Arrays:
        """The current weights, widened to float64."""
        return _named(self.weights)

    @property
    def momentum(self) -> Arrays:
        """The Muon parameters' momentum, widened to float64."""
        return _named(self.state.momentum)

    @property
    def master(self) -> Arrays:
        """The master weights, widened to float64."""
        return _named(self.state.master)

    @property
    def figures(self) -> dict[str, dict[str, float]]:
        """The diagnostics of the latest step."""
        return jax.tree.map(float, muon_jax.diagnostics(self.state))

    @property
    def skipped(self) -> int:
        """The number of steps skipped for a non-finite gradient."""
        return int(self.state.skipped)

    def step(self, grads: Mapping[str, Any], max_logits: Any = None) -> Arrays:
        """Takes one step and returns how far each weight moved."""
        before = self.params
        extra = {} if max_logits is None else {"max_logits": max_logits}
        with jax.enable_x64(self._x64):
            self.weights, self.state = self._advance(
                self._tree(grads), self.state, self.weights, extra
            )
        return {name: weight - before[name] for name, weight in self.params.items()}

    def _update_and_apply(self, grads: Any, state: Any, weights: Any, extra: Any) -> Any:
        updates, state = self.transformation.update(grads, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    def _tree(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for name, array in arrays.items():
            *parents, leaf = name.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = self._place(np.asarray(array).astype(jnp.dtype(self.dtype)))
        return tree

    def _place(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array, self.device)


def _schedule(rate: Any) -> Any:
    return (lambda count: jnp.asarray(rate)[count]) if np.ndim(rate) else rate


def _named(tree: Any) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): as_float64(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
