"""Half-precision weights learn among Optax's wrappers, or the step says why they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_jax
from muon_jax import compat
from muon_parity.oracle import Oracle
from tests.jax_twin.support import BIAS, KERNEL

RATE, STEPS = 2e-5, 200
GRADS = {
    "kernel": np.random.default_rng(0).standard_normal((32, 64), np.float32),
    "scale": np.ones(8192, np.float32),
}


def start(dtype=jnp.bfloat16):
    weights = {"kernel": jnp.full((32, 64), 0.02, dtype), "scale": jnp.ones(8192, dtype)}
    return weights, optax.tree.cast(GRADS, dtype)


def muon(rate=RATE, **options):
    return muon_jax.muon(rate, ns_steps=1, **options)


def progress(tx, dtype=jnp.bfloat16, calls=STEPS, **inputs):
    """Returns how far each weight went, as a share of the oracle's way."""
    first, grads = start(dtype)

    def step(_, carried):
        updates, state = tx.update(grads, carried[1], carried[0], **inputs)
        return optax.apply_updates(carried[0], updates), state

    last, _ = jax.jit(lambda p: jax.lax.fori_loop(0, calls, step, (p, tx.init(p))))(first)
    # A constant gradient gives the same step every time.
    way = Oracle(first, {"kernel": KERNEL, "scale": BIAS}, RATE, ns_steps=1).step(grads)
    went = {n: np.asarray(last[n], float) - np.asarray(first[n], float) for n in first}
    return [np.vdot(went[n], way[n]) / np.vdot(way[n], way[n]) / STEPS for n in first]


HALVES = {"kernel": "a", "scale": "b"}
STOCK = {
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(1e3), muon(), optax.zero_nans()),
    "scaled": lambda: optax.chain(muon(RATE * 10), optax.scale(0.1)),
    "scheduled": lambda: optax.chain(muon(1.0), optax.scale_by_schedule(lambda _: RATE)),
    "scaled twice": lambda: optax.chain(
        optax.chain(muon(RATE * 6), optax.scale(-0.5)), optax.scale(-1 / 3)
    ),
    "partition": lambda: optax.chain(
        optax.partition({"a": muon(RATE * 4), "b": muon(RATE * 4)}, HALVES), optax.scale(0.25)
    ),
    "injected": lambda: optax.inject_hyperparams(lambda rate: muon(rate))(RATE),
    "if finite": lambda: optax.apply_if_finite(muon(), 3),
}


@pytest.mark.filterwarnings("error", "ignore:Muon found no matrix")
@pytest.mark.parametrize("program", STOCK)
def test_bfloat16_learns(program):
    np.testing.assert_allclose(progress(STOCK[program]()), 1, atol=0.1)


def test_float16_learns_before_a_schedule():
    np.testing.assert_allclose(progress(STOCK["scheduled"](), jnp.float16), 1, atol=0.1)


def test_accumulated_steps_learn():
    np.testing.assert_allclose(progress(optax.MultiSteps(muon(), 2), calls=2 * STEPS), 1, atol=0.1)


def test_a_factor_that_a_later_member_keeps_in_its_state_counts():
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=1, min_scale=0.25)
    tx = optax.chain(muon(RATE * 4), plateau)
    np.testing.assert_allclose(progress(tx, value=1.0), 1, atol=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: muon(stochastic_rounding=False),
        lambda: compat.muon(RATE, ns_steps=1, consistent_rms=0.2),
        lambda: optax.chain(muon(), optax.scale(0.0)),
    ],
    ids=["nearest", "drop-in", "a factor of zero"],
)
def test_what_moves_nothing(make):
    assert progress(make(), calls=20) == [0, 0]


ON_HOST = optax.stateless(lambda updates, _: jax.tree.map(np.asarray, updates))


@pytest.mark.parametrize(
    "follower",
    [optax.ema(0.9), optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1), ON_HOST],
    ids=["ema", "clipping", "decay", "not traceable"],
)
def test_any_other_follower_is_refused_with_the_remedy(follower):
    params, grads = start()
    tx = optax.chain(muon(), follower)
    with pytest.raises(ValueError, match=r"Put muon last.*stochastic_rounding=False"):
        jax.eval_shape(tx.update, grads, tx.init(params), params)


def test_a_step_without_the_weights_is_refused_unless_it_rounds_to_the_nearest():
    params, grads = start()
    with pytest.raises(ValueError, match=r"'kernel' is bfloat16.*stochastic_rounding=False"):
        jax.eval_shape(muon().update, grads, muon().init(params))
    for tx in (
        optax.chain(muon(stochastic_rounding=False), optax.ema(0.9)),
        optax.chain(muon_jax.scale_by_muon(ns_steps=1), optax.ema(0.9)),
    ):
        matrix = {"kernel": grads["kernel"]}
        assert jax.eval_shape(tx.update, matrix, tx.init(matrix))[0]["kernel"].dtype == jnp.bfloat16


@pytest.mark.filterwarnings("ignore:Muon found no matrix")
def test_the_rounding_passes_derivatives_on():
    params, grads = ({"scale": x["scale"][:4]} for x in start())

    def total(rate):
        tx = muon(rate, rules={"scale": "adamw"})
        return tx.update(grads, tx.init(params), params)[0]["scale"].astype(float).sum()

    assert jax.jit(jax.grad(total))(0.1) == pytest.approx(-4, rel=1e-3)
