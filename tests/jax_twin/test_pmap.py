"""Under `pmap` each device takes its own step, unless `param_shardings` says that they share."""

import chex
import jax
import numpy as np
import optax
import pytest

import muon_jax
from muon_jax import Attention, QKClip, compat
from muon_parity.oracle import Oracle
from tests.jax_twin.support import BIAS, KERNEL, OPTIONS, assert_close

RANDOM = np.random.default_rng(0)
PARAMS, GRADS = (
    {
        "kernel": RANDOM.standard_normal((2, 8, 6), "f4"),
        "bias": RANDOM.standard_normal((2, 6), "f4"),
    }
    for _ in range(2)
)


def on(device, arrays):
    return {name: np.asarray(x)[device] for name, x in arrays.items()}


def expected(params, grads):
    return Oracle(params, {"kernel": KERNEL, "bias": BIAS}, **OPTIONS).step(grads)


@pytest.mark.parametrize("axis_name", [None, "seeds"])
def test_each_seed_gets_its_own_update(axis_name):
    tx = muon_jax.muon(**OPTIONS)
    state = jax.pmap(tx.init, axis_name)(PARAMS)
    updates, _ = jax.pmap(jax.jit(tx.update), axis_name)(GRADS, state, PARAMS)
    for device in range(2):
        assert_close(on(device, updates), expected(on(device, PARAMS), on(device, GRADS)))


@pytest.mark.parametrize("told", [None, jax.P()], ids=["no keyword", "told"])
def test_data_parallelism(told):
    tx, params = muon_jax.muon(**OPTIONS, param_shardings=told), on(0, PARAMS)

    def step(grads):
        return tx.update(jax.lax.pmean(grads, "batch"), tx.init(params), params)[0]

    updates, mean = jax.pmap(step, "batch")(GRADS), {n: x.mean(0) for n, x in GRADS.items()}
    for device in range(2):
        assert_close(on(device, updates), expected(params, mean))


def test_the_drop_in_does_what_optax_does():
    def step(tx):
        return jax.pmap(lambda g, p: tx.update(g, tx.init(p), p)[0])(GRADS, PARAMS)

    ours, theirs = (step(make(0.02, ns_steps=2)) for make in (compat.muon, optax.contrib.muon))
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_one_seeds_overflow_does_not_stop_the_other():
    tx = muon_jax.muon(**OPTIONS, skip_nonfinite=True)
    grads = GRADS | {"bias": GRADS["bias"] * np.float32([[np.inf], [1]])}
    updates, state = jax.pmap(lambda g, p: tx.update(g, tx.init(p), p))(grads, PARAMS)
    assert state.skipped.tolist() == [1, 0]
    assert_close(on(1, updates), expected(on(1, PARAMS), on(1, GRADS)))


def test_qk_clip_asks_whether_the_devices_hold_one_model():
    layer = {"kernel": np.ones((2, 4, 4), np.float32)}
    tx = muon_jax.muon(0.1, qk_clip=QKClip({"attn": Attention(2, query="q", key="k")}))
    step = jax.pmap(lambda p: tx.update(p, tx.init(p), p, max_logits={"attn": np.ones(2)}))
    with pytest.raises(ValueError, match=r"Under pmap.*param_shardings"):
        step({"attn": {"q": layer, "k": layer}})
