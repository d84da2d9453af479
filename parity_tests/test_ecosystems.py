"""Each twin against its ecosystem's own Muon and AdamW, where the rules coincide."""

import chex
import jax
import numpy as np
import optax
import pytest
import torch

import muon_jax
import muon_torch
from muon_parity.oracle import as_float64
from muon_parity.problem import Problem
from parity_tests.support import GAUSSIAN, assert_close, slow

MATRICES = Problem.random({"square": (16, 16), "wide": (16, 40), "tall": (40, 16)}, steps=20)
VECTORS = Problem.random({"table": (10, 4), "offset": (7,)}, steps=20)


def optax_updates(transformation, problem):
    params, history = problem.params, []
    state, update = transformation.init(params), jax.jit(transformation.update)
    for grads in problem.grads:
        updates, state = update(grads, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
        params = optax.apply_updates(params, updates)
        history.append(updates)
    return history


def torch_updates(optimizer_class, problem, **options):
    params = {name: torch.nn.Parameter(torch.tensor(w)) for name, w in problem.params.items()}
    optimizer, history = optimizer_class(list(params.items()), **options), []
    for grads in problem.grads:
        before = {name: as_float64(weight) for name, weight in params.items()}
        for name, weight in params.items():
            weight.grad = torch.tensor(np.array(grads[name]))
        optimizer.step()
        history.append({name: as_float64(params[name]) - before[name] for name in params})
    return history


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"scaling": "original"}, {}),
        slow({"ns_coefficients": "you"}, {"ns_coeffs": "dion", "consistent_rms": 0.2}),
    ],
    ids=["original", "you"],
)
def test_optax_contrib_muon(ours, theirs):
    # With Nesterov, Optax corrects the bias of its two terms differently: another direction.
    shared = {"nesterov": False, "weight_decay": 0.1}
    schedule = optax.linear_schedule(0.1, 0.02, 20)
    actual = optax_updates(muon_jax.muon(schedule, **shared, **ours), MATRICES)
    expected = optax_updates(optax.contrib.muon(schedule, **shared, **theirs), MATRICES)
    assert_close(actual, expected, GAUSSIAN)


def test_optax_adamw():
    ours = muon_jax.muon(0.1, adam_weight_decay=0.1, no_decay=[], rules={"*": "adamw"})
    theirs = optax.adamw(0.1, b2=0.95, weight_decay=0.1)
    assert_close(optax_updates(ours, VECTORS), optax_updates(theirs, VECTORS), GAUSSIAN)


@pytest.mark.parametrize(("scaling", "nesterov"), [("original", True), ("match_rms_adamw", False)])
def test_torch_optim_muon(scaling, nesterov):
    shared = {"lr": 0.1, "nesterov": nesterov, "weight_decay": 0.1}
    actual = torch_updates(muon_torch.Muon, MATRICES, scaling=scaling, **shared)
    expected = torch_updates(torch.optim.Muon, MATRICES, adjust_lr_fn=scaling, **shared)
    assert_close(actual, expected, 6e-2)  # torch.optim.Muon always iterates in bfloat16.


def test_torch_optim_adamw():
    ours = {"adam_weight_decay": 0.1, "no_decay": [], "rules": {"*": "adamw"}}
    theirs = {"betas": (0.9, 0.95), "weight_decay": 0.1}
    actual = torch_updates(muon_torch.Muon, VECTORS, lr=0.1, **ours)
    assert_close(actual, torch_updates(torch.optim.AdamW, VECTORS, lr=0.1, **theirs), GAUSSIAN)
