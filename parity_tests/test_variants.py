"""The variants on one device, alone and together, master weights and skipped steps."""

import chex
import numpy as np
import pytest

from muon_parity.checks import oracle_for
from muon_parity.oracle import Oracle, Rule, relative_error
from muon_parity.problem import Problem, worst_error
from parity_tests.support import (
    FLOAT64,
    GAUSSIAN,
    assert_close,
    assert_parity,
    cosine_rates,
    each_twin,
    every_kind,
    float32_limit,
    slow,
)
from tests import variant_cases
from tests.variant_cases import CASES

SHAPES = {"square": (8, 8), "wide": (8, 16), "fused": (2, 8, 24), "gain": (8,)}
RULES = {"fused": Rule(inputs=1, outputs=2, split=(8, 4), interleave=2)}
VARIANTS = {
    "normuon": {"normuon": True, "normuon_b2": 0.8, "normuon_eps": 1e-3},
    "cautious": {"cautious_weight_decay": True},
    "aol": {"preconditioning": "aol", "ns_steps": 4},
    "schatten": {"preconditioning": "schatten"},
    "together": {"normuon": True, "cautious_weight_decay": True, "preconditioning": "aol"},
}
DECAY = {"weight_decay": 0.3, "adam_weight_decay": 0.2}


@pytest.mark.parametrize(
    "variant", ["normuon", "cautious", slow("aol"), slow("schatten"), "together"]
)
def test_variants_in_float64(variant):
    problem = Problem.random(SHAPES, RULES, kind="real", steps=20)
    options = {"learning_rate": cosine_rates(20), **DECAY}
    run = assert_parity(problem, FLOAT64, dtype="float64", **options, **VARIANTS[variant])

    plain = Oracle(problem.params, problem.rules, **options)
    problem.replay(plain)
    assert worst_error([run["oracle"].params], [plain.params]) > 1e-2


@each_twin
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_newer_variants_with_the_older_ones_and_a_skipped_step(twin, case):
    options = CASES[case] | {"learning_rate": cosine_rates(8, 0.01), **DECAY}
    if case in ("together", "all"):
        options |= VARIANTS["together"]
    problem = Problem.random(SHAPES, RULES, steps=8).in_bfloat16()
    problem.grads[3]["wide"][1, 1] = np.inf
    options |= {"skip_nonfinite": True, "dtype": variant_cases.dtype_for(options)}
    driver, oracle = twin(problem.params, problem.rules, **options), oracle_for(problem, **options)
    for grads in problem.grads:
        before, oracle.params = driver.params, driver.params
        driver.step(grads)
        oracle.step(grads)
        variant_cases.assert_same_step(before, driver.params, oracle.params, options)
        if options.get("diagnostics"):
            variant_cases.assert_same_figures(driver.figures, oracle.figures)


@each_twin
@pytest.mark.parametrize("case", ["dion2", "hyperball", "int8 momentum", "int8 wire"])
def test_a_variant_without_exact_arithmetic_refuses_to_be_reproducible(twin, case):
    with pytest.raises(ValueError, match=f"reproducible.*{next(iter(CASES[case]))}"):
        twin({"w": np.ones((2, 2))}, {"w": Rule()}, reproducible=True, **CASES[case])


@pytest.mark.parametrize("variant", ["normuon", "aol", "schatten"])
def test_variants_in_float32_on_every_kind_of_gradient(variant):
    assert_parity(every_kind((160, 48), 3), float32_limit, **VARIANTS[variant])


def test_cautious_decay_in_float32():
    problem = Problem.random({"w": (8, 24), "gain": (8,)}, steps=5)
    assert_parity(problem, GAUSSIAN, cautious_weight_decay=True, **DECAY)


@pytest.mark.parametrize("variant", ["together", "schatten"])
def test_variants_survive_zero_gradients_and_dead_neurons(variant):
    problem = Problem.random({"w": (8, 24)})
    problem.grads[0]["w"][:] = 0
    for grads in problem.grads:
        grads["w"][:, 5] = grads["w"][-1] = 0
    assert_parity(problem, GAUSSIAN, **VARIANTS[variant])


@each_twin
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.codegen
@pytest.mark.slow
def test_master_weights_track_float32_where_half_precision_stalls(dtype, twin):
    rng = np.random.default_rng(0)

    def eighths(low, high):  # Exact in every dtype, so that all runs see the same numbers.
        return {"w": rng.integers(low, high, (16, 24)) / 8, "gain": rng.integers(low, high, 16) / 8}

    start, drift = eighths(1, 4), eighths(-8, 9)
    grads = [{name: drift[name] + x for name, x in eighths(-4, 5).items()} for _ in range(200)]
    problem = Problem(start, {"w": Rule(), "gain": Rule("adamw")}, grads)
    options = {"learning_rate": 1e-5, **DECAY}
    exact = Oracle(start, problem.rules, **options)
    full = twin(start, problem.rules, **options)
    mixed = twin(start, problem.rules, dtype=dtype, master_weights=True, **options)
    half = twin(start, problem.rules, dtype=dtype, stochastic_rounding=False, **options)
    for optimizer in (exact, full, mixed, half):
        problem.replay(optimizer)

    def travel(weights):
        return {name: weights[name] - start[name] for name in start}

    # A step of about 1e-5 is rounded once or twice by up to 1.5e-8, even in float32.
    assert_close([travel(mixed.master)], [travel(full.params)], 3e-3)
    assert_close([travel(mixed.master)], [travel(exact.params)], 3e-3)
    assert relative_error(travel(half.params)["w"], travel(exact.params)["w"]) > 0.9
    rounded = twin(mixed.master, problem.rules, dtype=dtype).params
    chex.assert_trees_all_equal(mixed.params, rounded)
    assert travel(mixed.params)["gain"].any()


@each_twin
def test_float32_parameters_need_no_master_copy(twin):
    problem = Problem.random({"w": (4, 6), "gain": (6,)})
    driver = twin(problem.params, problem.rules, 0.1, master_weights=True)
    expected = problem.replay(Oracle(problem.params, problem.rules, 0.1))
    assert_close(problem.replay(driver), expected, GAUSSIAN)
    assert driver.master == {}


def test_a_non_finite_step_is_skipped_and_counted():
    problem = Problem.random({"w": (8, 24), "other": (8, 24), "gain": (8,)}, steps=7)
    problem.grads[0]["w"][1, 2] = np.nan
    problem.grads[2]["gain"][3] = np.inf
    problem.grads[5]["other"][0, 0] = -np.inf
    options = {"learning_rate": cosine_rates(7), "normuon": True, **DECAY}
    run = assert_parity(problem, GAUSSIAN, skip_nonfinite=True, **options)
    assert run["jax"].skipped == run["torch"].skipped == 3

    undisturbed = Oracle(problem.params, problem.rules, **options)
    for step in (1, 3, 4, 6):
        undisturbed.step(problem.grads[step])
    chex.assert_trees_all_equal(run["oracle"].params, undisturbed.params)


def test_a_huge_finite_gradient_is_not_skipped():
    problem = Problem.random({"w": (8, 24)}, steps=1)
    problem.grads[0]["w"][:] *= 5e37
    run = assert_parity(problem, GAUSSIAN, skip_nonfinite=True)
    assert run["jax"].skipped == run["torch"].skipped == 0
