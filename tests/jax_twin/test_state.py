"""The state mirrors the parameters and holds no plan, so it moves between meshes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    STACK,
    Leaf,
    Trial,
    assert_state_sharded_like,
    in_dtype,
    make_mesh,
)

LEAVES = {
    "up": Leaf((8, 16), P("fsdp", "tp")),
    "stack": Leaf((3, 16, 8), P(None, "tp", "fsdp"), STACK),
    "embedding": Leaf((12, 8), P("fsdp"), EMBEDDING),
    "bias": Leaf((8,), P(), BIAS),
}


@pytest.mark.parametrize(
    ("kind", "given", "jitted"),
    [
        (AxisType.Explicit, False, False),
        (AxisType.Explicit, False, True),
        (AxisType.Auto, False, False),
        (AxisType.Auto, True, False),
        (AxisType.Auto, True, True),
        ((AxisType.Explicit, AxisType.Auto), True, True),
    ],
)
def test_init_shards_the_state_like_the_parameters(kind, given, jitted):
    leaves = in_dtype(jnp.bfloat16, LEAVES)
    trial = Trial(leaves, make_mesh(kind, fsdp=4, tp=2), master_weights=True)
    tx = trial.muon(param_shardings=trial.shardings if given else None)
    state = (jax.jit(tx.init) if jitted else tx.init)(trial.params)
    assert_state_sharded_like(state, trial.params)
    assert {name: x.shape for name, x in state.master.items()} == {
        name: leaf.shape for name, leaf in leaves.items()
    }
    assert state.momentum["up"].dtype == state.adam_nu["bias"].dtype == jnp.float32
    assert state.momentum["bias"] == state.adam_mu["up"] == optax.MaskedNode()


def test_init_from_shapes_alone():
    trial = Trial(LEAVES, make_mesh(fsdp=4, tp=2), normuon=True)
    tx = trial.muon()
    abstract = jax.eval_shape(tx.init, trial.params)
    chex.assert_trees_all_equal_shapes_and_dtypes(abstract, tx.init(trial.params))
    assert abstract.momentum["up"].sharding.spec == P("fsdp", "tp")


def test_an_orbax_checkpoint_from_eight_devices_continues_on_four(tmp_path):
    trial = Trial(LEAVES, make_mesh(fsdp=4, tp=2), normuon=True)
    tx = optax.chain(optax.identity(), trial.muon())
    saved = {"state": trial.run(tx), "params": trial.params}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()

        trial.mesh = make_mesh(fsdp=2, tp=2)
        blank = trial.place(trial.draw())
        with jax.set_mesh(trial.mesh):
            target = {"state": tx.init(blank), "params": blank}
        restored = checkpointer.restore(tmp_path / "step", target)

    chex.assert_trees_all_equal(*jax.device_get((restored, saved)))
    trial.params = restored["params"]
    state = trial.step(jax.jit(tx.update), restored["state"])
    assert len(state[1].momentum["up"].devices()) == 4


@pytest.mark.slow
def test_an_orbax_run_moves_from_six_devices_to_one_and_then_to_eight(tmp_path):
    leaves = {"up": Leaf((12, 8), P("fsdp", "tp")), "table": Leaf((12, 8), P("fsdp"), EMBEDDING)}
    trial = Trial(leaves, normuon=True)
    tx = trial.muon()
    with ocp.CheckpointManager(tmp_path) as manager:
        for run, (fsdp, tp) in enumerate([(3, 2), (1, 1), (4, 2)]):
            trial.mesh = make_mesh(AxisType.Auto, fsdp=fsdp, tp=tp)
            trial.params = trial.place(trial.draw() if run else trial.params)
            state = tx.init(trial.params)
            if run:
                like = ocp.args.StandardRestore((trial.params, state))
                trial.params, state = manager.restore(run - 1, args=like)
                assert_state_sharded_like(state, trial.params)
            for _ in range(2):
                state = trial.step(jax.jit(tx.update), state, limit=1e-5)
            manager.save(run, args=ocp.args.StandardSave((trial.params, state)))
            manager.wait_until_finished()


PARAMS = {"dense": {"kernel": (4, 6), "bias": (6,)}}


def ones(shapes):
    return jax.tree.map(jnp.ones, shapes, is_leaf=lambda node: isinstance(node, tuple))


@pytest.mark.parametrize(
    ("shapes", "options", "culprit"),
    [
        ({"dense": {"kernel": (6, 4), "bias": (6,)}}, {}, r"dense\.kernel"),
        ({"dense": {"kernel": (4, 6), "bias": (1,)}}, {}, r"dense\.bias"),
        ({"dense": {"kernel": (4, 6)}}, {}, r"dense\.bias"),
        ({"other": PARAMS["dense"]}, {}, "dense|other"),
        (PARAMS | {"extra": (5, 5)}, {}, "extra"),
        (PARAMS, {"rules": {"*.kernel": "adamw"}}, r"dense\.kernel.*muon_jax\.saved_rules"),
    ],
    ids=["transposed", "would broadcast", "missing", "renamed", "extra", "other rule"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_state_made_for_other_parameters_is_refused(shapes, options, culprit):
    state = muon_jax.muon(0.1, **options).init(ones(shapes))
    with pytest.raises(ValueError, match=culprit):
        muon_jax.muon(0.1).update(ones(PARAMS), state, ones(PARAMS))


@pytest.mark.parametrize("option", ["normuon", "master_weights"])
def test_a_state_that_lacks_an_options_part_is_refused(option):
    params = optax.tree.cast(ones(PARAMS), jnp.bfloat16)
    state = muon_jax.muon(0.1).init(params)
    with pytest.raises(ValueError, match=rf"dense\.(kernel|bias).*{option}"):
        muon_jax.muon(0.1, **{option: True}).update(params, state, params)


def test_another_optimizers_state_is_refused():
    params = ones(PARAMS)
    with pytest.raises(ValueError, match="state"):
        muon_jax.muon(0.1).update(params, optax.adam(0.1).init(params), params)


def test_a_gradient_of_the_wrong_shape_is_refused():
    tx, params = muon_jax.muon(0.1), ones(PARAMS)
    with pytest.raises(ValueError, match=r"dense\.kernel"):
        tx.update(ones({"dense": {"kernel": (1, 6), "bias": (6,)}}), tx.init(params), params)


@pytest.mark.parametrize("option", ["normuon", "master_weights", "hyperball"])
def test_a_state_with_the_part_of_an_option_that_is_off_names_the_option(option):
    params = optax.tree.cast(ones(PARAMS), jnp.bfloat16)
    state = muon_jax.muon(0.1, **{option: True}).init(params)
    with pytest.raises(ValueError, match=rf"dense\.(kernel|bias).*{option}"):
        muon_jax.muon(0.1).update(params, state, params)


NEGATIVE = {"dense": {"kernel": optax.MaskedNode(), "bias": -np.ones(6, np.float32)}}


@pytest.mark.parametrize(
    ("damage", "under_jit", "message"),
    [
        ({"count": np.float32("nan")}, True, r"count is float32\[\]"),
        ({"count": np.ones(3, np.int32)}, True, r"count is int32\[3\]"),
        ({"count": np.int32(-1)}, False, "count is negative"),
        ({"adam_nu": NEGATIVE}, False, r"'dense\.bias' has a negative adam_nu"),
    ],
)
def test_a_damaged_state_is_refused(damage, under_jit, message):
    tx, params = muon_jax.muon(0.1), ones(PARAMS)
    update = jax.jit(tx.update) if under_jit else tx.update
    with pytest.raises(ValueError, match=message):
        update(params, tx.init(params)._replace(**damage), params)


def test_a_stored_float16_momentum_is_widened():
    trial = Trial({"kernel": Leaf((4, 6))})
    tx, small = trial.muon(), {"kernel": 1e-7 * trial.draw()["kernel"]}
    state = tx.init(trial.params)._replace(momentum={"kernel": np.zeros((4, 6), np.float16)})
    assert trial.step(jax.jit(tx.update), state, small).momentum["kernel"].dtype == jnp.float32
