"""Drives the torch twin through the oracle's interface: named NumPy arrays in and out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import muon_torch
from muon_parity.oracle import Rule, as_float64, rate_at
from muon_parity.problem import Arrays, twin_options


class TorchDriver:
    """`muon_torch.Muon` and the parameters that it updates, on the class's `device`.

    Args:
        params: The initial weights, under dotted names.
        rules: Every parameter's rule, or None for the twin's own routing.
        learning_rate: A number, or an array with one rate per step.
        dtype: The name of the dtype of the weights and gradients.
        adam_learning_rate: The same for AdamW; None follows `learning_rate`.
        **options: Keywords of `muon_torch.Muon`.
    """

    name = "torch"
    package = muon_torch
    device = torch.device("cpu")

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Mapping[str, Rule] | None = None,
        learning_rate: Any = 1e-3,
        *,
        dtype: str = "float32",
        adam_learning_rate: Any = None,
        **options: Any,
    ) -> None:
        if rules is not None:
            options = twin_options(rules, muon_torch.Matrix) | options
        if adam_learning_rate is None:
            adam_learning_rate = learning_rate
        else:
            options["adam_lr"] = rate_at(adam_learning_rate, 0)
        self.dtype = getattr(torch, dtype)
        self.weights = {name: torch.nn.Parameter(self._tensor(x)) for name, x in params.items()}
        self.optimizer = muon_torch.Muon(
            list(self.weights.items()), lr=rate_at(learning_rate, 0), **options
        )
        self._rates = {True: learning_rate, False: adam_learning_rate}
        self._calls = 0

    @classmethod
    def on(cls, name: str | None) -> type["TorchDriver"]:
        """Returns the driver for a device; None means the accelerator, if there is one."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        try:
            device = torch.zeros(1, device=name or accelerator or "cpu").device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"torch cannot use the device {name!r}: {error}") from error
        return type(cls.__name__, (cls,), {"device": device})

    @classmethod
    def platform(cls) -> str:
        """Returns the kind of device in use, such as "cpu" or "cuda"."""
        return cls.device.type

    @classmethod
    def describe(cls) -> str:
        """Returns the version and the device."""
        return f"torch {torch.__version__}, {cls.device}"

    @property
    def params(self) -> Arrays:
        """The current weights, widened to float64."""
        return {name: as_float64(weight) for name, weight in self.weights.items()}

    @property
    def momentum(self) -> Arrays:
        """The Muon parameters' momentum, widened to float64."""
        return self._state("momentum_buffer")

    @property
    def master(self) -> Arrays:
        """The master weights, widened to float64."""
        return self._state("master")

    @property
    def figures(self) -> dict[str, dict[str, float]]:
        """The diagnostics of the latest step."""
        found = self.optimizer.diagnostics()
        return {name: {key: float(x) for key, x in own.items()} for name, own in found.items()}

    @property
    def skipped(self) -> int:
        """The number of steps skipped for a non-finite gradient."""
        return int(self.optimizer.skipped_steps)

    def step(self, grads: Mapping[str, Any], max_logits: Any = None) -> Arrays:
        """Takes one step and returns how far each weight moved."""
        before = self.params
        for group in self.optimizer.param_groups:
            if np.ndim(rates := self._rates[group["use_muon"]]):
                group["lr"] = rate_at(rates, self._calls - self.skipped)
        for name, grad in grads.items():
            self.weights[name].grad = self._tensor(grad)
        self.optimizer.step(max_logits=_tensors(max_logits))
        self._calls += 1
        return {name: weight - before[name] for name, weight in self.params.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.tensor(np.array(array), dtype=self.dtype, device=self.device)

    def _state(self, key: str) -> Arrays:
        states = {name: self.optimizer.state.get(w, {}) for name, w in self.weights.items()}
        return {name: as_float64(state[key]) for name, state in states.items() if key in state}


def _tensors(max_logits: Any) -> Any:
    if max_logits is None:
        return None
    if isinstance(max_logits, Mapping):
        return {name: torch.tensor(maxima) for name, maxima in max_logits.items()}
    return [_tensors(micro_batch) for micro_batch in max_logits]
