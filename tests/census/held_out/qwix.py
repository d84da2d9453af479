"""Qwix: LoRA on the blocks of a Transformer of stock NNX layers."""

import jax.numpy as jnp
import qwix
from flax import nnx

from tests.census.held_out._flax import stateful
from tests.census.specimen import specimen


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(128, rngs=rngs), nnx.LayerNorm(128, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(1000, 128, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.head = nnx.Linear(128, 1000, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


@specimen(labels={"*": "muon"})
def lora():
    tokens = jnp.zeros((2, 12), int)

    def build():
        layers = ".*/(query|key|value|out|up|down)"
        provider = qwix.LoraProvider(module_path=layers, rank=16, alpha=0.5)
        rngs = nnx.Rngs(0)
        return qwix.apply_lora_to_model(Transformer(rngs), provider, tokens, rngs=rngs)

    return stateful(build, lambda model, tokens: model(tokens), tokens, trained=nnx.LoRAParam)
