"""Eight-bit momentum and wire, and stochastic rounding: their errors must average out."""

import warnings

import numpy as np
import pytest

from muon_parity.oracle import Oracle, Rule, relative_error
from muon_parity.problem import Problem
from parity_tests.support import assert_close, each_twin, slow


def travel(optimizer, grads, steps):
    start = dict(optimizer.params)
    for _ in range(steps):
        optimizer.step(grads)
    return {name: x - start[name] for name, x in optimizer.params.items()}


@each_twin
@pytest.mark.parametrize("keyword", ["momentum_dtype", "wire_dtype"])
@pytest.mark.slow
def test_int8_errors_do_not_build_up_under_a_constant_gradient(twin, keyword):
    problem = Problem.random({"w": (8, 24)})
    exact = Oracle(problem.params, problem.rules)
    rounded = twin(problem.params, problem.rules, **{keyword: "int8"})

    def error(steps):
        ours, theirs = (travel(x, problem.grads[0], steps)["w"] for x in (rounded, exact))
        return relative_error(ours, theirs)

    error(100)
    one_step = error(1)
    assert 1e-3 < one_step < 0.1
    assert error(300) < one_step / 5


@each_twin
def test_int8_momentum_dies_away(twin):
    problem = Problem.random({"w": (8, 24)})
    driver = twin(problem.params, problem.rules, momentum_dtype="int8")
    driver.step(problem.grads[0])
    travel(driver, {"w": np.zeros((8, 24))}, 200)
    largest = abs(problem.grads[0]["w"]).max()
    assert abs(driver.step({"w": np.zeros((8, 24))})["w"]).max() > 0
    state = (
        driver.state.slots if twin.name == "jax" else driver.optimizer.state[driver.weights["w"]]
    )
    scales = state["momentum_scale"]
    scales = np.asarray(scales["w"] if twin.name == "jax" else scales)
    assert scales.max() < 2 * 0.05 * largest * 0.95**200


@each_twin
@pytest.mark.parametrize(
    "options",
    [{"momentum_dtype": "int8"}, {"wire_dtype": "int8"}, {"dion_fraction": 0.25}],
    ids=str,
)
def test_a_nan_is_never_rounded_or_chosen_away(twin, options):
    problem = Problem.random({"w": (8, 24)}, steps=1)
    problem.grads[0]["w"][3, 3] = np.nan
    (updates,) = problem.replay(twin(problem.params, problem.rules, **options))
    assert np.isnan(updates["w"][3]).all()


def share(moved, wanted):
    """How much of the wanted movement took place."""
    return np.vdot(moved, wanted) / np.vdot(wanted, wanted)


@each_twin
@pytest.mark.codegen
@pytest.mark.slow
def test_stochastic_rounding_follows_float32_where_the_nearest_stalls(twin):
    problem = Problem.random({"w": (32, 64), "gain": (2048,)}).in_bfloat16()
    given, grads = (problem.params, problem.rules, 1e-5), problem.grads[0]
    exact = travel(Oracle(*given), grads, 200)
    nearest, at_random = (
        travel(twin(*given, dtype="bfloat16", stochastic_rounding=x), grads, 200)
        for x in (False, True)
    )
    for name, wanted in exact.items():
        assert share(nearest[name], wanted) < 0.3
        assert share(at_random[name], wanted) == pytest.approx(1, abs=0.03)
        outwards = (at_random[name] - wanted) * np.sign(problem.params[name])
        assert abs(outwards.mean()) < 0.03 * abs(wanted).mean()


@each_twin
@pytest.mark.parametrize(
    "dtype, size, rate, decay",
    [
        ("bfloat16", 1, 2e-5, 0.0),
        ("float16", 1, 1e-5, 0.0),
        slow("float16", 1e-5, 1e-8, 0.0),
        ("bfloat16", 1, 2e-5, 0.1),
        slow("float16", 1, 1e-5, 0.1),
    ],
    ids=["bfloat16", "float16", "subnormals", "bfloat16 decay alone", "float16 decay alone"],
)
@pytest.mark.codegen
@pytest.mark.filterwarnings("error::UserWarning")
def test_half_precision_weights_learn_by_default(twin, dtype, size, rate, decay):
    problem = Problem.random({"w": (8, 4096), "gain": (32768,)}, steps=1).in_bfloat16()
    start = {"w": np.full((8, 4096), 0.02 * size), "gain": np.full(32768, 1.0 * size)}
    grads = {name: grad * (not decay) for name, grad in problem.grads[0].items()}
    options = {"weight_decay": decay, "adam_weight_decay": decay}
    driver = twin(start, problem.rules, rate, dtype=dtype, **options)
    exact = travel(Oracle(driver.params, problem.rules, rate, **options), grads, 200)
    for name, moved in travel(driver, grads, 200).items():
        assert share(moved, exact[name]) == pytest.approx(1, abs=0.1), name


@each_twin
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.codegen
def test_the_default_rounds_with_the_oracles_bits_at_every_size(twin, dtype):
    """A decay by a power of two is exact in float32, so not one entry may differ."""
    sizes = np.geomspace(1e-8, 6e4, 1024) * (-1) ** np.arange(1024)
    start = {"w": sizes.reshape(16, 64), "gain": np.append(sizes, 0)}
    rules, zeros = {"w": Rule(), "gain": Rule("adamw")}, {n: 0 * x for n, x in start.items()}
    options = {"learning_rate": 1.0, "weight_decay": 2.0**-12, "adam_weight_decay": 2.0**-12}
    driver = twin(start, rules, dtype=dtype, **options)
    oracle = Oracle(driver.params, rules, stochastic_rounding=True, weight_dtype=dtype, **options)
    moved = travel(driver, zeros, 3)
    np.testing.assert_equal(moved, travel(oracle, zeros, 3))
    assert all((x != 0).mean() > 0.05 for x in moved.values())


@each_twin
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16", "adam_dtype": "bfloat16"}, {"dtype": "float16"}], ids=str
)
def test_copies_of_a_tied_weight_stay_equal(twin, options):
    problem = Problem.random({"w": (8, 16), "table": (8, 16)}, {"table": Rule("adamw")}, steps=1)

    def twice(named):
        return {f"{copy}.{name}": x for name, x in named.items() for copy in ("one", "other")}

    driver = twin(twice(problem.params), twice(problem.rules), 2e-5, **options)
    moved = travel(driver, twice(problem.grads[0]), 100)
    for name in problem.params:
        np.testing.assert_array_equal(moved[f"one.{name}"], moved[f"other.{name}"])
        assert (moved[f"one.{name}"] != 0).mean() > 0.5


@each_twin
def test_master_weights_are_rounded_to_the_nearest(twin):
    problem = Problem.random({"w": (8, 16), "gain": (64,)}).in_bfloat16()
    driver = twin(problem.params, problem.rules, 1e-4, dtype="bfloat16", master_weights=True)
    problem.replay(driver)
    np.testing.assert_equal(
        driver.params, twin(driver.master, problem.rules, dtype="bfloat16").params
    )
    assert all((driver.master[name] != x).all() for name, x in problem.params.items())


@each_twin
def test_a_half_precision_gain_learns_beside_reproducible_matrices(twin):
    start, grads = {"gain": np.ones(8192)}, {"gain": np.ones(8192)}
    with warnings.catch_warnings(action="ignore"):  # That there is no matrix.
        driver = twin(start, {"gain": Rule("adamw")}, 1e-4, dtype="bfloat16", reproducible=True)
    assert travel(driver, grads, 20)["gain"].mean() == pytest.approx(-2e-3, rel=0.1)


@each_twin
@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_the_momentum_that_the_refusal_of_float16_advises_holds_any_gradient(twin, scale):
    problem = Problem.random({"w": (8, 16)})
    problem = Problem(problem.params, problem.rules, [{"w": scale * g["w"]} for g in problem.grads])
    given = problem.params, problem.rules, 0.1
    with pytest.raises(ValueError, match=r"momentum_dtype='float16' is not valid. Use 'bfloat16'"):
        twin(*given, momentum_dtype="float16")
    updates = problem.replay(twin(*given, momentum_dtype="bfloat16"))
    assert_close(updates, problem.replay(Oracle(*given)), 1e-2)


@each_twin
@pytest.mark.parametrize(
    "options, remedy",
    [
        ({"stochastic_rounding": True, "master_weights": True}, "either it or master_weights"),
        ({"stochastic_rounding": 1}, "stochastic_rounding=1.*None, True or False"),
        ({"adam_dtype": "float16"}, "adam_dtype.*bfloat16"),
        ({"wire_dtype": "int4"}, "wire_dtype.*int8"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_when_built(twin, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        twin({"w": np.ones((2, 2))}, {"w": Rule()}, **options)
