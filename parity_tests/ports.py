"""JAX models, each with its torch port. All are abstract, unless a test fills them."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn

from muon_jax import Matrix
from muon_parity import assert_same_update

LLAMA_NAMES = {"lm_head": "lm_head", "*": "model.*"}


def shapes(module, *inputs):
    return jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]


def modules(**children):
    return nn.ModuleDict(children)


def llama(width=32, hidden=80, layers=3, heads=4, kv_heads=2, vocabulary=100, dtype="float32"):
    """A scanned Flax Llama, whose projections keep their heads apart, and Transformers' own."""
    import transformers

    depth, plain = width // heads, {"use_bias": False, "param_dtype": dtype}

    class Attention(linen.Module):
        @linen.compact
        def __call__(self, x):
            q, k, v = (
                linen.DenseGeneral((n, depth), name=f"{name}_proj", **plain)(x)
                for name, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
            )
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            return linen.DenseGeneral(width, (-2, -1), name="o_proj", **plain)(mixed)

    class MLP(linen.Module):
        @linen.compact
        def __call__(self, x):
            gate, up = (linen.Dense(hidden, name=f"{n}_proj", **plain)(x) for n in ("gate", "up"))
            return linen.Dense(width, name="down_proj", **plain)(linen.silu(gate) * up)

    def norm(name):
        return linen.RMSNorm(name=name, param_dtype=dtype)

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x += Attention(name="self_attn")(norm("input_layernorm")(x))
            return x + MLP(name="mlp")(norm("post_attention_layernorm")(x)), None

    class Llama(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Embed(vocabulary, width, name="embed_tokens", param_dtype=dtype)(tokens)
            stack = linen.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=layers
            )
            x, _ = stack(name="layers")(x, None)
            return linen.Dense(vocabulary, name="lm_head", **plain)(norm("norm")(x))

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
    )
    with torch.device("meta"):
        port = transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))
    return shapes(Llama(), jnp.zeros((1, 4), jnp.int32)), port


def mixture(stacked=False, width=12, hidden=20, experts=4):
    """An NNX mixture of stacked experts. The port lists its experts, or stacks them too."""
    sides = {"up": (width, hidden), "down": (hidden, width)}

    class Expert(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = (nnx.Linear(*x, use_bias=False, rngs=rngs) for x in sides.values())

    class Mixture(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.RMSNorm(width, rngs=rngs)
            self.router = nnx.Linear(width, experts, use_bias=False, rngs=rngs)
            self.experts = nnx.vmap(Expert)(rngs.split(experts))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(50, width, rngs=rngs)
            self.blocks = nnx.List([Mixture(rngs) for _ in range(2)])
            self.head = nnx.Linear(width, 50, rngs=rngs)

    def stack(inputs, outputs):
        return nn.ParameterDict({"weight": torch.empty(experts, outputs, inputs)})

    def block():
        listed = (
            modules(**{name: nn.Linear(*x, bias=False) for name, x in sides.items()})
            for _ in range(experts)
        )
        stacks = {name: stack(*x) for name, x in sides.items()}
        return modules(
            norm=nn.RMSNorm(width),
            router=nn.Linear(width, experts, bias=False),
            experts=modules(**stacks) if stacked else nn.ModuleList(listed),
        )

    with torch.device("meta"):
        blocks = nn.ModuleList([block(), block()])
        port = modules(embed=nn.Embedding(50, width), blocks=blocks, head=nn.Linear(width, 50))
    return nnx.eval_shape(lambda: Model(nnx.Rngs(0))), port


def convolutional():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(8, (3, 3), use_bias=False, name="conv1")(x)
            x = linen.relu(linen.BatchNorm(use_running_average=True, name="bn1")(x))
            x = linen.Conv(8, (3, 3), feature_group_count=8, name="depthwise")(x)
            x = linen.relu(linen.Conv(16, (3, 2), name="conv2")(x))
            return linen.Dense(10, name="fc")(x.mean((1, 2)))

    with torch.device("meta"):
        port = modules(
            conv1=nn.Conv2d(3, 8, 3, bias=False),
            bn1=nn.BatchNorm2d(8),
            depthwise=nn.Conv2d(8, 8, 3, groups=8),
            conv2=nn.Conv2d(8, 16, (3, 2)),
            fc=nn.Linear(16, 10),
        )
    return shapes(Net(), jnp.zeros((1, 6, 6, 3))), port


def failure(*models, **keywords):
    """Returns the text with which the check fails."""
    with pytest.raises(AssertionError) as raised:
        assert_same_update(*models, **keywords)
    return str(raised.value)


def advice(text):
    """Returns the keywords that a failure tells the user to paste."""
    _, found, pasted = text.partition("To mend it, pass:")
    assert found, text
    return eval(f"dict({pasted})", {"Matrix": Matrix})
