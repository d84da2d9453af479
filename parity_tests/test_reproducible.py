"""`reproducible=True` on one device: equal bits, whatever computes them."""

import contextlib

import chex
import jax
import numpy as np
import pytest
import torch

from muon_parity import gradients
from muon_parity.checks import oracle_for
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Rule
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver
from parity_tests.support import (
    PRESETS,
    TWINS,
    assert_close,
    cosine_rates,
    each_twin,
    every_kind,
    gaussian_and_real,
    slow,
)

pytestmark = pytest.mark.codegen

SHAPES = {"square": (24, 24), "wide": (24, 80), "tall": (80, 24)}


def bits(twin, problem, **options):
    """The bit patterns of the weights and the momentum after every step."""
    options = {"learning_rate": cosine_rates(100), "weight_decay": 0.1} | options
    driver = twin(problem.params, problem.rules, reproducible=True, **options)
    history = []
    for grads in problem.grads:
        driver.step(grads)
        history.append((driver.params, driver.momentum))
    chex.assert_tree_all_finite(history[-1])
    return jax.tree.map(lambda *steps: np.stack(steps).astype(np.float32).view(np.int32), *history)


def assert_twins_are_identical(problem, **options):
    chex.assert_trees_all_equal(*(bits(twin, problem, **options) for twin in TWINS))


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_a_hundred_steps_with_decay_and_a_schedule():
    assert not jax.config.jax_enable_x64
    assert_twins_are_identical(gaussian_and_real(SHAPES, {"tall": Rule(decay=False)}, steps=100))
    assert jax.numpy.zeros(1).dtype == np.float32


def test_without_the_option_the_bits_do_differ():
    problem = Problem.random({"w": (24, 80)}, steps=1)
    in_jax, in_torch = (problem.replay(twin(problem.params, problem.rules, 0.1)) for twin in TWINS)
    assert (in_jax[0]["w"] != in_torch[0]["w"]).any()


@pytest.mark.parametrize(
    "options",
    [
        *(slow({"ns_coefficients": preset}) for preset in PRESETS[1:]),
        slow({"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 7, "ns_method": "gram"}),
        {"nesterov": False, "scaling": "spectral", "learning_rate": 0.013, "ns_steps": 1},
        slow({"cautious_weight_decay": True, "skip_nonfinite": True, "ns_method": "standard"}),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.slow
def test_other_options_on_every_kind_of_gradient(options):
    assert_twins_are_identical(every_kind((20, 70), 8), **options)


@pytest.mark.parametrize("how", [{"jit": False}, {"x64": True}], ids=["eager", "x64"])
@pytest.mark.slow
def test_running_jax_eagerly_or_with_x64_changes_nothing(how):
    problem = Problem.random({"w": (12, 12)}, steps=5)
    expected = bits(TorchDriver, problem, ns_steps=2)
    chex.assert_trees_all_equal(bits(JaxDriver, problem, ns_steps=2, **how), expected)


@pytest.mark.slow
def test_thread_counts_change_nothing():
    problem = Problem.random({"w": (260, 600)}, kind="real", steps=2)
    expected = bits(JaxDriver, problem, ns_steps=2)
    for count in (1, 2, 3):
        with torch_threads(count):
            chex.assert_trees_all_equal(bits(TorchDriver, problem, ns_steps=2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(768, 3072), (1024, 1024), (8, 70_000)], ids=str)
def test_large_matrices(shape):
    assert_twins_are_identical(every_kind(shape, 2))


@each_twin
@pytest.mark.slow
def test_batching_splitting_and_transposing_change_nothing(twin):
    alone = Problem.random({"w": (12, 40)}, kind="real", steps=5)

    def crowd(arrays):
        w = arrays["w"]
        other = 1e3 * w[::-1, ::-1]
        return {
            "stack": np.stack([other, w]),
            "fused": np.vstack([other[:6], w[:6], other[6:], w[6:]]),
            "kernel": w.T,
        }

    rules = {
        "stack": Rule(inputs=2, outputs=1),
        "fused": Rule(split=2, interleave=2),
        "kernel": Rule(inputs=0, outputs=1),
    }
    crowded = Problem(crowd(alone.params), rules, [crowd(grads) for grads in alone.grads])
    for ours, expected in zip(bits(twin, crowded), bits(TorchDriver, alone), strict=True):
        np.testing.assert_array_equal(ours["stack"][:, 1], expected["w"])
        np.testing.assert_array_equal(ours["fused"][:, np.r_[6:12, 18:24]], expected["w"])
        np.testing.assert_array_equal(ours["kernel"].swapaxes(1, 2), expected["w"])


@pytest.mark.parametrize("columns", [20, 520], ids=["plain", "reflected"])
@pytest.mark.slow
def test_tiny_subnormal_huge_and_zero_values(columns):
    grad = gradients.gaussian((8, columns), 12).astype(np.float64)
    scales = {f"1e{power}": 10.0**power for power in (-44, -40, -38, -37, -36, -30, -16, 30, 37)}
    scales["zero"] = 0.0
    scales["mixed"] = np.logspace(-44, 0, 8 * columns).reshape(8, columns)
    scales["fading"] = 1e-36 * (np.arange(12) == 0)[:, None, None]
    history = {name: (grad * scale).astype(np.float32) for name, scale in scales.items()}
    weights = (grad[0] * np.logspace(-44, 0, 8)[:, None]).astype(np.float32)
    problem = Problem(
        params=dict.fromkeys(history, weights),
        rules=dict.fromkeys(history, Rule()),
        grads=[{name: history[name][step] for name in history} for step in range(12)],
    )
    assert_twins_are_identical(problem, momentum=0.5, ns_steps=2)


def test_the_error_against_float64():
    problem, options = every_kind((64, 192), 3), {"learning_rate": 0.1, "weight_decay": 0.1}
    driver = TorchDriver(problem.params, problem.rules, reproducible=True, **options)
    assert_close(problem.replay(driver), problem.replay(oracle_for(problem, **options)), 1e-3)
