"""`assert_same_update` passes where the updates are the same, and otherwise says what to do."""

import copy
import importlib.util
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn

import muon_jax
import muon_torch
from muon_core import coefficients
from muon_jax import Attention, Matrix, QKClip
from muon_parity import assert_same_update
from muon_parity.models import samples, values
from muon_parity.oracle import relative_error
from muon_parity.torch_driver import TorchDriver
from parity_tests import ports
from parity_tests.ports import LLAMA_NAMES, advice, failure, modules
from parity_tests.support import slow

DECAYS = {"weight_decay": 0.1, "adam_weight_decay": 0.05}


def layer(inputs=8, outputs=12, dtype="float32"):
    kernel, bias = (jax.ShapeDtypeStruct(x, dtype) for x in ((inputs, outputs), (outputs,)))
    port = nn.Linear(inputs, outputs, dtype=getattr(torch, dtype), device="meta")
    return {"up": {"kernel": kernel, "bias": bias}}, modules(up=port)


def encoder(layers=2, width=8):
    """Scanned attention, a square layer and a norm, against a list with fused projections."""

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x = linen.MultiHeadDotProductAttention(2, name="attn")(linen.LayerNorm(name="norm")(x))
            return linen.Dense(width, name="mix")(x), None

    stack = linen.scan(
        Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=layers
    )
    with torch.device("meta"):
        blocks = nn.ModuleList(
            modules(
                attn=nn.MultiheadAttention(width, 2),
                norm=nn.LayerNorm(width),
                mix=nn.Linear(width, width),
            )
            for _ in range(layers)
        )
    return {"blocks": ports.shapes(stack(), jnp.zeros((1, 3, width)), None)}, modules(h=blocks)


ENCODER = {"name_map": {"blocks": "h"}} | DECAYS


@pytest.fixture(scope="module")
def llama():
    return ports.llama()


@pytest.fixture(scope="module")
def scanned():
    return encoder(3)


@pytest.fixture
def routes_only(monkeypatch):
    monkeypatch.setattr(samples, "batches", lambda links: ())


def patch_torch(monkeypatch, **keywords):
    """Makes the torch twin step with other options than it has routed with."""
    init = TorchDriver.__init__
    monkeypatch.setattr(TorchDriver, "__init__", lambda *a, **k: init(*a, **k | keywords))


def test_a_scanned_flax_llama_against_transformers(llama):
    assert_same_update(*llama, name_map=LLAMA_NAMES, learning_rate=3e-4, **DECAYS)


def test_a_single_key_head_is_a_matrix_in_both(routes_only):
    assert_same_update(*ports.llama(kv_heads=1), name_map=LLAMA_NAMES)


@pytest.mark.parametrize("stacked", [False, slow(True)])
def test_an_nnx_mixture_of_experts_against_its_port(stacked):
    assert_same_update(*ports.mixture(stacked), **DECAYS)


def test_a_convolutional_net():
    assert_same_update(*ports.convolutional(), lr=0.02, adam_lr=1e-3, **DECAYS)


@pytest.mark.slow
def test_equinox_and_a_tied_head():
    key = jax.random.key(0)
    params = {
        "embed": eqx.nn.Embedding(20, 8, key=key),
        "mlp": eqx.nn.MLP(8, 8, 12, 1, key=key),
        "up": eqx.nn.ConvTranspose1d(8, 8, 3, use_bias=False, key=key),
    }
    port = modules(
        head=nn.Linear(8, 20, bias=False),
        embed=nn.Embedding(20, 8),
        mlp=nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8)),
        up=nn.ConvTranspose1d(8, 8, 3, bias=False),
    )
    port.head.weight = port.embed.weight
    assert_same_update(params, port, normuon=True, **DECAYS)


@pytest.mark.parametrize(
    ("keywords", "name", "what"),
    [
        ({"torch_rules": {"*.q_proj.weight": Matrix(split=4)}}, "q_proj.weight", "matrices"),
        ({"jax_rules": {"*.up_proj.kernel": Matrix(split=2)}}, "up_proj.kernel", "matrices"),
        ({"jax_rules": {"*.q_proj.kernel": Matrix(1, 3)}}, "q_proj.kernel", "matrices"),
        ({"jax_rules": {"*.up_proj.kernel": Matrix(0, 2)}}, "up_proj.kernel", "matrices"),
        ({"jax_rules": {"*.up_proj.kernel": Matrix((0, 1), 2)}}, "up_proj.kernel", "matrices"),
        ({"torch_rules": {"*.2.mlp.up_proj.*": Matrix(split=2)}}, "2.mlp.up_proj", "matrices"),
        ({"torch_rules": {"lm_head.weight": "muon"}}, "lm_head.weight", "rule"),
        ({"torch_rules": {"*.1.mlp.up_proj.weight": "adamw"}}, "1.mlp.up_proj.weight", "rule"),
        ({"jax_rules": {"*.o_proj.*": "adamw"}}, "o_proj.kernel", "rule"),
        ({"jax_rules": {"*.k_proj.*": "frozen"}}, "k_proj.kernel", "rule"),
        ({"no_decay": ["*.down_proj.kernel"]}, "down_proj.kernel", "decay"),
        ({"no_decay": ["model.layers.1.mlp.up*"]}, "1.mlp.up_proj.weight", "decay"),
        ({"weight_decay_scale": {"model.embed*": 0.5}}, "embed_tokens.weight", "decay"),
        ({"lr_scale": {"norm.scale": 0.5}}, "norm.scale", "rate"),
        ({"lr_scale": {"model.layers.2.mlp.up*": 0.5}}, "2.mlp.up_proj.weight", "rate"),
    ],
    ids=str,
)
def test_a_difference_is_named_and_its_advice_mends_it(llama, routes_only, keywords, name, what):
    keywords = keywords | {"name_map": LLAMA_NAMES} | DECAYS
    text = failure(*llama, **keywords)
    (row,) = text.split("\n\n")[1].splitlines()[1:]
    assert name in row
    assert f"  {what}  " in row
    assert_same_update(*llama, **keywords | advice(text))


def test_a_rate_for_each_scanned_layer(scanned):
    keywords = ENCODER | {"lr_scale": {"blocks.mix.*": jnp.array([0.25, 0.5, 1.0])}}
    text = failure(*scanned, **keywords)
    assert "h.0.mix.weight and 1 more" in text
    keywords |= advice(text)
    assert keywords["lr_scale"]["h.1.mix.bias"] == 0.5
    assert_same_update(*scanned, **keywords)


@pytest.mark.parametrize("rates", [None, {"*mix*": 0.5}])
def test_a_frozen_layer_is_a_rate_of_zero_in_a_stack(routes_only, rates):
    params, port = encoder(3)
    port.h[0].requires_grad_(False)
    mended = advice(failure(params, port, **ENCODER, lr_scale=rates))
    assert [*mended] == ["lr_scale"]
    assert mended["lr_scale"]["blocks.mix.kernel"] == ([0, 0.5, 0.5] if rates else [0, 1, 1])
    assert_same_update(params, port, **ENCODER, **mended)
    assert "  rule  " in failure(params, port, **ENCODER, lr_scale={"blocks.*": [1, 0, 1]})


def test_one_glob_may_stop_a_layer_of_a_stack_whose_port_has_the_same_name():
    params = {"layers": {"up": {"kernel": jnp.zeros((3, 8, 12))}}}
    port = modules(layers=nn.ModuleList(modules(up=nn.Linear(8, 12, False)) for _ in range(3)))
    keywords = {"lr_scale": {"layers.*": [0, 1, 1]}, "scan_axis": 0} | DECAYS
    assert "  rate  " in failure(params, port, **keywords)
    port.layers[0].requires_grad_(False)
    assert_same_update(params, port, **keywords)


@pytest.mark.parametrize("scaling", [lambda a, b: (a / b) ** 0.5, slow(max)])
def test_a_scaling_function_may_name_its_arguments_freely(scaling):
    assert_same_update(*layer(), scaling=scaling)


def test_what_does_not_train_is_left_out_wherever_it_is(routes_only):
    params, port = layer()
    assert_same_update({"params": params, "batch_stats": {"bn": {"mean": jnp.zeros(8)}}}, port)
    assert 'variables["params"]' in failure({"params": params, "own": {"x": jnp.zeros(8)}}, port)
    rngs = nnx.Rngs(0)
    model = nnx.Dict(up=nnx.Linear(8, 12, rngs=rngs), drop=nnx.Dropout(0.1, rngs=rngs))
    assert_same_update(model, port)
    assert_same_update({"all": model}, modules(all=port))
    attention = eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
    assert_same_update({"attn": attention}, modules(attn=nn.MultiheadAttention(8, 2, bias=False)))


def test_weights_that_are_tied_on_one_side_are_called_that():
    params = {"embed": {"embedding": jnp.zeros((20, 8))}}
    port = modules(embed=nn.Embedding(20, 8), head=nn.Linear(8, 20, bias=False))
    assert "If it is tied to 'embed.weight' in JAX" in failure(params, port)
    port.head.weight = port.embed.weight
    params["head"] = {"kernel": jnp.zeros((8, 20))}
    assert "are tied in torch, but not in JAX" in failure(params, port)


def test_a_scheduled_decay_counts_though_it_starts_at_zero(routes_only):
    decay = optax.linear_schedule(0, 0.1, 10, transition_begin=100)
    assert "  decay  " in failure(*layer(), weight_decay=decay, no_decay=["up.kernel"])
    assert_same_update(*layer(), no_decay=["up.kernel"])  # Nothing decays, so nothing differs.


def test_the_table_is_short_and_keeps_the_users_rules(llama):
    rules = {"*.q_proj.weight": Matrix(split=4), "*.k_proj.*": "muon"}
    own = {"*.v_proj.*": "muon"}
    text = failure(*llama, name_map=LLAMA_NAMES, jax_rules=own, torch_rules=rules)
    assert "model.layers.0.self_attn.q_proj.weight and 2 more" in text
    assert "4 of 8 x 32" in text
    assert len(text.splitlines()) == 7
    heads = {"layers.self_attn.q_proj.kernel": Matrix(1, (2, 3), split=4)}
    assert advice(text) == {"jax_rules": heads | own}


def test_what_a_torch_model_says_of_itself_counts(routes_only):
    class Port(nn.ModuleDict):
        def no_weight_decay(self):
            return {"up.weight"}

    params, port = layer()
    port = Port(port)
    port.up.bias.requires_grad_(False)
    assert advice(failure(params, port)) == {"jax_rules": {"up.bias": "frozen"}}
    mended = advice(failure(params, port, **DECAYS))
    assert mended["weight_decay_scale"] == {"up.kernel": 0}
    assert_same_update(params, port, **DECAYS, **mended)


def test_only_a_frozen_parameter_needs_no_partner(routes_only):
    params, port = layer()
    port["base"] = nn.Linear(8, 8, bias=False)
    assert "'base.weight' of shape (8, 8) is in torch only" in failure(params, port)
    port.base.requires_grad_(False)
    assert_same_update(params, port)


def test_a_transposed_rule_cannot_agree_with_itself(scanned):
    text = failure(*scanned, **ENCODER, jax_rules={"*.mix.kernel": Matrix(2, 1)}, normuon=True)
    assert "blocks.mix.kernel" in text


def test_parameters_without_a_partner_fail(llama):
    text = failure(*llama)
    assert "'norm.scale' of shape (32,) is in JAX only" in text
    assert "name_map=" in text
    assert "file" not in text
    assert "'up.kernel' of shape (8, 12) in JAX does not fit" in failure(layer()[0], layer(9)[1])


@pytest.mark.parametrize(
    ("changed", "name"),
    [
        ({"ns_coefficients": (3.44, -4.775, 2.0315)}, "up.weight"),
        ({"momentum": 0.94}, "up.weight"),
        ({"weight_decay": 0.0}, "up.weight"),
        ({"lr_scale": None}, "up.weight"),
        ({"adam_b2": 0.99}, "up.bias"),
        ({"adam_eps": 1e-6}, "up.bias"),
        ({"adam_eps_root": 1e-12}, "up.bias"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_a_twin_that_computes_something_else_is_named(monkeypatch, changed, name, dtype):
    patch_torch(monkeypatch, **changed)
    scale = {"lr_scale": {"*.kernel": 0.5, "*.weight": 0.5}}
    text = failure(*layer(dtype=dtype), learning_rate=1e-6, **DECAYS, **scale)
    (row,) = (line for line in text.splitlines() if "values" in line)
    assert name in row
    assert row.index("as the oracle") < row.index("off (limit")


def test_a_coefficient_that_changed_in_both_twins_is_caught_by_the_oracle(monkeypatch):
    rows_for = coefficients.rows_for
    monkeypatch.setattr(coefficients, "rows_for", lambda *_: rows_for((3.43, -4.775, 2.0315), 5))
    (row,) = (line for line in failure(*layer(8, 10)).splitlines() if "up.kernel" in line)
    assert row.count("off (limit") == 2


@pytest.mark.codegen
@pytest.mark.slow
def test_reproducible_twins_must_agree_to_the_bit(scanned, monkeypatch):
    rate = optax.linear_schedule(1e-3, 0, 7)
    keywords = {"learning_rate": rate, "lr_scale": {"*mix*": 0.3}, "reproducible": True}
    keywords["momentum"] = optax.linear_schedule(0.85, 0.95, 7)
    assert_same_update(*scanned, **ENCODER, **keywords)
    patch_torch(monkeypatch, reproducible=False)
    assert "  bits  " in failure(*scanned, **ENCODER, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": optax.warmup_cosine_decay_schedule(0, 1e-3, 2000, 10000)},
        {
            "momentum": optax.linear_schedule(0.85, 0.95, 4),
            "normuon_b2": lambda step: 0.9,
            "adam_b1": optax.linear_schedule(0.5, 0.9, 2),
            "adam_eps_root": 1e-8,
        },
        {"learning_rate": 0.0, "adam_b2": 0.999},
        {"ns_dtype": jnp.bfloat16, "momentum_dtype": torch.bfloat16, "adam_dtype": "bfloat16"},
        {"ns_coefficients": "deepseek_v4", "scaling": "original", "cautious_weight_decay": True},
        {"dion_fraction": 0.25, "normuon": True, "skip_nonfinite": True, "diagnostics": True},
        {"hyperball": True, "momentum_dtype": "int8", "wire_dtype": "int8"},
        {"scaling": lambda fan_in, fan_out: fan_in**0.5, "scan_axis": 0, "bucket_bytes": 64},
    ],
    ids=lambda options: " ".join(options),
)
def test_options(scanned, options):
    assert_same_update(*scanned, **ENCODER, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_jax", "in_torch", "options"),
    [
        ("bfloat16", "bfloat16", {}),
        ("float16", "float16", {"master_weights": True}),
        ("float32", "bfloat16", {"stochastic_rounding": False}),
        ("float64", "float64", {}),
    ],
)
def test_types(in_jax, in_torch, options):
    with jax.enable_x64(in_jax == "float64"):
        models = layer(64, 96, in_jax)[0], layer(64, 96, in_torch)[1]
        assert_same_update(*models, **DECAYS, **options)


@pytest.mark.slow
def test_qk_clip_must_scale_the_same_outputs(scanned):
    in_jax = {"blocks.attn": Attention(2, query="query", key="key")}
    clip = QKClip(in_jax | {"h.*.attn": Attention(2, qkv="in_proj")})
    assert_same_update(*scanned, **ENCODER, qk_clip=clip)
    for wrong in {}, {"h.*.attn": Attention(2, qkv="in_proj", interleaved=True)}:
        assert "  qk_clip  " in failure(*scanned, **ENCODER, qk_clip=QKClip(in_jax | wrong))


def test_large_models_step_one_part_of_each_kind(monkeypatch):
    """Of 8 layers, 16 experts and 4,096 rows. The matrices keep their sizes."""
    monkeypatch.setattr(samples, "_SMALL", 256)
    stepped, step = [], TorchDriver.step
    monkeypatch.setattr(TorchDriver, "step", lambda x, g: stepped.append(g) or step(x, g))
    params, port = encoder(8)
    params |= {"embed": {"embedding": jnp.zeros((4096, 8))}}
    params |= {"experts": {"kernel": jnp.zeros((16, 8, 24))}}
    port["embed"] = nn.Embedding(4096, 8)
    port["experts"] = nn.ParameterDict({"weight": torch.zeros(16, 24, 8)})
    rates = np.linspace(0.5, 0.9, 8)
    scales = {"blocks.norm.*": rates} | {f"h.{i}.norm.*": x for i, x in enumerate(rates)}
    rules = {"experts.*": Matrix(2, 1)}
    assert_same_update(params, port, **ENCODER, torch_rules=rules, lr_scale=scales)
    found = sorted(x.shape for x in stepped[0].values() if x.ndim > 1)
    assert found == [(2, 24, 8), (8, 8), (8, 8), (24, 8), (32, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_matrices_take_two_steps_which_show_the_momentum(monkeypatch, dtype):
    monkeypatch.setattr(values, "_LARGE", 64)
    with jax.enable_x64(dtype == "float64"):
        assert_same_update(*layer(96, 96, dtype), **DECAYS)
        patch_torch(monkeypatch, momentum=0.94)
        assert "up.weight" in failure(*layer(96, 96, dtype), **DECAYS)


@pytest.mark.slow
def test_fused_experts_with_a_billion_entries_step_as_a_few():
    count, sides = 2**16, {"gate": (64, 96), "up": (64, 96), "down": (96, 64)}
    params = {n: {"kernel": jax.ShapeDtypeStruct((count, *x), "f")} for n, x in sides.items()}
    shapes = {"gate_up_proj": (count, 192, 64), "down_proj": (count, 64, 96)}
    experts = nn.ParameterDict({n: torch.empty(x, device="meta") for n, x in shapes.items()})
    models = {"experts": params}, modules(experts=experts)
    names = {
        ("*.gate.kernel", "*.up.kernel"): "*.gate_up_proj",
        "*.down.kernel": "*.down_proj",
    }
    keywords = {"name_map": names, "torch_rules": {"*": Matrix(2, 1)}}
    mended = advice(failure(*models, **keywords))
    assert mended["torch_rules"]["experts.gate_up_proj"] == Matrix(2, 1, split=2)
    assert_same_update(*models, **keywords | mended)


def test_it_changes_neither_model_nor_any_random_state():
    params, port = {"up": {"kernel": np.ones((8, 12), "f"), "bias": jnp.ones(12)}}, layer()[1]
    port.to_empty(device="cpu").up.reset_parameters()
    port.up.weight.grad = grad = torch.ones(12, 8)

    def snapshot():
        states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        weights = [x.detach().numpy() for x in port.parameters()]
        attributes = [[*vars(x)] for x in (*port.parameters(), *port.modules())]
        return copy.deepcopy([states, jax.device_get(params), weights, grad.numpy(), attributes])

    before = snapshot()
    assert_same_update(params, port, **DECAYS)
    np.testing.assert_equal(snapshot(), before)
    assert port.up.weight.grad is grad
    assert port.up.bias.grad is None


@pytest.mark.slow
def test_it_works_inside_the_contexts_that_models_are_built_in():
    mesh = jax.make_mesh((2,), ("model",))
    with jax.set_mesh(mesh), torch.device("meta"), torch.inference_mode():
        kernel = jnp.zeros((8, 12), out_sharding=jax.P(None, "model"))
        assert_same_update({"up": {"kernel": kernel, "bias": jnp.zeros(12)}}, layer()[1], **DECAYS)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"rules": {}}, TypeError, "jax_rules and torch_rules"),
        ({"lr": 1, "learning_rate": 1}, TypeError, "only one"),
        ({"weight_decy": 0.1}, TypeError, "weight_decay"),
        ({"no_decay": ["*.nothing"]}, ValueError, "matches nothing"),
        ({"jax_rules": {"up.weight": "adamw"}}, ValueError, "matches nothing"),
        ({"torch_rules": {"up.kernel": "adamw"}}, ValueError, "matches nothing"),
        ({"name_map": ["up"]}, ValueError, "name_map="),
        ({"jax_rules": {"*": "frozen"}, "torch_rules": {"*": "frozen"}}, ValueError, "nothing to"),
    ],
)
def test_bad_input_is_no_verdict(keywords, error, words):
    with pytest.raises(error, match=words):
        assert_same_update(*layer(), **keywords)


def test_the_models_have_an_order():
    with pytest.raises(ValueError, match="comes second"):
        assert_same_update(*layer()[::-1])


def test_a_missing_twin_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "torch")
    with pytest.raises(ImportError, match="torch is not installed"):
        assert_same_update({}, None)


def real_distance(params, port, jax_rules, torch_rules, **options):
    """Steps both whole encoders, pairs them by hand, and returns the worst error of an update."""

    def in_torch(tree):
        found = {}
        for i in range(len(port.h)):
            own = jax.tree.map(lambda x, i=i: np.asarray(x[i]), tree["blocks"])
            qkv, out = [own["attn"][x] for x in ("query", "key", "value")], own["attn"]["out"]
            arrays = {
                "attn.in_proj_weight": np.vstack([x["kernel"].reshape(8, 8).T for x in qkv]),
                "attn.in_proj_bias": np.hstack([x["bias"].ravel() for x in qkv]),
                "attn.out_proj.weight": out["kernel"].reshape(8, 8).T,
                "attn.out_proj.bias": out["bias"],
                "norm.weight": own["norm"]["scale"],
                "norm.bias": own["norm"]["bias"],
                "mix.weight": own["mix"]["kernel"].T,
                "mix.bias": own["mix"]["bias"],
            }
            found |= {f"h.{i}.{name}": torch.tensor(x) for name, x in arrays.items()}
        return found

    rng = np.random.default_rng(0)
    weights, grads = (
        jax.tree.map(lambda x: rng.standard_normal(x.shape, "f"), params) for _ in "wg"
    )
    options |= {"strict_rules": False}
    transformation = muon_jax.muon(0.5, rules=jax_rules, **options)
    updates, _ = jax.jit(transformation.update)(grads, transformation.init(weights), weights)
    port = copy.deepcopy(port)
    port.load_state_dict(in_torch(weights), assign=True)
    for name, grad in in_torch(grads).items():
        port.get_parameter(name).grad = grad
    muon_torch.Muon(port, 0.5, rules=torch_rules, **options).step()
    before, moved = in_torch(weights), in_torch(updates)
    return max(relative_error(x - before[n], moved[n]) for n, x in port.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 12))
def test_the_verdict_is_that_of_the_real_optimizers(scanned, routes_only, seed):
    """For random keywords, and then for the advice that they get."""
    rng = random.Random(seed)
    plain = ["adamw", "frozen", Matrix(), Matrix(split=2), Matrix(split=2, interleave=2)]
    in_jax = [(f"*.{x}.kernel", rule) for x in ("query", "out", "mix") for rule in plain]
    in_jax += [("*.key.kernel", Matrix(1, 3)), ("*.mix.kernel", Matrix(2, 1))]
    layers = ("*in_proj_weight", "*1.attn.in_proj_weight", "*mix.weight", "*0.attn.out_proj.weight")
    in_torch = [(glob, rule) for glob in layers for rule in plain]
    keywords = DECAYS | {
        "normuon": True,
        "jax_rules": dict(rng.sample(in_jax, rng.randrange(3))),
        "torch_rules": dict(rng.sample(in_torch, rng.randrange(3))),
        "no_decay": rng.choice([None, None, ["*bias"], ["*.bias"], ["h.1.*"]]),
        "lr_scale": rng.choice([None, None, {"*mix*": 2.0}, {"*value*": 2.0}]),
    }
    if real_distance(*scanned, **keywords) > 1e-3:
        keywords |= advice(failure(*scanned, name_map=ENCODER["name_map"], **keywords))
        assert real_distance(*scanned, **keywords) < 1e-3
    assert_same_update(*scanned, name_map=ENCODER["name_map"], **keywords)
