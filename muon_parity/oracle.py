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
import fnmatch
import fractions
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muon_parity import rounding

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
    """Returns the learning rate, or another such number, of a step, counted from 0."""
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


def _svd(x: np.ndarray) -> Any:
    return np.linalg.svd(x, full_matrices=False)


def gram_svd(x: np.ndarray) -> Any:
    """Returns a wide matrix's SVD in half the time. It suits matrices of full rank."""
    squares, u = np.linalg.eigh(x @ x.T)
    s = np.sqrt(np.maximum(squares, 1e-30))
    return u, s, (u / s).T @ x


def orthogonalize(
    x: Any,
    ns_coefficients: Any = "original",
    ns_steps: int | None = None,
    eps: float = 1e-15,
    preconditioning: str = "frobenius",
    svd: Callable[[np.ndarray], Any] = _svd,
) -> np.ndarray:
    """Returns what exact Newton-Schulz steps make of each matrix in the last two axes of `x`."""
    x = as_float64(x)
    options = (ns_coefficients, ns_steps, eps, preconditioning, svd)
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
    u, s, vt = svd(x)
    for a, b, c in coefficients(ns_coefficients, ns_steps):
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x) if x.any() else x


def _rms(x: Any) -> float:
    return math.sqrt(np.mean(np.square(x)))


def _factor(factors: Mapping[str, Any], name: str, rank: int) -> np.ndarray:
    x = as_float64(next((x for glob, x in factors.items() if fnmatch.fnmatchcase(name, glob)), 1))
    return x.reshape(x.shape + (1,) * (rank - x.ndim))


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
        learning_rate: A number, an array with one rate per step, or a function of the step. Each
            decay and epsilon may be one too.
        attention: The layers for QK-Clip, under the names that `max_logits` uses.
        threshold: The largest logit that QK-Clip allows.
        lr_scale: Globs over names, each with a factor for the rate. The first match counts. An
            array goes along the parameter's first axes, where a length of 1 broadcasts.
        weight_decay_scale: The same for the weight decay.
        state: By parameter name, its "momentum", or "adam_mu" and "adam_nu".
        stochastic_rounding: Whether to round all weights at random, to `weight_dtype`.
        weight_dtype: "bfloat16" or "float16".
        svd: What decomposes a wide matrix.
        figures: With `diagnostics`, each Muon parameter's latest figures.
    """

    params: dict[str, Any]
    rules: Mapping[str, Rule] = dataclasses.field(default_factory=dict)
    learning_rate: Rate = 1e-3
    momentum: Rate = 0.95
    nesterov: bool = True
    weight_decay: Rate = 0.0
    scaling: str | float | Callable[..., float] = "match_rms_adamw"
    ns_coefficients: Any = "original"
    ns_steps: int | None = None
    eps: Rate = 1e-15
    adam_learning_rate: Rate | None = None
    adam_b1: Rate = 0.9
    adam_b2: Rate = 0.95
    adam_eps: Rate = 1e-8
    adam_weight_decay: Rate = 0.0
    normuon: bool = False
    normuon_b2: Rate = 0.95
    normuon_eps: Rate = 1e-8
    cautious_weight_decay: bool = False
    preconditioning: str = "frobenius"
    skip_nonfinite: bool = False
    attention: Mapping[str, Attention] = dataclasses.field(default_factory=dict)
    threshold: float = 100.0
    lr_scale: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    weight_decay_scale: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dion_fraction: float | None = None
    hyperball: bool = False
    momentum_dtype: Any = None
    adam_dtype: Any = None
    wire_dtype: Any = None
    stochastic_rounding: bool | None = None
    weight_dtype: str = "bfloat16"
    diagnostics: bool = False
    adam_eps_root: Rate | None = None
    svd: Callable[[np.ndarray], Any] = _svd

    def __post_init__(self) -> None:
        if unknown := set(self.rules) - set(self.params):
            raise ValueError(f"Rules name parameters that do not exist: {sorted(unknown)}.")
        self.params = {name: as_float64(weight) for name, weight in self.params.items()}
        self.state: dict[str, dict[Any, Any]] = {name: {} for name in self.params}
        self.count = self.skipped = 0
        self.figures: dict[str, dict[str, float]] = {}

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
            for name in grads if self.stochastic_rounding else ():
                self.params[name] = self._at_random(
                    self.params[name], name, "weight", self.weight_dtype
                )
            self.count += 1
        return {name: self.params[name] - before[name] for name in before}

    def _rule(self, name: str) -> Rule:
        return self.rules.get(name, Rule())

    def _now(self, number: Rate | None) -> float:
        return 0.0 if number is None else rate_at(number, self.count)

    def _descend(self, name: str, grad: np.ndarray) -> None:
        rule, weight, state = self._rule(name), self.params[name], self.state[name]
        state["step"] = state.get("step", 0) + 1
        is_muon = rule.kind == "muon"
        rate = self.learning_rate
        if is_muon:
            direction, decay = self._muon(name, grad), 0.0 if self.hyperball else self.weight_decay
        else:
            direction, decay = self._adam(name, grad), self.adam_weight_decay
            rate = rate if self.adam_learning_rate is None else self.adam_learning_rate
        rate = self._now(rate) * _factor(self.lr_scale, name, weight.ndim)
        decay = self._now(decay) * _factor(self.weight_decay_scale, name, weight.ndim)
        mask = direction * weight >= 0 if self.cautious_weight_decay else 1
        new = self.params[name] = np.array(
            weight - rate * (direction + rule.decay * decay * mask * weight)
        )
        for index, where in enumerate(
            rule.matrices(new.shape) if is_muon and self.hyperball else ()
        ):
            new.flat[where] = state["radius", index] * _unit(new.flat[where])

    def _muon(self, name: str, grad: np.ndarray) -> np.ndarray:
        state, weight = self.state[name], self.params[name]
        momentum = state["momentum"] = state.get("momentum", 0) + np.zeros(grad.shape)
        direction, singular_values = np.zeros(grad.shape), []
        for index, where in enumerate(self._rule(name).matrices(grad.shape)):
            momentum.flat[where], u, chosen = self._advance(momentum.flat[where], grad.flat[where])
            if "int8" in str(self.momentum_dtype):
                momentum.flat[where] = rounding.int8(momentum.flat[where], state["step"])
            x = np.zeros(where.shape)
            x[chosen] = orthogonalize(
                self._sent(u, state["step"]),
                *(self.ns_coefficients, self.ns_steps, self._now(self.eps), self.preconditioning),
                self.svd,
            )
            if self.diagnostics:
                singular_values += [*np.linalg.svd(np.nan_to_num(x[chosen]), compute_uv=False)]
            x = self._sent(x, state["step"])
            if self.normuon:
                x = self._normuon(x, state, ("normuon", index))
            if self.hyperball:
                radius = state.setdefault(("radius", index), np.linalg.norm(weight.flat[where]))
                direction.flat[where] = radius * _unit(x)
            else:
                direction.flat[where] = self._scale(*where.shape) * x
        if self.diagnostics:
            self.figures[name] = {
                "update_rms": _rms(direction),
                "weight_rms": _rms(weight),
                "momentum_norm": float(np.linalg.norm(momentum)),
                "orthogonality_error": _rms(np.square(singular_values) - 1),
            }
        return direction

    def _advance(self, old: np.ndarray, grad: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Returns a matrix's new momentum, what to orthogonalize, and where that lies in it."""
        beta = self._now(self.momentum)
        if self.dion_fraction is None:
            new = beta * old + (1 - beta) * grad
            return new, beta * new + (1 - beta) * grad if self.nesterov else new, ...
        new, by_rows = old + (1 - beta) * grad, old.shape[0] <= old.shape[1]
        norms = np.array([math.fsum(abs(line)) for line in (new if by_rows else new.T)])
        count = math.ceil(fractions.Fraction(str(self.dion_fraction)) * len(norms))
        lines = np.argsort(-np.where(np.isnan(norms), np.inf, norms), kind="stable")[:count]
        chosen = np.s_[np.sort(lines), :] if by_rows else np.s_[:, np.sort(lines)]
        u = new[chosen]
        new[chosen] *= beta
        return new, u, chosen

    def _sent(self, x: np.ndarray, step: int) -> np.ndarray:
        return rounding.int8(x, step) if "int8" in str(self.wire_dtype) else x

    def _normuon(self, x: np.ndarray, state: dict[Any, Any], key: Any) -> np.ndarray:
        old, b2 = state.get(key, 0), self._now(self.normuon_b2)
        state[key] = b2 * old + (1 - b2) * np.mean(x**2, axis=1)
        if self.dion_fraction is not None:
            state[key] = np.where(x.any(axis=1), state[key], old)
        y = x / (np.sqrt(state[key])[:, None] + self._now(self.normuon_eps))
        return np.linalg.norm(x) * _unit(y)

    def _at_random(self, x: np.ndarray, name: str, slot: str, dtype: str) -> np.ndarray:
        return rounding.at_random(x, slot, self.state[name]["step"], dtype)

    def _scale(self, fan_out: int, fan_in: int) -> float:
        if isinstance(self.scaling, str):
            return SCALINGS[self.scaling](fan_out, fan_in)
        if callable(self.scaling):
            if {"fan_in", "fan_out"} <= _argument_names(self.scaling):
                return self.scaling(fan_in=fan_in, fan_out=fan_out)
            return self.scaling(fan_in, fan_out)
        orthogonal = np.eye(fan_out, fan_in)
        return self.scaling / math.sqrt(np.mean(orthogonal**2))

    def _adam(self, name: str, grad: np.ndarray) -> np.ndarray:
        b1, b2, state = self._now(self.adam_b1), self._now(self.adam_b2), self.state[name]
        step = state["step"]
        mu = state["adam_mu"] = b1 * state.get("adam_mu", 0) + (1 - b1) * grad
        nu = state["adam_nu"] = b2 * state.get("adam_nu", 0) + (1 - b2) * grad**2
        for slot in ("adam_mu", "adam_nu") if "bfloat16" in str(self.adam_dtype) else ():
            state[slot] = self._at_random(state[slot], name, slot, "bfloat16")
        root = np.sqrt(nu / (1 - b2**step) + self._now(self.adam_eps_root))
        return mu / (1 - b1**step) / (root + self._now(self.adam_eps))

    def _clip(self, micro_batches: Sequence[Mapping[str, Any]]) -> None:
        for name in {name for batch in micro_batches for name in batch}:
            seen = np.stack([as_float64(batch[name]) for batch in micro_batches if name in batch])
            maxima = np.where(np.isfinite(seen), seen, 0).max(axis=0)
            self.attention[name].clip(self.params, maxima, self.threshold)


def _argument_names(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # A builtin, such as max.
        return set()
