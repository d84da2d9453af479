"""Stacks and heads that only shapes show are read right, or are an error whose advice is right."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import muon_jax
from muon_jax import Matrix


def tree(shapes):
    def leaf(shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    return jax.tree.map(leaf, shapes, is_leaf=lambda node: isinstance(node, tuple))


def matrices(params, **options):
    routes = muon_jax.explain(params, **options).routes
    return {name: route.matrices for name, route in routes.items() if route.rule == "muon"}


def scanned(depth, width, bias):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.LayerNorm()(nn.Dense(width, use_bias=bias, name="mix")(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            rngs = {"params": True}
            stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs=rngs, length=depth)
            x, _ = stack(name="layers")(nn.Embed(20, width)(tokens), None)
            return nn.Dense(20, name="head")(x)

    tokens = jnp.zeros((1, 2), int)
    return Model().apply, jax.eval_shape(Model().init, jax.random.key(0), tokens), tokens


@pytest.mark.parametrize("bias", [True, False])
def test_a_scanned_dense_layer_and_its_norm(bias):
    assert matrices(scanned(3, 8, bias)[1]) == {"layers.mix.kernel": ((3, 8, 8),)}


def test_each_remedy_is_right_for_as_many_layers_as_their_width():
    function, params, tokens = scanned(4, 4, bias=True)
    with pytest.raises(ValueError, match=r"(?s)muon_jax\.trace.*scan_axis=0.*rules = ") as error:
        muon_jax.explain(params)
    offered = eval(str(error.value).partition("rules = ")[2], {"Matrix": Matrix})
    assert offered == {"layers.mix.kernel": Matrix(1, 2)}
    for options in {"scan_axis": 0}, {"rules": muon_jax.trace(function, params, tokens)}:
        assert matrices(params, **options) == {"layers.mix.kernel": ((4, 4, 4),)}


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(5, 10, 10), (8, 8, 16), (4, 16, 4)])
def test_a_vmapped_linear_layer_and_its_batch_norm(nnx, count, inputs, outputs):
    def block(key):
        rngs = nnx.Rngs(key)
        norm = nnx.BatchNorm(outputs, rngs=rngs)
        return nnx.Dict(mix=nnx.Linear(inputs, outputs, rngs=rngs), bn=norm)

    blocks = nnx.eval_shape(lambda: nnx.vmap(block)(jax.random.split(jax.random.key(0), count)))
    found = matrices(nnx.Dict(blocks=blocks, final_norm=nnx.RMSNorm(outputs, rngs=nnx.Rngs(0))))
    assert found == {"blocks.mix.kernel": ((count, outputs, inputs),)}


@pytest.mark.parametrize("stack", [(), (3,)])
def test_einsum_weights_with_the_width_before_the_heads(stack):
    """This is Tunix's attention. The heads have as many entries as the width."""
    shapes = {
        "q_proj": (16, 4, 4),
        "k_proj": (16, 2, 4),
        "v_proj": (16, 2, 4),
        "o_proj": (4, 4, 16),
    }
    layer = {"attn": {name: {"w": stack + shape} for name, shape in shapes.items()}}
    layer["input_layernorm"] = {"w": (*stack, 16)}
    count = stack[0] if stack else 1
    assert matrices(tree({"layers": layer})) == {
        f"layers.attn.{name}_proj.w": ((count, 8 if name in "kv" else 16, 16),) for name in "qkvo"
    }


def test_an_unseen_stack_of_projections_is_not_taken_for_heads():
    attention = {"q_proj": {"w": (3, 16, 8)}, "o_proj": {"w": (3, 8, 16)}}
    with pytest.raises(ValueError, match="scan_axis=0"):
        muon_jax.explain(tree({"layers": {"attn": attention}, "norm": {"scale": (16,)}}))


def test_a_kernel_of_any_name_with_a_square_window_beside_a_plain_gain():
    block = {"shortcut": {"kernel": (3, 3, 6, 8)}, "bn": {"scale": (8,)}}
    assert matrices(tree({"block_0": block})) == {"block_0.shortcut.kernel": ((1, 8, 54),)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ParameterValue:
    """Has the fields of Penzai's. The census has its real models."""

    __module__ = "penzai.core.variables"
    label: str = dataclasses.field(metadata={"static": True})
    value: object


def test_penzais_labels_take_the_place_of_names():
    shapes = {
        "lm/embedder.embeddings": (50, 16),
        "lm/block_0/pre_attention_norm/scale.weights": (16,),
        "lm/block_0/attention/query.weights": (16, 2, 3, 4),
        "lm/block_0/attention/key.weights": (16, 2, 4),
        "lm/block_0/attention/output.weights": (2, 3, 4, 16),
        "lm/lm_head.weights": (16, 50),
    }
    params = tuple(ParameterValue(label, x) for label, x in tree(shapes).items())
    assert matrices(params) == {
        "lm/block_0/attention/query.kernel": ((1, 24, 16),),
        "lm/block_0/attention/key.kernel": ((1, 8, 16),),
        "lm/block_0/attention/output.kernel": ((1, 16, 24),),
    }

    # A run from before the labels were read gave Muon its table.
    table = "lm/embedder.embeddings"
    state = jax.eval_shape(muon_jax.muon(0.1, rules={table: "muon"}).init, params)
    assert matrices(params, rules=muon_jax.saved_rules(state))[table] == ((1, 16, 50),)
