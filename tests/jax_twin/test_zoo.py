"""Real models of every JAX framework train with no rules, and equal the oracle matrix by matrix."""

import importlib

import jax
import numpy as np
import optax
import pytest

import muon_jax
from muon_parity.oracle import Oracle
from tests.jax_twin.support import OPTIONS, assert_close
from tests.jax_twin.zoo.common import TOKENS, WIDTH

# This scaling tells a matrix from its transpose, which the default does not.
SPECTRAL = OPTIONS | {"scaling": "spectral"}
# As many layers as heads, and as many entries in all the heads as in the width.
COINCIDING = {"layers": 4, "heads": 4, "kv_heads": 4, "head_dim": WIDTH // 4}
MODELS = {
    "linen_llama": ("linen", "llama", {}),
    "linen_mixtral": ("linen", "mixtral", {}),
    "linen_fused_mixtral": ("linen", "fused_mixtral", {}),
    "linen_scanned_vectors": ("linen", "state_space", {}),
    "maxtext_llama_boxed": ("maxtext", "boxed", {}),
    "maxtext_llama_unboxed": ("maxtext", "unboxed", {}),
    "maxtext_coinciding_llama_boxed": ("maxtext", "boxed", COINCIDING),
    "maxtext_coinciding_llama_unboxed": ("maxtext", "unboxed", COINCIDING),
    "maxtext_fused_llama_boxed": ("maxtext", "boxed", {"fused": True}),
    "maxtext_fused_llama_unboxed": ("maxtext", "unboxed", {"fused": True}),
    "maxtext_mixtral_boxed": ("maxtext", "boxed", {"moe": "MoeBlock_0"}),
    "maxtext_mixtral_unboxed": ("maxtext", "unboxed", {"moe": "MoeBlock_0"}),
    "gemma": ("gemma", "gemma", {}),
    "gemma_qkv_transposed_gating": ("gemma", "gemma", {"grouped": False, "transposed": True}),
    "gemma_scanned": ("gemma", "gemma", {"scanned": True}),
    "nnx_llama": ("nnx", "llama", {}),
    "nnx_mixtral": ("nnx", "mixtral", {}),
    "equinox_transformer": ("equinox", "transformer", {}),
    "equinox_lstm_and_gru": ("equinox", "recurrent", {}),
    "haiku_transformer": ("haiku", "transformer", {"stacked": False}),
    "haiku_layer_stack": ("haiku", "transformer", {"stacked": True}),
    "haliax_llama": ("haliax", "llama", {}),
    "haliax_gpt2": ("haliax", "gpt2", {}),
    "keras_list_of_variables": ("keras", "transformer", {}),
}


def build(framework, builder, options):
    module = importlib.import_module(f"tests.jax_twin.zoo.in_{framework}")
    return getattr(module, builder)(**options)


def case(name):
    is_quick = name in ("linen_llama", "nnx_llama", "maxtext_llama_boxed", "equinox_transformer")
    return pytest.param(name, marks=[] if is_quick else [pytest.mark.slow])


def check_training(model, **options):
    @jax.jit
    @jax.value_and_grad
    def loss_and_grads(params):
        logits = model.logits(params, TOKENS)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    params, losses = model.params, []
    assert model.rules.keys() == model.by_name(params).keys()
    oracle = Oracle(model.by_name(params), model.rules, **SPECTRAL)
    tx = muon_jax.muon(**SPECTRAL, **options)
    state, update = tx.init(model.variables or params), jax.jit(tx.update)
    for _ in range(2):
        loss, grads = loss_and_grads(params)
        updates, state = update(grads, state, params)
        assert_close(model.by_name(updates), oracle.step(model.by_name(grads)))
        params = jax.device_put(jax.tree.map(np.add, *jax.device_get((params, updates))))
        losses.append(float(loss))
    assert losses[1] < losses[0]
    routes = muon_jax.explain(model.variables or params, **options).routes
    assert routes.keys() == model.rules.keys()


@pytest.mark.parametrize("name", [case(name) for name in MODELS])
def test_a_model_trains_with_no_rules(name, request):
    if MODELS[name][0] == "nnx":
        request.getfixturevalue("nnx")
    check_training(build(*MODELS[name]))


@pytest.mark.parametrize("scan_axis", [0, 1])
def test_a_stack_with_no_norm_or_bias_needs_only_scan_axis(scan_axis):
    model = build("linen", "bare_stack", {"scan_axis": scan_axis})
    with pytest.raises(ValueError, match="scan_axis"):
        muon_jax.muon(0.1).init(model.params)
    check_training(model, scan_axis=scan_axis)


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("block", ["GptOssMlp", "routed_experts"])
def test_maxtexts_routers_get_adamw(block, scanned):
    params = build("maxtext", "unboxed", {"moe": block}).params
    if not scanned:
        decoder = params["params"]["decoder"]
        decoder["layers_0"] = jax.tree.map(lambda x: np.asarray(x)[:, 0], decoder.pop("layers"))
    routes = muon_jax.explain(params).routes
    prefix = f"decoder.{'layers' if scanned else 'layers_0'}.{block}"
    assert routes[f"{prefix}.gate.kernel"].rule == "adamw"
    assert {routes[f"{prefix}.{name}"].rule for name in ("wi_0", "wi_1", "wo")} == {"muon"}
