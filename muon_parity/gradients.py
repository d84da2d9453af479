"""Seeded gradients for one matrix, from the easy to the nearly singular.

Gaussian matrices are well conditioned and hide every instability of the iteration, so a check
needs the other kinds too. Each function returns a float32 array of shape (steps, rows, columns),
and needs NumPy alone.
"""

import functools
import pydoc_data.topics
from collections.abc import Callable

import numpy as np

Shape = tuple[int, int]

_ALPHABET, _CONTEXT, _BATCH, _WARM_UP = 128, 4, 256, 20


def gaussian(shape: Shape, steps: int, seed: int = 0) -> np.ndarray:
    """Returns independent standard normal entries."""
    return np.random.default_rng(seed).standard_normal((steps, *shape), dtype=np.float32)


def low_rank(shape: Shape, steps: int, seed: int = 0, rank: int = 4) -> np.ndarray:
    """Returns gradients that share a few singular vectors, so their momentum has that rank too."""
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(shape[0], rank)), rng.normal(size=(rank, shape[1]))
    strengths = rng.uniform(0.5, 1.5, size=(steps, 1, rank))
    return (left * strengths @ right).astype(np.float32)


def rank_one(shape: Shape, steps: int, seed: int = 0) -> np.ndarray:
    """Returns multiples of one outer product."""
    return low_rank(shape, steps, seed, rank=1)


def constant(shape: Shape, steps: int, seed: int = 0) -> np.ndarray:
    """Returns matrices of equal entries, whose rounding errors all point the same way."""
    values = np.random.default_rng(seed).uniform(0.5, 1.5, size=(steps, 1, 1))
    return np.broadcast_to(values, (steps, *shape)).astype(np.float32)


@functools.cache
def real(shape: Shape, steps: int, seed: int = 0) -> np.ndarray:
    """Returns the gradients of a language model's hidden layer while Adam trains it.

    The model predicts the next character of Python's built-in documentation from the last four,
    through an embedding, a hidden layer of the given (out, in) shape and a head.
    """
    rng = np.random.default_rng(seed)
    text = "".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore")
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), _CONTEXT + 1)
    shapes = [(shape[1], _CONTEXT * _ALPHABET), shape, (_ALPHABET, shape[0])]
    weights = [
        rng.standard_normal(size, dtype=np.float32) / fan_in**0.5
        for size, fan_in in zip(shapes, (_CONTEXT, shape[1], shape[0]), strict=True)
    ]
    moments = [np.zeros((2, *size), np.float32) for size in shapes]
    history = []
    for step in range(1, _WARM_UP + steps + 1):
        grads = _backpropagate(weights, windows[rng.integers(len(windows), size=_BATCH)])
        history.append(grads[1])
        for weight, grad, (mean, square) in zip(weights, grads, moments, strict=True):
            mean += 0.1 * (grad - mean)
            square += 0.1 * (grad**2 - square)
            weight -= 3e-3 / (1 - 0.9**step) ** 0.5 * mean / (np.sqrt(square) + 1e-8)
    recorded = np.stack(history[_WARM_UP:])
    recorded.flags.writeable = False  # Every caller gets this same array.
    return recorded


def _backpropagate(weights: list[np.ndarray], windows: np.ndarray) -> list[np.ndarray]:
    """Returns the gradients of the cross-entropy of each window's last character."""
    embedding, hidden, head = weights
    one_hot = np.eye(_ALPHABET, dtype=np.float32)[windows]
    context, target = one_hot[:, :-1].reshape(len(windows), -1), one_hot[:, -1]
    embedded = np.tanh(context @ embedding.T)
    features = np.maximum(embedded @ hidden.T, 0)
    logits = features @ head.T
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits = (odds / odds.sum(axis=1, keepdims=True) - target) / len(windows)
    d_features = d_logits @ head * (features > 0)
    d_embedded = d_features @ hidden * (1 - embedded**2)
    return [d_embedded.T @ context, d_features.T @ embedded, d_logits.T @ features]


KINDS: dict[str, Callable[[Shape, int, int], np.ndarray]] = {
    "gaussian": gaussian,
    "real": real,
    "low rank": low_rank,
    "rank one": rank_one,
    "constant": constant,
}
