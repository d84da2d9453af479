"""Faults that users have met on many devices in other implementations of Muon."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.hlo import measure
from muon_parity.oracle import Oracle, Rule
from tests.jax_twin.support import (
    BIAS,
    KERNEL,
    OPTIONS,
    STACK,
    Leaf,
    Trial,
    assert_close,
    inside_shard_map,
    make_mesh,
)

FLOAT16_LIMIT = 1e-2


def test_sharded_on_either_matrix_axis():
    leaves = {
        "rows": Leaf((8, 8), P("x")),
        "columns": Leaf((8, 8), P(None, "x")),
        "stacked_rows": Leaf((2, 8, 8), P(None, "x"), STACK),
        "stacked_columns": Leaf((2, 8, 8), P(None, None, "x"), STACK),
    }
    Trial(leaves, make_mesh(x=4)).run()


def first_updates(trial, gradients):
    tx = trial.muon()
    update, state = jax.jit(tx.update), tx.init(trial.params)
    return [update(trial.place(grads), state, trial.params)[0] for grads in gradients]


def test_a_float16_exchange_ignores_the_scale_of_the_gradient():
    leaves = {"square": Leaf((16, 16), P("x")), "wide": Leaf((16, 512), P(None, "x"))}
    trial = Trial(leaves, make_mesh(x=4), ns_dtype="float16", weight_decay=0.0)
    grads = trial.draw()
    scales = [1e-12, 1e-6, 1.0, 1e6, 1e20]
    scaled = [{name: grad * np.float32(scale) for name, grad in grads.items()} for scale in scales]
    expected = trial.oracle.step(grads)
    for updates in first_updates(trial, scaled):
        assert_close(updates, expected, FLOAT16_LIMIT)


def test_a_float16_exchange_keeps_small_matrices_beside_large_ones():
    leaves = {
        "split": Leaf((16, 24), P("x"), Rule(inputs=0, outputs=1, split=(8, 8, 8))),
        "cut": Leaf((16, 24), P(None, "x"), Rule(inputs=0, outputs=1, split=3)),
        "stack": Leaf((3, 16, 8), P(None, "x"), STACK),
        "zero_shard": Leaf((32, 8), P("x")),
    }
    trial = Trial(leaves, make_mesh(x=4), ns_dtype="float16", weight_decay=0.0)
    grads, scales = trial.draw(), np.float32([1e8, 1e-9, 1.0])
    grads["split"] *= scales.repeat(8)
    grads["cut"] *= scales.repeat(8)
    grads["stack"] *= scales[:, None, None]
    grads["zero_shard"] *= np.float32([0, 1e-9, 1e-9, 1e-10]).repeat(8)[:, None]
    assert_close(*first_updates(trial, [grads]), trial.oracle.step(grads), FLOAT16_LIMIT)


def test_fewer_rows_than_devices():
    leaves = {"three": Leaf((3, 8), P(None, "x")), "one": Leaf((1, 8), P(None, "x"))}
    Trial(leaves | {"whole": Leaf((3, 8))}, make_mesh(x=4)).run()


def test_one_row_forced_to_muon_on_two_devices():
    Trial({"one": Leaf((1, 8), P(None, "x"))}, make_mesh(x=2)).run()


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_few_matrices_of_mixed_shapes_and_dtypes(count):
    leaves = [
        Leaf((8, 16), P("x")),
        Leaf((16, 8), P("x"), dtype=jnp.bfloat16),
        Leaf((12, 4), P(None, "x"), dtype=np.float16),
        Leaf((8, 16), P(None, "x"), dtype=jnp.bfloat16),
        Leaf((12, 4)),
    ]
    Trial(
        {f"w{i}": leaf for i, leaf in enumerate(leaves[:count])},
        make_mesh(x=4),
        stochastic_rounding=False,
    ).run()


@pytest.mark.parametrize(("fsdp", "tp"), [(1, 1), (2, 1), (4, 1), (2, 2)])
def test_an_uneven_split_is_three_separate_parameters(fsdp, tp):
    leaves = {"qkv": Leaf((12, 8), P(("tp", "fsdp")), Rule(split=(8, 2, 2)))}
    trial = Trial(leaves, make_mesh(fsdp=fsdp, tp=tp))
    grads = trial.draw()

    def separate(tree):
        return dict(zip("qkv", np.split(np.asarray(tree["qkv"]), [8, 10]), strict=True))

    expected = Oracle(separate(trial.params), **OPTIONS).step(separate(grads))
    assert_close(separate(*first_updates(trial, [grads])), expected)


def test_shards_that_cut_heads():
    leaves = {
        "heads": Leaf((16, 8), P("x"), Rule(split=4)),
        "interleaved": Leaf((24, 8), P("x"), Rule(split=(4, 4, 2, 2), interleave=2)),
    }
    Trial(leaves, make_mesh(x=8)).run()


def test_sharded_experts_stay_where_they_are():
    trial = Trial({"experts": Leaf((2, 4, 8, 8), P(None, "x"), STACK)}, make_mesh(x=4))
    tx = trial.muon()
    state = tx.init(trial.params)
    compiled = jax.jit(tx.update).lower(trial.params, state, trial.params).compile()
    assert measure(compiled).collective_count == 0
    trial.step(compiled, state)


def test_nan_stays_in_its_own_matrix():
    trial = Trial({name: Leaf((8, 16), P("x")) for name in "abcde"}, make_mesh(x=4))
    grads = trial.draw()
    grads["c"][7, 3] = np.nan
    (updates,), expected = first_updates(trial, [grads]), trial.oracle.step(grads)
    assert np.isnan(updates.pop("c")).any()
    assert_close(updates, {name: expected[name] for name in "abde"})


def test_an_unreduced_gradient_counts_as_its_sum():
    trial = Trial({"w": Leaf((8, 16)), "bias": Leaf((16,), rule=BIAS)}, make_mesh(data=4))
    tx, parts = trial.muon(), [trial.draw() for _ in range(4)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *parts)

    @jax.jit
    def update(stacked, state, params):
        grads = {
            name: jnp.einsum(
                "d,d...->...", stacked["ones"], stacked[name], out_sharding=P(unreduced={"data"})
            )
            for name in params
        }
        return tx.update(grads, state, params)[0]

    ones = {"ones": np.ones(4, np.float32)}
    with jax.set_mesh(trial.mesh):
        placed = jax.device_put(stacked | ones, NamedSharding(trial.mesh, P("data")))
        updates = update(placed, tx.init(trial.params), trial.params)
    assert_close(updates, trial.oracle.step({name: x.sum(0) for name, x in stacked.items()}))


def test_a_gradient_that_was_never_summed_over_replicas_is_refused():
    trial = Trial({"w": Leaf((8, 16))}, make_mesh(data=4))
    tx = trial.muon(param_shardings=P())
    state = tx.init(trial.params)

    def update(grads, state, params):
        return tx.update({"w": grads["w"] * jax.lax.axis_index("data")}, state, params)

    with pytest.raises(ValueError, match=r"\bw\b"):
        trial.step(jax.jit(inside_shard_map(update, trial.mesh, trial.params, state)), state)


def test_a_gradient_sharded_unlike_its_parameter():
    trial = Trial({"w": Leaf((8, 16), P("x")), "bias": Leaf((16,), P("x"), BIAS)}, make_mesh(x=4))
    tx = trial.muon()
    other = {"w": NamedSharding(trial.mesh, P(None, "x")), "bias": NamedSharding(trial.mesh, P())}
    update = jax.jit(tx.update)
    trial.step(lambda g, *rest: update(jax.device_put(g, other), *rest), tx.init(trial.params))


def test_a_gradient_of_none_changes_neither_weight_nor_state():
    trial = Trial({name: Leaf((8, 16), P("x")) for name in ("used", "idle")}, make_mesh(x=4))
    tx = trial.muon()
    state, grads = trial.run(tx, steps=1), trial.draw()
    updates, after = jax.jit(tx.update)(trial.place(grads) | {"idle": None}, state, trial.params)
    assert updates.pop("idle") is None
    assert_close(updates, {"used": trial.oracle.step(grads)["used"]})
    chex.assert_trees_all_equal(after.momentum["idle"], state.momentum["idle"])


def test_frozen_and_empty_parameters_are_left_alone():
    frozen = Rule("frozen")
    leaves = {
        "used": Leaf((8, 16), P("x")),
        "frozen": Leaf((8, 16), P("x"), frozen),
        "empty": Leaf((0, 4), P(), KERNEL),
    }
    state = Trial(leaves, make_mesh(x=4)).run()
    assert [x.shape for x in jax.tree.leaves(state) if x.ndim] == [(8, 16)]


def test_apply_if_finite_skips_on_every_device():
    trial = Trial({"w": Leaf((8, 16), P("x")), "bias": Leaf((16,), P("x"), BIAS)}, make_mesh(x=4))
    tx = optax.apply_if_finite(trial.muon(), max_consecutive_errors=3)
    update = jax.jit(tx.update)
    bad = trial.draw()
    bad["w"][7, 0] = np.inf
    with jax.set_mesh(trial.mesh):
        state = trial.step(update, tx.init(trial.params))
        updates, skipped = update(trial.place(bad), state, trial.params)
        assert not any(np.asarray(x).any() for x in updates.values())
        chex.assert_trees_all_equal(*jax.device_get((skipped.inner_state, state.inner_state)))
        trial.step(update, skipped)
