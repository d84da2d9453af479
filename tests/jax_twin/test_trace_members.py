"""`trace` tells the heads of one matrix from separate matrices that one product computes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import one_hot, relu, softmax

from tests.jax_twin.tracing import ADAMW, assert_traced, muon, shaped

# Every side is as long as every other, so that no size is evidence.
X, WEIGHTS = shaped(10, 4), {"a": shaped(4, 4, 4), "b": shaped(4, 4, 4), "g": shaped(4, 4)}


def check(block, **expected):
    """`block` gets x, `einsum("bd,ndf->bnf", x, a)`, the scores `x @ g`, and `b`."""

    def forward(p, x):
        y = block(x, jnp.einsum("bd,ndf->bnf", x, p["a"]), x @ p["g"], p["b"])
        return jnp.tanh(y).reshape(-1, 4) @ p["z"]

    assert_traced(forward, WEIGHTS | {"z": shaped(4, 9)}, X, expected=expected)


def best(scores):
    weights, chosen = lax.top_k(scores, 2)
    return (one_hot(chosen, 4) * weights[..., None]).sum(1)


def scattered(scores):
    weights, chosen = lax.top_k(scores, 2)
    return jnp.zeros((10, 4)).at[jnp.arange(10)[:, None], chosen].set(weights)


EXPERTS = dict(
    product=lambda x, h, s, b: jnp.einsum("bnf,nfd->bd", relu(h) * best(s)[..., None], b),
    einsum=lambda x, h, s, b: jnp.einsum("bnf,nfd,bn->bd", relu(h), b, scattered(s)),
    batch=lambda x, h, s, b: jnp.einsum("bnd,bn->bd", jnp.einsum("bnf,nfd->bnd", h, b), best(s)),
)


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_that_all_read_every_token(name):
    check(EXPERTS[name], a=muon(1, 2), b=muon(1, 2), g=ADAMW)


MIXTURES = dict(
    einsum=lambda h, s: jnp.einsum("bnf,bn->bf", relu(h), softmax(s)),
    sum=lambda h, s: (relu(h) * softmax(s)[..., None]).sum(1),
    unstacked=lambda h, s: relu(h[:, 0]) * h[:, 1] + h[:, 2] * h[:, 3] + s,
    taken=lambda h, s: sum(relu(h.take(i, axis=1)) for i in range(4)) + s,
)


@pytest.mark.parametrize("name", MIXTURES)
def test_results_that_are_mixed_or_taken_apart(name):
    def block(x, h, s, b):
        return jnp.einsum("bf,fd", MIXTURES[name](h, s), b[0]).T

    check(block, a=muon(1, 2), b=muon(1, 2), g=muon())


def attended(h):
    return jnp.einsum("nbc,cnf->bnf", softmax(jnp.einsum("bnf,cnf->nbc", h, h)), h)


HEADS = dict(
    gated_after=lambda h, s: attended(h) * softmax(s)[..., None],
    gated_before=lambda h, s: attended(h * softmax(s)[..., None]),
    pooled=lambda h, s: (h * softmax(s, 0)[..., None]).sum(0, keepdims=True),
    over_edges=lambda h, s: jax.ops.segment_sum(h * jnp.exp(s)[..., None], jnp.arange(10) % 3, 3),
    one_key=lambda h, s: softmax(jnp.einsum("bnf,cf->bnc", h, s)) @ s,
    no_gate=lambda h, s: relu(h + s[..., None]),
)


@pytest.mark.parametrize("name", HEADS)
def test_heads_stay_one_matrix(name):
    def block(x, h, s, b):
        return jnp.einsum("bnf,nfd->bd", HEADS[name](h, s), b)

    check(block, a=muon(1, (0, 2)), b=muon((0, 1), 2), g=muon())


@pytest.mark.parametrize("is_gate", [True, False], ids=["kinds", "bilinear"])
def test_an_outer_product_with_a_gate(is_gate):
    def forward(p, x, kinds):
        other = one_hot(kinds, 4) if is_gate else jnp.cos(kinds[:, None] * jnp.arange(4))
        return relu(jnp.einsum("bd,bn,ndf->bf", x, other, p["a"])) @ p["z"]

    params, kinds = {"a": shaped(4, 4, 32), "z": shaped(32, 9)}, shaped(10, dtype=jnp.int32)
    assert_traced(forward, params, X, kinds, expected={"a": muon(1 if is_gate else (0, 1), 2)})


BETWEEN = dict(
    pooling=lambda h: h.mean(0),
    attention=lambda h: softmax(h @ h.T) @ h,
    messages=lambda h: jax.ops.segment_sum(h[jnp.arange(20) % 10], jnp.arange(20) % 3, 3),
    norm=lambda h: jax.nn.standardize(jax.nn.standardize(h), axis=0),
)


@pytest.mark.parametrize("name", BETWEEN)
def test_an_ensembles_members_stay_apart_up_to_the_next_layer(name):
    def member(p, x):
        return BETWEEN[name](relu(x @ p["a"])) @ p["b"]

    assert_traced(jax.vmap(member, (0, None)), WEIGHTS | {"g": None}, X, expected={"a": muon(1, 2)})


def test_heads_that_each_have_a_vector_for_their_scores():
    def forward(p, x):
        h = jnp.einsum("bd,ndf->bnf", x, p["a"])
        weights = softmax(jnp.einsum("bnf,nf->bn", h, p["g"]), 0)
        return jnp.einsum("nf,nfd->d", jnp.einsum("bn,bnf->nf", weights, h), p["b"])

    assert_traced(forward, WEIGHTS, X, expected={"a": muon(1, (0, 2))})


def test_mapped_convolutions_that_share_their_input():
    def member(p, x):
        return relu(lax.conv(x, p["a"], (1,), "SAME")).mean(2) @ p["z"]

    params = {"a": shaped(4, 4, 4, 4), "z": shaped(4, 4, 9)}
    assert_traced(
        jax.vmap(member, (0, None)), params, shaped(2, 4, 6), expected={"a": muon((2, 3), 1)}
    )
