"""`shard_map(vmap(step))` trains many models at once, and `ensemble_axes` keeps them apart."""

import pickle

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import muon_jax
from benchmarks import jax_explicit
from benchmarks.hlo import measure
from benchmarks.shapes import llama
from muon_jax import Attention, QKClip, compat
from muon_parity.oracle import Oracle
from tests.jax_twin.support import BIAS, KERNEL, OPTIONS, assert_close, make_mesh

MODELS = 4
RANDOM = np.random.default_rng(0)
PARAMS, GRADS = (
    {
        "kernel": RANDOM.standard_normal((MODELS, 8, 6), "f4"),
        "bias": RANDOM.standard_normal((MODELS, 6), "f4"),
    }
    for _ in range(2)
)
RATES = np.float32([0.01, 0.02, 0.04, 0.08])
WHOLE, ROWS = {"kernel": P(), "bias": P()}, {"kernel": P("fsdp"), "bias": P()}
slow = pytest.mark.slow


def member(i, arrays):
    return {name: np.asarray(x)[i] for name, x in arrays.items()}


def sweep(make, mesh, specs=WHOLE, grads=GRADS, **mapping):
    """Returns the updates and the number of skipped steps of each model, each with its own rate."""

    def step(rate, grads, params):
        tx = make(rate)
        updates, state = tx.update(grads, tx.init(params), params)
        return updates, getattr(state, "skipped", 0)

    stacked = {name: P("seeds", *spec) for name, spec in specs.items()}
    split = stacked if "axis_names" not in mapping else P("seeds")
    mapped = jax.shard_map(
        jax.vmap(step),
        mesh=mesh,
        in_specs=(P("seeds"), split, split),
        out_specs=(split, P("seeds")),
        **mapping,
    )
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, x), (P("seeds"), stacked, stacked))
    return jax.jit(mapped)(*jax.device_put((RATES, grads, PARAMS), shardings))


def muon(**options):
    return lambda rate: muon_jax.muon(**OPTIONS | {"learning_rate": rate} | options)


def assert_own_updates(updates, models=range(MODELS), **options):
    for i in models:
        own = OPTIONS | options | {"learning_rate": float(RATES[i])}
        oracle = Oracle(member(i, PARAMS), {"kernel": KERNEL, "bias": BIAS}, **own)
        assert_close(member(i, updates), oracle.step(member(i, GRADS)))


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=slow)])
def test_each_model_gets_its_own_update(check_vma):
    updates, _ = sweep(muon(ensemble_axes="seeds"), make_mesh(seeds=2), check_vma=check_vma)
    assert_own_updates(updates)


@slow
@pytest.mark.parametrize("specs", [WHOLE, ROWS], ids=["replicated", "sharded"])
def test_each_model_on_several_devices(specs):
    make = muon(ensemble_axes=["seeds"], param_shardings=specs, normuon=True)
    assert_own_updates(sweep(make, make_mesh(seeds=2, fsdp=2), specs)[0], normuon=True)


@slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_only_the_ensembles_axis_is_manual(kind):
    mesh = make_mesh(kind, seeds=2, fsdp=2)
    assert_own_updates(sweep(muon(ensemble_axes="seeds"), mesh, ROWS, axis_names={"seeds"})[0])


@slow
def test_one_models_overflow_does_not_stop_the_others():
    grads = GRADS | {"bias": GRADS["bias"] * np.float32([[np.inf], [1], [1], [1]])}
    make = muon(ensemble_axes="seeds", skip_nonfinite=True)
    updates, skipped = sweep(make, make_mesh(seeds=2), grads=grads)
    assert np.asarray(skipped).tolist() == [1, 0, 0, 0]
    assert_own_updates(updates, models=[1, 2, 3])


@slow
@pytest.mark.parametrize("mapped_by", ["shard_map", "pmap"])
def test_qk_clip_goes_by_each_models_own_logits(mapped_by):
    clip = QKClip({"attn": Attention(2, query="q", key="k")}, threshold=100.0)
    tx = muon_jax.muon(0.0, ns_steps=1, qk_clip=clip, ensemble_axes="seeds")

    def step(logits):
        params = {"attn": {name: {"kernel": np.ones((4, 4), "f4")} for name in "qk"}}
        updates, _ = tx.update(params, tx.init(params), params, max_logits={"attn": logits})
        return 1 + updates["attn"]["q"]["kernel"][0, ::2]

    mesh, logits = make_mesh(AxisType.Auto, seeds=2), np.float32([[400, 1], [1, 1600]])
    mapped = jax.shard_map(jax.vmap(step), mesh=mesh, in_specs=P("seeds"), out_specs=P("seeds"))
    mapped = jax.pmap(step, "seeds") if mapped_by == "pmap" else jax.jit(mapped)
    np.testing.assert_allclose(mapped(logits), [[0.5, 1], [1, 0.25]], 1e-6)


@slow
def test_the_drop_in_does_what_optax_does():
    mesh = make_mesh(seeds=2)
    ours, _ = sweep(lambda rate: compat.muon(rate, ns_steps=2, ensemble_axes="seeds"), mesh)
    theirs, _ = sweep(lambda rate: optax.contrib.muon(rate, ns_steps=2), mesh)
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_init_outside_the_shard_map_and_a_pickle():
    tx = pickle.loads(pickle.dumps(muon(ensemble_axes="seeds")(0.02)))
    specs = {"mesh": make_mesh(AxisType.Auto, seeds=2), "in_specs": P("seeds")}
    update = jax.shard_map(jax.vmap(tx.update), **specs, out_specs=P("seeds"))
    updates, _ = jax.jit(update)(GRADS, jax.vmap(tx.init)(PARAMS), PARAMS)
    assert_own_updates(updates, models=[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "may be a shard.*ensemble_axes"),
        ({"param_shardings": P()}, "varies over.*ensemble_axes"),
        ({"ensemble_axes": "seed"}, r"ensemble_axes names \['seed'\].*seeds"),
        ({"ensemble_axes": 0}, "ensemble_axes"),
        ({"ensemble_axes": "seeds", "param_shardings": P("seeds")}, "specs of one model"),
    ],
    ids=["nothing", "replicated", "unknown axis", "not a name", "both"],
)
def test_errors_name_the_setting(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(muon(**options), make_mesh(seeds=2))


@slow
def test_the_devices_of_a_sweep_exchange_nothing():
    assert measure(jax_explicit.compile_sweep(llama(1, 16, 32))).collective_count == 0
