"""Heads are found by their places and widths, and bare matrices by their sides."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import SplitPoint, pipeline

from muon_parity.oracle import Rule
from muon_torch import Muon, explain, trace
from tests.torch_twin.test_evidence import both_forms, check, linear, mlp, modules
from tests.torch_twin.trial import ADAMW, bag


def away_from_muon(model, **options):
    routes = explain(model, **options).routes
    return {name for name, x in routes.items() if x.rule != "muon" and len(x.shape) > 1}


def stack(*widths, between=nn.ReLU):
    steps = [x for pair in itertools.pairwise(widths) for x in (linear(*pair), between())]
    return nn.Sequential(*steps[:-1])


@both_forms
@pytest.mark.parametrize(
    "widths",
    [(10, 64, 9), (10, 64, 10), (784, 256, 1000), (6, 16, 12, 6), (20, 48, 48, 64)],
    ids=str,
)
def test_the_last_layer_of_an_mlp_is_its_head(widths, build):
    check(stack(*widths), {f"{2 * len(widths) - 4}.weight": ADAMW}, build=build)


def test_a_lone_layer_and_layers_that_do_not_fit_together_keep_muon():
    assert not away_from_muon(linear(6, 3))
    assert not away_from_muon(modules(a=linear(5, 16), b=linear(7, 3)))


@both_forms
def test_the_trunks_of_an_agent_are_hidden(build):
    def trunk():
        return stack(11, 64, 64, between=nn.Tanh).append(nn.Tanh())

    model = modules(mlp_extractor=modules(policy_net=trunk(), value_net=trunk()))
    model.update({"action_net": linear(64, 3), "value_net": linear(64, 1)})
    check(model, dict.fromkeys(["action_net.weight", "value_net.weight"], ADAMW), build=build)


@both_forms
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("name", ["mix_tokens", "score", "classifier", "to_logits"])
def test_no_name_makes_a_head_of_a_layer_in_a_block(name, depth, build):
    blocks = [modules(**{name: linear(8, 6)}, mlp=mlp()) for _ in range(depth)]
    model = modules(blocks=nn.ModuleList(blocks), zebra=linear(8, 5))
    check(model, {"zebra.weight": ADAMW}, build=build)


def test_heads_are_found_through_wrappers_and_lists_and_in_convolutions():
    def tower(outputs):
        return modules(stem=nn.Conv2d(16, 16, 3), last=modules(conv=nn.Conv2d(16, outputs, 1)))

    levels = nn.ModuleList([modules(a=tower(21), b=tower(12)) for _ in range(2)])
    model = modules(net=modules(first=nn.Conv2d(3, 16, 3), levels=levels))
    heads = {f"net.levels.{i}.{x}.last.conv.weight" for i in range(2) for x in "ab"}
    assert away_from_muon(model) == heads


@pytest.mark.parametrize(
    "widths",
    [
        {"a": (9, 40), "b": (40, 20), "c": (9, 24), "end": (44, 3)},
        {"a": (9, 40), "b": (40, 20), "c": (10, 40), "end": (40, 3)},
        {"a": (9, 40), "b": (40, 20), "end": (100, 3)},
    ],
    ids=["joined", "cut", "flattened"],
)
def test_outputs_that_are_read_in_another_shape_are_hidden(widths):
    model = modules(**{name: linear(*pair) for name, pair in widths.items()})
    assert away_from_muon(model) == {"end.weight"}


@pytest.mark.parametrize("both_ways", [False, True])
def test_the_head_of_a_recurrent_model(both_ways):
    lstm = nn.LSTM(5, 16, bidirectional=both_ways)
    assert away_from_muon(modules(a=lstm, b=linear(16 + 16 * both_ways, 5))) == {"b.weight"}


def test_a_block_alone_has_no_head():
    attention = modules(qkv=linear(8, 24), proj=linear(8, 8))
    ffn = modules(fc1=linear(8, 20), fc2=linear(20, 8))
    assert not away_from_muon(modules(norm=nn.LayerNorm(8), attn=attention, mlp=ffn))
    assert not away_from_muon(modules(norm=nn.LayerNorm(8), mlp=ffn))


def test_an_autoencoder_ends_where_it_writes_its_data():
    model = modules(encoder=stack(30, 16, 5), decoder=stack(5, 16, 30))
    assert away_from_muon(model) == {"decoder.2.weight"}


def test_the_hidden_layers_of_a_module_that_is_called_a_head():
    head = modules(fc1=linear(8, 8), fc2=linear(8, 8))
    assert away_from_muon(modules(mlp=mlp(), head=head)) == {"head.fc2.weight"}


@both_forms
@pytest.mark.parametrize(
    "shapes", [{"r_k": (2, 4)}, {"lambdas": (12, 2)}, {"r": (3, 8), "s": (3, 12)}]
)
def test_a_bare_parameter_whose_sides_are_no_widths_gets_adamw(shapes, build):
    model = modules(mlp=mlp(), own=bag(**shapes, fitting=(12, 8), left=(8, 5), right=(5, 8)))
    check(model, {f"own.{name}": ADAMW for name in shapes}, build=build)
    assert all("no layer's width" in explain(model).routes[f"own.{x}"].reason for x in shapes)


def test_bare_matrices_with_no_layers_around_them_keep_muon():
    check(bag(r_k=(2, 4), lambdas=(12, 2), w=(7, 4)), {})


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.embed, self.name = nn.Embedding(50, 8), name
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 12) for _ in range(2)])
        self.add_module(name, linear(8, 50))


@pytest.mark.parametrize("name", ["fc_out", "decoder"])
def test_a_last_stage_is_routed_as_the_whole_model(name):
    stage = Model(name)
    stage.embed = None
    del stage.blocks[0]
    check(stage, {f"{name}.weight": ADAMW, "blocks.0.self_attn.in_proj_weight": Rule(split=3)})


def test_the_stages_of_a_sequence_are_routed_as_the_whole():
    whole = stack(20, 48, 24, 12, 10)
    assert away_from_muon(whole) == away_from_muon(whole[4:]) == {"6.weight"}
    assert not away_from_muon(whole[:4])
    emptied = modules(a=whole[0], b=whole[2], c=whole[4])
    emptied["c"] = None
    assert not away_from_muon(emptied)


def test_a_stage_that_may_end_in_a_head_says_what_to_pass():
    whole = stack(20, 48, 24, 10)
    with pytest.raises(ValueError, match=r"whether '2\.weight' is a head.*trace.*'muon'"):
        Muon(whole[:3], strict_rules=False)
    rules = trace(whole, torch.ones(2, 20))
    assert not away_from_muon(whole[:3], rules=rules, strict_rules=False)
    assert away_from_muon(whole[3:], rules=rules, strict_rules=False) == {"4.weight"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_so_does_a_stage_that_torch_has_split_off():
    whole = stack(20, 48, 24, 10)
    pipe = pipeline(copy.deepcopy(whole), (torch.ones(2, 20),), split_spec={"2": SplitPoint.END})
    with pytest.raises(ValueError, match=r"whether '2\.weight' is a head"):
        Muon(pipe.get_stage_module(0))
