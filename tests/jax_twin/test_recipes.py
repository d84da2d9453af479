"""The variants, mixed precision and QK-Clip give the same update on every mesh."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from muon_jax import Attention, QKClip
from muon_parity import oracle
from muon_parity.oracle import Rule
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    STACK,
    Leaf,
    Trial,
    assert_close,
    assert_state_sharded_like,
    in_dtype,
    inside_shard_map,
    make_mesh,
    specs_of,
)

every_caller = pytest.mark.parametrize("caller", ["explicit", "auto", "manual"])

LEAVES = {
    "square": Leaf((16, 16), P("fsdp", "tp")),
    "cut": Leaf((8, 24), P(None, ("fsdp", "tp")), Rule(inputs=0, outputs=1, split=(16, 4, 4))),
    "tall": Leaf((16, 8), P("tp"), Rule()),
    "experts": Leaf((4, 8, 16), P(("tp", "fsdp")), STACK),
    "embedding": Leaf((12, 8), P("fsdp"), EMBEDDING),
}
PAIR = {name: LEAVES[name] for name in ("square", "embedding")}


def start(caller, leaves, **options):
    """Returns a trial on a replicated FSDP x TP mesh, its jitted update and its first state."""
    kind = AxisType.Auto if caller == "auto" else AxisType.Explicit
    trial = Trial(leaves, make_mesh(kind, data=2, fsdp=2, tp=2), **options)
    tx = trial.muon(param_shardings=None if caller == "explicit" else trial.shardings)
    state = tx.init(trial.params)
    update = tx.update
    if caller == "manual":
        update = inside_shard_map(update, trial.mesh, trial.params, state)
    return trial, jax.jit(update), state


@pytest.mark.parametrize(
    ("caller", "preconditioning"),
    [("explicit", "aol"), ("auto", "schatten"), ("manual", "frobenius")],
)
def test_normuon_preconditioning_and_cautious_decay(caller, preconditioning):
    variants = {"normuon": True, "cautious_weight_decay": True, "preconditioning": preconditioning}
    trial, update, state = start(caller, LEAVES, **variants)
    for _ in range(2):
        state = trial.step(update, state)
    assert_state_sharded_like(state, trial.params)


@pytest.mark.parametrize("preconditioning", ["aol", "schatten"])
@pytest.mark.slow
def test_variants_on_a_matrix_wide_enough_to_share(preconditioning):
    leaves = {"wide": Leaf((64, 2048), P(None, "x")), "tall": Leaf((2048, 64), P("x"))}
    Trial(leaves, make_mesh(x=8), normuon=True, preconditioning=preconditioning).run()


@every_caller
def test_one_bad_shard_makes_every_device_skip(caller):
    trial, update, state = start(caller, PAIR, skip_nonfinite=True, normuon=True)
    for count, (name, poison) in enumerate([("square", np.inf), ("embedding", np.nan)], 1):
        before, grads = trial.step(update, state), trial.draw()
        grads[name][-1, -1] = poison
        state = trial.step(update, before, grads)
        expected = before._replace(skipped=np.int32(count))
        chex.assert_trees_all_equal(*jax.device_get((state, expected)))
    trial.step(update, state)


@every_caller
def test_master_weights_keep_steps_that_bfloat16_would_round_away(caller):
    leaves = in_dtype(jnp.bfloat16, PAIR)
    trial, update, state = start(caller, leaves, master_weights=True, learning_rate=1e-3)
    initial = dict(trial.oracle.params)
    for _ in range(30):
        grads = trial.draw()
        updates, state = update(trial.place(grads), state, trial.params)
        trial.params = optax.apply_updates(trial.params, updates)
        trial.oracle.step(grads)
    master = jax.device_get(state.master)
    moved = {name: master[name] - initial[name] for name in leaves}
    assert_close(moved, {name: trial.oracle.params[name] - initial[name] for name in leaves}, 1e-3)
    assert_close(trial.params, master, 2**-8)
    assert_state_sharded_like(state, trial.params)


def projections(layer, spec, dtype=np.float32, **outputs):
    leaves = {}
    for name, size in outputs.items():
        leaves[f"{layer}.{name}.kernel"] = Leaf((8, size), P("fsdp", spec), dtype=dtype)
        leaves[f"{layer}.{name}.bias"] = Leaf((size,), P(spec), BIAS, dtype)
    return leaves


def outputs_of(projection):
    return {f"{projection}.kernel": -1, f"{projection}.bias": -1}


def describe(leaves, **layers):
    """Spells the same attention layers for the optimizer and for the oracle."""
    attention = {}
    for name, layer in layers.items():
        roles = {r: outputs_of(f"{name}.{layer[r]}") for r in ("query", "key", "qkv") if r in layer}
        assert all(set(names) <= set(leaves) for names in roles.values())
        attention[name] = oracle.Attention(**layer | roles)
    clip = QKClip({name: Attention(**layer) for name, layer in layers.items()})
    return {"qk_clip": clip, "attention": attention}


SEPARATE = {"query": "q", "key": "k"}


@every_caller
def test_qk_clip_halves_only_the_head_that_peaks_master_weights_too(caller):
    leaves = projections("attn", "tp", jnp.bfloat16, q=8, k=8, v=8) | projections("mlp", "tp", q=8)
    layers = describe(leaves, attn={"heads": 2, **SEPARATE})
    trial, update, state = start(caller, leaves, learning_rate=0.0, master_weights=True, **layers)
    maxima = {"attn": np.float32([400, -3])}
    updates, state = update(trial.place(trial.draw()), state, trial.params, max_logits=maxima)
    after = optax.apply_updates(trial.params, updates)
    for name, before in jax.device_get(trial.params).items():
        factors = np.repeat([0.5, 1], 4) if name.startswith(("attn.q", "attn.k")) else 1
        expected = np.float32(before) * factors
        np.testing.assert_array_equal(np.float32(after[name]), expected)
        if name.startswith("attn"):
            np.testing.assert_array_equal(state.master[name], expected)


@every_caller
@pytest.mark.slow
def test_qk_clip_on_every_kind_of_attention_with_shards_that_cut_heads(caller):
    cut = ("tp", "data")
    leaves = (
        projections("grouped", cut, q=24, k=12)
        | projections("fused", cut, qkv=24)
        | projections("woven", cut, qkv=24)
        | projections("latent", cut, q=12, k=24)
        | projections("absent", cut, q=12, k=12)
    )
    layers = describe(
        leaves,
        grouped={"heads": 6, "kv_heads": 3, **SEPARATE},
        fused={"heads": 2, "qkv": "qkv"},
        woven={"heads": 4, "kv_heads": 2, "qkv": "qkv", "interleaved": True},
        latent={"heads": 2, "rotary_dim": 2, **SEPARATE},
        absent={"heads": 2, **SEPARATE},
    )
    trial, update, state = start(caller, leaves, **layers)
    micro_batches = [
        {"grouped": [10, 300, 50, 60, 900, 200], "fused": [np.nan, 250], "latent": [50, 160]},
        {"grouped": [500, 10, np.inf, -1, 0, 0], "woven": [20, 30, 120, 110]},
    ]
    maxima = [{name: np.float32(x) for name, x in batch.items()} for batch in micro_batches]
    trial.step(update, trial.step(update, state, max_logits=maxima), max_logits=maxima)


@every_caller
def test_qk_clip_on_scanned_layers_that_are_sharded_themselves(caller):
    leaves = {}
    for name in "qk":
        leaves[f"attn.{name}.kernel"] = Leaf((4, 8, 12), P("fsdp", None, "tp"), STACK)
        leaves[f"attn.{name}.bias"] = Leaf((4, 12), P("fsdp", "tp"), BIAS)
    trial, update, state = start(caller, leaves, **describe(leaves, attn={"heads": 3, **SEPARATE}))
    maxima = np.random.default_rng(0).uniform(0, 300, (4, 3)).astype(np.float32)
    trial.step(update, state, max_logits={"attn": maxima})


@pytest.mark.parametrize("check_vma", [True, False])
def test_qk_clip_takes_the_maximum_over_the_callers_devices(check_vma):
    leaves = projections("attn", None, q=8, k=8)
    trial = Trial(
        leaves, make_mesh(data=4, fsdp=2), **describe(leaves, attn={"heads": 2, **SEPARATE})
    )
    tx = trial.muon(param_shardings=trial.specs)
    state, grads = tx.init(trial.params), trial.draw()
    seen = np.float32([[10, 20], [400, 30], [np.nan, 40], [50, 200]])

    def body(grads, state, params):
        own = jnp.asarray(seen)[jax.lax.axis_index("data")]
        return tx.update(grads, state, params, max_logits={"attn": own})

    update = jax.jit(inside_shard_map(body, trial.mesh, trial.params, state, check_vma=check_vma))
    updates, _ = update(trial.place(grads), state, trial.params)
    assert_close(updates, trial.oracle.step(grads, [{"attn": row} for row in seen]))
    assert specs_of(updates) == specs_of(trial.params)


def test_qk_clip_takes_maxima_that_are_sharded_over_heads():
    leaves = projections("attn", "tp", q=8, k=8)
    trial, update, state = start(
        "explicit", leaves, **describe(leaves, attn={"heads": 4, **SEPARATE})
    )
    maxima = jax.device_put(np.float32([50, 400, 900, 5]), jax.NamedSharding(trial.mesh, P("tp")))
    trial.step(update, state, max_logits={"attn": maxima})


def test_qk_clip_inside_a_chain_refuses_missing_and_wrong_maxima():
    leaves = projections("attn", None, q=8, k=8)
    trial = Trial(leaves, **describe(leaves, attn={"heads": 2, **SEPARATE}))
    tx = optax.chain(optax.identity(), trial.muon())
    state = trial.step(tx.update, tx.init(trial.params), max_logits={})
    with pytest.raises(ValueError, match="max_logits"):
        tx.update(trial.params, state, trial.params)
    for maxima, culprit in [({"attn": np.ones(3)}, r"\(3,\)"), ({"atn": np.ones(2)}, "atn")]:
        with pytest.raises(ValueError, match=culprit):
            tx.update(trial.params, state, trial.params, max_logits=maxima)
    trial.step(tx.update, state, max_logits={"attn": np.float32([400, 3])})
