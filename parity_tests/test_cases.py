"""Faults that users have met in other Muon implementations, cut down to small inputs."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import muon_jax
import muon_torch
from muon_parity import gradients, oracle
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Oracle, Rule, relative_error
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver
from parity_tests.support import GAUSSIAN, assert_close, assert_parity, each_twin


@each_twin
@pytest.mark.parametrize(("ns_dtype", "limit"), [("float32", GAUSSIAN), ("float16", 1e-2)])
def test_the_gradients_scale_does_not_matter(ns_dtype, limit, twin):
    grad = gradients.gaussian((16, 16), 1)[0]
    grads = {f"times 1e{power}": grad * np.float32(10.0**power) for power in range(-12, 21, 4)}
    weights = dict.fromkeys(grads, 0 * grad)
    updates = twin(weights, dict.fromkeys(grads, Rule()), 1.0, ns_dtype=ns_dtype).step(grads)
    assert_close([updates], [dict.fromkeys(grads, -0.8 * oracle.orthogonalize(grad))], limit)


@each_twin
def test_bfloat16_parameters_get_float32_momentum(twin):
    ones = {"w": np.ones((8, 5))}
    driver = twin(ones, {"w": Rule()}, dtype="bfloat16", momentum=0.9, nesterov=False)
    driver.step(ones)
    np.testing.assert_allclose(driver.momentum["w"], np.full((8, 5), 0.1), rtol=1e-6)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_torch_leaves_the_gradient_untouched(dtype, nesterov):
    ones = {"w": np.ones((8, 5)), "bias": np.ones(8)}
    driver = TorchDriver(ones, dtype=dtype, momentum=0.9, nesterov=nesterov)
    driver.step(ones)
    assert all((weight.grad == 1).all() for weight in driver.weights.values())


@each_twin
def test_an_empty_parameter_beside_others_is_ignored(twin):
    problem = Problem.random({"empty": (0, 10), "w": (10, 10)})
    expected = problem.replay(Oracle(problem.params, learning_rate=0.1, weight_decay=0.1))
    driver = twin(problem.params, None, 0.1, weight_decay=0.1)
    assert_close(problem.replay(driver), expected, GAUSSIAN)


def test_torch_ignores_an_empty_group_and_a_group_of_one_empty_parameter():
    grad = gradients.gaussian((4, 4), 1)[0]
    empty, weight = torch.nn.Parameter(torch.zeros(0, 10)), torch.nn.Parameter(torch.zeros(4, 4))
    empty.grad, weight.grad = torch.zeros(0, 10), torch.tensor(grad)
    muon_torch.Muon([{"params": [empty]}, {"params": []}, {"params": [weight]}], lr=1.0).step()
    assert relative_error(weight, -0.4 * oracle.orthogonalize(grad)) < GAUSSIAN


@pytest.mark.filterwarnings("ignore:.*no matri")
def test_jax_ignores_an_empty_partition_and_a_partition_of_one_empty_parameter():
    grads = {"empty": np.zeros((0, 10), np.float32), "w": gradients.gaussian((4, 4), 1)[0]}
    parts = {label: muon_jax.muon(1.0) for label in ["empty", "unused", "w"]}
    transformation = optax.partition(parts, {name: name for name in grads})
    updates, _ = jax.jit(transformation.update)(grads, transformation.init(grads), grads)
    chex.assert_shape(updates["empty"], (0, 10))
    assert relative_error(updates["w"], -0.4 * oracle.orthogonalize(grads["w"])) < GAUSSIAN


@pytest.mark.parametrize("trainable", [{"a": (2, 8), "b": (8, 2)}, {"bias": (8,)}], ids=str)
def test_a_frozen_weight_gets_no_state_and_no_decay(trainable):
    problem = Problem.random({"base": (8, 8), **trainable}, {"base": Rule("frozen")})
    run = assert_parity(problem, GAUSSIAN, weight_decay=0.5, adam_weight_decay=0.5)
    assert all(leaf.shape != (8, 8) for leaf in jax.tree.leaves(run["jax"].state))
    assert not run["torch"].optimizer.state.get(run["torch"].weights["base"])


@pytest.mark.filterwarnings("ignore:.*no matri")
def test_torch_takes_requires_grad_for_frozen():
    layer = torch.nn.Linear(8, 8)
    layer.weight.requires_grad_(False)
    before = {name: oracle.as_float64(weight) for name, weight in layer.named_parameters()}
    optimizer = muon_torch.Muon(layer, lr=0.1, weight_decay=0.5, adam_weight_decay=0.5)
    layer(torch.ones(8)).sum().backward()
    optimizer.step()
    assert relative_error(layer.weight, before["weight"]) == 0
    assert relative_error(layer.bias, before["bias"] - 0.1) < 1e-6
    assert not optimizer.state.get(layer.weight)


@pytest.mark.parametrize(("in_jax", "in_torch"), [("dense.kernel", "dense.weight"), ("w", "w")])
def test_each_twin_scales_by_its_own_layout(in_jax, in_torch):
    grad = gradients.gaussian((16, 4), 1)[0]
    expected = -2 * oracle.orthogonalize(grad)
    for twin, name, orient in [(JaxDriver, in_jax, np.transpose), (TorchDriver, in_torch, np.copy)]:
        driver = twin({name: orient(0 * grad)}, None, 1.0, scaling="original")
        assert relative_error(driver.step({name: orient(grad)})[name], orient(expected)) < GAUSSIAN


@each_twin
def test_an_interleaved_split_acts_as_separate_parameters(twin):
    rows = {"a": np.r_[:4, 12:16], "b": np.r_[4:8, 16:20], "c": np.r_[8:10, 20:22]}
    rows["d"] = np.r_[10:12, 22:24]

    def cut(arrays):
        return {name: arrays["w"][index] for name, index in rows.items()}

    fused = Problem.random({"w": (24, 8)}, {"w": Rule(split=(4, 4, 2, 2), interleave=2)})
    apart = Problem(cut(fused.params), dict.fromkeys(rows, Rule()), [cut(g) for g in fused.grads])
    options = {"learning_rate": 0.1, "scaling": "spectral"}
    updates = [cut(update) for update in fused.replay(twin(fused.params, fused.rules, **options))]
    assert_close(updates, apart.replay(Oracle(apart.params, **options)), GAUSSIAN)


@each_twin
def test_split_sizes_must_add_up(twin):
    with pytest.raises(ValueError, match=r"(?s)fused.*24"):
        twin({"fused": np.ones((24, 8))}, {"fused": Rule(split=(4, 4, 2, 1), interleave=2)})


@each_twin
def test_an_unknown_3d_parameter_raises_and_offers_rules(twin):
    with pytest.raises(ValueError, match=r"(?s)mystery.*Matrix\(inputs="):
        twin({"mystery": np.ones((2, 4, 6))})


@each_twin
def test_one_expert_never_affects_another(twin):
    problem = Problem.random({"mystery": (2, 4, 6)}, {"mystery": Rule(inputs=1, outputs=2)})
    grad = problem.grads[0]["mystery"]
    first, second = (
        twin(problem.params, problem.rules, 0.1).step({"mystery": g})["mystery"]
        for g in [grad, np.stack([1e6 * grad[0] ** 2, grad[1]])]
    )
    np.testing.assert_array_equal(first[1], second[1])
    assert relative_error(first[0], second[0]) > 0.5


@each_twin
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_gradient_stays_in_its_own_matrix(poison, twin):
    problem = Problem.random(dict.fromkeys("abc", (8, 24)), steps=1)
    grads = problem.grads[0]
    grads["b"][3, 3] = poison
    updates = twin(problem.params, problem.rules, 0.1).step(grads)
    expected = Oracle(problem.params, learning_rate=0.1).step({"a": grads["a"], "c": grads["c"]})
    assert not np.isfinite(updates.pop("b")).all()
    assert_close([updates], [{name: expected[name] for name in "ac"}], GAUSSIAN)


def accumulate_in_jax(weight, micro_batches):
    transformation = optax.MultiSteps(muon_jax.muon(0.1), len(micro_batches))
    params = {"weight": jnp.asarray(weight)}
    state, update = transformation.init(params), jax.jit(transformation.update)
    for x in micro_batches:
        grads = jax.grad(lambda p, x=x: jnp.square(x @ p["weight"].T).mean())(params)
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params["weight"], state.inner_opt_state.momentum["weight"]


def accumulate_in_torch(weight, micro_batches):
    weight = torch.nn.Parameter(torch.tensor(weight))
    optimizer = muon_torch.Muon([weight], lr=0.1)
    for x in torch.tensor(micro_batches):
        ((x @ weight.T).square().mean() / len(micro_batches)).backward()
    optimizer.step()
    return weight, optimizer.state[weight]["momentum_buffer"]


@pytest.mark.parametrize("accumulate", [accumulate_in_jax, accumulate_in_torch])
def test_four_micro_batches_equal_one_batch(accumulate):
    weight, micro_batches = gradients.gaussian((6, 8), 1)[0], gradients.gaussian((5, 8), 4, seed=1)
    batch = micro_batches.reshape(20, 8).astype(np.float64)
    reference = Oracle({"w": weight}, learning_rate=0.1)
    reference.step({"w": 2 * weight @ batch.T @ batch / (20 * 6)})
    moved, momentum = accumulate(weight, micro_batches)
    assert relative_error(moved, reference.params["w"]) < 1e-6
    assert relative_error(momentum, reference.state["w"]["momentum"]) < 1e-6


@each_twin
def test_finding_no_matrix_is_said_once(twin):
    problem = Problem.random({"norm.bias": (8,), "embed.weight": (10, 8)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        problem.replay(twin(problem.params))
    assert [warning.category for warning in caught] == [UserWarning]
    assert "no matri" in str(caught[0].message)
