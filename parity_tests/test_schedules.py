"""Schedules, a rate for each scanned layer and `adam_eps_root`: in both twins, and in files."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

import muon_jax
import muon_jax.interop
import muon_torch
import muon_torch.interop
from muon_parity.oracle import Oracle, Rule, relative_error
from muon_parity.problem import Problem
from parity_tests.support import GAUSSIAN, assert_parity, cosine_rates, each_twin

BY_DEPTH = [0.3, 1.0, 1.7]
SHAPES = {"layers.up.kernel": (3, 4, 8), "layers.up.bias": (3, 8), "layers.norm.scale": (3, 4)}
RULES = dict.fromkeys(SHAPES, Rule("adamw", decay=False)) | {"layers.up.kernel": Rule("muon", 1, 2)}
PROBLEM = Problem.random(SHAPES, RULES, steps=6)
MATRICES = Problem.random({"w": (3, 4, 8)}, {"w": Rule("muon", 1, 2)})
OPTIONS = {
    "momentum": optax.linear_schedule(0.3, 0.9, 6),
    "weight_decay": optax.linear_schedule(0.0, 3.0, 6),
    "adam_b2": optax.linear_schedule(0.5, 0.9, 6),
    "adam_eps_root": 0.5,
    "ns_steps": 2,
}
SCANNED = OPTIONS | {"lr_scale": {"layers.*": BY_DEPTH}}
UNSCANNED = OPTIONS | {"lr_scale": {f"layers.{i}.*": x for i, x in enumerate(BY_DEPTH)}}


def test_one_dict_configures_both_twins():
    factors = {"lr_scale": {"*.kernel": BY_DEPTH, "*": np.c_[BY_DEPTH]}}
    assert_parity(PROBLEM, GAUSSIAN, **OPTIONS, **factors)


@pytest.mark.codegen
@pytest.mark.slow
@pytest.mark.parametrize("factor", [BY_DEPTH, 0.3], ids=["array", "number"])
def test_scheduled_numbers_times_factors_are_reproducible(factor):
    twins = assert_parity(
        MATRICES,
        GAUSSIAN,
        **dict.fromkeys(("lr_scale", "weight_decay_scale"), {"w": factor}),  # noqa: RUF024
        learning_rate=cosine_rates(3),
        weight_decay=lambda step: 7.0 * (step + 1),
        reproducible=True,
        ns_steps=1,
    )
    np.testing.assert_array_equal(twins["jax"].params["w"], twins["torch"].params["w"])


def unscanned_model():
    layers = (nn.ModuleDict({"up": nn.Linear(4, 8), "norm": nn.RMSNorm(4)}) for _ in BY_DEPTH)
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def by_layer(stacks):
    """Returns scanned arrays under torch's names, and in its layout."""
    return {
        name.replace("layers", f"layers.{i}")
        .replace("kernel", "weight")
        .replace("scale", "weight"): x.T
        for name, stack in stacks.items()
        for i, x in enumerate(np.asarray(stack))
    }


def test_a_run_moves_from_a_scanned_stack_to_separate_layers_and_back(tmp_path):
    path, oracle = tmp_path / "run", Oracle(PROBLEM.params, RULES, 0.1, **SCANNED)
    tx, model = muon_jax.muon(0.1, **SCANNED), unscanned_model()
    update = jax.jit(tx.update)

    def check(weights, spell):
        start, expected = spell(PROBLEM.params), spell(oracle.params)
        for name, x in weights.items():
            assert relative_error(x - start[name], expected[name] - start[name]) < GAUSSIAN, name

    def in_jax(params, state, steps):
        for grads in steps:
            updates, state = update(grads, state, params)
            params = optax.apply_updates(params, updates)
            oracle.step(grads)
        check(params, dict)
        return params, state

    run = in_jax(PROBLEM.params, tx.init(PROBLEM.params), PROBLEM.grads[:2])
    muon_jax.interop.save(path, *run, options=SCANNED)

    optimizer = muon_torch.Muon(model, 0.1, **UNSCANNED)
    assert muon_torch.interop.load(path, optimizer) == 2
    for grads in PROBLEM.grads[2:4]:
        for name, x in by_layer(grads).items():
            model.get_parameter(name).grad = torch.tensor(x)
        optimizer.step()
        oracle.step(grads)
    check({name: x.numpy() for name, x in model.state_dict().items()}, by_layer)
    muon_torch.interop.save(path, optimizer)

    run = muon_jax.interop.load(path, PROBLEM.params, tx.init(PROBLEM.params), options=SCANNED)
    in_jax(*run, PROBLEM.grads[4:])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("schedules") / "run"
    state = muon_jax.muon(0.1).init(PROBLEM.params)
    muon_jax.interop.save(path, PROBLEM.params, state, options=SCANNED)
    return path


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"lr_scale": UNSCANNED["lr_scale"] | {"layers.2.*": 0.3}},
            r"lr_scale is 1\.7 in the file, but 0\.3 for 'layers\.2\.[^']*' and 2 more\n",
        ),
        ({"adam_eps_root": None}, r"adam_eps_root is 0\.5 in the file, but None"),
        ({"momentum": 0.7}, r"momentum is 'a schedule' in the file, but 0\.7"),
    ],
)
def test_a_file_is_refused_for_another_factor_or_root_or_a_forgotten_schedule(
    saved, changed, message
):
    with pytest.raises(ValueError, match=message):
        muon_torch.interop.load(saved, muon_torch.Muon(unscanned_model(), **UNSCANNED | changed))


def test_a_schedule_may_follow_a_number(tmp_path):
    path, state = tmp_path / "run", muon_jax.muon(0.1).init(PROBLEM.params)
    muon_jax.interop.save(path, PROBLEM.params, state, options=SCANNED | {"momentum": 0.7})
    muon_torch.interop.load(path, muon_torch.Muon(model := unscanned_model(), **UNSCANNED))
    expected = PROBLEM.params["layers.up.bias"][1]
    np.testing.assert_array_equal(model.layers[1].up.bias.detach(), expected)


def test_two_stacks_compare_their_factors_layer_by_layer(saved):
    def load(factors):
        state, options = muon_jax.muon(0.1).init(PROBLEM.params), SCANNED | {"lr_scale": factors}
        return muon_jax.interop.load(saved, PROBLEM.params, state, options=options)[0]

    np.testing.assert_equal(load({"*": np.float32(BY_DEPTH)}), PROBLEM.params)
    with pytest.raises(ValueError, match=r"lr_scale is 0\.3 in the file, but 1\.7"):
        load({"*": BY_DEPTH[::-1]})


@each_twin
@pytest.mark.parametrize(
    ("factor", "message"),
    [
        ([1.0, 2.0], r"'w' of shape \(3, 4, 8\) an array of shape \(2,\), but its layers have"),
        (np.ones((3, 2, 1)), "does not fit"),
        (np.ones((3, 4, 1)), "varies within a matrix"),
        ([1.0, -1.0, 1.0], "a finite number of at least 0"),
        ([1.0, np.nan, 1.0], "a finite number of at least 0"),
        ([1.0, [2.0], 3.0], "a finite number of at least 0"),
        ([], "a finite number of at least 0"),
    ],
)
def test_bad_factors_are_refused(twin, factor, message):
    with pytest.raises(ValueError, match=f"lr_scale.*{message}"):
        twin(MATRICES.params, MATRICES.rules, lr_scale={"w": factor})


@each_twin
def test_a_length_that_only_happens_to_fit_is_no_layer_axis(twin):
    problem = Problem.random({"table": (3, 4), "w": (4, 4)}, {"table": Rule("adamw")})
    with pytest.raises(ValueError, match=r"'table' .* shows no scanned layers"):
        twin(problem.params, problem.rules, lr_scale={"table": BY_DEPTH})


@each_twin
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adam_eps_root": -1.0}, r"adam_eps_root=-1\.0 is not valid"),
        ({"momentum": lambda step: None}, "The schedule of momentum returned None"),
        ({"weight_decay": lambda step: np.ones(2)}, "The schedule of weight_decay returned"),
        ({"weight_decay": lambda step: -1.0}, r"weight_decay=-1\.0 is not valid"),
    ],
)
def test_bad_numbers_are_refused(twin, options, message):
    with pytest.raises(ValueError, match=message):
        twin(MATRICES.params, MATRICES.rules, **options).step(MATRICES.grads[0])
