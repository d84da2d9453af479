"""Derivatives through a step, as meta-learning takes them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_jax
from muon_parity.oracle import Oracle, relative_error
from tests.jax_twin.support import EMBEDDING, KERNEL, OPTIONS

RULES = {"embed.embedding": EMBEDDING, "up.kernel": KERNEL}
ROOT = 1e-4


def draw(seed):
    random = np.random.default_rng(seed)
    shapes = {"embed.embedding": (6, 4), "up.kernel": (4, 8)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


PARAMS, GRADS, PROBE, TANGENT = map(draw, range(4))
GRADS["embed.embedding"][2:] = 0  # Tokens that were not in the batch.


def derivative(tx):
    """Returns that of a projection of the second update, with respect to the gradients."""

    def projected(grads):
        updates, _ = tx.update(grads, tx.update(grads, tx.init(PARAMS), PARAMS)[1], PARAMS)
        return sum(jnp.vdot(updates[name], PROBE[name]) for name in updates)

    return jax.jit(jax.grad(projected))(GRADS)


def test_rows_without_a_gradient_have_the_derivative_of_optax_and_of_the_oracle():
    found = derivative(muon_jax.muon(**OPTIONS, adam_eps_root=ROOT))
    table = derivative(optax.adamw(0.02, b2=0.95, eps_root=ROOT))["embed.embedding"]
    assert relative_error(found["embed.embedding"], table) < 1e-4

    def projected(name, distance):
        oracle = Oracle(PARAMS, RULES, **OPTIONS, adam_eps_root=ROOT)
        grads = {name: GRADS[name] + distance * TANGENT[name].astype(float)}
        oracle.step(grads)
        oracle.params = {name: x.astype(float) for name, x in PARAMS.items()}
        return np.vdot(oracle.step(grads)[name], PROBE[name])

    for name in RULES:
        slope = (projected(name, 1e-6) - projected(name, -1e-6)) / 2e-6
        assert np.vdot(found[name], TANGENT[name]) == pytest.approx(slope, rel=1e-3)


@pytest.mark.slow
def test_the_derivative_by_each_layers_factor():
    params, grads = ({"w": np.stack([x["up.kernel"]] * 2)} for x in (PARAMS, GRADS))

    def moved(factors):
        rules = {"w": muon_jax.Matrix(1, 2)}
        tx = muon_jax.muon(**OPTIONS, rules=rules, lr_scale={"w": factors})
        return (tx.update(grads, tx.init(params), params)[0]["w"] * PROBE["up.kernel"]).sum()

    update = Oracle(PARAMS, RULES, **OPTIONS).step(GRADS)["up.kernel"]
    expected = [np.vdot(update, PROBE["up.kernel"])] * 2
    np.testing.assert_allclose(jax.jit(jax.grad(moved))(jnp.array([1.0, 0.5])), expected, rtol=1e-4)
