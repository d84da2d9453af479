"""Each variant on meshes, across checkpoints, and under JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
import muon_jax.interop
from muon_parity.oracle import Rule, as_float64
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    STACK,
    Leaf,
    Trial,
    in_dtype,
    inside_shard_map,
    make_mesh,
)
from tests.variant_cases import (
    ALONE,
    AT_RANDOM,
    CASES,
    TOGETHER,
    assert_same_figures,
    assert_same_step,
    dtype_for,
)

# JAX's shards are always equal, but these splits and Dion2's choice cut across them unevenly.
LEAVES = {
    "tall": Leaf((16, 24), P("tp", "fsdp")),
    "fused": Leaf((8, 24), P("fsdp", "tp"), Rule(inputs=0, outputs=1, split=(13, 6, 5))),
    "experts": Leaf((4, 24, 12), P("tp", "fsdp"), STACK),
    "table": Leaf((12, 8), P("fsdp", "tp"), EMBEDDING),
    "bias": Leaf((8,), P(), BIAS),
}
FEW = {name: LEAVES[name] for name in ("tall", "table")}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def trial_of(options, mesh, leaves=LEAVES):
    return Trial(in_dtype(jnp.dtype(dtype_for(options)), leaves), mesh, **options)


def checked_step(trial, update, state, grads=None):
    before, grads = jax.tree.map(as_float64, trial.params), grads or trial.draw()
    updates, state = update(trial.place(grads), state, trial.params)
    trial.apply(updates)
    trial.oracle.params = jax.tree.map(np.copy, before)
    trial.oracle.step(grads)
    after = jax.tree.map(as_float64, trial.params)
    assert_same_step(before, after, trial.oracle.params, trial.options)
    if trial.options.get("diagnostics"):
        assert_same_figures(muon_jax.diagnostics(state), trial.oracle.figures)
    return state


def run(trial, update, state):
    for _ in range(2):
        state = checked_step(trial, update, state)
    return state


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_run_on_a_mesh_goes_on_from_a_checkpoint_on_another(case, tmp_path):
    trial = trial_of(CASES[case], make_mesh(fsdp=4, tp=2))
    tx = trial.muon()
    saved = trial.params, run(trial, jax.jit(tx.update), tx.init(trial.params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        trial.mesh = make_mesh(fsdp=1, tp=2)
        trial.params = trial.place(jax.device_get(trial.params))
        restored = checkpointer.restore(tmp_path / "step", (trial.params, tx.init(trial.params)))
    chex.assert_trees_all_equal(*jax.device_get((restored, saved)))
    run(trial, jax.jit(tx.update), restored[1])


@pytest.mark.parametrize("caller", ["shard_map", "given", "seen", "hidden"])
@pytest.mark.slow
def test_every_way_to_use_a_mesh(caller):
    options = TOGETHER | AT_RANDOM | {"offload_state": caller == "given"}
    trial = trial_of(options, make_mesh(AxisType.Auto, fsdp=4, tp=2), FEW)
    told = caller in ("shard_map", "given")
    tx = trial.muon(param_shardings=trial.shardings if told else None)
    state = (jax.jit(tx.init) if caller == "hidden" else tx.init)(trial.params)
    update = tx.update
    if caller == "shard_map":
        update = inside_shard_map(update, trial.mesh, trial.params, state)
    run(trial, jax.jit(update), state)


def test_the_mesh_does_not_break_a_tie():
    trial = trial_of(ALONE["dion2"], make_mesh(fsdp=4, tp=2), {"w": LEAVES["tall"]})
    line = trial.random.standard_normal(24)
    grad = np.stack([trial.random.permutation(line) for _ in range(16)])
    tx = trial.muon()
    state = checked_step(trial, jax.jit(tx.update), tx.init(trial.params), {"w": grad})
    decayed = np.asarray(state.momentum["w"])[:, 0] / (0.05 * grad[:, 0])
    np.testing.assert_allclose(decayed, [0.95] * 4 + [1] * 12)


def test_offloaded_state_stays_in_host_memory_and_compiles_once():
    trial = trial_of(ALONE["offload"], make_mesh(fsdp=4, tp=2), FEW)
    tx = trial.muon()
    update, first = jax.jit(tx.update), tx.init(trial.params)
    for state in (first, run(trial, update, first)):
        arrays = jax.tree.leaves((state.momentum, state.adam_mu, state.adam_nu))
        assert {x.sharding.memory_kind for x in arrays} == {"pinned_host"}
    assert update._cache_size() == 1


def test_a_batch_of_models_steps_like_each_alone():
    trial = trial_of(TOGETHER | {"offload_state": False}, None, FEW)
    tx = trial.muon()

    def first(grads):
        return tx.update(grads, tx.init(trial.params), trial.params)[0]

    grads = [trial.draw(), trial.draw()]
    updates = jax.jit(jax.vmap(first))(jax.tree.map(lambda *x: np.stack(x), *grads))
    second = {name: x[1] for name, x in updates.items()}
    chex.assert_trees_all_close(second, trial.oracle.step(grads[1]), atol=1e-12)


def test_diagnostics_are_found_in_a_chain_and_wait_for_nothing():
    tx = optax.chain(optax.scale(2.0), muon_jax.muon(0.1, momentum=0.0, diagnostics=True))
    params = {"kernel": jnp.full((4, 8), 3.0), "bias": jnp.ones(8)}

    @jax.jit
    def figures(grads):
        return muon_jax.diagnostics(tx.update(grads, tx.init(params), params)[1])

    assert "callback" not in figures.lower(params).as_text()
    found = figures(params)
    assert list(found) == ["kernel"]
    assert found["kernel"]["momentum_norm"] == pytest.approx(6 * 32**0.5)
    with pytest.raises(ValueError, match="diagnostics=True"):
        muon_jax.diagnostics(muon_jax.muon(0.1).init(params))


def test_a_matrix_of_zeros_is_named_under_jit_too():
    with pytest.raises(Exception, match="'kernel' has a matrix of zeros"):
        init = jax.jit(muon_jax.muon(0.1, hyperball=True).init)
        jax.block_until_ready(init({"kernel": jnp.zeros((4, 8))}))


def test_only_real_weights_are_checked_for_zeros():
    tx, zeros = muon_jax.muon(0.1, hyperball=True), {"kernel": jnp.zeros((4, 8))}
    for state in (jax.eval_shape(tx.init, zeros), tx.init(jax.eval_shape(lambda: zeros))):
        assert state.slots["radius"]["kernel"].shape == (1, 8)
    with pytest.raises(ValueError, match="'kernel' has a matrix of zeros"):
        jax.eval_shape(lambda: tx.init(zeros))  # As Keras builds it.


@pytest.mark.parametrize("saved, lenient", [("int8", False), ("int8", True), (None, False)])
def test_codes_are_never_read_as_values_nor_values_as_codes(saved, lenient):
    params, other = {"kernel": jnp.ones((4, 8))}, None if saved else "int8"
    before, after = (muon_jax.muon(0.1, momentum_dtype=x, diagnostics=True) for x in (saved, other))
    state = before.init(params)
    with pytest.raises(ValueError, match="momentum"):
        if lenient:  # Flax drops the keys that its target lacks.
            state = serialization.from_bytes(after.init(params), serialization.to_bytes(state))
        after.update(params, state, params)


def test_offload_can_be_switched_in_a_run_and_its_state_donated():
    trial = trial_of({}, None, FEW)
    state = trial.muon().init(trial.params)
    for offload, kind in [(True, "pinned_host"), (True, "pinned_host"), (False, "device")]:
        tx = trial.muon(offload_state=offload)

        def step(params, state, grads, tx=tx):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        grads, was_there = trial.draw(), state.momentum["tall"].sharding.memory_kind == kind
        donating = jax.jit(step, donate_argnums=(0, 1) if was_there else ())
        trial.params, state = donating(trial.params, state, grads)
        trial.oracle.step(grads)
        assert state.momentum["tall"].sharding.memory_kind == kind
        chex.assert_trees_all_close(trial.params, trial.oracle.params, atol=1e-12)


def test_an_interop_file_loads_into_host_memory_from_shapes_alone(tmp_path):
    params, options = {"kernel": jnp.ones((4, 8))}, ALONE["offload"]
    tx = muon_jax.muon(0.1, **options)
    muon_jax.interop.save(tmp_path / "run", params, tx.init(params), options=options)
    shapes = jax.eval_shape(tx.init, params)
    _, state = muon_jax.interop.load(tmp_path / "run", params, shapes, options=options)
    assert state.momentum["kernel"].sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("sizes", [None, {"fsdp": 4, "tp": 2}], ids=["one device", "mesh"])
@pytest.mark.slow
def test_offloaded_state_resumes_from_an_interop_file_without_jit(sizes, tmp_path):
    options = ALONE["offload"]
    trial = trial_of(options, sizes and make_mesh(**sizes), FEW)
    tx = trial.muon()
    state = checked_step(trial, tx.update, tx.init(trial.params), trial.draw())
    options = options | trial.routing
    muon_jax.interop.save(tmp_path / "run", trial.params, state, options=options)
    fresh = tx.init(trial.params)
    _, state = muon_jax.interop.load(tmp_path / "run", trial.params, fresh, options=options)
    checked_step(trial, tx.update, state, trial.draw())


def test_a_later_rescaling_is_refused():
    params = {"kernel": jnp.ones((4, 8), jnp.bfloat16)}
    tx = optax.chain(muon_jax.muon(0.1, hyperball=True), optax.scale(0.5))
    with pytest.raises(ValueError, match="hyperball"):
        jax.eval_shape(tx.update, params, tx.init(params), params)
