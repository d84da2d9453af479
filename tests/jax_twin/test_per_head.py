"""`per_head=True` gives each head the oracle's update, or raises."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from muon_jax import Matrix, explain, interop, muon, scale_by_muon, trace
from muon_jax.params import tree
from muon_parity.oracle import Oracle, Rule, relative_error
from tests.jax_twin.zoo.common import HEAD_DIM, HEADS, KV_HEADS, LAYERS, WIDTH, filled

KEY, TEXT = jax.random.key(0), jnp.zeros((1, 3, 12))


def kernels(module="attn", **shapes):
    layers = {name: {"kernel": jax.ShapeDtypeStruct(x, "float32")} for name, x in shapes.items()}
    return {"block_0": {module: layers}}


def split(params, *args, **options):
    """Returns the matrices of the weights that are split by head, by their layers' names."""
    routes = explain(params, *args, per_head=True, **options).routes.items()
    return {
        name.replace("/", ".").split(".")[-2]: [*route.matrices]
        for name, route in routes
        if route.reason.endswith("by head")
    }


def in_linen():
    layer = linen.MultiHeadDotProductAttention(3, qkv_features=15, use_bias=False)
    return {"mix": filled(jax.eval_shape(layer.init, KEY, TEXT)["params"])}


def in_equinox():
    sizes = {"key_size": 6, "qk_size": 4, "vo_size": 5}
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 3, 12, **sizes, key=KEY)
    return {"mix": filled(eqx.filter(layer, lambda x: isinstance(x, jax.ShapeDtypeStruct)))}


# A head's axis is a batch of matrices to the oracle.
LINEN = {f"mix.{x}.kernel": Rule(inputs=0, outputs=2) for x in ("query", "key", "value")}
LINEN["mix.out.kernel"] = Rule(inputs=(0, 1), outputs=2)
EQUINOX = {f"mix.{x}_proj.weight": Rule(split=3) for x in ("query", "key", "value")}
OPTIONS = {"learning_rate": 0.1, "scaling": "spectral"}


def assert_as_the_oracle(tx, params, rules, **options):
    grads = jax.tree.map(lambda x: jax.device_put(np.cos(50 * np.asarray(x))), params)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    expected = Oracle(tree.arrays(params), rules, **OPTIONS, **options).step(tree.arrays(grads))
    for name, update in tree.arrays(updates).items():
        assert relative_error(update, expected[name]) < 1e-4, name


@pytest.mark.parametrize(
    ("build", "rules"),
    [(in_linen, LINEN), pytest.param(in_equinox, EQUINOX, marks=pytest.mark.slow)],
)
def test_each_head_gets_its_own_update(build, rules):
    assert_as_the_oracle(muon(**OPTIONS, per_head=True, normuon=True), build(), rules, normuon=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["pickle", "inject_hyperparams", "scale_by_muon"])
def test_the_keyword_survives(way):
    if way == "pickle":
        tx = pickle.loads(pickle.dumps(muon(**OPTIONS, per_head=True)))
    elif way == "inject_hyperparams":
        tx = optax.inject_hyperparams(muon)(**OPTIONS, per_head=True)
    else:
        tx = optax.chain(scale_by_muon(scaling="spectral", per_head=True), optax.scale(-0.1))
    assert_as_the_oracle(tx, in_equinox(), EQUINOX)


def test_an_interop_file_holds_the_split(tmp_path):
    params, path, options = in_linen(), tmp_path / "run.safetensors", {"per_head": True}
    state = muon(0.1, **options).init(params)
    interop.save(path, params, state, options=options)
    interop.load(path, params, state, options=options)
    with pytest.raises(ValueError, match="query"):
        interop.load(path, params, state, options={})


@pytest.mark.slow
def test_the_rules_of_a_trace_keep_the_split():
    params, layer = (
        in_linen(),
        linen.MultiHeadDotProductAttention(3, qkv_features=15, use_bias=False),
    )
    rules = trace(lambda params, x: layer.apply({"params": params["mix"]}, x), params, TEXT)
    assert split(params, rules) == {name: [(3, 5, 12)] for name in ("query", "key", "value")}


def test_nnx(nnx):
    layer = nnx.eval_shape(lambda: nnx.MultiHeadAttention(3, 12, decode=False, rngs=nnx.Rngs(0)))
    assert split(layer) == {name: [(3, 4, 12)] for name in ("query", "key", "value")}


class Fused(eqx.Module):
    qkv: eqx.nn.Linear
    proj: eqx.nn.Linear
    num_heads: int = eqx.field(static=True)

    def __init__(self, key):
        self.qkv, self.proj = eqx.nn.Linear(12, 36, key=key), eqx.nn.Linear(12, 12, key=key)
        self.num_heads = 2


def test_a_stack_of_modules_with_a_static_count():
    stack = eqx.filter_eval_shape(eqx.filter_vmap(Fused), jax.random.split(KEY, 5))
    assert split({"blocks": stack}) == {"qkv": [(5 * 6, 6, 12)]}


def test_fused_kernels_with_an_axis_of_heads():
    assert split(kernels(qkv=(12, 3, 2, 5), out=(2, 5, 12))) == {"qkv": [(6, 5, 12)]}


def heads(count, layers=LAYERS):
    return [(layers * count, HEAD_DIM, WIDTH)]


@pytest.mark.slow
def test_other_libraries_layouts():
    from tests.jax_twin.zoo import in_gemma, in_haliax, in_keras, in_maxtext

    grouped = heads(HEADS), heads(KV_HEADS), heads(KV_HEADS)
    assert split(in_gemma.gemma(grouped=False).params) == {"qkv_einsum": heads(3 * HEADS, 1)}
    found = split(in_gemma.gemma(scanned=True).params)
    assert found == {"q_einsum": heads(HEADS), "kv_einsum": heads(2 * KV_HEADS)}
    found = split(in_keras.transformer().variables)
    assert found == {name: heads(HEADS, 1) for name in ("query", "key", "value")}
    found = split(in_maxtext.boxed().params)
    assert found == dict(zip(("query", "key", "value"), grouped, strict=True))
    for model, expected in (
        (in_haliax.llama(), grouped),
        (in_haliax.gpt2(), [heads(3 * HEADS)]),
    ):
        routes = explain(model.params, per_head=True).routes.values()
        assert [[*x.matrices] for x in routes if x.reason.endswith("by head")] == [*expected]


@pytest.mark.parametrize(
    ("params", "name"),
    [
        (kernels("mix", q_proj=(12, 12), k_proj=(12, 4), o_proj=(12, 12)), "k_proj"),
        (kernels("SelfAttention_0", Dense_0=(12, 36), Dense_1=(12, 12)), "Dense_0"),
        (kernels(qkv=(12, 3, 10), out=(10, 12)), "qkv"),
        (kernels(qkv=(12, 2, 15), out=(2, 5, 12)), "qkv"),
    ],
    ids=["flat", "unnamed", "all heads on the last axis", "all parts on the last axis"],
)
def test_heads_that_cannot_be_told_raise_with_rules_that_work(params, name):
    with pytest.raises(ValueError, match=f"per_head=True.*{name}.kernel") as raised:
        muon(0.1, per_head=True).init(params)
    rules = eval(str(raised.value).partition("rules = ")[2], {"Matrix": Matrix, "heads": 2})
    routes = explain(params, rules, per_head=True).routes
    assert [x.matrices[0][0] for path, x in routes.items() if name in path] == [2]


def test_a_model_without_attention_raises_unless_that_is_masked():
    params = filled(kernels("mlp", up=(4, 8), down=(8, 4)))
    with pytest.raises(ValueError, match="no query, key or value"):
        muon(0.1, per_head=True).init(params)
    whole = params | in_linen()
    mask = {name: jax.tree.map(lambda _, x=name: x in params, whole[name]) for name in whole}
    state = optax.masked(muon(0.1, per_head=True), mask).init(whole)
    assert tree.arrays(state.inner_state.momentum).keys() == tree.arrays(params).keys()
