"""Every parameter of every architecture gets the rule and the matrices written out here."""

import re
from collections import Counter

import peft
import pytest
import torch
import transformers as tf

from muon_parity import oracle
from muon_torch import Muon, explain, hf
from muon_torch.hf.routing import with_splits
from tests.torch_twin.hf import tiny

pytestmark = pytest.mark.oldest

SQUARE, KV, UP, DOWN = (32, 32), (16, 32), (48, 32), (32, 48)
GQA = {"q_proj": [SQUARE], "k_proj": [KV], "v_proj": [KV], "o_proj": [SQUARE]}

# (fan_out, fan_in) of each matrix, by the end of the layer's name. All else must go to AdamW.
MATRICES = {
    "gpt2": {
        "c_attn": [SQUARE] * 3,
        "attn.c_proj": [SQUARE],
        "c_fc": [(128, 32)],
        "mlp.c_proj": [(32, 128)],
    },
    "llama": GQA | {"gate_proj": [UP], "up_proj": [UP], "down_proj": [DOWN]},
    "phi3": {
        "qkv_proj": [SQUARE, KV, KV],
        "o_proj": [SQUARE],
        "gate_up_proj": [UP] * 2,
        "down_proj": [DOWN],
    },
    "qwen2_moe": GQA
    | {
        "experts.gate_up_proj": [(24, 32)] * 6,
        "experts.down_proj": [(32, 24)] * 3,
        "shared_expert.gate_proj": [(40, 32)],
        "shared_expert.up_proj": [(40, 32)],
        "shared_expert.down_proj": [(32, 40)],
    },
    "mixtral": GQA | {"gate_up_proj": [UP] * 6, "down_proj": [DOWN] * 3},
    "gpt_oss": GQA | {"gate_up_proj": [UP] * 6, "down_proj": [DOWN] * 3},
    "deepseek_v3": {
        "q_a_proj": [(20, 32)],
        "q_b_proj": [(40, 20)],
        "kv_a_proj_with_mqa": [(12, 32), (4, 32)],
        "kv_b_proj": [(24, 12), (40, 12)],
        "o_proj": [(32, 40)],
        "experts.gate_up_proj": [(24, 32)] * 8,
        "experts.down_proj": [(32, 24)] * 4,
        "shared_experts.gate_proj": [(24, 32)],
        "shared_experts.up_proj": [(24, 32)],
        "shared_experts.down_proj": [(32, 24)],
    },
    "bert": dict.fromkeys(["query", "key", "value", "attention.output.dense"], (SQUARE,))
    | {"intermediate.dense": [UP], "0.output.dense": [DOWN], "transform.dense": [SQUARE]},
    "t5": dict.fromkeys("qkvo", (SQUARE,)) | {"wi": [UP], "wo": [DOWN]},
    "vit": dict.fromkeys(GQA, (SQUARE,)) | {"fc1": [UP], "fc2": [DOWN]},
    "resnet": {
        "shortcut.convolution": [(16, 8)],
        "layer.0.convolution": [(16, 72)],
        "layer.1.convolution": [(16, 144)],
    },
}
PER_HEAD = {
    "gpt2": {"c_attn": [(8, 32)] * 12},
    "llama": {"q_proj": [(8, 32)] * 4, "k_proj": [(8, 32)] * 2, "v_proj": [(8, 32)] * 2},
    "phi3": {"qkv_proj": [(8, 32)] * 8},
    "deepseek_v3": {"q_b_proj": [(10, 20)] * 4, "kv_b_proj": [(6, 12), (10, 12)] * 4},
    "bert": {name: [(8, 32)] * 4 for name in ("query", "key", "value")},
    "t5": {name: [(8, 32)] * 4 for name in "qkv"},
    "vit": {name: [(8, 32)] * 4 for name in ("q_proj", "k_proj", "v_proj")},
}
if hasattr(tf.models.vit.modeling_vit, "ViTIntermediate"):  # Older releases name it like BERT.
    MATRICES["vit"] = {k: v for k, v in MATRICES["bert"].items() if k != "transform.dense"}
    PER_HEAD["vit"] = PER_HEAD["bert"]


def assert_routing(model, expected, per_head=False):
    """The keyword, the rules written out, and what `hf.optimizer` passes must come to the same."""
    assert_routes(model, explain(model, hf.rules(model, per_head=per_head)).routes, expected)
    for rules in None, with_splits(model, None, per_head):
        assert_routes(model, explain(model, rules, per_head=per_head).routes, expected)


def assert_routes(model, routes, expected):
    used = set()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        layer = next((key for key in expected if name.endswith((f".{key}", f".{key}.weight"))), "")
        assert routes[name].rule == ("muon" if layer else "adamw"), name
        if layer:
            used.add(layer)
            shapes = [(m, n) for count, m, n in routes[name].matrices for _ in range(count)]
            assert Counter(shapes) == Counter(expected[layer]), name
    assert used == set(expected)


@pytest.mark.parametrize("architecture", MATRICES)
def test_routing(architecture):
    assert_routing(tiny.build(architecture), MATRICES[architecture])


@pytest.mark.parametrize("architecture", PER_HEAD)
def test_per_head(architecture):
    expected = MATRICES[architecture] | PER_HEAD[architecture]
    assert_routing(tiny.build(architecture), expected, per_head=True)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bert"])
def test_heads_tied_or_not(architecture, tied):
    assert_routing(tiny.build(architecture, tie_word_embeddings=tied), MATRICES[architecture])


def test_task_head_under_any_name():
    model = tf.LlamaForQuestionAnswering(tiny.build("llama").config)
    assert_routing(model, MATRICES["llama"])


def test_cross_attention_fuses_only_key_and_value():
    expected = {"crossattention.c_attn": [SQUARE] * 2, "crossattention.c_proj": [SQUARE]}
    expected |= {"q_attn": [SQUARE]} | MATRICES["gpt2"]
    assert_routing(tiny.build("gpt2", add_cross_attention=True), expected)


def test_decay_rates_of_a_state_space_layer():
    assert hf.rules(tiny.build("mamba"))["backbone.layers.0.mixer.A_log"] == "adamw"


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_rules_say_what_muon_finds_by_itself(architecture):
    model = tiny.build(architecture)
    told, found = (explain(model, rules).routes for rules in (hf.rules(model), None))
    for name, route in found.items():
        assert (route.rule, route.matrices) == (told[name].rule, told[name].matrices), name


def test_names_ignore_the_compile_wrapper():
    model = tiny.build("phi3")
    assert hf.rules(torch.compile(model)) == hf.rules(model)


def test_lora():
    targets = ["qkv_proj", "o_proj", "embed_tokens", "lm_head"]
    config = peft.LoraConfig(r=4, target_modules=targets, modules_to_save=["gate_up_proj"])
    expected = {
        "qkv_proj.lora_A.default": [(4, 32)],
        "qkv_proj.lora_B.default": [(32, 4), (16, 4), (16, 4)],
        "o_proj.lora_A.default": [(4, 32)],
        "o_proj.lora_B.default": [(32, 4)],
        "gate_up_proj.modules_to_save.default": [UP] * 2,
    }
    assert_routing(peft.get_peft_model(tiny.build("phi3"), config), expected)


def test_dora_on_conv1d():
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, use_dora=True)
    expected = {"lora_A.default": [(4, 32)], "lora_B.default": [(32, 4)] * 3}
    assert_routing(peft.get_peft_model(tiny.build("gpt2"), config), expected)


def rows(*spans):
    return torch.cat([torch.arange(*span) for span in spans])


@pytest.mark.parametrize(
    ("architecture", "suffix", "matrix"),
    [
        ("gpt2", "c_attn.weight", lambda w: w[:, 32:64].T),
        ("gpt2", "c_fc.weight", lambda w: w.T),
        ("phi3", "qkv_proj.weight", lambda w: w[32:48]),
        ("mixtral", "gate_up_proj", lambda w: w[1, 48:]),
        ("gpt_oss", "gate_up_proj", lambda w: w[1, :, 1::2].T),
        ("llama4", "experts.gate_up_proj", lambda w: w[1, :, 48:].T),
        ("gpt_oss", "down_proj", lambda w: w[2].T),
        ("deepseek_v3", "kv_b_proj.weight", lambda w: w.view(4, 16, 12)[:, :6].flatten(0, 1)),
        ("gpt_neox", "key_value.weight", lambda w: w.view(4, 3, 8, 32)[:, 1].flatten(0, 1)),
        ("bloom", "key_value.weight", lambda w: w.view(4, 3, 8, 32)[:, 1].flatten(0, 1)),
        ("falcon", "key_value.weight", lambda w: w[rows((0, 16), (32, 48))]),
        ("modernbert", "Wi.weight", lambda w: w[48:]),
    ],
)
def test_a_part_is_updated_as_a_matrix_of_its_own(architecture, suffix, matrix):
    model = tiny.build(architecture)
    (weight,) = (p for name, p in model.named_parameters() if name.endswith(suffix))
    weight.grad = torch.randn_like(weight)
    reference = oracle.Oracle({"w": matrix(weight)}, learning_rate=0.1, scaling="spectral")
    expected = reference.step({"w": matrix(weight.grad)})["w"]
    before = weight.detach().clone()
    Muon(model, lr=0.1, scaling="spectral", rules=hf.rules(model)).step()
    assert oracle.relative_error(matrix(weight - before), expected) < 1e-4


@pytest.mark.parametrize("architecture", ["gpt_neox", "bloom", "falcon", "modernbert", "codegen"])
def test_equal_heads_are_split_in_whatever_order_they_are_fused(architecture):
    routes = explain(tiny.build(architecture), per_head=True).routes
    fused = [x for name, x in routes.items() if re.search("(qkv|key_value).*weight", name)]
    assert fused
    for route in fused:
        assert list(route.matrices) == [(route.shape[0] // 8, 8, 32)]


def test_cross_attention_and_lora_by_head():
    config = peft.LoraConfig(r=4, target_modules=["c_attn", "q_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(tiny.build("gpt2", add_cross_attention=True), config)
    expected = {
        "lora_A.default": [(4, 32)],
        "attn.c_attn.lora_B.default": [(8, 4)] * 12,
        "crossattention.c_attn.lora_B.default": [(8, 4)] * 8,
        "q_attn.lora_B.default": [(8, 4)] * 4,
    }
    assert_routing(model, expected, per_head=True)


def headless():
    return torch.nn.ModuleDict({"qkv": torch.nn.Linear(8, 24), "proj": torch.nn.Linear(8, 8)})


def test_per_head_without_known_heads_raises():
    with pytest.raises(ValueError, match=r"per_head=True.*no query"):
        hf.rules(tiny.build("resnet"), per_head=True)
    model = headless()
    with pytest.raises(ValueError, match=r"per_head=True.*'qkv.weight'"):
        hf.rules(model, per_head=True)
    with pytest.raises(ValueError, match=r"per_head=True.*'qkv.weight'"):
        Muon(model, rules=with_splits(model, None, per_head=True), per_head=True)


def test_per_head_warns_of_the_layers_it_leaves_whole():
    model = torch.nn.ModuleList([tiny.build("llama"), headless()])
    query = "0.model.layers.0.self_attn.q_proj.weight"
    with pytest.warns(UserWarning, match="stay whole.*'1.qkv.weight'"):
        assert hf.rules(model, per_head=True)[query].split == 4
    with pytest.warns(UserWarning, match="stay whole.*'1.qkv.weight'"):
        routes = explain(model, with_splits(model, None, per_head=True), per_head=True).routes
    assert [routes[name].matrices[0][0] for name in (query, "1.qkv.weight")] == [4, 1]


def test_dbrx_experts_are_matrices_of_their_own():
    config = tf.models.dbrx.configuration_dbrx.DbrxFFNConfig(ffn_hidden_size=48, moe_num_experts=4)
    config.hidden_size = 32
    experts = tf.models.dbrx.modeling_dbrx.DbrxExpertGLU(config)
    routes = explain(experts, hf.rules(experts)).routes
    assert [list(route.matrices) for route in routes.values()] == [[(4, 48, 32)]] * 3


def test_a_saved_muon_does_not_hide_a_split_by_head():
    model, name = tiny.build("llama"), "model.layers.0.self_attn.q_proj.weight"
    routes = explain(model, with_splits(model, {name: "muon"}, True), per_head=True).routes
    assert routes[name].matrices[0][0] == model.config.num_attention_heads


@pytest.mark.parametrize("rules", [lambda model: None, hf.rules], ids=["defaults", "hf.rules"])
def test_lora_on_stacked_experts_is_a_matrix_for_each_expert(rules):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_local_experts": 4, "vocab_size": 50}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(tf.MixtralForCausalLM(tf.MixtralConfig(**sizes, **heads)), config)
    layer = model.base_model.model.model.layers[0].mlp.experts
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    with torch.no_grad():
        a.normal_(), b.normal_()
    # Only one expert has a gradient, so PEFT itself shows which entries are that expert's.
    delta = layer.get_delta_weight("default")
    (delta[1] * torch.randn_like(delta[1])).sum().backward()
    masks = [x.grad != 0 for x in (a, b)]
    before = [x.detach().clone() for x in (a, b)]
    a.grad, b.grad = torch.randn_like(a), torch.randn_like(b)
    Muon(model, lr=0.1, weight_decay=0, rules=rules(model)).step()
    for x, start, mask, shape in zip((a, b), before, masks, [(2, -1), (-1, 2)], strict=True):
        reference = oracle.Oracle({"w": start[mask].view(shape)}, learning_rate=0.1, weight_decay=0)
        expected = reference.step({"w": x.grad[mask].view(shape)})["w"]
        assert oracle.relative_error((x.detach() - start)[mask].view(shape), expected) < 1e-4
