"""`trace` on the models of each JAX framework, and what it takes as arguments."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_jax
from muon_jax.params import facts
from tests.jax_twin import test_zoo
from tests.jax_twin.tracing import assert_routes, assert_traced, muon, shaped, tokens
from tests.jax_twin.zoo.common import TOKENS

X, KEY = shaped(10, 8), shaped(2, dtype=jnp.uint32)
INIT = nn.initializers.normal()
MLP, HIDDEN = dict.fromkeys("ab", shaped(8, 8)), {"a": muon()}
ZOO = test_zoo.MODELS | {
    f"bare_stack_{axis}": ("linen", "bare_stack", {"scan_axis": axis}) for axis in (0, 1)
}


def mlp(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def check_linen(forward, x, expected):
    """Traces the module whose compact `__call__` is `forward`."""
    module = type("Model", (nn.Module,), {"__call__": nn.compact(forward)})()
    assert_traced(module.apply, jax.eval_shape(module.init, KEY, x), x, expected=expected)


@pytest.mark.parametrize("name", [test_zoo.case(name) for name in ZOO])
def test_the_zoos_rules_are_found(name, request):
    if ZOO[name][0] == "nnx":
        request.getfixturevalue("nnx")
    model = test_zoo.build(*ZOO[name])
    assert_traced(model.logits, model.variables or model.params, TOKENS, expected=model.rules)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bare_stack_1", "gemma_scanned", "keras_list_of_variables"])
def test_traced_rules_give_the_oracles_updates(name):
    model = test_zoo.build(*ZOO[name])
    rules = muon_jax.trace(model.logits, model.variables or model.params, TOKENS)
    test_zoo.check_training(model, rules=rules)


def test_linen_numbers_the_outer_layer_first():
    def forward(_, x):
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x)))

    check_linen(forward, X, {"Dense_1.kernel": muon()})


def test_matrices_that_are_used_entry_by_entry():
    def forward(self, x):
        r_k, lambdas = self.param("r_k", INIT, (2, 4)), self.param("lambdas", INIT, (3, 2))
        first = x
        for i in range(3):
            x = lambdas[i, 0] * x + lambdas[i, 1] * first
        heads = nn.Dense(8, name="mix")(x).reshape(10, 2, 4)
        return nn.Dense(8)(((heads * r_k).sum(-1, keepdims=True) * heads).reshape(10, 8))

    check_linen(forward, X, {"mix.kernel": muon()})


@pytest.mark.parametrize("layers", [3, 8])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_dense_and_layer_norm(layers, axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.LayerNorm()(nn.Dense(8)(x)), None

    def forward(_, x):
        lifted = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(Block), length=layers, **lifted)(name="stack")(x, None)[0]

    check_linen(forward, X, {"stack.Dense_0.kernel": muon(1 - axis, 2)})


def test_tunixs_attention_has_the_width_first():
    def forward(p, x):
        q, k, v = (jnp.einsum("btd,dnh->btnh", x, p[f"{part}_proj"]["w"]) for part in "qkv")
        y = jnp.einsum("btnh,nhd->btd", jax.nn.dot_product_attention(q, k, v), p["o_proj"]["w"])
        return y @ p["out"]

    params = {f"{part}_proj": {"w": shaped(8, 8, 8)} for part in "qkvo"} | {"out": shaped(8, 8)}
    expected = {f"{part}_proj.w": muon(0, (1, 2)) for part in "qkv"} | {"o_proj.w": muon((0, 1), 2)}
    assert_traced(forward, params, shaped(2, 5, 8), expected=expected)


def test_weight_banks():
    def forward(p, x):
        for i in range(3):
            up, down = p["mlp_bank"][i]
            x += jax.nn.relu(x @ up.T) @ down
            x += jnp.tanh(x @ p["attn_bank"][2 * i].T) @ p["attn_bank"][2 * i + 1].T
        return x @ p["out"].T

    params = {"mlp_bank": shaped(3, 2, 32, 8), "attn_bank": shaped(6, 8, 8), "out": shaped(9, 8)}
    assert_traced(forward, params, X, expected={"mlp_bank": muon(3, 2), "attn_bank": muon(2, 1)})


def test_flaxs_grouped_and_transposed_convolutions():
    def forward(_, x):
        x = nn.Conv(12, (3, 3), feature_group_count=2, use_bias=False, name="a")(x)
        x = nn.Conv(12, (3, 3), feature_group_count=12, name="b")(x)
        x = nn.ConvTranspose(12, (2, 2), (2, 2), use_bias=False, name="c")(x)
        x = nn.ConvTranspose(12, (2, 2), transpose_kernel=True, use_bias=False, name="d")(x)
        return nn.Conv(12, (1, 1), name="e")(x)

    expected = {
        "a.kernel": muon((0, 1, 2), 3, split=2),
        "c.kernel": muon((0, 1, 2), 3),
        "d.kernel": muon((0, 1, 3), 2),
    }
    check_linen(forward, shaped(2, 5, 5, 8), expected)


def test_linens_lstm_joins_its_kernels():
    def forward(_, x):
        return nn.Dense(8)(nn.RNN(nn.OptimizedLSTMCell(8, name="cell"))(x))

    expected = {f"cell.{side}{gate}.kernel": muon() for side in "ih" for gate in "ifgo"}
    check_linen(forward, shaped(2, 5, 8), expected)


def abstract_ensemble(nnx):
    class Member(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(8, 8, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)
            self.last = nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, x):
            return self.last(nnx.relu(self.norm(self.first(x))))

    make = nnx.vmap(lambda key: Member(nnx.Rngs(key)))
    return nnx.eval_shape(lambda: make(jax.random.split(jax.random.key(0), 8)))


def test_a_vmapped_nnx_linear_and_batch_norm(nnx):
    forward = nnx.vmap(lambda member, x: member(x), in_axes=(0, None))
    assert_traced(forward, abstract_ensemble(nnx), X, expected={"first.kernel": muon(1, 2)})


def test_an_nnx_model_keeps_its_statistics_and_random_state(nnx):
    rngs = nnx.Rngs(0)
    linear = functools.partial(nnx.Linear, 8, 8, kernel_init=nn.initializers.zeros, rngs=rngs)
    model = nnx.Sequential(linear(), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5), linear())
    before = jax.tree.leaves(nnx.state((model, rngs)))
    assert_traced(type(model).__call__, model, X, rngs=rngs, expected={"layers.0.kernel": muon()})
    after = jax.tree.leaves(nnx.state((model, rngs)))
    assert [*map(id, after)] == [*map(id, before)]


@pytest.mark.parametrize("head", ["adapted", "frozen"])
@pytest.mark.parametrize("rest_is", ["closed_over", "an_input"])
def test_adapters_alone_are_routed_as_in_the_whole_model(nnx, head, rest_is):
    def make():
        adapted = functools.partial(nnx.LoRALinear, lora_rank=2)
        kinds = adapted, adapted if head == "adapted" else nnx.Linear
        return nnx.Sequential(*(kind(8, 8, rngs=nnx.Rngs(0)) for kind in kinds))

    graph, adapters, rest = nnx.split(nnx.eval_shape(make), nnx.LoRAParam, ...)
    inputs = [X, rest] if rest_is == "an_input" else [X]
    zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), rest)

    def forward(adapters, x, rest=zeros):
        return nnx.merge(graph, adapters, rest)(x)

    expected = {f"layers.0.lora.lora_{factor}": muon() for factor in "ab"}
    assert_traced(forward, adapters, *inputs, expected=expected)


def test_a_plain_tree_of_frozen_weights_may_be_an_input():
    def forward(adapters, frozen, batch):
        x = batch["features"]["x"] + batch["features"]["y"][:, None]
        for (a, b), layer in zip(adapters, frozen, strict=True):
            x = jnp.tanh(x) @ (layer["w"] + a @ b) + layer["b"]
        return x

    adapters = [(shaped(8, 2), shaped(2, n)) for n in (8, 9)]
    frozen = [{"w": shaped(8, n), "b": shaped(n)} for n in (8, 9)]
    batch = {"features": {"x": X, "y": shaped(10)}}
    assert_traced(forward, adapters, frozen, batch, expected={"0.0": muon(), "0.1": muon()})


def test_an_nnx_models_statistics_are_no_inputs(nnx):
    def make():
        layers = (nnx.Linear(8, n, rngs=nnx.Rngs(0)) for n in (8, 3))
        return nnx.Sequential(*(nnx.SpectralNorm(x, rngs=nnx.Rngs(0)) for x in layers))

    expected = {"layers.0.layer_instance.kernel": muon()}
    assert_traced(lambda model, x: model(x), nnx.eval_shape(make), X, expected=expected)


def test_a_tuple_of_arrays_under_nested_maps_as_in_penzai():
    def forward(arrays, x):
        first, gain, last = arrays
        linear = jnp.vectorize(functools.partial(jnp.tensordot, axes=1), signature="(o,i),(i)->(o)")
        return linear(last, jnp.tanh(linear(first, x)) * gain.reshape(8))

    arrays = shaped(8, 8), shaped(2, 4), shaped(8, 8)
    assert_traced(forward, arrays, shaped(2, 5, 8), expected={"0": muon(1, 0)})


def test_a_trace_leaves_alone_what_init_saw():
    boxed = {"a": nn.Partitioned(shaped(4, 8, 8), ("layers", "embed", "mlp"))}
    muon_jax.muon(0.1, rules={"a": muon_jax.Matrix(1, 2)}).init(boxed)
    seen = dict(facts._AT_INIT)
    muon_jax.trace(lambda p, x: x @ p["a"][0], nn.unbox(boxed), X)
    assert seen == facts._AT_INIT


def test_an_equinox_model_with_leaves_that_are_no_arrays():
    import equinox as eqx

    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 8, depth=2, key=KEY)
    expected = {f"layers.{i}.weight": muon(1, 0) for i in (0, 1)}
    assert_traced(lambda model, x: jax.vmap(model)(x), model, X, expected=expected)


@pytest.mark.slow
def test_a_keras_model_stays_as_it_was(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    layers = keras.layers
    stack = [layers.Dense(8, name="a"), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input([8]), *stack, layers.Dense(8)], name="m")
    before = [variable.value for variable in model.variables]
    expected = {"m/a/kernel": muon()}
    assert_traced(lambda model, x: model(x, training=True), model, X, expected=expected)
    others, variables = model.non_trainable_variables, model.trainable_variables
    assert_traced(model.stateless_call, variables, others, X, training=True, expected=expected)
    assert all(x.value is old for x, old in zip(model.variables, before, strict=True))


def test_a_loss_with_a_tied_head_and_a_weight_penalty():
    def loss(p, batch):
        logits = jnp.tanh(p["b"][batch["ids"]] @ p["a"]) @ p["b"].T
        errors = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["labels"], 8))
        penalty = sum(jnp.vdot(w, w) for w in p.values()) + optax.tree.norm(p)
        return errors.mean() + penalty, {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}

    assert_traced(loss, MLP, {"ids": tokens(10), "labels": tokens(10)}, expected=HIDDEN)


def test_a_batch_that_is_closed_over():
    assert_traced(lambda p: mlp(p, np.ones((10, 8))).sum(), MLP, expected=HIDDEN)


def test_inputs_and_keywords_need_not_be_arrays():
    def forward(p, x, mode, depth, *, params, function):
        assert (mode, params) == ("train", None) and depth is True
        return function(mlp(p, x))

    inputs = np.ones((10, 8)), "train", True
    rules = muon_jax.trace(forward, MLP, *inputs, params=None, function=jnp.tanh)
    assert_routes(MLP, rules, HIDDEN)


def test_a_result_need_not_be_a_pytree():
    @dataclasses.dataclass
    class Result:
        logits: jax.Array
        note: str

    assert_traced(lambda p, x: Result(mlp(p, x), "done"), MLP, X, expected=HIDDEN)


def test_nothing_is_computed():
    def forward(p, x):
        jax.debug.callback(pytest.fail, x)
        return mlp(p, x + jnp.ones((2**20, 2**20)))

    huge = shaped(2**20, 2**20)
    params = dict.fromkeys("ab", huge)
    routes = muon_jax.explain(params, muon_jax.trace(forward, params, huge)).routes
    assert (routes["a"].matrices, routes["b"].rule) == (((1, 2**20, 2**20),), "adamw")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((MLP, mlp, X), "function=.* is not valid"),
        ((mlp, {"a": "text"}, X), "params holds no"),
        ((lambda p, x: None, MLP, X), "returned no array"),
        ((lambda p, x: x @ np.ones((8, 8)), MLP, X), "none of params"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(ValueError, match=words):
        muon_jax.trace(*arguments)


def test_a_function_that_needs_values_is_told_what_to_do():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"functools\.partial"):
        muon_jax.trace(lambda p, x: mlp(p, x) if x.any() else x, MLP, X)
