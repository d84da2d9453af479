"""The update on one device, against the oracle."""

import numpy as np
import pytest
import torch
from torch import nn

import muon_torch
from muon_parity import oracle
from muon_parity.oracle import Rule, relative_error
from muon_torch import Matrix, Muon
from tests.torch_twin.layouts import Transformer, tokens, transformer_trial
from tests.torch_twin.trial import (
    ADAMW,
    DOUBLE,
    EXPERTS,
    FROZEN,
    GAUSSIAN,
    REAL,
    Trial,
    assert_identical,
    bag,
    gaussian,
    spelled_out,
)

pytestmark = pytest.mark.oldest

OPTIONS = [
    {},
    {"nesterov": False, "momentum": 0.8, "scaling": "original"},
    {"momentum": 0.0, "scaling": "spectral", "ns_steps": 3},
    {"ns_coefficients": "polar_express", "scaling": "none", "ns_method": "standard"},
    {"ns_coefficients": "you", "ns_method": "gram"},
    {"ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)]},
    {"adam_lr": 0.3, "adam_b1": 0.5, "adam_b2": 0.99, "adam_eps": 0.1},
    {"normuon": True, "normuon_b2": 0.8},
    {"cautious_weight_decay": True},
    {"preconditioning": "aol", "ns_steps": 4},
    {"preconditioning": "schatten"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, GAUSSIAN), (torch.float64, DOUBLE)])
def test_options(options, dtype, tolerance):
    transformer_trial(dtype=dtype, **options).run(4, tolerance)


def test_real_gradients():
    trial = transformer_trial(lr=0.02)
    for step in range(10):
        trial.optimizer.zero_grad()
        trial.model(tokens(step)).backward()
        trial.check_step(tolerance=REAL)


@pytest.mark.parametrize(
    "shape, rule",
    [
        ((24, 8), Rule(split=(4, 4, 2, 2), interleave=2)),
        ((24, 8), Rule(split=3)),
        ((8, 24), Rule(inputs=0, outputs=1, split=(16, 4, 4))),
        ((3, 6, 10), EXPERTS),
        ((6, 3, 10), Rule(inputs=0, outputs=2)),
        ((2, 12, 5), Rule(inputs=2, outputs=1, split=2, interleave=3)),
        ((3, 3, 4, 6), Rule(inputs=(0, 1, 2), outputs=3)),
        ((10, 4, 3), Rule(inputs=0, outputs=(1, 2), split=4)),
        ((1, 8), Rule()),
    ],
    ids=str,
)
@pytest.mark.parametrize("normuon", [False, True])
def test_each_matrix_of_a_view_is_updated_as_its_own_parameter(shape, rule, normuon):
    rules = {"w": rule}
    Trial(bag(w=shape), rules, rules=spelled_out(rules), scaling="spectral", normuon=normuon).run()


@pytest.mark.parametrize("ns_dtype, tolerance", [(None, GAUSSIAN), ("float16", 1e-2)])
@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1.0, 1e10, 1e20])
def test_the_size_of_the_gradient_does_not_matter(scale, ns_dtype, tolerance):
    trial, grad = Trial(bag(w=(16, 16)), ns_dtype=ns_dtype), gaussian((16, 16))
    trial.assign({"w": scale * grad})
    trial.check_step({"w": grad}, tolerance)


def test_a_zero_gradient_only_decays():
    trial = Trial(bag(w=(8, 8), bias=(8,)), normuon=True)
    trial.assign({"w": torch.zeros(8, 8), "bias": torch.zeros(8)})
    trial.check_step()


def test_bfloat16_momentum_is_float32_and_the_gradient_is_untouched():
    model = bag(torch.bfloat16, w=(8, 5))
    optimizer = Muon(model, momentum=0.9, nesterov=False)
    model.w.grad = torch.ones_like(model.w)
    optimizer.step()
    momentum = optimizer.state[model.w]["momentum_buffer"]
    torch.testing.assert_close(momentum, torch.full((8, 5), 0.1), rtol=1e-6, atol=0)
    assert_identical(model.w.grad, torch.ones_like(model.w))


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_step_changes_no_gradient_and_leaves_the_true_moments(nesterov):
    trial = transformer_trial(nesterov=nesterov).run(2)
    grads = trial.gradients()
    trial.assign(grads)
    trial.check_step()
    assert_identical({name: param.grad for name, param in trial.params.items()}, grads)
    keys = {"momentum_buffer": "momentum", "exp_avg": "adam_mu", "exp_avg_sq": "adam_nu"}
    for ours, theirs in keys.items():
        expected = {name: s[theirs] for name, s in trial.oracle.state.items() if theirs in s}
        assert trial.state(ours).keys() == expected.keys()
        for name, value in trial.state(ours).items():
            assert relative_error(value, expected[name]) < 1e-6


@pytest.mark.parametrize("arrangement", [[["w", "empty"]], [["w"], ["empty"]], [[], ["w"]]])
def test_empty_parameters_and_groups_are_ignored(arrangement):
    def build(model, **options):
        groups = [{"params": [getattr(model, name) for name in names]} for names in arrangement]
        return Muon(groups, **options)

    Trial(bag(w=(4, 6), empty=(0, 10)), build=build).run()


def test_a_frozen_weight_beside_adapters_gets_no_state_and_no_decay():
    model = bag(w=(8, 8), a=(2, 8), b=(8, 2))
    model.w.requires_grad_(False)
    trial = Trial(model, {"w": FROZEN}).run()
    assert not trial.optimizer.state.get(model.w)


def test_a_frozen_rule_wins_over_a_gradient():
    trial = Trial(bag(w=(8, 8), v=(8, 8)), {"w": FROZEN}, rules={"w": "frozen"}).run()
    assert not trial.optimizer.state.get(trial.model.w)


def test_only_biases_train_and_the_lack_of_matrices_is_said_once():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5))
    for layer in model:
        layer.weight.requires_grad_(False)
    with pytest.warns(UserWarning, match="(?i)matri") as caught:
        Trial(model).run()
    assert len(caught) == 1


def test_a_missing_gradient_pauses_a_parameter():
    trial = Trial(bag(a=(6, 8), b=(6, 8), c=(6, 8), bias=(6,), other_bias=(6,)))
    for missing in [("a", "bias"), (), ("b", "c", "other_bias"), tuple(trial.params), ()]:
        trial.assign(trial.gradients() | dict.fromkeys(missing))
        trial.check_step()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_gradient_stays_in_its_own_matrix(bad):
    rules = {"experts": EXPERTS}
    trial = Trial(bag(a=(6, 8), b=(6, 8), experts=(2, 6, 8)), rules, rules=spelled_out(rules))
    grads, before = trial.gradients(), trial.weights()
    expected = trial.oracle.step(grads)
    grads["a"][0, 0] = grads["experts"][0, 0, 0] = bad
    trial.assign(grads)
    trial.optimizer.step()
    moved = {name: weight - before[name] for name, weight in trial.weights().items()}
    assert relative_error(moved["b"], expected["b"]) < GAUSSIAN
    assert relative_error(moved["experts"][1], expected["experts"][1]) < GAUSSIAN
    assert not np.isfinite(moved["a"]).all()


def test_micro_batches_accumulate_to_one_step():
    trial, whole = transformer_trial(dtype=torch.float64), Transformer().double()
    whole(tokens(0)).backward()
    for micro_batch in tokens(0).chunk(4):
        (trial.model(micro_batch) / 4).backward()
    trial.check_step({name: param.grad for name, param in whole.named_parameters()}, 1e-8)
    assert {int(state["step"]) for state in trial.optimizer.state.values()} == {1}


def test_parameters_of_several_dtypes_in_one_group():
    model = bag(w=(6, 8), wide=(6, 8), bias=(6,), wide_bias=(6,))
    for param in (model.wide, model.wide_bias):
        param.data = param.data.double()
    Trial(model).run()


def test_channels_last_convolutions():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(6, 8, (2, 3)), nn.GELU())
    model.to(memory_format=torch.channels_last)
    rule = Rule(inputs=(1, 2, 3))
    trial = Trial(model, {"0.weight": rule, "1.weight": rule}).run(1)
    for step in range(2):
        model.zero_grad()
        images = gaussian((8, 4, 9, 9), step).contiguous(memory_format=torch.channels_last)
        model(images).square().mean().backward()
        trial.check_step(tolerance=REAL)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_transposed_storage_and_expanded_gradients():
    model = bag(w=(6, 10), v=(6, 10))
    model.w.data = model.w.data.T.contiguous().T
    trial = Trial(model).run(1)
    model.w.grad, model.v.grad = gaussian((6, 10), 1), gaussian((10, 6), 2).T
    trial.check_step()
    model.w.grad = gaussian((1, 10), 3).expand(6, 10)
    trial.check_step()


def test_master_weights_keep_updates_that_bfloat16_rounds_away():
    trial = transformer_trial(dtype=torch.bfloat16, master_weights=True, lr=1e-5)
    start = trial.weights()
    for _ in range(30):
        trial.assign(trial.gradients())
        trial.oracle.step(trial.backward_gradients())
        trial.optimizer.step()
    for name, param in trial.params.items():
        master = trial.optimizer.state[param]["master"]
        expected = trial.oracle.params[name] - start[name]
        assert relative_error(oracle.as_float64(master) - start[name], expected) < 1e-2
        assert_identical(param.detach(), master.bfloat16())


@pytest.mark.parametrize("victim", ["blocks.0.up.weight", "embed.weight"])
def test_skip_nonfinite_forgets_the_bad_step(victim):
    trial = transformer_trial(skip_nonfinite=True, normuon=True)
    for bad in [float("inf"), None, float("nan"), None]:
        grads = trial.gradients()
        if bad is not None:
            grads[victim][1, 2] = bad
        trial.assign(grads)
        trial.check_step()
    assert trial.optimizer.skipped_steps == 2


def test_skip_nonfinite_takes_a_huge_but_finite_gradient():
    trial = Trial(bag(w=(8, 8)), skip_nonfinite=True)
    trial.assign({"w": 1e37 * gaussian((8, 8)).abs()})
    trial.check_step(tolerance=REAL)


def test_no_decay_replaces_the_default_exemptions():
    expected = {"w": Rule(decay=False), "bias": ADAMW}
    Trial(bag(w=(6, 8), v=(6, 8), bias=(6,)), expected, no_decay=["w"]).run()


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (2, 3, 7, 7), (260, 520)])
def test_orthogonalize(shape):
    x = gaussian(shape)
    result = muon_torch.orthogonalize(x, ns_coefficients="you")
    assert result.dtype == x.dtype
    assert relative_error(result, oracle.orthogonalize(x, "you")) < GAUSSIAN
    assert_identical(x, gaussian(shape))


def test_a_split_that_does_not_add_up_raises():
    with pytest.raises(ValueError, match=r"(?s)fused.*24"):
        Muon(bag(fused=(24, 8)), rules={"fused": Matrix(split=(4, 4, 2), interleave=2)})
