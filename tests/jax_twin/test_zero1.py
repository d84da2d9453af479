"""Weights, gradients and state may each be sharded in their own way, as under ZeRO-1."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import muon_jax
from benchmarks import hlo
from muon_jax import Attention, QKClip, compat
from muon_parity.oracle import Rule
from tests.jax_twin.support import (
    EMBEDDING,
    Leaf,
    Trial,
    assert_close,
    assert_sharded_like,
    in_dtype,
    inside_shard_map,
    make_mesh,
)
from tests.jax_twin.test_variants import checked_step
from tests.variant_cases import AT_RANDOM, TOGETHER, dtype_for

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
slow = pytest.mark.slow
# The specs of the weights, the gradients and the state.
MIXES = {
    "sharded state": (P(), P(), P("data")),
    "sharded gradients": (P(), P("data"), P()),
    "both": (P(), P("data"), P("data")),
    "beside tensor parallelism": (P(None, "tp"), P(None, "tp"), P("data", "tp")),
    "all different": (P("tp", "data"), P(None, ("data", "tp")), P("data")),
}


def trial_of(spec, kind=EXPLICIT, dtype=np.float32, **options):
    leaves = {
        "kernel": Leaf((8, 24), spec, Rule(inputs=0, outputs=1, split=(13, 6, 5))),
        "table": Leaf((12, 8), spec, EMBEDDING),
    }
    return Trial(in_dtype(dtype, leaves), make_mesh(kind, data=2, tp=2), **options)


def placed(tree, mesh, spec):
    """Shards every array that the spec divides, as a trainer that knows no optimizer would."""

    def place(x):
        cuts = [np.prod([mesh.shape[a] for a in np.atleast_1d(axes) if a]) for axes in spec]
        fits = x.ndim == 2 and not any(n % cut for n, cut in zip(x.shape, cuts, strict=False))
        kind = x.sharding.memory_kind
        return jax.device_put(x, NamedSharding(mesh, spec, memory_kind=kind)) if fits else x

    return jax.tree.map(place, tree)


def keeping_the_state(update, mesh, grad_spec):
    """Gives `update` its gradients with this spec, and checks that the state stays where it is."""

    def checked(grads, state, params, **extra):
        updates, new = update(placed(grads, mesh, grad_spec), state, params, **extra)
        for before, after in zip(*map(jax.tree.leaves, (state, new)), strict=True):
            assert not before.ndim or after.sharding.is_equivalent_to(before.sharding, before.ndim)
        return updates, new

    return checked


@pytest.mark.parametrize(
    "mix", [pytest.param(x, marks=() if x == "all different" else slow) for x in MIXES]
)
def test_any_mix_on_explicit_axes(mix):
    weights, grads, kept = MIXES[mix]
    trial = trial_of(weights, skip_nonfinite=True)
    tx = trial.muon()
    update, state = jax.jit(tx.update), placed(tx.init(trial.params), trial.mesh, kept)
    for _ in range(2):
        state = trial.step(keeping_the_state(update, trial.mesh, grads), state)


def test_a_state_made_from_sharded_weights_serves_replicated_ones():
    trial = trial_of(P())
    tx = trial.muon()
    with jax.set_mesh(trial.mesh):
        state = tx.init(jax.reshard(trial.params, P("data")))
        state = trial.step(keeping_the_state(jax.jit(tx.update), trial.mesh, P()), state)
    assert state.momentum["kernel"].sharding.spec == P("data", None)


@slow
@pytest.mark.parametrize("caller", ["eager", "partly manual", "mixed axes", "mixed axes, told"])
def test_other_callers(caller):
    trial = trial_of(P(None, "tp"), (EXPLICIT, AUTO) if "mixed" in caller else EXPLICIT)
    is_told = caller in ("partly manual", "mixed axes, told")
    tx = trial.muon(param_shardings=trial.shardings if is_told else None)
    update, state = tx.update, placed(tx.init(trial.params), trial.mesh, P("data", "tp"))
    if caller == "partly manual":
        update = inside_shard_map(update, trial.mesh, trial.params, state, axis_names={"tp"})
    update = update if caller == "eager" else jax.jit(update)
    trial.step(keeping_the_state(update, trial.mesh, P(None, "tp")), state)


@slow
@pytest.mark.parametrize("told", ["nothing", "weights", "state"])
def test_auto_axes(told):
    trial = trial_of(P(), AUTO)
    specs = {"nothing": None, "weights": P(), "state": P("data")}
    tx = trial.muon(param_shardings=specs[told])
    state = placed(tx.init(trial.params), trial.mesh, P("data"))
    update = jax.jit(tx.update, out_shardings=(trial.shardings, None))
    trial.step(keeping_the_state(update, trial.mesh, P()), state)


@slow
@pytest.mark.parametrize("rounding", [{}, AT_RANDOM], ids=["float64", "bfloat16"])
def test_the_variants(rounding):
    options = TOGETHER | rounding | {"cautious_weight_decay": True}
    weights, grads, _ = MIXES["all different"]
    with jax.enable_x64():
        trial = trial_of(weights, dtype=jnp.dtype(dtype_for(options)), **options)
        tx = trial.muon()
        state = placed(tx.init(trial.params), trial.mesh, P(None, "data"))
        assert state.normuon["kernel"].sharding.spec == P(None, "data")
        update = keeping_the_state(jax.jit(tx.update), trial.mesh, grads)
        checked_step(trial, update, checked_step(trial, update, state))


@slow
@pytest.mark.parametrize("case", ["master weights", "a later factor", "qk_clip"])
def test_what_reads_the_weights_gives_one_devices_update(case):
    random, mesh = np.random.default_rng(0), make_mesh(data=2, tp=2)
    dtype = np.float32 if case == "qk_clip" else jnp.bfloat16
    params, grads = (
        {"attn": {n: {"kernel": jnp.asarray(random.standard_normal((8, 8)), dtype)} for n in "qk"}}
        for _ in range(2)
    )
    clip = QKClip({"attn": Attention(2, query="q", key="k")})
    options = {"master weights": {"master_weights": True}, "qk_clip": {"qk_clip": clip}}
    tx = muon_jax.muon(0.1, ns_steps=1, rules={"*": "muon"}, **options.get(case, {}))
    tx = optax.chain(tx, optax.scale(0.5)) if case == "a later factor" else tx
    extra = {"max_logits": {"attn": np.float32([400, 1])}} if case == "qk_clip" else {}
    expected, _ = jax.jit(tx.update)(grads, tx.init(params), params, **extra)

    weights, grad_spec, kept = MIXES["all different"]
    params = placed(params, mesh, weights)
    update = keeping_the_state(jax.jit(tx.update), mesh, grad_spec)
    updates, _ = update(grads, placed(tx.init(params), mesh, kept), params, **extra)
    chex.assert_trees_all_close(*jax.device_get((updates, expected)), atol=1e-6)


@slow
def test_the_slots_of_one_parameter_may_differ():
    trial = trial_of(P())
    tx = trial.muon()
    state = placed(tx.init(trial.params), trial.mesh, P("data"))
    state = state._replace(adam_nu=placed(state.adam_nu, trial.mesh, P(None, "data")))
    trial.step(keeping_the_state(jax.jit(tx.update), trial.mesh, P()), state)


@slow
def test_gradients_that_are_not_reduced_yet():
    trial = trial_of(P())
    tx = trial.muon()

    def update(grads, state, params):
        halves = {n: jax.reshard(jnp.stack([x, x]) / 2, P("data")) for n, x in grads.items()}
        ones, unreduced = jnp.ones(2, out_sharding=P("data")), P(unreduced={"data"})
        grads = {
            n: jnp.einsum("b,bij->ij", ones, x, out_sharding=unreduced) for n, x in halves.items()
        }
        return tx.update(grads, state, params)

    with jax.set_mesh(trial.mesh):
        state = placed(tx.init(trial.params), trial.mesh, P("data"))
        trial.step(keeping_the_state(jax.jit(update), trial.mesh, P()), state)


@slow
def test_the_drop_in():
    trial = trial_of(P())
    params, grads = {"kernel": trial.params["kernel"]}, {"kernel": trial.draw()["kernel"]}
    ours, theirs = (
        f(0.02, ns_steps=2, weight_decay=0.1) for f in (compat.muon, optax.contrib.muon)
    )
    update = keeping_the_state(jax.jit(ours.update), trial.mesh, P(None, "data"))
    state = placed(ours.init(params), trial.mesh, P("data"))
    updates, _ = update(jax.device_put(grads), state, params)
    assert_sharded_like(updates, params)
    params = jax.device_get(params)
    assert_close(updates, theirs.update(grads, theirs.init(params), params)[0])


@slow
def test_only_the_updates_are_gathered():
    mesh = make_mesh(data=8)
    params = {"stack": jax.device_put(np.ones((8, 16, 32), "f4"), NamedSharding(mesh, P()))}
    tx = muon_jax.muon(0.1, ns_steps=1, rules={"*": muon_jax.Matrix(1, 2)})
    state = tx.init(jax.device_put(params, NamedSharding(mesh, P(None, "data"))))
    cost = hlo.measure(jax.jit(tx.update).lower(params, state, params).compile())
    assert cost.collectives == {"all-to-all": 2, "all-gather": 1}
    assert cost.bytes_moved == params["stack"].nbytes * (1 + 2 / 8)
