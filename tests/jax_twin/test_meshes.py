"""The mesh never changes the update, however the caller works with it."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.jax_mesh import LAYOUTS
from muon_parity.oracle import Rule
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    STACK,
    Leaf,
    Trial,
    assert_state_sharded_like,
    in_dtype,
    inside_shard_map,
    make_mesh,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Explicit axes try every layout in the quick run, and the other callers this one.
every_layout_if_slow = pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=() if x == "FSDP x TP" else pytest.mark.slow) for x in LAYOUTS]
)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# Whole-matrix Newton-Schulz hides a wrong order of shards; the splits here show it.
MIXTURE = {
    "replicated": Leaf((8, 24)),
    "rows": Leaf((24, 8), P("fsdp")),
    "both": Leaf((8, 24), P("fsdp", "tp"), Rule(inputs=0, outputs=1, split=(8, 8, 8))),
    "stack": Leaf((4, 8, 24), P("fsdp", None, "tp"), STACK),
    "embedding": Leaf((12, 8), P("tp", "fsdp"), EMBEDDING),
    "bias": Leaf((8,), P(), BIAS),
}
SMALL = {"up": Leaf((8, 16), P("fsdp")), "down": Leaf((16, 8), P("fsdp"))}


def transformer(layout_name, kind, **options):
    layout = LAYOUTS[layout_name]
    block = {"mlp.up_proj": (48, 16), "mlp.down_proj": (16, 48)}
    layers = 3 if layout.stack_axis is None else 8
    shapes = {f"blocks.{i}.{name}.weight": block[name] for i in range(layers) for name in block}
    inputs, outputs = layout.matrix_axes
    leaves = {
        name: Leaf(shape, spec, Rule(inputs=inputs, outputs=outputs))
        for name, (shape, spec) in layout.kernels(shapes).items()
    }
    leaves["embedding"] = Leaf((40, 16), P(list(layout.mesh)[-1]), EMBEDDING)
    leaves["bias"] = Leaf((16,), P(), BIAS)
    return Trial(leaves, make_mesh(kind, **layout.mesh), **options)


def run_inside_shard_map(trial, tx, **options):
    state = tx.init(trial.params)
    update = jax.jit(inside_shard_map(tx.update, trial.mesh, trial.params, state, **options))
    for _ in range(2):
        state = trial.step(update, state)
    return state


def test_no_mesh():
    Trial(MIXTURE).run()


@every_layout
def test_explicit_axes_need_no_argument(layout):
    trial = transformer(layout, EXPLICIT, ns_coefficients="original")
    with jax.set_mesh(trial.mesh):
        assert_state_sharded_like(trial.run(), trial.params)


@every_layout_if_slow
def test_auto_axes_with_param_shardings(layout):
    trial = transformer(layout, AUTO)
    state = trial.run(trial.muon(param_shardings=trial.shardings))
    assert_state_sharded_like(state, trial.params)


@every_layout_if_slow
def test_auto_axes_with_nothing_given_keep_the_layout(layout):
    trial = transformer(layout, AUTO)
    assert_state_sharded_like(trial.run(), trial.params)


@every_layout_if_slow
def test_inside_the_callers_shard_map(layout):
    trial = transformer(layout, EXPLICIT)
    run_inside_shard_map(trial, trial.muon(param_shardings=trial.specs))


@pytest.mark.parametrize("kinds", [(EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=["tp", "fsdp"])
@pytest.mark.slow
def test_one_auto_axis_beside_an_explicit_one(kinds):
    trial = Trial(MIXTURE, make_mesh(kinds, fsdp=4, tp=2))
    state = trial.run(trial.muon(param_shardings=trial.shardings))
    assert_state_sharded_like(state, trial.params)


def test_mixed_axes_with_nothing_given():
    trial = Trial(MIXTURE, make_mesh((EXPLICIT, AUTO), fsdp=4, tp=2))
    assert_state_sharded_like(trial.run(), trial.params)


@pytest.mark.parametrize(
    ("kind", "manual", "check_vma"),
    [
        (AUTO, {"fsdp", "tp"}, True),
        (AUTO, {"fsdp", "tp"}, False),
        (AUTO, {"fsdp"}, True),
        (EXPLICIT, {"fsdp"}, True),
        (EXPLICIT, {"tp"}, False),
    ],
    ids=["manual", "manual-unchecked", "partly-auto", "partly-explicit", "partly-unchecked"],
)
def test_fully_and_partly_manual_meshes(kind, manual, check_vma):
    trial = Trial(MIXTURE, make_mesh(kind, fsdp=4, tp=2))
    tx = trial.muon(param_shardings=trial.shardings)
    run_inside_shard_map(trial, tx, axis_names=manual, check_vma=check_vma)


def test_init_inside_the_callers_shard_map():
    trial = Trial(MIXTURE, make_mesh(fsdp=4, tp=2))
    tx = trial.muon(param_shardings=trial.specs)

    def first_step(grads, _, params):
        return tx.update(grads, tx.init(params), params)[0], ()

    trial.step(jax.jit(inside_shard_map(first_step, trial.mesh, trial.params, ())), ())


def test_data_parallel_shard_map_needs_no_param_shardings():
    trial = Trial({"up": Leaf((8, 16)), "down": Leaf((16, 8))}, make_mesh(data=8))
    run_inside_shard_map(trial, trial.muon())


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_are_never_taken_for_whole_matrices(check_vma):
    trial = Trial(SMALL, make_mesh(fsdp=4))
    with pytest.raises(ValueError, match="param_shardings"):
        run_inside_shard_map(trial, trial.muon(), check_vma=check_vma)


FORMS = {
    "specs": lambda trial: trial.specs,
    "parameters": lambda trial: trial.params,
    "abstract parameters": lambda trial: {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for name, x in trial.params.items()
    },
    "one sharding": lambda trial: NamedSharding(trial.mesh, P("fsdp")),
    "one spec": lambda trial: P("fsdp"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_param_shardings(form):
    trial = Trial(SMALL, make_mesh(AUTO, fsdp=4))
    tx = trial.muon(param_shardings=FORMS[form](trial))
    with jax.set_mesh(trial.mesh):
        state = trial.run(tx, steps=1)
        assert "all_to_all" in jax.jit(tx.update).lower(trial.params, state, trial.params).as_text()


def test_specs_find_their_mesh_in_the_arrays():
    trial = Trial(SMALL, make_mesh(AUTO, fsdp=4))
    trial.run(trial.muon(param_shardings=trial.specs))


def test_a_prefix_of_a_nested_tree():
    leaves = {f"block.{name}": leaf for name, leaf in SMALL.items()} | {"lone": Leaf((8, 16))}
    trial = Trial(leaves, make_mesh(AUTO, fsdp=4))
    tx = trial.muon(param_shardings={"block": trial.shardings["block.up"], "lone": P()})

    def nest(flat):
        return {"block": {name: flat[f"block.{name}"] for name in SMALL}, "lone": flat["lone"]}

    def update(grads, state, params):
        updates, state = tx.update(nest(grads), state, nest(params))
        return {f"block.{n}": x for n, x in updates.pop("block").items()} | updates, state

    trial.step(jax.jit(update), tx.init(nest(trial.params)))


@pytest.mark.parametrize(
    ("param_shardings", "culprit"),
    [
        ({"up": P("fsdp")}, "param_shardings"),
        ({"up": P("model"), "down": P()}, "model"),
        ({"up": P(None, None, "fsdp"), "down": P()}, "up"),
        ("fsdp", "param_shardings"),
    ],
    ids=["missing leaf", "unknown axis", "too many axes", "not a sharding"],
)
def test_param_shardings_that_do_not_fit(param_shardings, culprit):
    trial = Trial(SMALL, make_mesh(AUTO, fsdp=4))
    with jax.set_mesh(trial.mesh), pytest.raises(ValueError, match=culprit):
        trial.run(trial.muon(param_shardings=param_shardings))


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_without_jit(kind):
    trial = Trial(SMALL, make_mesh(kind, fsdp=4))
    tx = trial.muon()
    trial.step(tx.update, trial.step(tx.update, tx.init(trial.params)))


def test_arrays_that_jit_closes_over():
    trial = Trial(SMALL, make_mesh(fsdp=4))
    tx = trial.muon()
    with jax.set_mesh(trial.mesh):
        trial.step(lambda *args: jax.jit(lambda: tx.update(*args))(), tx.init(trial.params))


def test_several_mesh_axes_on_one_array_axis_in_any_order():
    heads = Rule(inputs=0, outputs=1, split=3)
    leaves = {
        "in_order": Leaf((8, 24), P(None, ("a", "b", "c")), heads),
        "reversed": Leaf((8, 24), P(None, ("c", "a")), heads),
        "crossed": Leaf((8, 24), P(("c", "b"), "a"), heads),
        "stack": Leaf((4, 8, 8), P(("c", "a"), "b"), STACK),
    }
    mesh = make_mesh(a=2, b=2, c=2)
    shuffled = np.random.default_rng(0).permutation(mesh.devices.ravel()).reshape(2, 2, 2)
    Trial(leaves, mesh.update(devices=shuffled)).run()


def test_matrices_made_of_several_sharded_axes():
    leaves = {
        "query": Leaf((16, 4, 6), P("fsdp", "tp"), Rule(inputs=0, outputs=(1, 2), split=3)),
        "out": Leaf((4, 6, 16), P(None, "tp", "fsdp"), Rule(inputs=(0, 1), outputs=2)),
        "conv": Leaf((3, 2, 4, 16), P(None, None, "tp", "fsdp"), Rule(inputs=(0, 1, 2), outputs=3)),
        "experts": Leaf((8, 3, 4, 12), P("tp", None, "fsdp"), Rule(inputs=0, outputs=3)),
    }
    Trial(leaves, make_mesh(fsdp=4, tp=2)).run()


@pytest.mark.parametrize("spec", [P(), P("fsdp"), P(None, "fsdp")], ids=str)
@pytest.mark.slow
def test_devices_that_outnumber_wide_matrices(spec):
    Trial({"wide": Leaf((64, 2048), spec), "tall": Leaf((2048, 64), spec)}, make_mesh(fsdp=8)).run()


def test_a_mesh_of_six_devices():
    leaves = {
        "both": Leaf((12, 18), P("fsdp", "tp"), Rule(inputs=0, outputs=1, split=(9, 5, 4))),
        "odd": Leaf((7, 11)),
        "stack": Leaf((5, 9, 7), P(None, "fsdp"), STACK),
    }
    Trial(leaves, make_mesh(fsdp=3, tp=2)).run()


def test_replicas_that_repeat_the_work():
    Trial(MIXTURE, make_mesh(data=2, fsdp=2, tp=2), share_replicas=False).run()


def test_float64_on_a_mesh():
    leaves = in_dtype(np.float64, MIXTURE)
    with jax.enable_x64():
        Trial(leaves, make_mesh(fsdp=4, tp=2)).run(limit=1e-10)
