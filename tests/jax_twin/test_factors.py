"""A rate for each scanned layer, and factors and scalings that are traced."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_parity.oracle import Oracle, Rule
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    KERNEL,
    OPTIONS,
    STACK,
    Leaf,
    Trial,
    assert_close,
    inside_shard_map,
    make_mesh,
)

BY_DEPTH = np.float32([0.25, 0.0, 1.5, 3.0])
FUSED = Rule(inputs=1, outputs=2, split=(6, 2, 2))
LEAVES = {
    "layers.qkv.kernel": Leaf((4, 6, 10), P("x", "y"), FUSED),
    "layers.up.kernel": Leaf((4, 6, 8), P("x", None, "y"), STACK),
    "layers.up.bias": Leaf((4, 8), P("x", "y"), BIAS),
    "layers.norm.scale": Leaf((4, 6), P("x"), EMBEDDING),
    "head.kernel": Leaf((6, 4), P(None, "x"), EMBEDDING),
}
FACTORS = {"lr_scale": {"layers.*": BY_DEPTH}, "weight_decay_scale": {"layers.*": BY_DEPTH[::-1]}}


def draw(shapes, seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def run_on_a_mesh(kind, leaves, **options):
    mesh = make_mesh(AxisType.Auto if kind == "Auto" else AxisType.Explicit, x=2, y=2)
    trial = Trial(leaves, mesh, **options)
    tx = trial.muon(param_shardings=trial.shardings)
    if kind == "manual":
        update = inside_shard_map(tx.update, mesh, trial.params, tx.init(trial.params))
        tx = tx._replace(update=update)
    trial.run(tx)


def first_update(params, grads, **options):
    tx = muon_jax.muon(**OPTIONS | options)
    return tx.update(grads, tx.init(params), params)[0]


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_scanned_layer_moves_as_it_would_alone_at_its_rate(axis):
    """No rule says where the layers are, and the reference never sees an array of factors."""
    layer = {"layers.up.kernel": (6, 8), "layers.up.bias": (8,), "layers.norm.scale": (6,)}
    rules = dict.fromkeys(layer, BIAS) | {"layers.up.kernel": KERNEL}
    params, grads = ([draw(layer, (seed, i)) for i in range(4)] for seed in (0, 1))
    stacks = [jax.tree.map(lambda *xs: np.stack(xs, axis), *x) for x in (params, grads)]
    updates = jax.jit(lambda *x: first_update(*x, lr_scale={"layers.*": BY_DEPTH}))(*stacks)
    for i, factor in enumerate(BY_DEPTH):
        oracle = Oracle(params[i], rules, **OPTIONS | {"learning_rate": 0.02 * factor})
        assert_close({n: x.take(i, axis) for n, x in updates.items()}, oracle.step(grads[i]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Explicit", {"learning_rate": optax.linear_schedule(0.02, 0.1, 2)}),
        ("Auto", {"normuon": True, "cautious_weight_decay": True}),
        ("manual", {"weight_decay": optax.linear_schedule(0.5, 0.1, 2)}),
        ("manual", {"hyperball": True, "lr_scale": {"layers.*": BY_DEPTH + 1}}),
        ("Explicit", {"hyperball": True, "lr_scale": {"layers.*": BY_DEPTH + 1}}),
    ],
)
def test_layers_that_lie_on_different_devices(kind, options):
    run_on_a_mesh(kind, LEAVES, **FACTORS | options)


@pytest.mark.slow
def test_a_traced_array_that_is_sharded_otherwise_than_the_layers():
    mesh = make_mesh(x=2, y=2)
    trial = Trial(LEAVES, mesh, lr_scale=FACTORS["lr_scale"])
    step = jax.jit(lambda x, *rest: trial.muon(lr_scale={"layers.*": x}).update(*rest))
    factors = jax.device_put(BY_DEPTH, jax.NamedSharding(mesh, P("y")))
    trial.step(lambda *rest: step(factors, *rest), trial.muon().init(trial.params))


@pytest.mark.slow
def test_master_weights_follow_each_layers_rate():
    leaves = {n: Leaf(x.shape, rule=x.rule, dtype=jnp.bfloat16) for n, x in LEAVES.items()}
    trial = Trial(leaves, master_weights=True, **FACTORS)
    tx, grads, start = trial.muon(), trial.draw(), dict(trial.oracle.params)
    _, state = jax.jit(tx.update)(grads, tx.init(trial.params), trial.params)
    assert_close({n: x - start[n] for n, x in state.master.items()}, trial.oracle.step(grads), 1e-4)


def test_a_sweep_over_factors_and_scalings():
    trial, sweep = Trial(LEAVES), np.float32([0.5, 2.0])

    def options(x):
        return {
            "lr_scale": {"*.up.*": [x, 1.0, x * x, 0.5], "layers.*": x**BY_DEPTH, "head.*": x},
            "weight_decay_scale": {"*": 3 * x},
            "scaling": x / 4,
        }

    def member(x, grads):
        return first_update(trial.params, grads, **options(x), **trial.routing)

    updates = jax.jit(jax.vmap(member, (0, None)))(sweep, grads := trial.draw())
    for i, x in enumerate(sweep):
        expected = Trial(LEAVES, **options(float(x))).oracle.step(grads)
        assert_close({name: update[i] for name, update in updates.items()}, expected)


@pytest.mark.slow
def test_a_sweep_whose_members_lie_on_different_devices():
    mesh, trial = make_mesh(members=2), Trial(LEAVES)
    sweep, grads = np.stack([BY_DEPTH, BY_DEPTH[::-1]]), trial.draw()

    def member(factors):
        options = {"lr_scale": {"layers.*": factors}, "ensemble_axes": "members"}
        return first_update(jax.device_get(trial.params), grads, **options, **trial.routing)

    step = jax.shard_map(jax.vmap(member), mesh=mesh, in_specs=P("members"), out_specs=P("members"))
    updates = jax.jit(step)(jax.device_put(sweep, jax.NamedSharding(mesh, P("members"))))
    for i, factors in enumerate(sweep):
        expected = Trial(LEAVES, lr_scale={"layers.*": factors}).oracle.step(grads)
        assert_close({name: np.asarray(x)[i] for name, x in updates.items()}, expected)


def test_scan_axis_says_where_the_layers_are():
    params = {"layers": {"up": {"kernel": np.ones((4, 4, 4), np.float32)}}}
    found = muon_jax.explain(params, scan_axis=1, lr_scale={"*": BY_DEPTH}).routes
    np.testing.assert_array_equal(found["layers.up.kernel"].lr_scale, BY_DEPTH.reshape(1, 4, 1))


@pytest.mark.slow
def test_an_injected_scaling_may_change_between_steps():
    trial = Trial(LEAVES, scaling=0.3)
    tx = optax.inject_hyperparams(muon_jax.muon)(**trial.options, **trial.routing)
    update = jax.jit(tx.update)
    state = trial.step(update, tx.init(trial.params))
    state.hyperparams["scaling"], trial.oracle.scaling = jnp.float32(0.7), 0.7
    trial.step(update, state)


def test_explain_shows_the_first_and_the_last_layer():
    found = muon_jax.explain(Trial(LEAVES).params, learning_rate=2.0, lr_scale=FACTORS["lr_scale"])
    assert found.routes["layers.up.bias"].rate == ((0.5,), (0.0,), (3.0,), (6.0,))
    assert "0.5 .. 6" in repr(found)
