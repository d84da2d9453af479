"""Muon behaves like any other Optax transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_parity.oracle import orthogonalize
from tests.jax_twin.support import (
    BIAS,
    OPTIONS,
    TWO_STEPS,
    Leaf,
    Trial,
    assert_close,
    in_dtype,
    make_mesh,
)

LEAVES = {"dense.kernel": Leaf((8, 16), P("x")), "dense.bias": Leaf((16,), P(), BIAS)}
on_one_device_and_on_four = pytest.mark.parametrize("devices", [1, 4])


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during a test."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def trial_on(devices, leaves=LEAVES, **options):
    return Trial(leaves, make_mesh(x=devices) if devices > 1 else None, **options)


def test_in_a_chain_after_clipping():
    trial = trial_on(4)
    tx = optax.chain(optax.clip_by_global_norm(1.0), trial.muon())
    update, state = jax.jit(tx.update), tx.init(trial.params)
    for size in (100.0, 0.01):
        grads = {name: grad * np.float32(size) for name, grad in trial.draw().items()}
        norm = np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
        updates, state = update(trial.place(grads), state, trial.params)
        assert_close(updates, trial.oracle.step({n: g / max(norm, 1) for n, g in grads.items()}))
        trial.apply(updates)


@pytest.mark.parametrize("adam_rate", [None, 1e-3, lambda count: 1e-3 / (1 + count)])
def test_schedules(adam_rate):
    rate = optax.linear_schedule(0.02, 0.001, transition_steps=3)
    trial_on(1, learning_rate=rate, adam_learning_rate=adam_rate).run(steps=4)


@on_one_device_and_on_four
def test_injected_hyperparameters_change_without_a_second_compilation(devices, compilations):
    trial = trial_on(devices)
    tx = optax.inject_hyperparams(muon_jax.muon)(**OPTIONS)
    update = jax.jit(tx.update)
    state = trial.step(update, trial.step(update, tx.init(trial.params)))
    compiled = compilations.count("jit(update_fn)")
    changes = {"learning_rate": 0.005, "momentum": 0.5, "weight_decay": 0.3, "adam_b2": 0.75}
    for name, value in changes.items():
        state.hyperparams[name] = 0 * state.hyperparams[name] + value
        setattr(trial.oracle, name, value)
    trial.step(update, state)
    assert compilations.count("jit(update_fn)") == compiled > 0


def test_injection_leaves_rules_dtypes_and_shardings_alone():
    options = {"learning_rate": optax.linear_schedule(0.02, 0.01, 2), "ns_steps": 3}
    trial = Trial(LEAVES, make_mesh(AxisType.Auto, x=4), normuon=True, **options)
    inject = optax.inject_hyperparams(muon_jax.muon, static_args="ns_steps")
    others = {"ns_dtype": "float32", "param_shardings": trial.shardings}
    trial.run(inject(**trial.options, **trial.routing, **others))


def test_an_injected_ns_steps_points_to_static_args():
    with pytest.raises(ValueError, match="static_args"):
        trial_on(1).run(optax.inject_hyperparams(muon_jax.muon)(0.02, ns_steps=3))


def test_a_beta_that_injection_rounds_to_one_points_to_hyperparam_dtype():
    leaves = in_dtype(jnp.bfloat16, LEAVES)
    trial = trial_on(1, leaves, adam_b2=0.999)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        trial.run(optax.inject_hyperparams(muon_jax.muon)(**trial.options))
    trial.run(
        optax.inject_hyperparams(muon_jax.muon, hyperparam_dtype="float32")(
            **trial.options, stochastic_rounding=False
        )
    )


@on_one_device_and_on_four
def test_four_micro_batches_are_one_batch(devices):
    trial = Trial(LEAVES, make_mesh(AxisType.Auto, x=devices))
    tx = optax.MultiSteps(trial.muon(param_shardings=trial.shardings), every_k_schedule=4)
    update, state = jax.jit(tx.update), tx.init(trial.params)
    for step in (1, 2):
        batches = [trial.draw() for _ in range(4)]
        for grads in batches:
            updates, state = update(trial.place(grads), state, trial.params)
            trial.apply(updates)
        mean = jax.tree.map(lambda *grads: np.mean(grads, axis=0), *batches)
        assert_close(updates, trial.oracle.step(mean))
        assert state.inner_opt_state.count == step
    assert_close(trial.params, trial.oracle.params)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_as_one_part_of_a_partition(kind):
    trial = Trial(LEAVES | {"other": Leaf((8, 8), P("x"))}, make_mesh(kind, x=4))
    muon = muon_jax.muon(**OPTIONS, param_shardings=trial.shardings)
    labels = dict.fromkeys(LEAVES, "muon") | {"other": "sgd"}
    tx = optax.partition({"muon": muon, "sgd": optax.sgd(0.5)}, labels)
    grads = trial.draw()
    updates, _ = jax.jit(tx.update)(trial.place(grads), tx.init(trial.params), trial.params)
    assert_close(updates, trial.oracle.step(grads) | {"other": -0.5 * grads["other"]})


@on_one_device_and_on_four
def test_vmap_trains_an_ensemble_with_a_rate_each(devices):
    rates = np.float32([0.01, 0.02, 0.04])
    members = [trial_on(devices, learning_rate=float(rate)) for rate in rates]
    stack = {name: Leaf((3, *x.shape), P(None, *x.spec)) for name, x in LEAVES.items()}
    ensemble = trial_on(devices, stack)
    grads = ensemble.draw()
    params = jax.tree.map(lambda *xs: np.stack(xs), *(member.params for member in members))

    def first_step(rate, grads, params):
        tx = muon_jax.muon(**OPTIONS | {"learning_rate": rate})
        return tx.update(grads, tx.init(params), params)[0]

    updates = jax.jit(jax.vmap(first_step))(rates, ensemble.place(grads), ensemble.place(params))
    for i, member in enumerate(members):
        expected = member.oracle.step({name: grad[i] for name, grad in grads.items()})
        assert_close({name: np.asarray(x)[i] for name, x in updates.items()}, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [None, AxisType.Explicit, AxisType.Auto])
def test_a_donating_step_compiles_once_under_strict_promotion(kind, compilations):
    leaves = LEAVES | {"half": Leaf((8, 16), P("x"), dtype=jnp.bfloat16)}
    options = {"normuon": True, "master_weights": True, "skip_nonfinite": True}
    trial = Trial(leaves, kind and make_mesh(kind, x=4), cautious_weight_decay=True, **options)
    tx = trial.muon(param_shardings=trial.shardings if kind == AxisType.Auto else None)

    def train(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    train = jax.jit(train, donate_argnums=(0, 1))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, state = trial.params, tx.init(trial.params)
        for _ in range(3):
            grads, donated = trial.draw(), jax.tree.leaves((params, state))
            params, state = train(params, state, trial.place(grads))
            trial.oracle.step(grads)
            assert all(array.is_deleted() for array in donated)
    assert compilations.count("jit(train)") == 1
    assert_close(params | {"half": state.master["half"]}, trial.oracle.params)


@pytest.mark.parametrize("x64", [False, True])
def test_the_state_can_be_the_carry_of_a_scan(x64):
    trial = trial_on(4, learning_rate=lambda count: 0.02 / (1 + count))
    tx, steps = trial.muon(), [trial.draw() for _ in range(3)]
    stack = {name: Leaf((3, *x.shape), P(None, *x.spec)) for name, x in LEAVES.items()}

    def train(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    with jax.enable_x64(x64), jax.set_mesh(trial.mesh):
        stacked = trial_on(4, stack).place(jax.tree.map(lambda *xs: np.stack(xs), *steps))
        (params, _), _ = jax.lax.scan(train, (trial.params, tx.init(trial.params)), stacked)
    for grads in steps:
        trial.oracle.step(grads)
    assert_close(params, trial.oracle.params, 1e-6)


def test_map_params_finds_the_state_that_mirrors_the_parameters():
    trial = trial_on(1)
    tx = trial.muon(param_shardings=trial.specs)
    state = trial.muon().init(trial.params)
    marked = optax.tree.map_params(tx, lambda x: x + 1, state)
    assert (marked.momentum["dense.kernel"] == 1).all()
    assert (marked.adam_nu["dense.bias"] == 1).all()
    assert marked.count == 0


def test_extra_arguments_for_other_transformations_pass_by():
    trial = trial_on(1)
    tx = optax.chain(trial.muon(), optax.contrib.reduce_on_plateau())
    trial.step(jax.jit(lambda *args: tx.update(*args, value=1.0)), tx.init(trial.params))


def test_params_are_needed_only_for_weight_decay():
    trial = trial_on(1, weight_decay=0.0, adam_weight_decay=0.0)
    tx = trial.muon()
    state = trial.step(jax.jit(lambda g, state, _: tx.update(g, state)), tx.init(trial.params))
    with pytest.raises(ValueError, match="params"):
        trial.muon(weight_decay=0.1).update(trial.params, state)


@pytest.mark.parametrize("tree", [lambda x: x, lambda x: [x, None], lambda x: ({"a": (x,)},)])
def test_any_pytree_of_parameters(tree):
    trial = trial_on(1, {"w": Leaf((8, 16))})
    tx, grads = muon_jax.muon(**OPTIONS), trial.draw()
    params = tree(trial.params["w"])
    updates, _ = tx.update(tree(grads["w"]), tx.init(params), params)
    chex.assert_trees_all_equal_structs(updates, params)
    assert_close({"w": jax.tree.leaves(updates)[0]}, trial.oracle.step(grads))


@on_one_device_and_on_four
def test_scale_by_muon_builds_the_same_optimizer_by_hand(devices):
    trial = trial_on(devices, {"kernel": Leaf((8, 16), P("x"))}, scaling="spectral", momentum=0.8)
    tx = optax.chain(
        muon_jax.scale_by_muon(scaling="spectral", momentum=0.8, ns_coefficients=TWO_STEPS),
        optax.add_decayed_weights(OPTIONS["weight_decay"]),
        optax.scale_by_learning_rate(OPTIONS["learning_rate"]),
    )
    trial.run(tx)


def test_scale_by_muon_refuses_a_vector():
    with pytest.raises(ValueError, match=r"dense\.bias"):
        muon_jax.scale_by_muon().init(trial_on(1).params)


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_parameters_that_are_not_real_numbers_are_refused(dtype):
    with pytest.raises(ValueError, match=f"kernel.*{np.dtype(dtype).name}"):
        muon_jax.muon(0.1).init({"kernel": np.ones((4, 4), dtype)})


@pytest.mark.slow
def test_mapping_one_parameter_leaves_a_large_batch_of_others_unmapped():
    tx = muon_jax.scale_by_muon(ns_steps=1)
    rng = np.random.default_rng(0)
    large = {f"b{i}": rng.standard_normal((4, 2**17), np.float32) for i in range(9)}

    def update(a, large):
        grads = {"a": a, **large}
        return tx.update(grads, tx.init(grads))[0]["b0"]

    mapped = jax.jit(jax.vmap(update, (0, None), None))(jnp.ones((2, 4, 8)), large)
    np.testing.assert_allclose(mapped, jax.jit(update)(jnp.ones((4, 8)), large), atol=1e-5)
    slope = jax.jit(jax.grad(lambda a, large: update(a, large).sum()))(jnp.ones((4, 8)), large)
    np.testing.assert_array_equal(slope, 0)


def test_a_mapped_epsilon_reaches_an_unmapped_gradient():
    x, epsilons = np.eye(4, 6, dtype=np.float32) / 100, np.float32([1e-3, 1.0])
    results = jax.vmap(lambda eps: muon_jax.orthogonalize(x, eps=eps, ns_steps=1))(epsilons)
    for actual, eps in zip(results, epsilons, strict=True):
        np.testing.assert_allclose(actual, orthogonalize(x, eps=eps, ns_steps=1), atol=1e-5)


def test_it_runs_with_jit_disabled():
    x = np.eye(4, 6, dtype=np.float32)
    with jax.disable_jit():
        actual = muon_jax.orthogonalize(x, ns_steps=1)
    np.testing.assert_allclose(actual, orthogonalize(x, ns_steps=1), atol=1e-5)
