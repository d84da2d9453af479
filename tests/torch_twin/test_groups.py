"""The ways to hand parameters over, and what is refused."""

import pytest
import torch
from torch import nn

from muon_parity.oracle import Oracle, Rule, relative_error
from muon_torch import Matrix, Muon
from tests.torch_twin.layouts import TABLES, Transformer, transformer_trial
from tests.torch_twin.trial import (
    ADAMW,
    GAUSSIAN,
    UNDECAYED,
    Trial,
    assert_identical,
    bag,
    gaussian,
    snapshot,
)


def test_a_module_makes_a_muon_group_and_an_adamw_group():
    model = Transformer(layers=1)
    optimizer = Muon(model, lr=0.02, adam_lr=1e-3, weight_decay=0.1, adam_weight_decay=0.01)
    summary = [(g["use_muon"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups]
    assert summary == [(True, 0.02, 0.1), (False, 1e-3, 0.01)]
    named = {
        name: param
        for group in optimizer.param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    assert named.keys() == dict(model.named_parameters()).keys()
    assert all(param is model.get_parameter(name) for name, param in named.items())


def test_named_parameters_are_routed_by_name():
    transformer_trial(build=lambda model, **o: Muon(model.named_parameters(), **o)).run()


def test_bare_matrices_go_to_muon():
    Trial(bag(a=(6, 8), b=(8, 4)), build=lambda model, **o: Muon(model.parameters(), **o)).run()


@pytest.mark.filterwarnings("error")
def test_a_model_of_nothing_but_matrices_keeps_its_table_from_muon():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8, False), nn.Linear(8, 50, False))
    tables = dict.fromkeys(["0.weight", "2.weight"], ADAMW)
    Trial(model, tables, build=lambda model, **o: Muon(model.parameters(), **o)).run(1)


def test_a_bare_mix_is_refused():
    with pytest.raises(ValueError, match=r"Muon\(model\)"):
        Muon(Transformer().parameters())


def test_each_group_keeps_its_own_options():
    model = bag(a=(6, 8), b=(6, 8), c=(6, 8), d=(6, 8))
    own = {
        "a": {"use_muon": True},
        "b": {"use_muon": True, "lr": 0.3, "momentum": 0.5, "ns_steps": 2, "normuon": True},
        "c": {"use_muon": False},
        "d": {"use_muon": False, "lr": 0.4, "weight_decay": 0.3, "adam_b1": 0.5},
    }
    groups = [{"params": [model.get_parameter(name)], "name": name} | own[name] for name in own]
    optimizer = Muon(groups, lr=0.1, adam_lr=0.2, weight_decay=0.1)
    oracles = {
        "a": Oracle({"a": model.a}, {}, 0.1, weight_decay=0.1),
        "b": Oracle({"b": model.b}, {}, 0.3, 0.5, weight_decay=0.1, ns_steps=2, normuon=True),
        "c": Oracle({"c": model.c}, {"c": ADAMW}, 0.2),
        "d": Oracle({"d": model.d}, {"d": ADAMW}, 0.4, adam_weight_decay=0.3, adam_b1=0.5),
    }
    for step in range(3):
        for name, param in model.named_parameters():
            param.grad = gaussian(param.shape, name, step)
            oracles[name].step({name: param.grad})
        optimizer.step()
    for name, param in model.named_parameters():
        assert relative_error(param, oracles[name].params[name]) < GAUSSIAN, name


def test_a_named_group_of_both_kinds_is_split_with_muon_first():
    def build(model, **options):
        return Muon([{"params": model.named_parameters(), "lr": 0.1}], **options | {"lr": 7.0})

    trial = transformer_trial(build=build).run()
    assert [group["use_muon"] for group in trial.optimizer.param_groups] == [True, False]


def test_the_callers_groups_can_be_used_again():
    model = bag(a=(6, 8))
    groups = [{"params": [model.a], "use_muon": True}]
    Muon(groups, lr=0.5)
    assert Muon(groups, lr=0.25).param_groups[0]["lr"] == 0.25


def test_a_group_added_later_starts_fresh():
    def build(model, **options):
        return Muon([("a", model.a)], **options)

    trial = Trial(bag(a=(6, 8), b=(6, 8), bias=(6,)), build=build, adam_lr=0.3)
    for _ in range(2):
        trial.assign({"a": trial.gradients()["a"]})
        trial.check_step()
    trial.optimizer.add_param_group({"params": [("b", trial.model.b), ("bias", trial.model.bias)]})
    trial.run()


def test_layers_unfrozen_later_start_training_and_frozen_ones_stop():
    model = Transformer()
    late = [model.embed, model.blocks["0"]]
    for module in late:
        module.requires_grad_(False)
    trial = Trial(model, TABLES).run(2)
    for module in late:
        module.requires_grad_(True)
    trial.run(2)
    model.blocks["1"].requires_grad_(False)
    trial.run(2)


def test_a_refused_group_leaves_the_optimizer_as_it_was():
    model = bag(a=(6, 8), bias=(6,))
    trial = Trial(model, {"bias": UNDECAYED}).run(1)
    for group in (
        {"params": [("a", model.a)]},
        {"params": [("new", nn.Parameter(torch.ones(4, 4)))], "momentum": 2.0},
        {"params": [("new", nn.Parameter(torch.ones(4, 4))), ("bias", model.bias)]},
    ):
        with pytest.raises(ValueError):
            trial.optimizer.add_param_group(group)
        assert len(trial.optimizer.param_groups) == 2
    trial.run(1)


def test_a_vector_cannot_be_forced_to_muon():
    with pytest.raises(ValueError, match="bias"):
        Muon([{"params": [("bias", nn.Parameter(torch.ones(4)))], "use_muon": True}])


@pytest.mark.parametrize(
    "option, value",
    [
        ("lr", -1.0),
        ("lr", float("nan")),
        ("lr", torch.ones(2)),
        ("adam_lr", -1.0),
        ("momentum", 1.5),
        ("weight_decay", -0.1),
        ("scaling", "rms"),
        ("ns_coefficients", "polar"),
        ("ns_coefficients", (1.0, 2.0)),
        ("ns_steps", -1),
        ("ns_steps", 2.5),
        ("ns_dtype", torch.int8),
        ("ns_method", "fast"),
        ("momentum_dtype", "int32"),
        ("adam_b2", 1.0),
        ("preconditioning", "svd"),
        ("bucket_bytes", 0),
        ("ns_kernel", "cuda"),
    ],
    ids=str,
)
def test_a_bad_value_is_named(option, value):
    model = bag(w=(4, 4), bias=(4,))
    with pytest.raises(ValueError, match=option):
        Muon(model, **{option: value})
    with pytest.raises(ValueError, match=option):
        Muon([{"params": model.named_parameters(), option: value}])


def test_an_unknown_option_is_named():
    model = bag(w=(4, 4))
    with pytest.raises(TypeError, match="momentun"):
        Muon(model, momentun=0.9)
    with pytest.raises((TypeError, ValueError), match="betas"):
        Muon([{"params": [model.w], "betas": (0.9, 0.99)}])


@pytest.mark.parametrize("params", [[], nn.ReLU(), torch.ones(2, 2), {torch.ones(2, 2)}], ids=type)
def test_things_that_are_not_parameter_lists_are_refused(params):
    with pytest.raises((TypeError, ValueError)):
        Muon(params)


def test_a_parameter_listed_twice_is_never_stepped_twice():
    Trial(bag(w=(6, 8)), build=lambda model, **o: Muon([model.w, model.w], **o)).run()


def test_complex_parameters_are_refused():
    with pytest.raises(ValueError, match=r"(?s)phase.*complex"):
        Muon(bag(torch.complex64, phase=(4, 4)))


def test_a_sparse_gradient_is_refused_before_anything_changes():
    trial = transformer_trial().run(1)
    before = snapshot(trial.optimizer)
    trial.model.embed.weight.grad = trial.model.embed.weight.grad.to_sparse()
    with pytest.raises(ValueError, match=r"(?s)embed\.weight.*sparse"):
        trial.optimizer.step()
    assert_identical(snapshot(trial.optimizer), before)


@pytest.mark.parametrize(("key", "value"), [("adam_lr", 0.5), ("betas", (0.8, 0.9))])
def test_a_key_that_would_do_nothing_in_a_group_is_refused(key, value):
    optimizer = Muon(nn.Linear(6, 8))
    optimizer.param_groups[-1][key] = value
    with pytest.raises(ValueError, match=f"{key}=.* has no effect"):
        optimizer.step()


def test_an_option_of_torchs_adamw_that_is_set_later_is_refused():
    optimizer = Muon(nn.Linear(6, 8))
    optimizer.param_groups[-1]["maximize"] = True
    with pytest.raises(ValueError, match="maximize=True"):
        optimizer.step()


def test_a_bad_edit_of_a_group_is_refused_before_anything_changes():
    trial = transformer_trial().run(1)
    before = snapshot(trial.optimizer)
    trial.optimizer.param_groups[1]["adam_b1"] = 1.5
    with pytest.raises(ValueError, match="adam_b1"):
        trial.optimizer.step()
    assert_identical(snapshot(trial.optimizer), before)


@pytest.mark.parametrize("rules", [None, {"*": Matrix(inputs=1, outputs=0)}])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_parameters_flattened_as_deepspeed_zero_does_are_refused(rules, steps_before):
    trial = Trial(bag(a=(6, 8), b=(6, 8)), {"a": Rule()}, rules=rules).run(steps_before)
    flat = nn.Parameter(torch.ones(48))
    flat.grad = torch.ones(48)
    trial.optimizer.param_groups[0]["params"] = [flat]
    with pytest.raises(ValueError, match=r"(?s)ZeRO.*FSDP2"):
        trial.optimizer.step()
    assert_identical(flat.detach(), torch.ones(48))
