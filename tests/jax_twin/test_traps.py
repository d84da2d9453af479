"""Inputs that could give a wrong update without any error."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_jax import Attention, Matrix, QKClip
from muon_parity import oracle

KERNEL = {"kernel": np.random.default_rng(0).standard_normal((16, 8), np.float32)}


def shapes(**named):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in named.items()}


def step_in_shard_map(param_shardings, spec, check_vma):
    tx = muon_jax.muon(0.1, param_shardings=param_shardings)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    step = jax.shard_map(
        lambda p: tx.update(p, tx.init(p), p)[0],
        mesh=mesh,
        in_specs=spec,
        out_specs=P("x"),
        check_vma=check_vma,
    )
    return jax.eval_shape(step, KERNEL)


def test_shapes_without_shardings_do_not_pass_for_replicated():
    with pytest.raises(ValueError, match="may be a shard"):
        step_in_shard_map(shapes(kernel=(16, 8)), P("x"), check_vma=False)


def test_whole_arrays_do_not_pass_for_shards():
    with pytest.raises(ValueError, match="says that it is sharded"):
        step_in_shard_map(P("x"), P(), check_vma=True)


def test_scanned_convolutions_without_biases_are_not_guessed():
    with pytest.raises(ValueError, match=r"Matrix\(inputs=\(1, 2, 3\), outputs=4\)"):
        muon_jax.explain({"Conv_0": shapes(kernel=(3, 3, 3, 16, 16))})


def test_the_offered_rules_cover_scanned_attention():
    with pytest.raises(
        ValueError, match=r"inputs=1, outputs=\(2, 3\)\),  # .* 12 of 64 outputs x 64 "
    ):
        muon_jax.explain({"q_proj": shapes(kernel=(12, 64, 4, 16))})


def test_equinox_tables_and_stacked_norms_are_known_by_type():
    table = eqx.nn.Embedding(8, 4, key=jax.random.key(0))
    linear = eqx.nn.Linear(4, 8, use_bias=False, key=jax.random.key(1))
    model = {
        "lookup": table,
        "mix": eqx.tree_at(lambda layer: layer.weight, linear, table.weight),
        "back": eqx.nn.Linear(8, 4, use_bias=False, key=jax.random.key(2)),
        "pre": eqx.filter_vmap(lambda _: eqx.nn.RMSNorm(4, use_bias=False))(jnp.arange(3)),
    }
    rules = {name: route.rule for name, route in muon_jax.explain(model).routes.items()}
    assert rules == {
        "lookup.weight": "adamw",
        "mix.weight": "muon",
        "back.weight": "muon",
        "pre.weight": "adamw",
    }


@pytest.mark.slow
def test_reproducible_under_vmap_keeps_its_bits():
    tx = muon_jax.muon(0.1, reproducible=True, ns_steps=2, weight_decay=0.1)
    step = jax.jit(lambda p: tx.update(p, tx.init(p), p)[0])
    both = jax.vmap(step)({"kernel": np.stack([KERNEL["kernel"], KERNEL["kernel"] ** 3])})
    np.testing.assert_array_equal(both["kernel"][0], step(KERNEL)["kernel"])


def test_master_weights_near_zero_survive_half_precision_updates():
    start = jnp.asarray(1e-3 * KERNEL["kernel"], jnp.bfloat16)
    grads = {"kernel": jnp.asarray(KERNEL["kernel"][::-1], jnp.bfloat16)}
    tx = muon_jax.muon(1e-2, master_weights=True, ns_steps=1)
    reference = oracle.Oracle({"kernel": start}, learning_rate=1e-2, ns_steps=1)
    params, update = {"kernel": start}, jax.jit(tx.update)
    state = tx.init(params)
    for _ in range(5):
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        reference.step(grads)
    assert oracle.relative_error(state.master["kernel"], reference.params["kernel"]) < 2e-5


def test_qk_clip_counts_heads_that_a_rule_made_a_batch():
    sizes = {"query": (8, 2, 4), "key": (8, 2, 4), "value": (8, 2, 4), "out": (2, 4, 8)}
    params = {"attn": {name: {"kernel": jnp.ones(size)} for name, size in sizes.items()}}
    clip = QKClip({"attn": Attention(2, query="query", key="key")})
    tx = muon_jax.muon(0.0, rules={"*.query.*": Matrix(0, 2)}, qk_clip=clip, ns_steps=1)
    maxima = {"attn": jnp.array([400.0, 1.0])}
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params, max_logits=maxima)
    expected = np.broadcast_to(np.array([-0.5, 0.0])[:, None], (8, 2, 4))
    np.testing.assert_array_equal(updates["attn"]["query"]["kernel"], expected)
