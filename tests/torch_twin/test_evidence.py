"""Routing from the whole model: what it declares, its layers' types, and where a layer sits."""

import warnings

import pytest
import torch
from torch import nn

from muon_parity.oracle import Rule
from muon_torch import Matrix, Muon, explain
from tests.torch_twin.trial import ADAMW, EXPERTS, UNDECAYED, Trial, bag


def check(model, expected, **options):
    """The spectral scale tells a matrix from its transpose."""
    return Trial(model, expected, scaling="spectral", **options).run(2)


def by_names(model, **options):
    return Muon(model.named_parameters(), **options)


def modules(**children):
    return nn.ModuleDict(children)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def mlp(width=8):
    return modules(up=linear(width, 12), down=linear(12, width))


both_forms = pytest.mark.parametrize("build", [Muon, by_names], ids=["module", "names"])


@both_forms
@pytest.mark.parametrize("name", ["actor", "head_dist", "output_projection", "policy"])
def test_a_last_layer_is_known_by_its_name_whatever_its_shape(name, build):
    check(modules(mlp=mlp(), **{name: linear(8, 8)}), {f"{name}.weight": ADAMW}, build=build)


def test_a_last_convolution():
    model = modules(conv_in=nn.Conv2d(4, 8, 2), conv_out=nn.Conv2d(8, 4, 2))
    check(model, {"conv_in.weight": Rule(inputs=(1, 2, 3)), "conv_out.weight": ADAMW})


def test_inside_a_block_those_names_are_hidden_layers():
    blocks = nn.ModuleList([modules(output_projection=linear(8, 8), actor=linear(8, 6))])
    check(modules(blocks=blocks, attn=modules(output_projection=linear(8, 8))), {})


@both_forms
def test_a_head_of_any_name_has_an_output_for_each_token(build):
    model = modules(embed=nn.Embedding(50, 8), mlp=mlp(), zebra=linear(8, 50))
    check(model, {"embed.weight": ADAMW, "zebra.weight": ADAMW}, build=build)


@pytest.mark.parametrize(
    ("tokens", "head"),
    [(50, (6, 50)), (200, (8, 202)), (12, (8, 12))],
    ids=["another width", "padded", "as wide as the MLP"],
)
def test_the_vocabulary_shows_a_head_inside_a_numbered_wrapper(tokens, head):
    inner = modules(tok=nn.Embedding(tokens, 8), h=nn.ModuleList([mlp()]), zebra=linear(*head))
    check(modules(gpt2=inner), {"gpt2.tok.weight": ADAMW, "gpt2.zebra.weight": ADAMW})


def test_each_branch_of_an_agent_has_its_head():
    model = modules(trunk=linear(5, 16), pi=linear(16, 3), value_head=linear(16, 1))
    model.log_std = nn.Parameter(torch.ones(1, 3))
    check(model, dict.fromkeys(["pi.weight", "value_head.weight", "log_std"], ADAMW))


def test_a_head_after_flattened_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), linear(36, 5))
    check(model, {"0.weight": Rule(inputs=(1, 2, 3)), "2.weight": ADAMW})


def test_an_adapter_goes_where_its_layer_goes():
    def adapted(inputs, outputs):
        a, b = (modules(default=x) for x in (linear(inputs, 3), linear(3, outputs)))
        return modules(base_layer=linear(inputs, outputs), lora_A=a, lora_B=b)

    model = modules(fc1=adapted(6, 16), fc2=adapted(16, 3))
    check(model, {name: ADAMW for name, _ in model.named_parameters() if "fc2" in name})


@pytest.mark.parametrize("rule", ["muon", Matrix(split=2)], ids=str)
def test_a_rule_without_axes_takes_those_of_the_defaults(rule):
    model = modules(up=nn.ConvTranspose2d(4, 8, 2, groups=2, bias=False), norm=nn.RMSNorm(6))
    model.proj = nn.Parameter(torch.ones(6, 4))
    expected = {"up.weight": Rule(inputs=(1, 2, 3), split=2)}
    expected["proj"] = Rule(inputs=0, outputs=1, split=1 if rule == "muon" else 2)
    check(model, expected, rules=dict.fromkeys(expected, rule))


def test_a_layer_that_feeds_another_is_no_head_though_it_has_a_tables_shape():
    model = modules(wpe=nn.Embedding(12, 8), a=linear(8, 12), b=linear(12, 8), norm=nn.RMSNorm(8))
    check(model, {"wpe.weight": ADAMW})


@both_forms
def test_a_hidden_fc_after_a_convolution(build):
    model = modules(conv=nn.Conv2d(1, 4, 3), fc=linear(4, 16), out=linear(16, 3))
    check(model, {"conv.weight": Rule(inputs=(1, 2, 3)), "out.weight": ADAMW}, build=build)


@pytest.mark.parametrize("name", ["fc", "zebra"])
@pytest.mark.parametrize("form", ["names", "modules", "later"])
def test_a_head_in_a_group_of_its_own(name, form):
    def build(model, **options):
        head = [(f"{name}.weight", model[name].weight)]
        body = [(n, p) for n, p in model.named_parameters() if n.startswith("conv")]
        if form == "modules":
            head, body = model[name], model.conv
        if form != "later":
            return Muon([{"params": head}, {"params": body}], **options)
        optimizer = Muon(body, **options)
        optimizer.add_param_group({"params": head})
        return optimizer

    model = modules(conv=nn.Conv2d(3, 8, 3), **{name: linear(8, 5)})
    check(model, {"conv.weight": Rule(inputs=(1, 2, 3)), f"{name}.weight": ADAMW}, build=build)


def test_an_unnamed_head_in_a_group_of_its_own():
    def build(model, **options):
        return Muon([{"params": model.body}, {"params": model.last.parameters()}], **options)

    model = modules(body=modules(table=nn.Embedding(50, 8), mlp=mlp()), last=linear(8, 50))
    check(model, {"body.table.weight": ADAMW, "last.weight": ADAMW}, build=build)


class Declaring(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.a, self.b = mlp(), linear(8, 8), linear(8, 8)
        self.grid = nn.Parameter(torch.ones(5, 8))

    def get_classifier(self):
        return self.a

    def get_output_embeddings(self):
        return self.b

    def no_weight_decay(self):
        return {"grid", "mlp.up"}


@pytest.mark.parametrize("wrap", [lambda x: x, nn.DataParallel, torch.compile])
def test_what_a_model_declares(wrap):
    expected = {"a.weight": ADAMW, "b.weight": ADAMW, "grid": UNDECAYED}
    expected["mlp.up.weight"] = Rule(decay=False)
    check(Declaring(), expected, build=lambda model, **options: Muon(wrap(model), **options))


@both_forms
def test_a_depthwise_convolution(build):
    model = modules(mixer=modules(conv1d=nn.Conv1d(16, 16, 4, groups=16), x_proj=linear(16, 5)))
    check(model, {"mixer.conv1d.weight": ADAMW}, build=build)


def test_a_grouped_convolution_is_a_matrix_for_each_group():
    check(nn.Conv2d(6, 12, 2, groups=3), {"weight": Rule(inputs=(1, 2, 3), split=3)})


def test_a_dense_layer_that_predicts_a_scale_is_a_matrix():
    check(modules(film=modules(scale=linear(8, 8), offset=linear(8, 8))), {})


@both_forms
def test_bare_tables(build):
    tables = {"pos_bias_u": (4, 16), "rel_pos_h": (13, 16), "latents": (6, 16), "ada": (1, 6, 32)}
    model = modules(attn=bag(**tables, pos_proj=(4, 16), W_in=(8, 16)))
    check(model, {f"attn.{name}": ADAMW for name in tables}, build=build)


@both_forms
@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_experts_lie_as_their_router_shows(inputs_first, build):
    shapes = {"gate_up_proj": (3, 20, 8), "down_proj": (3, 8, 10)}
    shapes = {name: (e, b, a) if inputs_first else (e, a, b) for name, (e, a, b) in shapes.items()}
    axes = {"inputs": 1, "outputs": 2} if inputs_first else {"inputs": 2, "outputs": 1}
    model = modules(ffn=modules(gate=linear(8, 3), experts=bag(**shapes)))
    expected = {"ffn.gate.weight": ADAMW, "ffn.experts.down_proj": Rule(**axes)}
    check(model, expected | {"ffn.experts.gate_up_proj": Rule(**axes, split=2)}, build=build)


@pytest.mark.parametrize("stacked", [True, False])
def test_a_router_of_any_name_has_an_output_for_each_expert(stacked):
    experts = (
        bag(w1=(3, 10, 8), w2=(3, 8, 10)) if stacked else nn.ModuleList([mlp() for _ in "abc"])
    )
    block = modules(norm=nn.RMSNorm(8), ffn=modules(picker=linear(8, 3), experts=experts))
    expected = {f"0.ffn.experts.{name}": EXPERTS for name in ("w1", "w2") if stacked}
    check(nn.ModuleList([block]), expected | {"0.ffn.picker.weight": ADAMW})


@both_forms
def test_a_stacked_gate_and_up_as_in_torchtitan(build):
    def ffn(*experts):
        return modules(w13=bag(weight=(*experts, 2, 10, 8)), w2=bag(weight=(*experts, 8, 10)))

    moe = modules(router=modules(gate=linear(8, 3)), routed_experts=ffn(3))
    model = modules(ffn_norm=nn.RMSNorm(8), feed_forward=ffn(), moe=moe)
    expected = {name: Rule(inputs=-1, outputs=-2) for name, _ in model.named_parameters()}
    expected |= {"ffn_norm.weight": UNDECAYED, "moe.router.gate.weight": ADAMW}
    check(model, expected, build=build)


@pytest.mark.parametrize(
    "shapes",
    [
        {"first": (3, 10, 8), "second": (3, 8, 10)},  # Nothing says which one reads the stream.
        {"gate_up_proj": (3, 8, 20), "gate_up_proj_bias": (3, 20), "down_proj": (3, 10, 8)},
    ],
    ids=["orientation", "interleaving"],
)
def test_experts_that_cannot_be_told_are_not_guessed(shapes):
    with pytest.raises(ValueError, match="cannot tell which axes"):
        Muon(modules(gate=linear(8, 3), experts=bag(**shapes)))


@both_forms
@pytest.mark.parametrize("adapter", ["default", "head", "embed", "my_norm", "router"])
def test_an_adapters_name_is_no_evidence(adapter, build):
    def lora(outputs):
        a, b = (modules(**{adapter: x}) for x in (linear(8, 4), linear(4, outputs)))
        return modules(lora_A=a, lora_B=b)

    model = modules(gate_up_proj=lora(12), lm_head=lora(20))
    expected = {f"lm_head.lora_{side}.{adapter}.weight": ADAMW for side in "AB"}
    check(model, expected | {f"gate_up_proj.lora_B.{adapter}.weight": Rule(split=2)}, build=build)


@pytest.mark.parametrize(
    ("rules", "split"),
    [
        (None, 2),
        ({"down.*": "muon"}, 2),
        ({"gate_up*": "muon"}, 2),
        ({"gate_up*": "auto", "*": Matrix()}, 2),
        (lambda *_: None, 2),
        ({"gate_up*": Matrix()}, 1),
    ],
)
def test_only_a_matrix_rule_of_its_own_takes_a_split_away(rules, split):
    model = modules(gate_up_proj=linear(8, 20), down=linear(10, 8))
    check(model, {"gate_up_proj.weight": Rule(split=split)}, rules=rules)


def test_a_group_that_is_handed_to_muon_keeps_its_split():
    def build(model, **options):
        return Muon([{"params": model, "use_muon": True}], **options)

    model = modules(gate_up_proj=linear(8, 20), down=linear(10, 3))
    check(model, {"gate_up_proj.weight": Rule(split=2)}, build=build)


def test_a_rule_for_a_bias_leaves_the_head_with_adamw():
    model = nn.Sequential(nn.Linear(20, 8), linear(8, 8), linear(8, 3))
    check(model, {"0.bias": UNDECAYED, "2.weight": ADAMW}, rules={"0.bias": "adamw"})


def test_unnamed_matrices_that_may_hold_a_table_are_pointed_out_once():
    with pytest.warns(
        UserWarning, match=r"cannot tell whether 'param0' of shape \(50, 8"
    ) as caught:
        Muon(bag(a=(50, 8), b=(8, 8), c=(50, 8)).parameters())
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        Muon(mlp().parameters())
        Muon([{"params": bag(a=(50, 8), b=(8, 8)).parameters(), "use_muon": True}])


def test_placeholders_are_refused():
    with pytest.raises(ValueError, match="would do nothing, because no parameter has any elements"):
        Muon(bag(a=(0,), b=(0,)))


def test_a_lazy_layer_names_the_remedy():
    model = nn.Sequential(nn.LazyLinear(8))
    with pytest.raises(ValueError, match=r"'0\.weight' belongs to a lazy layer.*Call the model"):
        Muon(model)
    model(torch.ones(6))
    check(model, {})


def test_explain_takes_the_optimizers_keywords():
    model = modules(embed=nn.Embedding(10, 8), mlp=mlp(), norm=nn.RMSNorm(8)).bfloat16()
    options = {
        "lr": 0.02,
        "adam_lr": 0.004,
        "weight_decay": 0.1,
        "adam_weight_decay": 0.3,
        "lr_scale": {"mlp.up.*": 0.5},
        "weight_decay_scale": {"embed.*": 2},
        "no_decay": ["mlp.down.*"],
        "master_weights": True,
        "momentum_dtype": "bfloat16",
        "rules": {"mlp.up.weight": Matrix(split=2)},
    }
    report = explain(model, **options)
    assert [(row.rate, row.decay) for row in report.routes.values()] == [
        (0.004, 0.6),
        (0.01, 0.1),
        (0.02, None),
        (0.004, 0.3),
    ]
    assert str(report).splitlines()[3].split()[-2:] == ["0.02", "exempt"]
    optimizer = Trial(model, build=lambda model, **_: Muon(model, **options)).advance(1).optimizer
    arrays = [x for state in optimizer.state.values() for x in state.values() if x.ndim]
    assert report.state_bytes == sum(x.nbytes for x in arrays)
    assert explain(model, ns_steps=1).flops < explain(model).flops
    with pytest.raises(TypeError, match="Did you mean lr_scale"):
        explain(model, lr_scales={})
