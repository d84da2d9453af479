"""A pickle holds the user's keywords and plain data, so the package's files are free to move."""

import io
import pickle

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import pytest

import muon_jax


def reloaded(x):
    """Returns a copy of x, and the modules of ours that its pickle names."""
    modules = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    copy = Watching(io.BytesIO(pickle.dumps(x))).load()
    return copy, {module for module in modules if module.startswith("muon_")}


PARAMS = {"up": jnp.arange(24.0).reshape(4, 6) % 5, "down": jnp.arange(24.0).reshape(6, 4) % 7}


@pytest.mark.parametrize(
    "make",
    [
        lambda: muon_jax.muon(0.1, ns_steps=1, weight_decay=0.5, no_decay=iter(["up"])),
        lambda: muon_jax.muon(0.1, ns_steps=1, hyperball=True, rules={"up": "adamw"}),
        lambda: muon_jax.scale_by_muon(ns_steps=1, param_shardings=jax.P()),
    ],
    ids=["muon", "extended state", "scale_by_muon"],
)
def test_a_pickled_run_goes_on_and_names_only_the_package(make):
    tx = make()
    state = tx.init(PARAMS)
    (copy, stored), modules = reloaded((tx, state))
    assert modules == {"muon_jax"}
    chex.assert_trees_all_equal(
        jax.jit(copy.update)(PARAMS, stored, PARAMS), jax.jit(tx.update)(PARAMS, state, PARAMS)
    )


def test_what_init_saw_of_the_layers_is_kept():
    layer = eqx.nn.Linear(4, 12, use_bias=False, key=jax.random.key(0))
    tx, bare = muon_jax.muon(0.1, scaling="original", ns_steps=1), {"up": {"weight": layer.weight}}
    tx.init({"up": layer})
    copy, modules = reloaded(tx)
    assert modules == {"muon_jax", muon_jax.Matrix.__module__}
    state = muon_jax.muon(0.1).init(bare)
    chex.assert_trees_all_equal(copy.update(bare, state, bare), tx.update(bare, state, bare))


def test_flax_does_not_drop_normuons_state_for_an_optimizer_without_it():
    saved = flax.serialization.to_bytes(muon_jax.muon(0.1, normuon=True).init(PARAMS))
    with pytest.raises(ValueError, match="normuon"):
        flax.serialization.from_bytes(muon_jax.muon(0.1).init(PARAMS), saved)
