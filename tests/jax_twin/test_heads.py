"""Heads are found by their widths, however a framework numbers its layers."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import muon_jax


def away_from_muon(params, **options):
    routes = muon_jax.explain(params, **options).routes
    return {name for name, x in routes.items() if x.rule != "muon" and len(x.shape) > 1}


def dense_layers(*widths):
    kernels = (jax.ShapeDtypeStruct(pair, "float32") for pair in itertools.pairwise(widths))
    return {f"Dense_{i}": {"kernel": kernel} for i, kernel in enumerate(kernels)}


@pytest.mark.parametrize("widths", [(10, 64, 9), (10, 64, 10), (784, 256, 1000), (7, 32, 32, 64)])
def test_the_last_layer_of_an_mlp_is_its_head(widths):
    assert away_from_muon(dense_layers(*widths)) == {f"Dense_{len(widths) - 2}.kernel"}


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_linen_numbers_an_outer_layer_first(depth):
    class Nested(linen.Module):
        @linen.compact
        def __call__(self, x):
            def hidden(depth):
                return linen.relu(linen.Dense(256)(hidden(depth - 1))) if depth else x

            return linen.Dense(10)(hidden(depth))

    params = jax.eval_shape(Nested().init, jax.random.key(0), jnp.ones((1, 784)))
    assert params["params"]["Dense_0"]["kernel"].shape == (256, 10)
    assert away_from_muon(params) == {"Dense_0.kernel"}


@pytest.mark.parametrize("name", ["lm_head", "output", "decoder"])
def test_adapters_alone_are_routed_as_in_the_whole_model(name):
    def build():
        model, rngs = nnx.Module(), nnx.Rngs(0)
        model.embed = nnx.Embed(50, 8, rngs=rngs)
        for layer, sides in {"fc1": (8, 12), "fc2": (12, 8), name: (8, 50)}.items():
            setattr(model, layer, nnx.LoRALinear(*sides, lora_rank=2, rngs=rngs))
        model.norm = nnx.RMSNorm(8, rngs=rngs)
        return model

    model = nnx.eval_shape(build)
    adapters = {f"{name}.lora.lora_a", f"{name}.lora.lora_b"}
    assert {x for x in away_from_muon(model) if "lora_" in x} == adapters
    assert away_from_muon(nnx.state(model, nnx.LoRAParam)) == adapters


def test_a_bare_parameter_needs_the_widths_of_the_layers_around_it():
    bare = {"r_k": jnp.ones((2, 4)), "lambdas": jnp.ones((12, 2)), "mixer": jnp.ones((8, 8))}
    assert away_from_muon(dense_layers(8, 8, 8) | bare) == {"r_k", "lambdas"}
    assert not away_from_muon(bare)
    assert not away_from_muon([*bare.values()])


@pytest.mark.parametrize("name", ["head", "Dense_2"])
def test_the_layer_before_a_masked_head_is_hidden(name):
    params = dense_layers(20, 48, 24) | {name: dense_layers(24, 10)["Dense_0"]}
    tx = optax.masked(muon_jax.muon(0.1), {x: x != name for x in params})
    assert not jax.tree.leaves(jax.eval_shape(tx.init, params).inner_state.adam_mu)


def test_a_stage_that_may_end_in_a_head_says_what_to_pass():
    stage = dense_layers(20, 48, 24)
    with pytest.raises(ValueError, match=r"whether 'Dense_1\.kernel' is a head.*trace"):
        muon_jax.muon(0.1, strict_rules=False).init(stage)
    assert not away_from_muon(stage, rules={"Dense_1.kernel": "muon"}, strict_rules=False)
