"""Auto axes with no argument: the update is right, every layout stays, and little moves."""

import dataclasses
import math
import pickle
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import muon_jax
from benchmarks import hlo, jax_auto
from benchmarks.shapes import llama
from muon_jax import compat
from muon_jax.params import boxes
from muon_parity.oracle import Rule
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    STACK,
    Leaf,
    Trial,
    assert_sharded_like,
    assert_state_sharded_like,
    inside_shard_map,
    make_mesh,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AUTO = AxisType.Auto

# Whole-matrix Newton-Schulz hides a wrong order of shards; the splits here show it.
SPLIT = Rule(inputs=0, outputs=1, split=(8, 16, 8))
MIXTURE = {
    "layer_0.up": Leaf((8, 32), P("fsdp", "tp"), SPLIT),
    "layer_1.up": Leaf((8, 32), P("tp"), SPLIT),  # Unlike the others of its family.
    "layer_2.up": Leaf((8, 32), P(), SPLIT),
    "stack": Leaf((4, 8, 8), P("fsdp", None, "tp"), STACK),
    "odd": Leaf((3, 5)),
    "embedding": Leaf((12, 8), P("tp", "fsdp"), EMBEDDING),
    "bias": Leaf((8,), P(), BIAS),
}
PAIR = {"a": Leaf((8, 32), P("fsdp", "tp"), SPLIT), "b": Leaf((8, 32), P("tp", "fsdp"), SPLIT)}


def on_mesh(leaves, **options):
    return Trial(leaves, make_mesh(AUTO, fsdp=4, tp=2), **options)


def run_after_a_jitted_init(trial, tx):
    state, update = jax.jit(tx.init)(trial.params), jax.jit(tx.update)
    assert_state_sharded_like(state, trial.params)
    state = trial.step(update, state)
    assert_state_sharded_like(state, trial.params)
    return state


def traffic(tx, params, state):
    cost = hlo.measure(jax.jit(tx.update).lower(params, state, params).compile())
    return cost.collectives, cost.bytes_moved


@pytest.mark.parametrize("in_context", [False, True])
def test_a_guess_changes_no_value_and_no_layout(in_context):
    trial = on_mesh(MIXTURE)
    with jax.set_mesh(trial.mesh if in_context else None):
        run_after_a_jitted_init(trial, trial.muon())


def test_a_family_of_many_layers():
    trial = on_mesh({f"layer_{i}.up": PAIR["b"] for i in range(12)})
    run_after_a_jitted_init(trial, trial.muon())


def test_normuon_stays_replicated():
    trial = on_mesh(PAIR, normuon=True)
    state = run_after_a_jitted_init(trial, trial.muon())
    assert all(x.is_fully_replicated for x in jax.tree.leaves(state.normuon))


def test_a_guess_beside_an_explicit_axis():
    trial = Trial(MIXTURE, make_mesh((AxisType.Explicit, AUTO), fsdp=4, tp=2))
    run_after_a_jitted_init(trial, trial.muon())


def test_a_mesh_that_only_in_shardings_name():
    trial = on_mesh(PAIR)
    tx, replicated = trial.muon(), NamedSharding(trial.mesh, P())
    params = jax.device_get(trial.params)
    state = jax.device_get(tx.init(params))
    of_state = jax.tree.map(lambda _: replicated, state)._replace(momentum=trial.shardings)
    jitted = jax.jit(tx.update, in_shardings=(trial.shardings, of_state, trial.shardings))
    compiled = jitted.lower(params, state, params).compile()
    assert set(hlo.measure(compiled).collectives) == {"all-to-all"}
    assert_state_sharded_like(trial.step(compiled, jax.device_put(state, of_state)), trial.params)


@pytest.mark.parametrize(
    ("sizes", "spec"),
    [({"fsdp": 4, "tp": 2}, P()), ({"fsdp": 2, "tp": 2}, P(None, "fsdp")), ({"x": 2}, P("x"))],
    ids=["replicated", "smaller mesh", "other names"],
)
def test_a_stale_hint_changes_no_value_and_no_layout(sizes, spec):
    first = on_mesh(PAIR)
    tx = first.muon()
    tx.init(first.params)
    leaves = {name: dataclasses.replace(leaf, spec=spec) for name, leaf in PAIR.items()}
    run_after_a_jitted_init(Trial(leaves, make_mesh(AUTO, **sizes)), pickle.loads(pickle.dumps(tx)))


def test_a_hint_survives_other_shapes_and_no_mesh():
    first = on_mesh(PAIR)
    tx = first.muon()
    tx.init(first.params)
    whole = {name: dataclasses.replace(leaf, spec=P()) for name, leaf in PAIR.items()}
    run_after_a_jitted_init(Trial(whole), tx)
    run_after_a_jitted_init(on_mesh(dict.fromkeys(PAIR, Leaf((3, 32), P(None, "tp"), SPLIT))), tx)


@pytest.mark.parametrize("manual", [{"fsdp", "tp"}, {"fsdp"}], ids=["manual", "partly auto"])
def test_a_hint_says_nothing_of_the_callers_shard_map(manual):
    sharded = on_mesh(PAIR)
    tx = sharded.muon()
    state = tx.init(sharded.params)
    update = inside_shard_map(tx.update, sharded.mesh, sharded.params, state, axis_names=manual)
    with pytest.raises(ValueError, match="may be a shard"):
        sharded.step(jax.jit(update), state)

    trial = on_mesh(dict.fromkeys(PAIR, Leaf((8, 32), P(None, "tp"), SPLIT)))
    if "tp" in manual:
        trial = on_mesh(dict.fromkeys(PAIR, Leaf((8, 32), P(), SPLIT)))
    state = jax.jit(tx.init)(trial.params)
    update = inside_shard_map(tx.update, trial.mesh, trial.params, state, axis_names=manual)
    trial.step(jax.jit(update), state)


def test_vmap_along_a_mesh_axis_keeps_its_members_apart():
    trial = on_mesh({"a": Leaf((8, 32), P("fsdp"), SPLIT)})
    tx = trial.muon()

    def update(grads, state, params):
        both = jax.tree.map(lambda g: jnp.stack([g[::-1], g]), grads)
        mapped = jax.vmap(lambda g: tx.update(g, state, params), spmd_axis_name="tp")
        updates, state = jax.tree.map(lambda x: x[1], mapped(both))
        return jax.lax.with_sharding_constraint(updates, trial.shardings), state

    trial.step(jax.jit(update), jax.jit(tx.init)(trial.params))


def test_a_guess_can_be_exported_for_a_tpu():
    trial = on_mesh(PAIR)
    tx = trial.muon()
    export = jax.export.export(jax.jit(tx.update), platforms=["tpu"])
    exported = export(trial.params, jax.jit(tx.init)(trial.params), trial.params)
    assert exported.nr_devices == 8
    assert "propagation_barrier" in exported.mlir_module()


@pytest.mark.slow
def test_derivatives_pass_through_a_guess():
    trial = on_mesh({"a": PAIR["a"]})
    weights = trial.draw()["a"]
    slope = jax.jit(jax.grad(lambda x: (muon_jax.orthogonalize(x, ns_steps=1) * weights).sum()))
    x = trial.params["a"]
    np.testing.assert_allclose(slope(x), slope(np.asarray(x)), atol=1e-5)


def test_replicas_that_must_not_share_warn_once_if_nothing_shows_them():
    trial = on_mesh(PAIR, share_replicas=False)
    with pytest.warns(UserWarning, match="param_shardings") as caught:
        run_after_a_jitted_init(trial, trial.muon())
    assert len(caught) == 1


@pytest.mark.parametrize("form", ["shapes", "their shardings"])
def test_param_shardings_from_eval_shape_leave_the_state_sharded(form):
    trial = on_mesh(PAIR)
    given = jax.eval_shape(lambda: jax.tree.map(jnp.asarray, trial.draw()))
    if form == "their shardings":
        given = jax.tree.map(lambda p: p.sharding, given)
    tx = trial.muon(param_shardings=given)
    assert_state_sharded_like(jax.jit(tx.init)(trial.params), trial.params)
    assert_state_sharded_like(tx.init(trial.params), trial.params)


@pytest.mark.parametrize("muon", [muon_jax.muon, compat.muon], ids=["muon", "drop-in"])
def test_an_eager_init_is_as_good_as_param_shardings(muon):
    trial = on_mesh(PAIR)
    ours, given = muon(0.1, ns_steps=1), muon(0.1, ns_steps=1, param_shardings=trial.shardings)
    state = ours.init(trial.params)
    assert traffic(ours, trial.params, state) == traffic(given, trial.params, state)


def test_the_drop_in_after_a_jitted_init():
    trial = on_mesh(PAIR | {"bias": Leaf((8,), P("fsdp"), BIAS)})
    ours, theirs = compat.muon(0.1, ns_steps=2), optax.contrib.muon(0.1, ns_steps=2)
    grads, params = trial.draw(), jax.device_get(trial.params)
    first = jax.jit(ours.init)(trial.params)
    updates, second = jax.jit(ours.update)(trial.place(grads), first, trial.params)
    expected, _ = jax.jit(theirs.update)(grads, theirs.init(params), params)
    for name in expected:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-6)
    assert_sharded_like(updates, trial.params)
    for state in (first, second):
        for half in state.inner_states.values():
            assert_sharded_like(half.inner_state[0].mu, trial.params)


LOGICAL = {"a": ("embed", "mlp"), "b": ("mlp", "embed")}
LOGICAL_RULES = (("embed", "fsdp"), ("mlp", "fsdp"), ("mlp", "tp"))


@pytest.mark.parametrize("kind", ["Partitioned", "own rules", "context rules", "NNX"])
def test_flax_boxes_are_as_good_as_param_shardings(kind, nnx):
    trial = on_mesh(PAIR)
    box = {
        "Partitioned": lambda n, x: nn.Partitioned(x, tuple(PAIR[n].spec)),
        "own rules": lambda n, x: nn.LogicallyPartitioned(x, LOGICAL[n], rules=LOGICAL_RULES),
        "context rules": lambda n, x: nn.LogicallyPartitioned(x, LOGICAL[n]),
        "NNX": lambda n, x: nnx.Param(x, out_sharding=tuple(PAIR[n].spec)),
    }[kind]
    ours, given = trial.muon(), trial.muon(param_shardings=trial.shardings)
    with jax.set_mesh(trial.mesh):
        boxed = {name: box(name, x) for name, x in trial.params.items()}
        with nn.logical_axis_rules(LOGICAL_RULES if kind == "context rules" else ()):
            jax.eval_shape(ours.init, boxed)
        state = given.init(trial.params)
        # The step may get the boxes again, or as from `nnx.Optimizer` their arrays alone.
        jax.eval_shape(ours.update, boxed, state, boxed)
        assert traffic(ours, trial.params, state) == traffic(given, trial.params, state)


def test_axis_names_are_found_under_the_parameters_names():
    x = jnp.ones((2, 3))
    layer = {
        "kernel": nn.LogicallyPartitioned(x, ("embed", None)),
        "value": nn.Partitioned(x, (("a", "b"), "c")),
        "too_few": nn.Partitioned(x, ("a",)),
        "masked": nn.Partitioned(optax.MaskedNode(), ("a",)),
        "bare": x,
    }
    expected = {"layer.kernel": ("embed", None), "layer.value": (("a", "b"), "c")}
    assert boxes.axis_names({"params": {"layer": layer}}) == expected


@pytest.mark.slow
def test_32_unscanned_layers():
    model = {n: s for n, s in llama(32, width=64, hidden=224).items() if re.search("up|down", n)}
    given, eager, jitted, peer = (
        hlo.measure(jax_auto.compile_step(who, model, "FSDP x TP").program)
        for who in jax_auto.CONTENDERS
    )
    assert (eager.collectives, eager.bytes_moved) == (given.collectives, given.bytes_moved)
    assert jitted.collective_count <= 8 < peer.collective_count
    assert jitted.flops == given.flops < peer.flops
    # A shard moves there and back once for each mesh axis, and nothing is gathered whole.
    assert jitted.bytes_moved <= 4 * (4 * sum(map(math.prod, model.values())) / 8)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_many_small_matrices_need_no_kernel_each(devices):
    leaves = {f"m{i}": Leaf((2, 4), P("fsdp")) for i in range(200)}
    trial = Trial(leaves, make_mesh(AUTO, fsdp=devices) if devices > 1 else None)
    tx = trial.muon()
    state = tx.init(trial.params)
    compiled = jax.jit(tx.update).lower(trial.params, state, trial.params).compile()
    trial.step(compiled, state)
    assert len(set(re.findall(r"slice=\{[^}]*\}", compiled.as_text()))) < len(leaves) / 2


def test_parameters_on_another_mesh_than_the_current_one():
    trial = Trial({"w": Leaf((8, 12), P("x", "y"))}, make_mesh(AxisType.Auto, x=4, y=2))
    tx = trial.muon()
    with jax.set_mesh(make_mesh(AxisType.Auto, a=4, b=2)):
        trial.step(jax.jit(tx.update), jax.jit(tx.init)(trial.params))
