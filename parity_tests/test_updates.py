"""Each twin's updates against the oracle's and against the other twin's."""

import chex
import numpy as np
import pytest

from muon_parity import oracle
from muon_parity.oracle import Rule, relative_error
from muon_parity.problem import Problem
from parity_tests.support import (
    FIVE_STEP_PRESETS,
    FLOAT64,
    GAUSSIAN,
    PRESETS,
    TWINS,
    assert_close,
    assert_parity,
    cosine_rates,
    each_twin,
    every_kind,
    float32_limit,
    gaussian_and_real,
    slow,
)

SHAPES = {
    "square": (16, 16),
    "wide": (16, 48),
    "tall": (48, 16),
    "experts": (3, 16, 48),
    "embedding": (20, 8),
    "bias": (16,),
}
RULES = {
    "experts": Rule(inputs=1, outputs=2),
    "embedding": Rule("adamw"),
    "bias": Rule("adamw", decay=False),
}


@pytest.mark.parametrize(("dtype", "limit"), [("float32", float32_limit), ("float64", FLOAT64)])
@pytest.mark.slow
def test_a_hundred_steps_with_decay_and_a_schedule(dtype, limit):
    problem = gaussian_and_real(SHAPES, RULES, steps=100)
    options = {"weight_decay": 0.5, "adam_weight_decay": 0.3}
    run = assert_parity(problem, limit, dtype=dtype, learning_rate=cosine_rates(100), **options)

    states = run["oracle"].state.items()
    momentum = {name: state["momentum"] for name, state in states if "momentum" in state}
    for twin in TWINS:
        assert_close([run[twin.name].momentum], [momentum], limit)
        assert_close([run[twin.name].params], [run["oracle"].params], limit)


@pytest.mark.parametrize("preset", PRESETS)
def test_float64_on_every_kind_of_gradient(preset):
    assert_parity(every_kind((24, 80), 3), FLOAT64, dtype="float64", ns_coefficients=preset)


@pytest.mark.parametrize("method", ["auto", slow("standard"), slow("gram")])
@pytest.mark.parametrize("preset", FIVE_STEP_PRESETS)
def test_float32_on_every_kind_of_gradient(preset, method):
    assert_parity(every_kind((96, 32), 4), float32_limit, ns_coefficients=preset, ns_method=method)


def test_the_standard_method():
    assert_parity(every_kind((96, 32), 4), float32_limit, ns_method="standard")


@pytest.mark.parametrize("scaling", oracle.SCALINGS)
def test_scalings(scaling):
    assert_parity(
        Problem.random({"wide": (4, 12), "tall": (12, 4)}), GAUSSIAN, scaling=scaling, ns_steps=2
    )


@pytest.mark.parametrize("adam_rate", [0.03, cosine_rates(6, 0.5)], ids=["constant", "schedule"])
def test_adamw_has_its_own_options(adam_rate):
    assert_parity(
        Problem.random({"w": (4, 6), "gain": (6,), "scalar": ()}, steps=6),
        FLOAT64,
        dtype="float64",
        learning_rate=cosine_rates(6),
        adam_learning_rate=adam_rate,
        adam_b1=0.7,
        adam_b2=0.999,
        adam_eps=0.01,
        adam_weight_decay=0.2,
    )


def test_eps_is_the_floor_of_the_norm():
    assert_parity(Problem.random({"w": (6, 10)}), GAUSSIAN, eps=30.0)


def test_a_zero_gradient_only_decays():
    weights = {"w": np.ones((4, 12), np.float32)}
    problem = Problem(weights, {"w": Rule()}, [{"w": 0 * weights["w"]}])
    run = assert_parity(problem, GAUSSIAN, learning_rate=0.5, weight_decay=0.5)
    chex.assert_trees_all_equal(
        run["jax"].params, run["torch"].params, {"w": np.full((4, 12), 0.75)}
    )


@each_twin
def test_half_precision_momentum_stays_within_its_rounding(twin):
    problem = Problem.random({"w": (16, 48)}, steps=5)
    driver = twin(problem.params, problem.rules, 0.1, momentum_dtype="bfloat16")
    reference = oracle.Oracle(problem.params, problem.rules, 0.1)
    assert_close(problem.replay(driver), problem.replay(reference), 2e-2)
    assert 1e-4 < relative_error(driver.momentum["w"], reference.state["w"]["momentum"]) < 2**-7
