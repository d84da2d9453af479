"""Real Flax and Equinox models are routed as their authors would expect, and train."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_jax import Matrix
from muon_parity.oracle import Oracle, Rule
from tests.jax_twin.support import (
    BIAS,
    EMBEDDING,
    KERNEL,
    OPTIONS,
    STACK,
    assert_close,
    assert_sharded_like,
    make_mesh,
)

TOKENS = np.zeros((2, 5), np.int32)
HEADS_IN, HEADS_OUT = Rule(inputs=0, outputs=(1, 2)), Rule(inputs=(0, 1), outputs=2)


def by_name(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator=".")
        .removeprefix("params.")
        .removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def random_like(tree, seed):
    random = np.random.default_rng(seed)

    def draw(leaf):
        return jax.device_put(random.standard_normal(leaf.shape, np.float32), leaf.sharding)

    return jax.tree.map(draw, tree)


def oracle_for(params, rules):
    """Takes every parameter that `rules` leaves out for a bias or a gain."""
    params = by_name(params)
    return Oracle(params, dict.fromkeys(params, BIAS) | rules, **OPTIONS)


def check_first_step(shapes, expected_rules, **options):
    params, grads = random_like(shapes, 0), random_like(shapes, 1)
    tx = muon_jax.muon(**OPTIONS, **options)
    updates = jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])(grads, params)
    assert_close(by_name(updates), oracle_for(params, expected_rules).step(by_name(grads)))
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    return params, updates


def linen_shapes(module, *inputs):
    return jax.eval_shape(module.init, jax.random.key(0), *inputs)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 8)(tokens) + self.param("pos_embedding", nn.initializers.zeros, (5, 8))
        x = nn.MultiHeadDotProductAttention(2, qkv_features=12, name="attn")(nn.LayerNorm()(x))
        x = nn.Conv(16, (2, 3))(x[None])
        x = x * nn.Dense(1, name="halt")(x) + nn.Dense(4, name="router")(x).sum()
        return nn.Dense(20, name="lm_head")(nn.Dense(8)(x))


def test_a_linen_transformer():
    rules = {f"attn.{name}.kernel": HEADS_IN for name in ("query", "key", "value")} | {
        "attn.out.kernel": HEADS_OUT,
        "Conv_0.kernel": Rule(inputs=(0, 1, 2), outputs=3),
        "Dense_0.kernel": KERNEL,
        "Embed_0.embedding": EMBEDDING,
        "pos_embedding": EMBEDDING,
        "halt.kernel": EMBEDDING,
        "router.kernel": EMBEDDING,
        "lm_head.kernel": EMBEDDING,
    }
    check_first_step(linen_shapes(Transformer(), TOKENS), rules)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(8, name="down")(nn.Dense(12, name="up")(nn.RMSNorm()(x))), None


def scanned(axis):
    stack = nn.scan(Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=3)
    return linen_shapes(stack(), jnp.ones((2, 8)), None)


@pytest.mark.parametrize(("axis", "rule"), [(0, STACK), (1, Rule(inputs=0, outputs=2))])
def test_scanned_layers_show_by_their_gains_and_biases(axis, rule):
    check_first_step(scanned(axis), {"up.kernel": rule, "down.kernel": rule})


def square_layers(depth, bias=True):
    dense = {"kernel": (depth, 64, 64)} | ({"bias": (depth, 64)} if bias else {})
    return {"norm": {"scale": (depth, 64)}, "Dense_0": dense, "Dense_1": dense}


def matrices_of(shapes):
    arrays = jax.tree.map(jnp.zeros, shapes, is_leaf=lambda node: isinstance(node, tuple))
    routes = muon_jax.explain(arrays).routes
    return {name: list(route.matrices) for name, route in routes.items() if route.rule == "muon"}


def test_a_scan_of_square_layers_is_not_cut_along_the_width():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(64)(nn.LayerNorm()(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": 1}, length=4)
            return stack(name="layers")(nn.Embed(100, 64)(tokens), None)[0]

    rules = {"layers.Dense_0.kernel": STACK, "Embed_0.embedding": EMBEDDING}
    check_first_step(linen_shapes(Model(), TOKENS), rules)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "beside",
    [{}, {"pos": (10, 64)}, {"pos_embedding": (1, 64, 64)}, {"decoder": square_layers(6, False)}],
    ids=["nothing", "an unnamed table", "a table with three axes", "a deeper scan"],
)
def test_nothing_beside_square_layers_makes_their_width_a_depth(beside, bias):
    found = matrices_of({"encoder": square_layers(4, bias)} | beside)
    assert found["encoder.Dense_0.kernel"] == [(4, 64, 64)]


@pytest.mark.parametrize(
    ("layers", "table"),
    [
        (square_layers(4, bias=False) | {"narrow": {"kernel": (4, 64, 4)}}, (9, 64)),
        ({"norm": {"scale": (64, 4)}, "Dense_0": {"kernel": (64, 4, 64)}}, (64, 64)),
    ],
    ids=["first", "second"],
)
def test_layers_that_could_lie_on_either_axis_are_not_guessed(layers, table):
    with pytest.raises(ValueError, match="cannot tell which axes"):
        matrices_of({"embed": {"embedding": table}, "x": layers})


def test_as_many_heads_as_their_width_are_no_layers():
    heads = {"kernel": (32, 8, 8), "bias": (8, 8)}
    layer = dict.fromkeys(["query", "key", "value"], heads) | {"out": {"kernel": (8, 8, 32)}}
    assert matrices_of({"mix": layer})["mix.query.kernel"] == [(1, 64, 32)]


def test_scans_within_scans():
    def scan(module, length):
        rngs = {"params": True}
        return nn.scan(module, variable_axes={"params": 0}, split_rngs=rngs, length=length)

    shapes = linen_shapes(scan(scan(Block, 3), 2)(), jnp.ones((2, 8)), None)
    check_first_step(shapes, {"up.kernel": STACK, "down.kernel": STACK})


def test_scan_axis_reads_a_flat_dict_of_stacks():
    shapes = {"wte": (20, 8), "wq": (3, 8, 8), "w1": (3, 8, 12), "alpha": (3, 8), "norm": (8,)}
    params = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    check_first_step(params, {"wte": EMBEDDING, "wq": STACK, "w1": STACK}, scan_axis=0)


def test_the_rule_muon_keeps_a_cells_own_axes():
    cell = eqx.filter_eval_shape(eqx.nn.GRUCell, 4, 2, key=jax.random.key(0))
    both = dict.fromkeys(["weight_ih", "weight_hh"], Rule(inputs=1, outputs=0, split=3))
    check_first_step(cell, both, rules={"weight_*": "muon"})


def test_a_scan_axis_that_fits_nothing_is_an_error():
    with pytest.raises(ValueError, match="scan_axis=2 fits nothing"):
        muon_jax.muon(0.1, scan_axis=2).init(linen_shapes(Transformer(), TOKENS))


def test_scanned_attention_is_not_taken_for_a_convolution():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.MultiHeadDotProductAttention(2, use_bias=False, name="attn")(x), None

    stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    routes = muon_jax.explain(linen_shapes(stack(), jnp.ones((2, 5, 8)), None)).routes
    assert [list(route.matrices) for route in routes.values()] == [[(3, 8, 8)]] * 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.filterwarnings("error::UserWarning")
def test_linen_with_partitioned_boxes(kind):
    kernel_init = nn.with_partitioning(nn.initializers.zeros, ("fsdp", "tp"))
    model = nn.Sequential([nn.Dense(size, kernel_init=kernel_init) for size in (16, 8)])
    shapes = linen_shapes(model, jnp.ones((2, 8)))
    shardings = nn.get_sharding(shapes, make_mesh(kind, fsdp=4, tp=2))
    placed = jax.device_put(random_like(shapes, 0), shardings)
    rules = {"layers_0.kernel": KERNEL, "layers_1.kernel": KERNEL}
    params, updates = check_first_step(
        placed, rules, param_shardings=shardings, rules={"layers_1.kernel": "muon"}
    )
    assert_sharded_like(by_name(updates), by_name(params))


def nnx_model(nnx, spec=None):
    class NnxModel(nnx.Module):
        def __init__(self):
            rngs, init = nnx.Rngs(0), lambda key, shape, dtype: jnp.ones(shape, dtype)
            sharded = nnx.with_partitioning(init, spec) if spec else init
            self.temperature = nnx.Param(jnp.ones(3))
            self.tokens = nnx.Embed(20, 8, embedding_init=init, rngs=rngs)
            self.layers = nnx.List(
                [nnx.Linear(8, 16, kernel_init=sharded, rngs=rngs) for _ in "ab"]
            )
            self.attn = nnx.MultiHeadAttention(2, 8, 12, kernel_init=init, decode=False, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)

    return NnxModel()


NNX_RULES = {f"attn.{name}.kernel": HEADS_IN for name in ("query", "key", "value")} | {
    "attn.out.kernel": HEADS_OUT,
    "layers.0.kernel": Rule(inputs=0, outputs=1, split=2),
    "layers.1.kernel": KERNEL,
    "tokens.embedding": EMBEDDING,
}


def check_nnx_optimizer(nnx, model, jit=jax.jit, **options):
    tx = muon_jax.muon(**OPTIONS, rules={"layers.0.kernel": Matrix(split=2)}, **options)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    oracle = oracle_for(nnx.state(model, nnx.Param), NNX_RULES)

    @jit
    def train(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    for seed in (1, 2):
        grads = random_like(nnx.state(model, nnx.Param), seed)
        model, optimizer = train(model, optimizer, grads)
        oracle.step(by_name(grads))
    assert_close(by_name(nnx.state(model, nnx.Param)), oracle.params)
    return model


def test_nnx_optimizer_with_a_lone_vector(nnx):
    check_nnx_optimizer(nnx, nnx_model(nnx), nnx.jit)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_nnx_optimizer_on_a_mesh(nnx, kind):
    with jax.set_mesh(make_mesh(kind, fsdp=2, tp=2)):
        model = nnx_model(nnx, ("fsdp", "tp"))
        specs = nnx.get_partition_spec(nnx.state(model, nnx.Param))
        given = specs if kind == AxisType.Auto else None
        model = check_nnx_optimizer(nnx, model, param_shardings=given)
    assert model.layers[0].kernel[...].sharding.spec == P("fsdp", "tp")


class EquinoxModel(eqx.Module):
    lookup: eqx.nn.Embedding
    mlp: eqx.nn.MLP
    conv: eqx.nn.Conv2d
    attn: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, key):
        self.lookup = eqx.nn.Embedding(20, 8, key=key)
        self.mlp = eqx.nn.MLP(8, 8, 16, depth=1, key=key)
        self.conv = eqx.nn.Conv2d(2, 16, 2, key=key)
        self.attn = eqx.nn.MultiheadAttention(2, 8, qk_size=8, vo_size=8, key=key)
        self.norm = eqx.nn.LayerNorm((4, 8))
        self.head = eqx.nn.Linear(8, 20, key=key)

    def __call__(self, x):
        raise AssertionError("An optimizer must not call a tree that is shaped like the model.")


def equinox_shapes():
    model = eqx.filter_eval_shape(EquinoxModel, jax.random.key(0))
    return eqx.filter(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))


def test_an_equinox_model():
    dense = [f"attn.{name}_proj" for name in ("query", "key", "value", "output")]
    rules = {f"{name}.weight": Rule() for name in (*dense, "mlp.layers.0", "mlp.layers.1")} | {
        "mlp.layers.0.weight": Rule(split=(12, 4)),
        "conv.weight": Rule(inputs=(1, 2, 3)),
        "lookup.weight": EMBEDDING,
        "head.weight": EMBEDDING,
    }
    check_first_step(equinox_shapes(), rules, rules={"mlp.layers.0.weight": Matrix(split=(12, 4))})


def test_an_equinox_model_as_its_own_param_shardings():
    mesh = make_mesh(AxisType.Auto, x=4)
    shapes = eqx.filter_eval_shape(eqx.nn.Linear, 8, 16, key=jax.random.key(0))
    params = jax.device_put(random_like(shapes, 0), jax.NamedSharding(mesh, P("x")))
    _, updates = check_first_step(params, {"weight": Rule()}, param_shardings=params)
    assert_sharded_like(by_name(updates), by_name(params))


def test_explain_gives_each_parameters_rule_reason_and_matrices():
    params = {
        "embed": {"embedding": jnp.zeros((10, 4))},
        "qkv": {"kernel": jnp.zeros((4, 12)), "bias": jnp.zeros(12)},
        "mystery": jnp.zeros((4, 12)),
        "old": {"kernel": jnp.zeros((4, 4))},
    }
    rules = {"qkv.kernel": Matrix(split=(8, 2, 2)), "old.*": "frozen"}
    explanation = muon_jax.explain({"params": params}, rules)
    rows = {line.split()[0]: line for line in str(explanation).splitlines() if line}
    assert re.search(r"\(10, 4\) +adamw +embedding", rows["embed.embedding"])
    assert re.search(r"\(4, 12\) +muon +rule 'qkv.kernel'.*8 x 4.*2 x 4", rows["qkv.kernel"])
    assert re.search(r"muon +unrecognised.*12 x 4", rows["mystery"])
    assert "frozen" in rows["old.kernel"]

    state = muon_jax.muon(0.1, rules=rules).init(params)
    assert explanation.state_bytes == sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)


def test_explain_takes_a_whole_nnx_model(nnx):
    routes = muon_jax.explain(nnx.eval_shape(lambda: nnx_model(nnx))).routes
    assert list(routes["attn.query.kernel"].matrices) == [(1, 12, 8)]
    assert "norm.mean" not in routes


def test_explain_takes_a_whole_equinox_model():
    routes = muon_jax.explain(eqx.filter_eval_shape(EquinoxModel, jax.random.key(0))).routes
    assert list(routes["conv.weight"].matrices) == [(1, 16, 8)]
    assert routes["lookup.weight"].rule == "adamw"


def test_a_glob_that_matches_nothing_shows_the_nearest_names():
    params, rules = scanned(0), {"*.kernel": Matrix(1, 2), "upp.bias": "frozen"}
    with pytest.raises(ValueError, match=r"upp\.bias.*'up\.bias'"):
        muon_jax.muon(0.1, rules=rules).init(params)
    state = jax.eval_shape(muon_jax.muon(0.1, rules=rules, strict_rules=False).init, params)
    assert set(by_name(state.momentum)) == {"up.kernel", "down.kernel"}


def test_a_model_without_a_matrix_is_pointed_out_once():
    params, tx = {"bias": jnp.ones(4)}, muon_jax.muon(0.1)
    with pytest.warns(UserWarning, match="no matrix") as caught:
        updates, state = tx.update(params, tx.init(params), params)
        tx.update(params, state, params)
    assert len(caught) == 1
    np.testing.assert_allclose(optax.apply_updates(params, updates)["bias"], 0.9, rtol=1e-5)


def test_placeholders_are_refused():
    with pytest.raises(ValueError, match="would do nothing"):
        muon_jax.muon(0.1).init({"a": jnp.zeros(0), "b": jnp.zeros(0)})


@pytest.mark.parametrize("form", ["globs", "tree"])
def test_rules_as_optax_dimension_numbers(form):
    numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=0, output_axis=(1, 2))
    shapes = {"a": {"w": jnp.zeros((4, 2, 3)), "v": jnp.zeros((4, 4))}}
    rules = {"*.w": numbers, "*": "adamw"} if form == "globs" else {"a": {"w": numbers, "v": None}}
    check_first_step(shapes, {"a.w": HEADS_IN, "a.v": EMBEDDING}, rules=rules)


def test_an_equinox_convolution_has_a_matrix_for_each_group_or_is_depthwise():
    def layers(key):
        return [eqx.nn.Conv1d(6, 12, 3, groups=groups, key=key) for groups in (2, 6)]

    expected = {"0.weight": Rule(inputs=(1, 2), split=2), "1.weight": EMBEDDING}
    check_first_step(eqx.filter_eval_shape(layers, jax.random.key(0)), expected)


@pytest.mark.parametrize("apart", ["gate", "experts", "Dense_2"])
def test_two_muons_in_a_partition_route_as_one_does(apart):
    def kernel(*shape):
        return {"kernel": jnp.ones(shape)}

    experts = {"0": {"gate": kernel(8, 12), "up": kernel(8, 12)}}
    params = {
        "ffn": {"gate": kernel(8, 3), "experts": experts},
        "Dense_1": kernel(8, 6),
        "Dense_2": kernel(6, 5),
    }
    labels = jax.tree.map_with_path(lambda path, _: apart in jax.tree_util.keystr(path), params)
    tx = optax.partition({True: muon_jax.muon(0.1), False: muon_jax.muon(0.2)}, labels)
    states = [x.inner_state for x in jax.eval_shape(tx.init, params).inner_states.values()]
    assert {name for state in states for name in by_name(state.adam_mu)} == {
        "ffn.gate.kernel",
        "Dense_2.kernel",
    }


def test_explain_shows_rate_decay_and_sharding():
    sharding = jax.NamedSharding(make_mesh(x=4), P("x"))
    params = {"up": jnp.zeros((8, 4), device=sharding), "bias": jnp.zeros(4)}
    report = muon_jax.explain(params, learning_rate=0.02, lr_scale={"up": 0.5}, weight_decay=0.1)
    up, bias = report.routes["up"], report.routes["bias"]
    assert (up.rate, up.decay, bias.rate, bias.decay) == (0.01, 0.1, 0.02, None)
    assert re.search(r"up .* 0\.01 +0\.1 +\w+\('x', None\)", str(report))


def test_injected_steps_know_what_the_boxes_told_init():
    def boxed(*names):
        return nn.Partitioned(jax.ShapeDtypeStruct((4, 8, 6), jnp.float32), names)

    # Without the axes' names, this bias would make one matrix of the kernel.
    bias = jax.ShapeDtypeStruct((8, 6), jnp.float32)
    shapes = {"mix": {"kernel": boxed("layers", "embed", "mlp"), "bias": bias}}
    params, grads = random_like(shapes, 0), nn.unbox(random_like(shapes, 1))
    tx = optax.inject_hyperparams(lambda rate: muon_jax.muon(**OPTIONS | {"learning_rate": rate}))
    tx = tx(OPTIONS["learning_rate"])
    updates, _ = jax.jit(tx.update)(grads, nn.unbox(tx.init(params)), nn.unbox(params))
    assert_close(by_name(updates), oracle_for(params, {"mix.kernel": STACK}).step(by_name(grads)))


@pytest.mark.parametrize(
    "shapes", [{"weight_ih": (16, 8), "weight_hh": (16, 4)}, {"in_proj_weight": (36, 12)}], ids=str
)
def test_torchs_fused_weights_in_a_plain_dict_are_not_cut_across_their_parts(shapes):
    random, tx = np.random.default_rng(0), muon_jax.muon(0.02)
    grads = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    oracle = Oracle(grads, dict.fromkeys(shapes, Rule(inputs=0, outputs=1)), learning_rate=0.02)
    assert_close(jax.jit(tx.update)(grads, tx.init(grads), grads)[0], oracle.step(grads))


def test_explain_finds_the_parameters_of_models_in_a_dict(nnx):
    rngs = nnx.Rngs(0)
    models = {"a": nnx.Dict(up=nnx.Linear(4, 8, rngs=rngs), drop=nnx.Dropout(0.1, rngs=rngs))}
    assert {*muon_jax.explain(models).routes} == {"a.up.kernel", "a.up.bias"}
