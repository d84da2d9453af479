"""Equinox models: a transformer stacked by `filter_vmap`, and recurrent cells."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

from tests.jax_twin.zoo.common import (
    HEAD_DIM,
    HEADS,
    HIDDEN,
    LAYERS,
    LENGTH,
    OUT_IN,
    TABLE,
    VECTOR,
    VOCAB,
    WIDTH,
    Model,
    each,
    filled,
)


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm2: eqx.nn.RMSNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.norm1 = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(
            HEADS, WIDTH, qk_size=HEAD_DIM, vo_size=HEAD_DIM, key=key
        )
        self.norm2 = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, depth=1, key=key)

    def __call__(self, x):
        y = jax.vmap(self.norm1)(x)
        x += self.attention(y, y, y, mask=jnp.tri(LENGTH, dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x))


class Transformer(eqx.Module):
    lookup: eqx.nn.Embedding
    blocks: Block
    head: eqx.nn.Linear

    def __init__(self, key):
        self.lookup = eqx.nn.Embedding(VOCAB, WIDTH, key=key)
        self.blocks = eqx.filter_vmap(Block)(jax.random.split(key, LAYERS))
        self.head = eqx.nn.Linear(WIDTH, VOCAB, key=key)

    def __call__(self, tokens):
        arrays, rest = eqx.partition(self.blocks, eqx.is_array)
        x = jax.vmap(self.lookup)(tokens)
        x, _ = jax.lax.scan(lambda x, block: (eqx.combine(block, rest)(x), None), x, arrays)
        return jax.vmap(self.head)(x)


class Recurrent(eqx.Module):
    lookup: eqx.nn.Embedding
    lstm: eqx.nn.LSTMCell
    gru: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __init__(self, key):
        self.lookup = eqx.nn.Embedding(VOCAB, WIDTH, key=key)
        self.lstm = eqx.nn.LSTMCell(WIDTH, HIDDEN, key=key)
        self.gru = eqx.nn.GRUCell(HIDDEN, HEADS, key=key)
        self.head = eqx.nn.Linear(HEADS, VOCAB, key=key)

    def __call__(self, tokens):
        def step(state, token):
            lower = self.lstm(self.lookup(token), state[0])
            upper = self.gru(lower[0], state[1])
            return (lower, upper), self.head(upper)

        return jax.lax.scan(step, ((jnp.zeros(HIDDEN),) * 2, jnp.zeros(HEADS)), tokens)[1]


def build(kind, rules):
    model = eqx.filter_eval_shape(kind, jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    rules |= {"lookup.weight": TABLE, "head.weight": TABLE, "head.bias": VECTOR}
    return Model(
        filled(shapes), lambda params, tokens: jax.vmap(eqx.combine(params, rest))(tokens), rules
    )


def transformer():
    rules = each("blocks.attention.{}_proj.weight", "query key value output", OUT_IN)
    rules |= each("blocks.mlp.layers.{}.weight", "0 1", OUT_IN)
    rules |= each("blocks.mlp.layers.{}.bias", "0 1", VECTOR)
    rules |= each("blocks.{}", "norm1.weight norm1.bias norm2.weight", VECTOR)
    return build(Transformer, rules)


def recurrent():
    rules = each("lstm.weight_{}", "ih hh", dataclasses.replace(OUT_IN, split=4))
    rules |= each("gru.weight_{}", "ih hh", dataclasses.replace(OUT_IN, split=3))
    return build(Recurrent, rules | each("{}", "lstm.bias gru.bias gru.bias_n", VECTOR))
