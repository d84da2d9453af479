"""Heads are found by their widths, however a framework numbers its layers."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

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
def test_adapters_alone_are_routed_as_in_the_whole_model(name, nnx):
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
    own = bare(r_k=(2, 4), lambdas=(12, 2), mixer=(8, 8))
    assert away_from_muon(dense_layers(8, 8, 8) | own) == {"r_k", "lambdas"}
    assert not away_from_muon(own)
    assert not away_from_muon([*own.values()])


@pytest.mark.parametrize("name", ["head", "Dense_2"])
def test_the_layer_before_a_masked_head_is_hidden(name):
    params = dense_layers(20, 48, 24) | {name: dense_layers(24, 10)["Dense_0"]}
    tx = optax.masked(muon_jax.muon(0.1), {x: x != name for x in params})
    assert not jax.tree.leaves(jax.eval_shape(tx.init, params).inner_state.adam_mu)


def bare(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


@pytest.mark.parametrize("tokens", [32, 50], ids=["as wide as the MLP", "wider"])
@pytest.mark.parametrize("name", ["zebra", "output"])
def test_a_head_is_the_table_turned_round(name, tokens):
    plain = bare(embed=(tokens, 8), **{name: (8, tokens)})
    plain["layers"] = [bare(w1=(8, 32), w2=(32, 8))] * 2
    assert away_from_muon(plain) == {"embed", name}
    layered = {f"blocks_{i}": dense_layers(8, 32, 8) for i in range(2)}
    layered |= {"embed": plain["embed"], name: {"kernel": plain[name]}}
    assert away_from_muon(layered) == {"embed", f"{name}.kernel"}


def test_bare_matrices_chain_with_one_another_and_feed_a_head():
    params = {"trunk": [*bare(a=(20, 64), b=(64, 48), c=(48, 32)).values()]}
    params |= {"first": bare(kernel=(7, 20)), "zebra": bare(kernel=(32, 9))}
    assert away_from_muon(params) == {"zebra.kernel"}


def test_the_bare_matrices_of_an_actor_are_not_its_head():
    assert not away_from_muon({"actor": bare(w1=(11, 64), w2=(64, 64))})


def test_a_width_is_not_offered_as_the_axis_of_a_scan():
    with pytest.raises(ValueError, match=r"Matrix\(inputs=1, outputs=2\)") as caught:
        muon_jax.explain(bare(embed=(1000, 64), w=(6, 64, 64)))
    assert "scan_axis=1" not in str(caught.value)


def test_a_stage_that_may_end_in_a_head_says_what_to_pass():
    stage = dense_layers(20, 48, 24)
    with pytest.raises(ValueError, match=r"whether 'Dense_1\.kernel' is a head.*trace"):
        muon_jax.muon(0.1, strict_rules=False).init(stage)
    assert not away_from_muon(stage, rules={"Dense_1.kernel": "muon"}, strict_rules=False)
