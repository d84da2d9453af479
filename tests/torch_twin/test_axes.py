"""The axes of weights in layers that torch does not have, and the error if nothing shows them."""

import io

import pytest
import torch
from torch import nn

from muon_parity.oracle import Rule
from muon_torch import Matrix, Muon, explain, saved_rules, trace
from tests.torch_twin.trial import ADAMW, EXPERTS, UNDECAYED, Trial, assert_identical, bag

IN_OUT = Rule(inputs=0, outputs=1)


def check(model, expected):
    """The spectral scale tells a matrix from its transpose."""
    Trial(model, expected, scaling="spectral").run(1)


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(20, 8), nn.LayerNorm((5, 8))
        self.c = nn.Sequential(nn.Conv1d(8, 8, 1, groups=2), nn.Conv1d(8, 8, 1, groups=8))
        self.d, self.e = nn.ConvTranspose1d(8, 12, 1), nn.GRU(12, 8)
        self.f = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 20))

    def forward(self, tokens):
        x = self.d(self.c(self.b(self.a(tokens)).mT))
        return self.f(self.e(x.mT)[0])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_module_is_routed_as_before():
    def routes(model):
        return {name: (x.rule, x.matrices) for name, x in explain(model).routes.items()}

    model, file = Stock(), io.BytesIO()
    scripted = torch.jit.script(model)
    torch.jit.save(scripted, file)
    assert routes(scripted) == routes(model) == routes(torch.jit.load(io.BytesIO(file.getvalue())))
    assert routes(scripted)["a.weight"][0] == "adamw"
    assert routes(scripted)["c.0.weight"] == ("muon", ((2, 4, 4),))


def by_bias():
    layers = {"first": bag(weight=(8, 12), bias=(12,)), "second": bag(W1=(12, 8), b1=(8,))}
    return nn.ModuleDict(layers | {"last": nn.Linear(8, 1)})


def test_a_bias_shows_the_outputs_of_a_matrix():
    check(by_bias(), {"first.weight": IN_OUT, "second.W1": IN_OUT, "last.weight": ADAMW})


def test_a_bare_mlp_lies_as_the_width_shows_and_a_bottleneck_does_not():
    mlp, adapter = bag(W_in=(8, 32), W_out=(32, 8)), bag(w_down=(2, 8), w_up=(8, 2))
    model = nn.ModuleDict({"norm": nn.RMSNorm(8), "mlp": mlp, "adapter": adapter})
    check(model, {"mlp.W_in": IN_OUT, "mlp.W_out": IN_OUT})


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_from_before_a_weight_was_turned_goes_on(version):
    def trial(**options):
        expected = dict.fromkeys(["first.weight", "second.W1"], Rule()) | {"last.weight": ADAMW}
        return Trial(by_bias(), expected, scaling="spectral", **options)

    old = trial(rules={"first.weight": Matrix(1, 0), "second.W1": Matrix(1, 0)}).advance(1)
    stream = io.BytesIO()
    torch.save(old.optimizer.state_dict(), stream)
    runs = []
    for has_saved_rules in False, True:
        saved = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
        for group in saved["param_groups"] if version == 2 else ():
            group["skipped_steps"] = 0.0
        new = trial(rules=saved_rules(saved) if has_saved_rules else None)
        new.model.load_state_dict(old.model.state_dict())
        new.optimizer.load_state_dict(saved)
        new.steps = 1
        runs.append(new.advance(1).params)
    old.advance(1)
    for params in runs:
        assert_identical(params, old.params)


@pytest.mark.parametrize(
    ("weight", "bias", "rule"),
    [((3, 12, 8), (3, 12), EXPERTS), ((3, 8, 12), (3, 1, 12), Rule(inputs=1, outputs=2))],
)
def test_an_ensemble_shows_by_its_biases(weight, bias, rule):
    model = nn.ModuleDict({"hidden": bag(weight=weight, bias=bias), "last": nn.Linear(12, 1)})
    check(model, {"hidden.weight": rule, "hidden.bias": UNDECAYED, "last.weight": ADAMW})


def test_a_small_square_window_is_a_convolutions_but_a_graph_layers_name_is_not():
    model = nn.ModuleDict({"mix": bag(weight=(8, 6, 3, 3)), "last": nn.Linear(8, 1)})
    check(model, {"mix.weight": Rule(inputs=(1, 2, 3)), "last.weight": ADAMW})
    with pytest.raises(ValueError, match="cannot tell which axes"):
        Muon(nn.ModuleDict({"conv": bag(weight=(3, 8, 8))}))


class Banks(nn.Module):
    """As in modded-nanogpt, one parameter holds a kind of weight for all layers."""

    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.attn_bank = nn.Parameter(torch.ones(3, 8, 8))
        self.mlp_bank = nn.Parameter(torch.ones(3, 2, 32, 8))

    def forward(self, tokens):
        x = self.embed(tokens)
        for mix, (up, down) in zip(self.attn_bank, self.mlp_bank, strict=True):
            x = x + x @ mix.T
            x = x + (x @ up.T).relu() @ down
        return self.lm_head(x)


def test_weight_banks_are_an_error_that_offers_trace_first():
    model = Banks()
    with pytest.raises(ValueError, match=r"(?s)Pass rules=muon_torch\.trace.*rules = ") as error:
        Muon(model)
    assert "scan_axis" not in str(error.value)
    offered = eval(str(error.value).partition("rules = ")[2], {"Matrix": Matrix})
    for rules in offered, trace(model, torch.zeros(1, 4, dtype=torch.long)):
        routes = explain(model, rules).routes
        assert routes["attn_bank"].matrices == ((3, 8, 8),)
        assert routes["mlp_bank"].matrices in (((6, 32, 8),), ((6, 8, 32),))
