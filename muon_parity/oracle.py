"""Muon in float64 NumPy, written to be obviously right rather than fast.

Nothing here is shared with the twins, not even the coefficients, and the method differs too: the
twins multiply matrices, while the oracle applies the scalar polynomials to the singular values.
It routes nothing by itself: every parameter's `Rule` is spelled out.

Example:
    >>> weights = {"w": np.zeros((4, 8)), "b": np.zeros(4)}
    >>> oracle = Oracle(weights, {"w": Rule(), "b": Rule("adamw")}, learning_rate=0.02)
    >>> updates = oracle.step({"w": np.eye(4, 8), "b": np.ones(4)})
    >>> oracle.params["b"].round(6)
    array([-0.02, -0.02, -0.02, -0.02])
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Axes = int | tuple[int, ...]
Rate = float | np.ndarray | Callable[[int], Any]

_QUINTIC = (3.4445, -4.7750, 2.0315)
PRESETS = {
    "original": [_QUINTIC],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "you": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "deepseek_v4": [_QUINTIC] * 8 + [(2.0, -1.5, 0.5)] * 2,
}
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda fan_out, fan_in: 0.2 * math.sqrt(max(fan_out, fan_in)),
    "original": lambda fan_out, fan_in: math.sqrt(max(1, fan_out / fan_in)),
    "spectral": lambda fan_out, fan_in: math.sqrt(fan_out / fan_in),
    "none": lambda fan_out, fan_in: 1.0,
}


def as_float64(x: Any) -> np.ndarray:
    """Returns a float64 copy of a NumPy array, JAX array or torch tensor."""
    if hasattr(x, "detach"):
        x = x.detach().cpu().double().numpy()
    return np.array(x, dtype=np.float64)


def relative_error(actual: Any, expected: Any) -> float:
    """Returns |actual - expected| / |expected| in the Frobenius norm; infinity if not finite."""
    actual, expected = as_float64(actual), as_float64(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"Cannot compare shape {actual.shape} with shape {expected.shape}.")
    distance, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    if distance == 0:
        return 0.0
    return float(distance / size) if np.isfinite(distance) and size > 0 else math.inf


def rate_at(rate: Any, step: int) -> float:
    """Returns the learning rate of a step, counted from 0."""
    if callable(rate):
        return float(rate(step))
    return float(rate[step] if np.ndim(rate) else rate)


def coefficients(ns_coefficients: Any = "original", ns_steps: int | None = None) -> np.ndarray:
    """Returns one row (a, b, c) per step, for a preset, a triple or a list of triples."""
    if isinstance(ns_coefficients, str):
        rows, steps = PRESETS[ns_coefficients], 10 if ns_coefficients == "deepseek_v4" else 5
    elif np.ndim(ns_coefficients) == 1:
        rows, steps = [ns_coefficients], 5
    else:
        rows, steps = ns_coefficients, len(ns_coefficients)
    steps = steps if ns_steps is None else ns_steps
    return np.array([rows[min(step, len(rows) - 1)] for step in range(steps)])


def orthogonalize(
    x: Any,
    ns_coefficients: Any = "original",
    ns_steps: int | None = None,
    eps: float = 1e-15,
    preconditioning: str = "frobenius",
) -> np.ndarray:
    """Returns what exact Newton-Schulz steps make of each matrix in the last two axes of `x`."""
    x = as_float64(x)
    options = (ns_coefficients, ns_steps, eps, preconditioning)
    if x.ndim > 2:
        return np.stack([orthogonalize(matrix, *options) for matrix in x])
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T, *options).T
    if not np.isfinite(x).all():
        return np.full_like(x, np.nan)

    x /= max(np.linalg.norm(x), eps)
    if preconditioning == "aol":
        x /= np.sqrt(np.maximum(np.abs(x @ x.T).sum(axis=1, keepdims=True), eps))
    elif preconditioning == "schatten":
        x /= np.sqrt(np.maximum(np.linalg.norm(x @ x.T), eps))
    elif preconditioning != "frobenius":
        raise ValueError(f"Unknown preconditioning {preconditioning!r}.")
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    for a, b, c in coefficients(ns_coefficients, ns_steps):
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def _positions(shape: tuple[int, ...], *groups: Axes) -> np.ndarray:
    """Returns the flat index of every element, as (all other axes, one axis per group)."""
    groups_of_axes = [[int(axis) % len(shape) for axis in np.atleast_1d(g)] for g in groups]
    named = [axis for group in groups_of_axes for axis in group]
    others = [axis for axis in range(len(shape)) if axis not in named]
    sizes = [math.prod(shape[axis] for axis in group) for group in groups_of_axes]
    return np.arange(math.prod(shape)).reshape(shape).transpose(others + named).reshape(-1, *sizes)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one parameter is updated. The default is a Muon matrix stored as (out, in).

    Attributes:
        kind: "muon", "adamw" or "frozen".
        inputs: The axes that make up a matrix's columns.
        outputs: The axes that make up its rows. Axes in neither are a batch.
        split: A number of equal matrices along the outputs, or their sizes.
        interleave: How often the split's pattern repeats; block i of each repeat joins matrix i.
        decay: Whether weight decay applies.
    """

    kind: str = "muon"
    inputs: Axes = 1
    outputs: Axes = 0
    split: int | tuple[int, ...] = 1
    interleave: int = 1
    decay: bool = True

    def matrices(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields the flat indices of each (fan_out, fan_in) matrix of a parameter."""
        for whole in _positions(shape, self.outputs, self.inputs):
            sizes = self.split
            if isinstance(sizes, int):
                sizes = (len(whole) // (sizes * self.interleave),) * sizes
            owner = np.tile(np.repeat(range(len(sizes)), sizes), self.interleave)
            yield from (whole[owner == index] for index in range(len(sizes)))


@dataclasses.dataclass(frozen=True)
class Attention:
    """One attention layer, for QK-Clip.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key heads, if they are fewer.
        query: The output axes of the query's weight and bias, by parameter name.
        key: The same for the key.
        qkv: The same for a fused projection, whose rows are all q, all k, all v.
        interleaved: The fused rows are instead [q.., k, v] for each key head.
        rotary_dim: If positive, latent attention: a head's query rows are [content, rotary] and
            its key rows [content, value].
        layer_axis: The axis that scanned layers are stacked on, for (layers, heads) maxima.
    """

    heads: int
    kv_heads: int | None = None
    query: Mapping[str, Axes] = dataclasses.field(default_factory=dict)
    key: Mapping[str, Axes] = dataclasses.field(default_factory=dict)
    qkv: Mapping[str, Axes] = dataclasses.field(default_factory=dict)
    interleaved: bool = False
    rotary_dim: int = 0
    layer_axis: int = 0

    def clip(self, params: dict[str, np.ndarray], maxima: Any, threshold: float) -> None:
        """Rescales the projections in `params` in place, given each head's largest logit."""
        maxima = as_float64(maxima)
        maxima[~np.isfinite(maxima)] = 0
        groups = self.kv_heads or self.heads
        peaks = maxima.reshape(-1, groups, self.heads // groups).max(axis=-1)
        rows = {}
        for name, axes in {**self.query, **self.key, **self.qkv}.items():
            layers = self.layer_axis if maxima.ndim == 2 else ()
            rows[name] = _positions(params[name].shape, layers, axes).transpose(1, 2, 0)
        for layer, group in zip(*np.nonzero(peaks > threshold), strict=True):
            gamma = threshold / peaks[layer, group]
            for name, where, power in self._rows_of_group(rows, layer, group):
                params[name].flat[where] *= gamma**power

    def _rows_of_group(
        self, rows: Mapping[str, np.ndarray], layer: int, group: int
    ) -> Iterator[tuple[str, np.ndarray, float]]:
        """Yields (parameter, flat indices, power of gamma) for one key head and its queries."""
        groups = self.kv_heads or self.heads
        size = self.heads // groups
        content = None
        for name in self.query:
            for head in np.split(rows[name][layer], self.heads)[group * size : (group + 1) * size]:
                content = len(head) - self.rotary_dim
                yield name, head[:content], 0.5
                yield name, head[content:], 1.0
        for name in self.key:
            yield name, np.split(rows[name][layer], groups)[group][:content], 0.5
        for name in self.qkv:
            blocks = np.split(rows[name][layer], self.heads + 2 * groups)
            if self.interleaved:
                chosen = blocks[group * (size + 2) :][: size + 1]
            else:
                chosen = [*blocks[group * size : (group + 1) * size], blocks[self.heads + group]]
            yield name, np.concatenate(chosen), 0.5


@dataclasses.dataclass
class Oracle:
    """Muon and AdamW over a dict of named arrays; the options are those of `muon_jax.muon`.

    Attributes:
        params: The current weights, copied to float64.
        rules: Each parameter's rule; one that is left out gets `Rule()`.
        learning_rate: A number, an array with one rate per step, or a function of the step.
        attention: The layers for QK-Clip, under the names that `max_logits` uses.
        threshold: The largest logit that QK-Clip allows.
        state: By parameter name, its "momentum", or "adam_mu" and "adam_nu".
    """

    params: dict[str, Any]
    rules: Mapping[str, Rule] = dataclasses.field(default_factory=dict)
    learning_rate: Rate = 1e-3
    momentum: float = 0.95
    nesterov: bool = True
    weight_decay: float = 0.0
    scaling: str = "match_rms_adamw"
    ns_coefficients: Any = "original"
    ns_steps: int | None = None
    eps: float = 1e-15
    adam_learning_rate: Rate | None = None
    adam_b1: float = 0.9
    adam_b2: float = 0.95
    adam_eps: float = 1e-8
    adam_weight_decay: float = 0.0
    normuon: bool = False
    normuon_b2: float = 0.95
    normuon_eps: float = 1e-8
    cautious_weight_decay: bool = False
    preconditioning: str = "frobenius"
    skip_nonfinite: bool = False
    attention: Mapping[str, Attention] = dataclasses.field(default_factory=dict)
    threshold: float = 100.0

    def __post_init__(self) -> None:
        if unknown := set(self.rules) - set(self.params):
            raise ValueError(f"Rules name parameters that do not exist: {sorted(unknown)}.")
        self.params = {name: as_float64(weight) for name, weight in self.params.items()}
        self.state: dict[str, dict[Any, Any]] = {name: {} for name in self.params}
        self.count = self.skipped = 0

    def step(
        self,
        grads: Mapping[str, Any],
        max_logits: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
    ) -> dict[str, np.ndarray]:
        """Takes one step and returns how far each weight moved.

        Args:
            grads: Gradients by name. A parameter without one is left alone.
            max_logits: Each attention layer's maxima, or one such dict per micro-batch.
        """
        before = {name: weight.copy() for name, weight in self.params.items()}
        grads = {
            name: as_float64(grad)
            for name, grad in grads.items()
            if grad is not None and before[name].size and self._rule(name).kind != "frozen"
        }
        if self.skip_nonfinite and not all(np.isfinite(grad).all() for grad in grads.values()):
            self.skipped += 1
        else:
            for name, grad in grads.items():
                self._descend(name, grad)
            self._clip([max_logits] if isinstance(max_logits, Mapping) else max_logits)
            self.count += 1
        return {name: self.params[name] - before[name] for name in before}

    def _rule(self, name: str) -> Rule:
        return self.rules.get(name, Rule())

    def _descend(self, name: str, grad: np.ndarray) -> None:
        rule, weight, rate = self._rule(name), self.params[name], self.learning_rate
        if rule.kind == "muon":
            direction, decay = self._muon(grad, self.state[name], rule), self.weight_decay
        else:
            direction, decay = self._adam(grad, self.state[name]), self.adam_weight_decay
            rate = rate if self.adam_learning_rate is None else self.adam_learning_rate
        rate = rate_at(rate, self.count)
        mask = direction * weight >= 0 if self.cautious_weight_decay else 1
        self.params[name] = np.array(
            weight - rate * (direction + rule.decay * decay * mask * weight)
        )

    def _muon(self, grad: np.ndarray, state: dict[Any, Any], rule: Rule) -> np.ndarray:
        beta = self.momentum
        u = state["momentum"] = beta * state.get("momentum", 0) + (1 - beta) * grad
        if self.nesterov:
            u = beta * u + (1 - beta) * grad
        direction = np.zeros(grad.shape)
        for index, where in enumerate(rule.matrices(grad.shape)):
            x = orthogonalize(
                u.flat[where], self.ns_coefficients, self.ns_steps, self.eps, self.preconditioning
            )
            if self.normuon:
                b2, key = self.normuon_b2, ("normuon", index)
                state[key] = b2 * state.get(key, 0) + (1 - b2) * np.mean(x**2, axis=1)
                y = x / (np.sqrt(state[key])[:, None] + self.normuon_eps)
                x = y * np.linalg.norm(x) / np.linalg.norm(y) if y.any() else y
            direction.flat[where] = SCALINGS[self.scaling](*x.shape) * x
        return direction

    def _adam(self, grad: np.ndarray, state: dict[Any, Any]) -> np.ndarray:
        b1, b2 = self.adam_b1, self.adam_b2
        step = state["step"] = state.get("step", 0) + 1
        mu = state["adam_mu"] = b1 * state.get("adam_mu", 0) + (1 - b1) * grad
        nu = state["adam_nu"] = b2 * state.get("adam_nu", 0) + (1 - b2) * grad**2
        return mu / (1 - b1**step) / (np.sqrt(nu / (1 - b2**step)) + self.adam_eps)

    def _clip(self, micro_batches: Sequence[Mapping[str, Any]]) -> None:
        for name in {name for batch in micro_batches for name in batch}:
            seen = np.stack([as_float64(batch[name]) for batch in micro_batches if name in batch])
            maxima = np.where(np.isfinite(seen), seen, 0).max(axis=0)
            self.attention[name].clip(self.params, maxima, self.threshold)
