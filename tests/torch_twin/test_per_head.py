"""`per_head=True` gives each head the oracle's update, or raises."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from muon_parity.oracle import Rule
from muon_torch import Matrix, Muon, explain, interop, saved_rules, trace
from tests.torch_twin.layouts import (
    HEAD_DIM,
    TABLES,
    Transformer,
    ddp,
    mesh,
    parallel,
    tensor_parallel,
)
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Trial, assert_identical, snapshot


class Mixer(nn.Module):
    """Has the given attributes. A pair of (outputs, inputs) stands for a dense layer."""

    def __init__(self, **fields):
        super().__init__()
        for name, x in fields.items():
            setattr(self, name, nn.Linear(*x[::-1], bias=False) if type(x) is tuple else x)


class Attention(Mixer):
    pass


class Config:
    def __init__(self, **fields):
        vars(self).update(fields)


def around(layer):
    return nn.ModuleDict({"blocks": nn.ModuleList([nn.ModuleDict({"mix": layer})])})


def split(model, *args, **options):
    """Returns the rows of each matrix, for the weights that have several."""
    routes = explain(model, *args, per_head=True, **options).routes
    found = {n: [m for count, m, _ in x.matrices for _ in range(count)] for n, x in routes.items()}
    short = {n.removeprefix("blocks.0.mix.").removesuffix(".weight"): x for n, x in found.items()}
    return {name: rows for name, rows in short.items() if len(rows) > 1}


def nano():
    return around(Attention(n_head=3, c_attn=(36, 12), c_proj=(12, 12)))


NANO = {"blocks.0.mix.c_attn.weight": Rule(split=9)}
GROUPED = {"wq": (24, 12), "wk": (8, 12), "wv": (8, 12), "wo": (12, 24)}
BY_GROUP = {"wq": [4] * 6, "wk": [4] * 2, "wv": [4] * 2}
LATENT = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3, "n_heads": 2}

# A layer, and the rows of the matrices in each weight that is split.
KNOWN = {
    "torch": (nn.MultiheadAttention(12, 3), {"in_proj_weight": [4] * 9}),
    "torch, across": (
        nn.MultiheadAttention(12, 3, kdim=5, vdim=7),
        {f"{x}_proj_weight": [4] * 3 for x in "qkv"},
    ),
    "timm": (Attention(num_heads=2, qkv=(36, 12), proj=(12, 12)), {"qkv": [6] * 6}),
    "any class": (Mixer(n_head=3, c_attn=(36, 12), c_proj=(12, 12)), {"c_attn": [4] * 9}),
    "counts": (Attention(n_heads=6, n_kv_heads=2, **GROUPED), BY_GROUP),
    "one count": (Attention(n_heads=6, **GROUPED), BY_GROUP),
    "a size": (Attention(head_dim=4, **GROUPED), BY_GROUP),
    "a config": (Attention(config=Config(n_head=6), **GROUPED), BY_GROUP),
    "fused groups": (
        Attention(n_heads=6, n_kv_heads=2, wqkv=(40, 12), wo=(12, 24)),
        {"wqkv": [4] * 10},
    ),
    "no output inside": (Mixer(head_dim=4, wqkv=(40, 12)), {"wqkv": [4] * 10}),
    "wider values": (
        Attention(heads=2, to_q=(8, 12), to_k=(8, 5), to_v=(20, 5), to_out=(12, 20)),
        {"to_q": [4] * 2, "to_k": [4] * 2, "to_v": [10] * 2},
    ),
    "key and value": (
        Attention(heads=3, q=(12, 12), kv=(24, 12), proj=(12, 12)),
        {"q": [4] * 3, "kv": [4] * 6},
    ),
    "one head for both": (
        Attention(num_heads=3, head_dim=4, q_b_proj=(12, 6), kv_proj=(4, 12), o_a_proj=(5, 6)),
        {"q_b_proj": [4] * 3},
    ),
    "a gate for each query": (
        Attention(n_heads=3, head_dim=4, **GROUPED | {"wk": (4, 12), "wv": (4, 12)}),
        {"wq": [4] * 6},
    ),
    "latent": (
        Attention(wq_a=(6, 12), wq_b=(12, 6), wkv_a=(14, 12), wkv_b=(14, 12), wo=(12, 6), **LATENT),
        {"wq_b": [6] * 2, "wkv_b": [4, 3] * 2},
    ),
    "a neighbour named after it": (
        Mixer(attn=Attention(n_heads=6, **GROUPED), attn_hc=Mixer(fn=(24, 12))),
        {f"attn.{name}": rows for name, rows in BY_GROUP.items()},
    ),
    "convolutions": (
        Attention(
            heads=2,
            qkv=nn.Sequential(nn.Conv2d(6, 18, 1), nn.Conv2d(18, 18, 3, groups=18)),
            proj=nn.Conv2d(6, 6, 1),
        ),
        {"qkv.0": [3] * 6},
    ),
}

# A layer whose heads cannot be told, and the weight that the error names.
UNKNOWN = {
    "no count": (Mixer(**GROUPED), "wq"),
    "no names": (Attention(heads=2, first=(36, 12), out=(12, 12)), "first"),
    "fused wider values": (Attention(num_heads=2, qkv=(48, 12), proj=(12, 32)), "qkv"),
    "told wider values": (Attention(head_dim=4, v_head_dim=8, qkv=(32, 12), o=(12, 16)), "qkv"),
    "fused groups, uncounted": (Attention(n_heads=4, qkv=(24, 16), proj=(16, 16)), "qkv"),
    "a count that does not fit": (Attention(n_heads=5, **GROUPED), "wq"),
    "a size that does not fit": (Attention(n_heads=6, head_dim=8, **GROUPED), "wq"),
    "an MLP fused in": (Mixer(num_heads=2, in_proj=(84, 12), attn_out=(12, 12)), "in_proj"),
    "a bare matrix": (Attention(heads=2, qkv=nn.Parameter(torch.ones(36, 12))), "qkv"),
}


@pytest.mark.parametrize("kind", KNOWN)
def test_heads_are_found(kind):
    layer, expected = KNOWN[kind]
    assert split(around(layer)) == expected


@pytest.mark.parametrize("kind", UNKNOWN)
def test_heads_that_cannot_be_told_raise_with_rules_that_work(kind):
    layer, name = UNKNOWN[kind]
    with pytest.raises(ValueError, match=f"per_head=True.*'blocks.0.mix.{name}") as raised:
        Muon(around(layer), per_head=True)
    assert len(split(around(layer), advised(raised.value, axes=(1, 0)))[name]) == 2


def advised(error, **blanks):
    return eval(str(error).partition("rules = ")[2], {"Matrix": Matrix, "heads": 2, **blanks})


def test_the_advice_for_a_bare_matrix_asks_which_way_round_it_is():
    model = around(Attention(wq=nn.Parameter(torch.ones(12, 20)), wk=(8, 12)))
    both = r"\(0, 1\) for x @ W with 20 outputs, or \(1, 0\) for x @ W.T with 12"
    with pytest.raises(ValueError, match=both) as raised:
        by_head(model)
    assert split(model, advised(raised.value, axes=(0, 1))) == {"wq": [10] * 2, "wk": [4] * 2}


@pytest.mark.parametrize("outputs", [1, (0, 1)])
def test_a_stack_of_projections_that_a_rule_leaves_whole_is_pointed_out(outputs):
    model = around(Attention(num_heads=2, qkv_w=nn.Parameter(torch.ones(3, 8, 8)), c_proj=(8, 8)))
    with pytest.warns(UserWarning, match=r"qkv_w' stays whole.*split=heads"):
        split(model, {"*.qkv_w": Matrix(2, outputs)})
    with warnings.catch_warnings(action="error"):
        rule = Matrix(2, outputs, split=2 if outputs == 1 else 6)
        assert split(model, {"*.qkv_w": rule}) == {"qkv_w": [4] * 6}


@pytest.mark.parametrize("normuon", [False, True])
def test_each_head_gets_its_own_update(normuon):
    model = nn.ModuleDict({x: copy.deepcopy(KNOWN[x][0]) for x in ("torch", "counts", "latent")})
    expected = {"torch.in_proj_weight": Rule(split=9), "counts.wq.weight": Rule(split=6)}
    expected |= {x: Rule(split=2) for x in ("counts.wk.weight", "counts.wv.weight")}
    expected |= {"latent.wq_b.weight": Rule(split=2), "latent.wkv_b.weight": Rule(split=(4, 3) * 2)}
    options = {"scaling": "spectral", "normuon": normuon}
    Trial(model, expected, build=by_head, **options).run(2)


def by_head(model, **options):
    return Muon(model, per_head=True, **options)


def test_a_model_without_attention_raises_unless_it_is_a_part():
    model = around(Mixer(key=(24, 12), value=(12, 24)))
    with pytest.raises(ValueError, match=r"no query, key or value.*strict_rules=False"):
        by_head(model)
    assert split(model, strict_rules=False) == {}
    assert split(model, {"*.key.weight": Matrix(split=2)}) == {"key": [12] * 2}


def test_it_is_a_flag():
    with pytest.raises(ValueError, match="per_head"):
        Muon(nano(), per_head=8)
    with pytest.raises(ValueError, match="per_head"):
        Muon([{"params": nano(), "per_head": True}])


def test_only_a_matrix_rule_takes_the_split_away():
    model = around(KNOWN["counts"][0])
    rules = {"*.wq.*": "muon", "*.wk.*": "auto", "*.wv.*": Matrix()}
    assert split(model, rules) == {"wq": [4] * 6, "wk": [4] * 2}
    assert split(model, {"*.w[qk].*": "adamw"}) == {"wv": [4] * 2}
    with pytest.warns(UserWarning, match=r"wq.weight' stays whole.*split=6"):
        assert "wq" not in split(model, {"*.wq.*": Matrix(1, 0)})
    with pytest.warns(UserWarning, match=r"wq.weight' stays whole.*split=heads"):
        assert split(around(Mixer(**GROUPED)), {"*": Matrix(1, 0)}) == {}
    with warnings.catch_warnings(action="error"):
        assert "wq" not in split(model, {"*.wq.*": Matrix(1, 0, [24])})


def test_the_rules_of_a_trace_keep_the_split():
    model = telling(n_heads=4)
    rules = trace(model, torch.zeros(2, 3, dtype=torch.long))
    found = {name.split(".")[-1]: rows for name, rows in split(model, rules).items()}
    assert found == {"q_proj": [HEAD_DIM] * 4, "k_proj": [HEAD_DIM] * 2, "v_proj": [HEAD_DIM] * 2}


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model.parameters(),
        lambda model: model.named_parameters(),
        lambda model: [{"params": [*model.parameters()], "use_muon": True}],
        lambda model: [{"params": model, "rules": {"*": "muon"}}],
    ],
    ids=["bare", "named", "use_muon", "a group's rules"],
)
def test_parameters_are_split_however_they_are_given(given):
    model = nano()
    assert [*split(given(model)).values()] == [[4] * 9]


def test_a_later_group_is_split_and_needs_no_attention():
    model = nn.ModuleList([nano(), nano(), nn.Linear(4, 4)])
    optimizer = by_head(model[0])
    optimizer.add_param_group({"params": model[1]})
    optimizer.add_param_group({"params": model[2]})
    counts = [len(x.view.split) for routes in optimizer._routes for x in routes if x.view]
    assert counts == [9, 1, 9, 1, 1]


def test_unknown_heads_do_no_harm_until_they_train():
    model = around(Mixer(**GROUPED).requires_grad_(False))
    model["blocks"][0]["mlp"] = nn.Linear(12, 12)
    optimizer = by_head(model)
    model.requires_grad_(True)
    model["blocks"][0]["mix"].wq(torch.ones(12)).sum().backward()
    with pytest.raises(ValueError, match="wq"):
        optimizer.step()


@pytest.mark.slow
def test_lora_on_torchs_attention():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["mix"])
    found = split(peft.inject_adapter_in_model(config, around(nn.MultiheadAttention(12, 3))))
    assert found == {"lora_B.default": [4] * 9}


@pytest.mark.parametrize("way", ["keyword", "no keyword", "saved_rules", "pickle"])
def test_a_run_goes_on_by_head(way):
    trial = Trial(nano(), NANO, build=by_head).run(1)
    saved = copy.deepcopy(trial.optimizer.state_dict())
    if way == "pickle":
        trial.model, trial.optimizer = pickle.loads(pickle.dumps((trial.model, trial.optimizer)))
    else:
        rules = saved_rules(saved) if way == "saved_rules" else None
        trial.optimizer = Muon(trial.model, rules=rules, per_head=way != "no keyword")
        trial.optimizer.load_state_dict(saved)
    trial.run(1)


def test_a_run_without_the_keyword_does_not_get_it():
    trial = Trial(nano()).run(1)
    with pytest.raises(ValueError, match="per_head was off"):
        by_head(trial.model).load_state_dict(trial.optimizer.state_dict())


def test_an_interop_file_holds_the_split(tmp_path):
    trial, path = Trial(nano(), NANO, build=by_head).run(1), tmp_path / "run.safetensors"
    interop.save(path, trial.optimizer)
    model = nano()
    with pytest.raises(ValueError, match="c_attn"):
        interop.load(path, Muon(model, **trial.options))
    interop.load(path, optimizer := by_head(model, **trial.options))
    assert_identical(snapshot(optimizer), snapshot(trial.optimizer))


def telling(**fields):
    model = Transformer(layers=1)
    vars(model.blocks["0"].attn).update(fields)
    return model


def _sharded():
    heads = {"q": 4, "k": 2, "v": 2}
    expected = {f"blocks.0.attn.{x}_proj.weight": Rule(split=n) for x, n in heads.items()} | TABLES
    for shard in parallel(shard=2), ddp:
        Trial(telling(n_heads=4), expected, shard, by_head, normuon=True).run(2)
    # Under tensor parallelism, models count the heads of one rank.
    Trial(telling(n_heads=2, head_dim=HEAD_DIM), expected, parallel(tp=2), by_head).run(2)
    tensor_parallel(model := telling(n_heads=2), mesh(tp=2))
    with pytest.raises(ValueError, match="cannot tell the heads"):
        by_head(model)
    warnings.simplefilter("ignore", FutureWarning)
    flat = FullyShardedDataParallel(nano(), device_id=torch.device("cpu"), use_orig_params=True)
    assert [x.view.split for x in by_head(flat)._routes[0]] == [(4,) * 9, (12,)]


@pytest.mark.slow
def test_on_two_ranks():
    run_on_ranks(_sharded, 2)
