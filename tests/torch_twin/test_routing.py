"""Default routing and rules, on torch's own modules."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from muon_parity.oracle import Rule
from muon_torch import Matrix, Muon, explain
from tests.torch_twin.layouts import TABLES, Transformer
from tests.torch_twin.trial import ADAMW, EXPERTS, UNDECAYED, Trial, bag

QKV = {"in_proj_weight": Rule(split=3)}


def beside_a_hidden_layer(**modules):
    return nn.ModuleDict(modules | {"hidden": nn.Linear(6, 8, bias=False)})


@pytest.mark.parametrize(
    "module, expected",
    [
        (nn.Linear(6, 12), {}),
        (nn.Linear(6, 1), {"weight": ADAMW}),
        (nn.Conv1d(4, 20, 3), {"weight": Rule(inputs=(1, 2))}),
        (nn.Conv2d(2, 20, 2), {"weight": Rule(inputs=(1, 2, 3))}),
        (nn.Conv3d(2, 6, 2), {"weight": Rule(inputs=(1, 2, 3, 4))}),
        (nn.ConvTranspose2d(3, 20, 2), {"weight": Rule(inputs=(0, 2, 3), outputs=1)}),
        (nn.Embedding(10, 6), {"weight": ADAMW}),
        (nn.EmbeddingBag(10, 6), {"weight": ADAMW}),
        (nn.LayerNorm((4, 6)), {"weight": UNDECAYED, "bias": UNDECAYED}),
        (nn.RMSNorm((4, 6)), {"weight": UNDECAYED}),
        (nn.BatchNorm2d(6), {}),
        (nn.GroupNorm(2, 6), {}),
        (nn.LSTM(6, 4), dict.fromkeys(["weight_ih_l0", "weight_hh_l0"], Rule(split=4))),
        (nn.MultiheadAttention(8, 2), QKV),
        (nn.MultiheadAttention(8, 2, kdim=4, vdim=6), {}),
        (
            nn.MultiheadAttention(8, 2, add_bias_kv=True),
            QKV | {"bias_k": UNDECAYED, "bias_v": UNDECAYED},
        ),
        (nn.TransformerEncoderLayer(8, 2, 12), {"self_attn.in_proj_weight": Rule(split=3)}),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_stock_modules(module, expected):
    expected = {f"layer.{name}": rule for name, rule in expected.items()}
    Trial(beside_a_hidden_layer(layer=module), expected, scaling="spectral").run(2)


@pytest.mark.parametrize("name", ["lm_head", "head", "classifier", "router"])
def test_heads_and_routers_go_to_adamw(name):
    Trial(beside_a_hidden_layer(**{name: nn.Linear(6, 8)}), {f"{name}.weight": ADAMW}).run(1)


@pytest.mark.parametrize("name", ["gate_proj", "multihead_attn", "overhead", "normal_proj"])
def test_names_that_only_resemble_them_stay_with_muon(name):
    Trial(beside_a_hidden_layer(**{name: nn.Linear(6, 8)})).run(1)


def test_a_parametrization_does_not_hide_an_embedding_or_a_head():
    model = beside_a_hidden_layer(table=nn.Embedding(10, 6), lm_head=nn.Linear(6, 10, bias=False))
    for name in ("table", "lm_head"):
        nn.utils.parametrizations.weight_norm(model[name])
    assert Muon(model).param_groups[0]["param_names"] == ["hidden.weight"]


def test_position_tables_and_class_tokens_go_to_adamw():
    routes = explain(bag(pos_embed=(1, 5, 8), cls_token=(1, 1, 8), w=(8, 8))).routes
    assert [route.rule for route in routes.values()] == ["adamw", "adamw", "muon"]


@pytest.mark.parametrize("order", [("table", "last"), ("last", "table")])
def test_a_weight_tied_to_an_embedding_gets_one_adamw_update(order):
    modules = {"table": nn.Embedding(10, 6), "last": nn.Linear(6, 10, bias=False)}
    modules["last"].weight = modules["table"].weight
    model = beside_a_hidden_layer(**{name: modules[name] for name in order})
    Trial(model, {f"{order[0]}.weight": ADAMW}).run()


def test_a_shared_layer_gets_one_update_and_a_rule_may_use_either_name():
    layer = nn.Linear(6, 8, bias=False)
    model = nn.ModuleDict({"first": layer, "second": layer})
    rules = {"second.weight": Matrix(split=2)}
    Trial(model, {"first.weight": Rule(split=2)}, rules=rules).run()


def test_the_first_matching_rule_wins():
    rules = {"blocks.0.attn.q_proj.weight": Matrix(split=4), "*.q_proj.weight": "adamw"}
    rules["lm_head.*"] = "muon"
    expected = {
        "embed.weight": ADAMW,
        "blocks.0.attn.q_proj.weight": Rule(split=4),
        "blocks.1.attn.q_proj.weight": ADAMW,
    }
    Trial(Transformer(), expected, rules=rules).run()


def test_wrappers_do_not_change_names():
    def build(model, **options):
        outer = nn.Module()
        outer.embed, outer.lm_head = model.embed, model.lm_head
        outer.blocks = nn.ModuleDict({"0": checkpoint_wrapper(model.blocks["0"])})
        outer.blocks["1"] = torch.compile(model.blocks["1"], backend="eager")
        return Muon(torch.compile(nn.DataParallel(outer), backend="eager"), **options)

    names = ["blocks.0.up.weight", "blocks.1.up.weight"]
    expected = TABLES | dict.fromkeys(names, Rule(split=2))
    Trial(Transformer(), expected, build=build, rules=dict.fromkeys(names, Matrix(split=2))).run(1)


def test_a_glob_that_matches_nothing_shows_the_nearest_names():
    rules = {"blocks.0.atn.q_proj.weight": "adamw"}
    with pytest.raises(ValueError, match=r"(?s)atn.*blocks\.0\.attn\.q_proj\.weight"):
        Muon(Transformer(), rules=rules)
    Trial(Transformer(), TABLES, rules=rules, strict_rules=False).run(1)


def test_undecidable_parameters_raise_together_and_the_offered_rule_works():
    model = bag(first=(2, 4, 6), second=(2, 6, 4), w=(4, 4))
    with pytest.raises(ValueError, match=r"(?s)first.*second") as caught:
        Muon(model)
    assert "Matrix(inputs=" in str(caught.value)
    rules = dict.fromkeys(["first", "second"], Matrix(inputs=2, outputs=1))
    Trial(model, dict.fromkeys(rules, EXPERTS), rules=rules).run(1)


def test_an_unknown_rule_is_named():
    with pytest.raises(ValueError, match="sgd"):
        Muon(bag(w=(4, 4)), rules={"w": "sgd"})


def test_explain_tells_what_the_optimizer_does():
    model, rules = Transformer(layers=1), {"*.q_proj.weight": Matrix(split=4)}
    model.blocks["0"].down.requires_grad_(False)
    model.register_parameter("mystery", nn.Parameter(torch.ones(16, 16)))
    report = explain(model, rules)
    optimizer = Trial(model, rules=rules).advance(1).optimizer
    for name, param in model.named_parameters():
        state = optimizer.state.get(param, {})
        used = "muon" if "momentum_buffer" in state else "adamw" if "exp_avg" in state else "frozen"
        assert report.routes[name].rule == used
        assert name in str(report)
    assert list(report.routes["blocks.0.attn.q_proj.weight"].matrices) == [(4, 4, 16)]
    assert "unrecogni" in report.routes["mystery"].reason


def test_explain_needs_no_storage():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**6, 4096), nn.Linear(4096, 10**5), nn.GELU())
    assert list(explain(model).routes["1.weight"].matrices) == [(1, 10**5, 4096)]
