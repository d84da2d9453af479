"""`trace` follows a weight through every way in which JAX can write its use.

Each test writes one hidden layer, under names that say nothing. A head comes after it.
"""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import muon_jax
from tests.jax_twin.support import make_mesh
from tests.jax_twin.tracing import ADAMW, assert_routes, assert_traced, muon, shaped, tokens

X, IMAGE = shaped(10, 8), shaped(2, 5, 5, 8)


def with_head(layer):
    def forward(params, *inputs):
        y = jnp.tanh(layer(params["w"], *inputs))
        return y.reshape(-1, 2) @ params["z"]

    return forward


def check(layer, shape, rule, *inputs):
    params = {"w": shaped(*shape), "z": shaped(2, 9)}
    assert_traced(with_head(layer), params, *inputs or [X], expected={"w": rule})


def each(**table):
    """Runs a test on each (layer, shape, rule) of a table."""
    return pytest.mark.parametrize(("layer", "shape", "rule"), table.values(), ids=table.keys())


def dense(x, w):
    return jnp.tanh(x @ w)


def einsum(equation):
    return lambda w, x: jnp.einsum(equation, x, w)


def unit(w):
    return w / jnp.linalg.norm(w, axis=0, keepdims=True)


@each(
    right=(lambda w, x: x @ w, (8, 6), muon(0, 1)),
    left=(lambda w, x: w @ x.T, (6, 8), muon(1, 0)),
    square_and_transposed=(lambda w, x: x @ w.T, (8, 8), muon(1, 0)),
    cast=(lambda w, x: x @ w.astype(jnp.bfloat16), (8, 6), muon(0, 1)),
    normalized=(lambda w, x: x @ unit(w), (8, 6), muon(0, 1)),
    masked=(lambda w, x: x @ jnp.where(np.tri(8, 6), w, 0), (8, 6), muon(0, 1)),
    rounded=(lambda w, x: x @ (w + lax.stop_gradient(w.round() - w)), (8, 6), muon(0, 1)),
    padded=(lambda w, x: x @ jnp.pad(w, ((0, 0), (0, 3))), (8, 5), muon(0, 1)),
    cropped=(lambda w, x: x @ w[:8, :6], (9, 7), muon(0, 1)),
    reversed=(lambda w, x: x @ w[::-1], (8, 6), muon(0, 1)),
    tiled=(lambda w, x: x @ jnp.tile(w, (1, 2)), (8, 3), muon(0, 1)),
    repeated=(lambda w, x: x @ jnp.repeat(w, 2, axis=1), (8, 3), muon(0, 1)),
    diagonal_too=(lambda w, x: x @ w + w[np.arange(8), np.arange(8)], (8, 8), muon(0, 1)),
    barrier=(lambda w, x: jnp.dot(*lax.optimization_barrier((x, w))), (8, 6), muon(0, 1)),
    merged_outputs=(lambda w, x: x @ w.reshape(8, 12), (8, 3, 4), muon(0, (1, 2))),
    merged_inputs=(lambda w, x: x @ w.reshape(8, 6), (2, 4, 6), muon((0, 1), 2)),
    divided=(lambda w, x: jnp.einsum("bd,dhk", x, w.reshape(8, 3, 4)), (8, 12), muon(0, 1)),
    reordered=(lambda w, x: x @ lax.reshape(w, (8, 12), (1, 0, 2)), (3, 8, 4), muon(1, (0, 2))),
    two_contracted=(
        lambda w, x: jnp.einsum("bhk,kdh->bd", x.reshape(10, 2, 4), w),
        (4, 6, 2),
        muon((0, 2), 1),
    ),
    block_diagonal=(
        lambda w, x: jnp.einsum("bhi,hio->bho", x.reshape(10, 2, 4), w),
        (2, 4, 6),
        muon(1, 2),
    ),
    broadcast_batch=(lambda w, x: jnp.matmul(x.reshape(2, 5, 8), w[None]), (8, 6), muon(0, 1)),
    gain=(lambda w, x: x.reshape(10, 2, 4) * w, (2, 4), ADAMW),
    gain_by_einsum=(lambda w, x: jnp.einsum("bd,bd->bd", x, w), (10, 8), ADAMW),
    vector_for_each_head=(
        lambda w, x: jnp.einsum("bhk,hk->bh", x.reshape(10, 2, 4), w),
        (2, 4),
        ADAMW,
    ),
    resized_positions=(lambda w, x: x + jax.image.resize(w, (10, 8), "cubic"), (6, 8), ADAMW),
    positions=(lambda w, x: x + w[:10], (16, 8), ADAMW),
)
def test_products(layer, shape, rule):
    check(layer, shape, rule)


def scanned(w, x):
    return lax.scan(lambda x, w: (dense(x, w), None), x, w)[0]


def carried(w, x):
    def step(state):
        i, w, x = state
        return i + 1, w, dense(x, w[i])

    return lax.while_loop(lambda state: state[0] < len(w), step, (0, w, x))[2]


def recurrent(w, x):
    return lax.scan(lambda h, x: (dense(h, w) + x,) * 2, jnp.zeros(8), x)[1]


STACKS = dict(
    scan=(scanned, (3, 8, 8), muon(1, 2)),
    scan_on_axis_1=(lambda w, x: scanned(w.swapaxes(0, 1), x), (8, 8, 8), muon(0, 2)),
    scan_on_axis_2=(lambda w, x: scanned(w.T, x), (8, 8, 8), muon(1, 0)),
    scan_in_a_scan=(
        lambda w, x: lax.scan(lambda x, w: (scanned(w, x), None), x, w)[0],
        (2, 3, 8, 8),
        muon(2, 3),
    ),
    scan_in_stages=(
        lambda w, x: lax.scan(lambda x, w: (scanned(w, x), None), x, w.reshape(2, 3, 8, 8))[0],
        (6, 8, 8),
        muon(1, 2),
    ),
    fori_loop=(
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: dense(x, w[i]), x),
        (3, 8, 8),
        muon(1, 2),
    ),
    scanned_index=(
        lambda w, x: lax.scan(lambda x, i: (dense(x, w.take(i, 1)), None), x, jnp.arange(3))[0],
        (8, 3, 8),
        muon(0, 2),
    ),
    while_loop=(carried, (3, 8, 8), muon(1, 2)),
    unstacked=(lambda w, x: functools.reduce(dense, jnp.unstack(w), x), (3, 8, 8), muon(1, 2)),
    indexed=(lambda w, x: dense(dense(x, w[:, 0]), w[:, 1]), (8, 2, 8), muon(0, 2)),
    shared=(recurrent, (8, 8), muon(0, 1)),
)


@each(**STACKS)
def test_loops(layer, shape, rule):
    check(layer, shape, rule)


@each(**STACKS)
def test_the_last_layer_of_a_stack_is_no_head(layer, shape, rule):
    assert_traced(lambda p, x: layer(p["w"], x), {"w": shaped(*shape)}, X, expected={"w": rule})


def test_a_head_inside_a_loop_is_a_head():
    def forward(p, x):
        def step(h, x):
            h = jnp.tanh(x @ p["a"] + h @ p["b"])
            return h, h @ p["c"]

        return lax.scan(step, jnp.zeros(8), x)[1]

    params = dict.fromkeys("abc", shaped(8, 8))
    assert_traced(forward, params, X, expected={"a": muon(), "b": muon()})


@jax.custom_vjp
def with_vjp(w, x):
    return x @ w.T


with_vjp.defvjp(lambda w, x: (x @ w.T, (w, x)), lambda saved, g: (g.T @ saved[1], g @ saved[0]))


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w.T


with_jvp.defjvp(lambda x, dx: (x[1] @ x[0].T, dx[1] @ x[0].T + x[1] @ dx[0].T))


def product(w, x):
    return x @ w.T


CALLS = dict(
    jit=jax.jit(product),
    jit_closure=lambda w, x: jax.jit(lambda x: x @ w.T)(x),
    remat=jax.checkpoint(product),
    named=lambda w, x: product(jax.ad_checkpoint.checkpoint_name(w, "w"), x),
    custom_vjp=with_vjp,
    custom_jvp=with_jvp,
    custom_vmap=jax.custom_batching.sequential_vmap(product),
    composite=lax.composite(product, "test.product"),
    cond=lambda w, x: lax.cond(x.sum() > 0, product, lambda w, x: x, w, x),
    weight_from_cond=lambda w, x: product(lax.cond(x.sum() > 0, lambda: w, lambda: 2 * w), x),
    weight_by_flag=lambda w, x: product(jnp.where(x.sum() > 0, w.round(), w), x),
    mapped_cond=jax.vmap(lambda w, x: lax.cond(x[0] > 0, product, lambda w, x: x, w, x), (None, 0)),
    root=lambda w, x: lax.custom_root(
        lambda y: y - product(w, x), x, lambda f, y: y - f(y), lambda g, y: y
    ),
    vmap=jax.vmap(product, (None, 0)),
    map=lambda w, x: lax.map(lambda x: product(w, x), x, batch_size=4),
    reference=lambda w, x: product(jax.new_ref(w)[...], x),
    jvp=lambda w, x: jax.jvp(lambda x: product(w, x), (x,), (x,))[1],
)


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    check(CALLS[name], (8, 8), muon(1, 0))


def test_a_product_inside_a_call_keeps_earlier_layers_from_being_heads():
    def forward(p, x):
        return lax.cond(x.sum() > 0, jax.jit(with_vjp), lambda w, x: x, p["b"], dense(x, p["a"]))

    assert_traced(forward, dict.fromkeys("ab", shaped(8, 8)), X, expected={"a": muon()})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_ensemble_that_shares_its_input(axis):
    def member(p, x):
        return dense(dense(x, p["a"]), p["b"]) @ p["c"]

    params = dict.fromkeys("abc", shaped(8, 8, 8))
    rule = muon(*(i for i in range(3) if i != axis))
    assert_traced(jax.vmap(member, (axis, None)), params, X, expected={"a": rule, "b": rule})


def convolve(layout="HWIO", **options):
    numbers = "NHWC", layout, "NHWC"
    return lambda w, x: lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=numbers, **options
    )


def transposed(**options):
    return lambda w, x: lax.conv_transpose(x, w, (2, 2), "SAME", **options)


@each(
    plain=(convolve(), (3, 3, 8, 6), muon((0, 1, 2), 3)),
    outputs_first=(convolve("OIHW"), (6, 8, 3, 3), muon((1, 2, 3), 0)),
    pointwise=(lambda w, x: convolve()(w[None, None], x), (8, 6), muon(0, 1)),
    grouped=(convolve(feature_group_count=2), (3, 3, 4, 6), muon((0, 1, 2), 3, split=2)),
    depthwise=(convolve(feature_group_count=8), (3, 3, 1, 8), ADAMW),
    depthwise_and_wider=(convolve(feature_group_count=8), (3, 3, 1, 16), ADAMW),
    transposed=(transposed(), (3, 3, 8, 8), muon((0, 1, 2), 3)),
    transposed_kernel=(transposed(transpose_kernel=True), (3, 3, 8, 8), muon((0, 1, 3), 2)),
    mapped=(lambda w, x: jax.vmap(convolve())(w, x[:, None]), (2, 3, 3, 8, 6), muon((1, 2, 3), 4)),
)
def test_convolutions(layer, shape, rule):
    check(layer, shape, rule, IMAGE)


LOOKUPS = dict(
    index=lambda w, ids: w[ids],
    take=lambda w, ids: jnp.take(w, ids, axis=0),
    columns=lambda w, ids: w[:, ids].T,
    one_at_a_time=lambda w, ids: lax.map(lambda i: w[i], ids),
    one_hot=lambda w, ids: jax.nn.one_hot(ids, 8) @ w,
    iota=lambda w, ids: (ids[:, None] == lax.iota(jnp.int32, 8)).astype(w.dtype) @ w,
    numpy_range=lambda w, ids: (np.arange(8) == ids[:, None]).astype(w.dtype) @ w,
    fixed=lambda w, ids: w[jnp.arange(10) % 8] + ids[:, None],
)


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_table_gets_adamw_and_the_layer_that_reads_it_does_not(name):
    def forward(p, ids):
        return dense(LOOKUPS[name](p["a"], ids), p["b"]) @ p["c"]

    assert_traced(forward, dict.fromkeys("abc", shaped(8, 8)), tokens(10), expected={"b": muon()})


def by_gather(w, x, chosen):
    return jnp.einsum("bd,bdf->bf", x, w[chosen])


def by_slice(w, x, chosen):
    return lax.map(lambda pair: pair[0] @ w[pair[1]], (x, chosen))


def by_ragged_dot(w, x, chosen):
    return lax.ragged_dot(x[jnp.argsort(chosen)], w, jnp.bincount(chosen, length=len(w)))


def by_dispatch(w, x, chosen):
    sent = jnp.einsum("be,bd->ebd", jax.nn.one_hot(chosen, len(w)), x)
    return jax.vmap(jnp.dot)(sent, w).sum(0)


def by_switch(w, x, chosen):
    return lax.switch(chosen[0], [functools.partial(jnp.dot, b=expert) for expert in w], x)


CHOICES = dict(
    top_k=lambda scores: lax.top_k(jax.nn.softmax(scores), 2)[1][:, 0],
    approximate=lambda scores: lax.approx_max_k(scores, 2)[1][:, 0],
    argmax=lambda scores: scores.argmax(-1),
    argsort=lambda scores: jnp.argsort(-scores)[:, 0],
)


@pytest.mark.parametrize(
    ("experts", "choice"),
    [(by_gather, choice) for choice in CHOICES]
    + [(experts, "top_k") for experts in (by_slice, by_ragged_dot, by_dispatch, by_switch)],
)
def test_routers_and_experts(experts, choice):
    def forward(p, x):
        x = dense(x, p["a"])
        return experts(p["c"], x, CHOICES[choice](x @ p["b"])) @ p["d"]

    params = {"a": shaped(8, 8), "b": shaped(8, 4), "c": shaped(4, 8, 8), "d": shaped(8, 8)}
    assert_traced(forward, params, X, expected={"a": muon(), "c": muon()})


@pytest.mark.parametrize(
    "adapted",
    [
        lambda p, x: x @ (p["w"] + 2 * p["a"].T @ p["b"]),
        lambda p, x: x @ p["w"] + x @ p["a"].T @ p["b"],
        lambda p, x: x @ p["w"] + jnp.einsum("bd,rd,rf->bf", x, p["a"], p["b"]),
    ],
    ids=["merged", "apart", "einsum"],
)
def test_low_rank_factors(adapted):
    params = {"w": shaped(8, 6), "a": shaped(2, 8), "b": shaped(2, 6), "z": shaped(6, 9)}
    expected = {"w": muon(0, 1), "a": muon(1, 0), "b": muon(0, 1)}
    assert_traced(lambda p, x: jnp.tanh(adapted(p, x)) @ p["z"], params, X, expected=expected)


@pytest.mark.parametrize(
    "fused",
    [
        lambda a, b, x: x @ jnp.concatenate([a, b.T], axis=1),
        lambda a, b, x: jnp.tile(x, 2) @ jnp.concatenate([a, b.T], axis=0),
        lambda a, b, x: jnp.einsum("bd,ndf->bnf", x, jnp.stack([a, b.T])),
        lambda a, b, x: scanned(jnp.stack([a, b.T]), x),
    ],
    ids=["outputs", "inputs", "stacked", "scanned"],
)
def test_weights_that_are_joined_for_one_product(fused):
    def forward(p, x):
        return jnp.tanh(fused(p["a"], p["b"], x)).reshape(-1, 8) @ p["c"]

    params = dict.fromkeys("abc", shaped(8, 8))
    assert_traced(forward, params, X, expected={"a": muon(0, 1), "b": muon(1, 0)})


@pytest.mark.parametrize("first", [True, False], ids=["matrix_first", "matrix_second"])
@pytest.mark.parametrize("use", ["query", "positions"])
def test_a_matrix_that_projects_learned_tokens(first, use):
    def forward(p, x):
        x = x @ p["d"]
        y = jax.vmap(lambda z: p["a"].T @ z if first else z @ p["a"])(p["b"][:8])
        return (jax.nn.softmax(y @ x.T) @ x if use == "query" else jnp.tanh(x + y)) @ p["c"]

    params = dict.fromkeys("abcd", shaped(8, 8))
    assert_traced(forward, params, shaped(8, 8), expected={"a": muon(), "d": muon()})


def test_a_scale_for_each_edge_of_a_kolmogorov_arnold_layer():
    def forward(p, x):
        bases = jnp.cos(x[..., None] * jnp.arange(3))
        return jnp.einsum("bik,iok->bo", bases, p["a"] * p["b"][..., None]) @ p["c"]

    params = dict.fromkeys("bc", shaped(8, 8)) | {"a": shaped(8, 8, 3)}
    assert_traced(forward, params, X, expected={"a": muon((0, 2), 1)})


def test_a_numpy_matrix_after_the_head_is_no_layer():
    def forward(p, x):
        return dense(x, p["a"]) @ p["b"] @ np.fft.fft(np.eye(8)).real

    assert_traced(forward, dict.fromkeys("ab", shaped(8, 8)), X, expected={"a": muon()})


def test_what_an_opaque_call_takes_keeps_the_default():
    def forward(p, x):
        y = jax.ffi.ffi_call("a_kernel", shaped(10, 8))(dense(x, p["a"]), p["b"])
        return jax.pure_callback(pytest.fail, shaped(10, 8), y, p["c"])

    params = dict.fromkeys("abcd", shaped(8, 8))
    assert muon_jax.trace(forward, params, X).keys() == {"a"}
    assert muon_jax.explain(params, muon_jax.trace(forward, params, X)).routes["a"].rule == "muon"


@pytest.mark.parametrize("gather", [True, False], ids=["fsdp", "tensor_parallel"])
def test_shard_map(gather):
    mesh = make_mesh(AxisType.Auto, model=2)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(None, "model"), P()), out_specs=P())
    def layer(w, x):
        def step(x, w):
            y = x @ lax.all_gather(w, "model", tiled=True).T if gather else x @ w.T @ w
            return lax.psum(y, "model"), None

        return lax.scan(step, x, w)[0] if gather else lax.psum((x @ w[0].T).sum(1), "model")

    check(layer, (3, 8, 8), muon(2, 1))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights(kind):
    mesh = make_mesh(kind, data=2, model=2)
    move = jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
    sharding = NamedSharding(mesh, P(None, "data", "model"))
    params = {"w": jax.ShapeDtypeStruct((3, 8, 8), jnp.float32, sharding=sharding)}
    with jax.set_mesh(mesh):
        rules = muon_jax.trace(lambda p, x: scanned(move(p["w"], P()).mT, x), params, X)
    assert_routes(params, rules, {"w": muon(2, 1)})
