"""Rules, defaults and decay, given what a twin would know of each parameter."""

import dataclasses

import pytest

from muon_core.matrix import Matrix
from muon_core.options import Options
from muon_core.routing import Facts, Param, Router, warning_for
from muon_core.routing.explain import Entry, Explanation


def param(name, *shape, dtype="float32", **known):
    return Param(name, shape, dtype, **known)


MODEL = [
    param("embed.weight", 50, 8),
    param("blocks.0.qkv.weight", 24, 8),
    param("blocks.0.qkv.bias", 24),
    param("blocks.0.norm.weight", 8),
    param("blocks.1.mlp.weight", 8, 8),
]


def routed(params=MODEL, use_muon=None, **options):
    return {route.param.name: route for route in Router.of(**options).route(params, use_muon)}


def rules_of(routes):
    return [route.rule for route in routes.values()]


def decayed(routes):
    return [name for name, route in routes.items() if route.decay]


def test_by_default_hidden_matrices_go_to_muon_and_biases_and_gains_do_not_decay():
    assert rules_of(routed()) == ["adamw", "muon", "adamw", "adamw", "muon"]
    assert decayed(routed()) == ["embed.weight", "blocks.0.qkv.weight", "blocks.1.mlp.weight"]


@pytest.mark.parametrize(
    ("one", "rule", "reason"),
    [
        (param("value.weight", 1, 8), "adamw", "a side of 1"),
        (param("table", 1, 1, 8), "adamw", "a side of 1"),
        (param("temperature"), "adamw", "fewer than two axes"),
        (param("layers.attn.bias", 12, 8), "adamw", "bias"),
        (param("layers.norm.scale", 12, 8), "adamw", "norm gain"),
        (param("out.weight", 50, 8, aliases=("wte.weight",)), "adamw", "embedding, tied"),
        (param("lookup.weight", 50, 8, facts=Facts("embedding")), "adamw", "embedding"),
        (param("empty.weight", 0, 8), "frozen", "no elements"),
        (param("codes", 8, 8, dtype="int8", trainable=False), "frozen", "not trainable"),
        (param("mystery", 4, 8), "muon", "unrecognised, read as (out, in)"),
    ],
)
def test_the_defaults_give_their_reason(one, rule, reason):
    (route,) = routed([one]).values()
    assert (route.rule, route.reason) == (rule, reason)


def test_the_first_matching_rule_wins_and_a_star_crosses_dots():
    rules = {"*.qkv.weight": Matrix(split=3), "blocks.*": "frozen", "embed*": "muon"}
    routes = routed(rules=rules)
    assert rules_of(routes) == ["muon", "muon", "frozen", "frozen", "frozen"]
    assert routes["blocks.0.qkv.weight"].view.matrices == [(3, 8, 8)]


def test_a_glob_matches_the_whole_name_with_its_case():
    assert routed(rules={"mlp.weight": "frozen", "BLOCKS*": "frozen"}) == routed()


def test_no_decay_replaces_the_default():
    assert decayed(routed(no_decay="*.weight")) == ["blocks.0.qkv.bias"]
    assert len(decayed(routed(no_decay=[]))) == len(MODEL)


@pytest.mark.parametrize(
    "options", [{"rules": {"*.qvk.weight": "muon"}}, {"no_decay": ["*.qvk.weight"]}]
)
def test_a_glob_that_matches_nothing_shows_the_nearest_names(options):
    names = [p.name for p in MODEL]
    with pytest.raises(ValueError, match=r"'\*.qvk.weight'.*'blocks.0.qkv.weight'.*strict_rules"):
        Router.of(**options).check_globs(names)
    Router.of(**options, strict=False).check_globs(names)


@pytest.mark.parametrize("inputs_first", [True, False])
def test_undecidable_parameters_raise_once_with_rules_that_work_when_pasted(inputs_first):
    params = [param(name, 2, 4, 6, inputs_first=inputs_first) for name in ("a.w", "b[0].w")]
    with pytest.raises(ValueError, match="cannot tell which axes") as raised:
        routed(params)
    rules = eval(str(raised.value).partition("rules = ")[2], {"Matrix": Matrix})
    expected = [(2, 6, 4)] if inputs_first else [(2, 4, 6)]
    assert [r.view.matrices for r in routed(params, rules=rules).values()] == [expected] * 2


def test_use_muon_takes_the_place_of_the_defaults():
    assert rules_of(routed(MODEL[:2], use_muon=True)) == ["muon", "muon"]
    assert rules_of(routed(MODEL[:2], use_muon=False)) == ["adamw", "adamw"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rules": ["*"]}, "rules="),
        ({"rules": {"*": "sgd"}}, r"rules\['\*'\]='sgd'"),
        ({"rules": {"*bias": "muon"}}, "'blocks.0.qkv.bias' has shape"),
        ({"rules": {"embed*": "adamw"}, "use_muon": True}, "'embed.weight' was handed to Muon"),
        ({"no_decay": {"bias": True}}, "no_decay="),
        ({"strict": 0}, "strict_rules=0"),
        ({"params": [param("w", 2, 2, dtype="complex64")]}, "'w' has dtype complex64"),
    ],
)
def test_bad_routing_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        routed(**options)


def test_finding_no_matrix_is_news_only_if_the_defaults_were_asked():
    assert not warning_for(routed().values())
    assert warning_for(routed(MODEL[2:4]).values())
    assert not warning_for(routed(rules={"*": "adamw"}).values())


def test_state_has_its_parameters_shape_and_is_float32_for_half_precision():
    halves = [dataclasses.replace(p, dtype="bfloat16") for p in MODEL[1:3]]
    options = Options(master_weights=True, normuon=True)
    matrix, bias = (route.state(options) for route in routed(halves).values())
    whole = (24, 8), "float32"
    assert matrix == {"momentum": whole, "master": whole, "normuon": ((24, 1), "float32")}
    assert bias == dict.fromkeys(["adam_mu", "adam_nu", "master"], ((24,), "float32"))


def test_an_explanation_totals_the_state_and_the_flops():
    routes = routed(rules={"*.qkv.weight": Matrix(split=3)}).values()
    explanation = Explanation([Entry(route, Options(), None, 0.0, "") for route in routes], "cpu")
    assert explanation.state_bytes == 4 * (24 * 8 + 8 * 8 + 2 * (50 * 8 + 24 + 8))
    assert explanation.flops == 4 * 30 * 8**3
    assert "3 of 8 x 8" in str(explanation)


@pytest.mark.parametrize("rule", ["adamw", "frozen", "auto"])
def test_a_rule_changes_only_what_it_matches(rule):
    shapes = {"0.weight": (256, 784), "0.bias": (256,), "2.weight": (256, 256)}
    shapes |= {"4.weight": (10, 256), "mlp.gate_up_proj.weight": (512, 256)}
    params = [param(name, *shape) for name, shape in shapes.items()]
    params.append(param("pos_embed", 1, 4, 256, facts=Facts(undecayed=True)))
    plain, ruled = routed(params), routed(params, rules={"0.bias": rule})
    assert ruled["4.weight"].rule == "adamw"
    assert ruled["mlp.gate_up_proj.weight"].view.matrices == [(2, 256, 256)]
    assert not ruled["pos_embed"].decay
    assert ruled | {"0.bias": None} == plain | {"0.bias": None}


def test_a_gain_in_a_block_of_embeddings_does_not_decay():
    table = Facts(role="embedding")
    params = [param(name, 4, 8, facts=table) for name in ("inputs.norm.weight", "inputs.w")]
    assert decayed(routed(params)) == ["inputs.w"]
