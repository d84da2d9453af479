"""Numbers that follow a schedule, against Optax's own optimizers and the oracle."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_jax import compat
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    Leaf,
    Trial,
    assert_close,
)
from tests.jax_twin.test_factors import run_on_a_mesh

LEAVES = {
    "w": Leaf((8, 12), P("x")),
    "table": Leaf((6, 4), P("x"), EMBEDDING),
    "bias": Leaf((4,), rule=BIAS),
}
# Each moves so fast that a count which is off by one shows.
SCHEDULES = {
    "weight_decay": optax.linear_schedule(0.0, 3.0, 3),
    "adam_weight_decay": optax.cosine_decay_schedule(2.0, 4),
    "momentum": optax.linear_schedule(0.3, 0.9, 3),
}
OTHERS = {
    "adam_b1": optax.linear_schedule(0.5, 0.9, 3),
    "adam_b2": optax.linear_schedule(0.6, 0.99, 3),
    "adam_eps": optax.linear_schedule(0.1, 1.0, 3),
    "adam_eps_root": optax.linear_schedule(0.0, 1.0, 3),
    "eps": optax.linear_schedule(1.0, 300.0, 3),
    "normuon_b2": optax.linear_schedule(0.2, 0.9, 3),
    "normuon_eps": optax.linear_schedule(0.1, 1.0, 3),
}


def updates_of(tx, trial, steps=3):
    """Returns each step's updates for the same gradients, whatever the optimizer."""
    random, params, found = np.random.default_rng(1), trial.params, []
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(steps):
        grads = {n: random.standard_normal(x.shape, np.float32) for n, x in params.items()}
        updates, state = update(grads, state, params)
        found.append(updates)
    return found


def test_steps_are_counted_as_in_optax_adamw():
    trial, decay = Trial({"w": LEAVES["w"]}), SCHEDULES["adam_weight_decay"]
    ours = muon_jax.muon(0.1, adam_weight_decay=decay, rules={"w": "adamw"})
    theirs = optax.adamw(0.1, b2=0.95, weight_decay=decay)
    for one, other in zip(updates_of(ours, trial), updates_of(theirs, trial), strict=True):
        assert_close(one, other)


@pytest.mark.parametrize(
    "options",
    [
        SCHEDULES | OTHERS | {"normuon": True},
        pytest.param(SCHEDULES | {"dion_fraction": 0.5}, marks=pytest.mark.slow),
        pytest.param(SCHEDULES | {"cautious_weight_decay": True}, marks=pytest.mark.slow),
    ],
    ids=["every number", "dion", "cautious"],
)
def test_schedules_follow_the_oracle(options):
    Trial(LEAVES, **options).run(steps=3)


@pytest.mark.slow
def test_outside_jit_and_after_a_pickle():
    trial = Trial(LEAVES, momentum=warm_up)
    tx = pickle.loads(pickle.dumps(trial.muon()))
    trial.step(tx.update, trial.step(tx.update, tx.init(trial.params)))


def warm_up(step):
    return 0.3 + 0.2 * step


@pytest.mark.slow
def test_a_skipped_step_is_not_counted():
    trial = Trial(LEAVES, skip_nonfinite=True, **SCHEDULES)
    tx = trial.muon()
    update = jax.jit(tx.update)
    state = trial.step(update, tx.init(trial.params))
    state = trial.step(update, state, trial.draw() | {"bias": np.full(4, np.inf, np.float32)})
    assert (trial.step(update, state).count, trial.oracle.skipped) == (2, 1)


@pytest.mark.slow
def test_multi_steps_counts_whole_steps():
    trial = Trial(LEAVES, **SCHEDULES)
    tx = optax.MultiSteps(trial.muon(), 2)
    state, update = tx.init(trial.params), jax.jit(tx.update)
    for _ in range(3):
        grads = trial.draw()
        state = trial.step(update, update(grads, state, trial.params)[1], grads)


@pytest.mark.slow
@pytest.mark.parametrize("static", [(), ("momentum", "weight_decay")])
def test_injected_schedules(static):
    trial = Trial(LEAVES, **SCHEDULES)
    trial.run(optax.inject_hyperparams(muon_jax.muon, static)(**trial.options, **trial.routing))


def test_injection_keeps_the_state_that_checkpoints_have():
    state = optax.inject_hyperparams(muon_jax.muon)(0.1).init({"kernel": jnp.ones((4, 4))})
    assert {*state.hyperparams} == {
        *("learning_rate", "momentum", "weight_decay", "eps", "normuon_b2", "normuon_eps"),
        *("adam_b1", "adam_b2", "adam_eps", "adam_weight_decay"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "manual"])
def test_on_a_mesh(kind):
    run_on_a_mesh(kind, LEAVES, **SCHEDULES)


@pytest.mark.slow
def test_the_muon_half_alone():
    trial = Trial({"w": LEAVES["w"]}, momentum=SCHEDULES["momentum"], weight_decay=0.0)
    options = {name: trial.options[name] for name in ("momentum", "ns_coefficients")}
    half = muon_jax.scale_by_muon(**options, rules=trial.routing["rules"])
    trial.run(optax.chain(half, optax.scale_by_learning_rate(0.02)))


@pytest.mark.slow
def test_the_drop_in_takes_the_schedules_that_optax_takes():
    trial = Trial({name: LEAVES[name] for name in ("w", "bias")})
    decays = {name: SCHEDULES[name] for name in ("weight_decay", "adam_weight_decay")}
    ours, theirs = compat.muon(0.1, **decays), optax.contrib.muon(0.1, **decays)
    assert jax.tree.structure(ours.init(trial.params)) == jax.tree.structure(
        theirs.init(trial.params)
    )
    for one, other in zip(updates_of(ours, trial), updates_of(theirs, trial), strict=True):
        assert_close(one, other)


def test_explain_shows_the_first_decay():
    found = muon_jax.explain({"kernel": jnp.ones((4, 4))}, weight_decay=lambda step: 0.5 + step)
    assert found.routes["kernel"].decay == 0.5


def test_a_function_is_no_eps_for_a_lone_iteration():
    with pytest.raises(ValueError, match=r"eps=.*no steps to count"):
        muon_jax.orthogonalize(jnp.eye(2), eps=lambda step: 1.0)
