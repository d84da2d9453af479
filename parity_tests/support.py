"""The three-way comparison that most parity tests make."""

import itertools

import numpy as np
import pytest

from muon_parity import gradients
from muon_parity.checks import oracle_for
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Rule, relative_error
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver

# Written out here, so that loosening the command's limits cannot loosen the tests.
FLOAT64, GAUSSIAN, ILL_CONDITIONED = 1e-10, 2e-5, 1e-3
FIVE_STEP_PRESETS = ["original", "polar_express", "you"]
PRESETS = [*FIVE_STEP_PRESETS, "deepseek_v4"]

TWINS = (JaxDriver, TorchDriver)
each_twin = pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.name)


def slow(*values):
    """Marks one case of a parametrized test as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(actual, expected, limit, label=""):
    """Compares two runs update by update. `limit` is a number, or a function of the name."""
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            error = relative_error(ours[name], theirs[name])
            allowed = limit(name) if callable(limit) else limit
            assert error <= allowed, f"{label}: {name} is off by {error:.2e} at step {step}"


def assert_parity(problem, limit, **options):
    """Holds each twin's updates against the oracle's and against the other twin's."""
    options = {"learning_rate": 0.1} | options
    optimizers = {twin.name: twin(problem.params, problem.rules, **options) for twin in TWINS}
    optimizers["oracle"] = oracle_for(problem, **options)
    runs = {name: problem.replay(optimizer) for name, optimizer in optimizers.items()}
    for one, other in itertools.combinations(runs, 2):
        assert_close(runs[one], runs[other], limit, f"{one} against {other}")
    return optimizers


def every_kind(shape, steps):
    """A problem with one matrix for each kind of gradient, named after it."""
    history = {kind: draw(shape, steps, 0) for kind, draw in gradients.KINDS.items()}
    return Problem(
        params={kind: np.zeros(shape, np.float32) for kind in history},
        rules=dict.fromkeys(history, Rule()),
        grads=[{kind: history[kind][step] for kind in history} for step in range(steps)],
    )


def gaussian_and_real(shapes, rules, steps):
    """A problem with every parameter twice, under "gaussian." and "real.": one compilation."""
    merged = Problem({}, {}, [{} for _ in range(steps)])
    for kind in ("gaussian", "real"):
        part = Problem.random(shapes, rules, kind=kind, steps=steps)
        for ours, theirs in zip(
            [merged.params, merged.rules, *merged.grads],
            [part.params, part.rules, *part.grads],
            strict=True,
        ):
            ours.update({f"{kind}.{name}": value for name, value in theirs.items()})
    return merged


def float32_limit(name):
    return GAUSSIAN if name.startswith("gaussian") else ILL_CONDITIONED


def cosine_rates(steps, peak=0.1):
    """A short warm-up, then a cosine down to a fifth of the peak, as float32."""
    step = np.arange(steps)
    cosine = 0.6 + 0.4 * np.cos(np.pi * step / steps)
    return (peak * np.minimum((step + 1) / 4, 1) * cosine).astype(np.float32)
