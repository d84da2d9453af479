"""Saving and loading on one device."""

import copy
import io

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp_state

from muon_torch import Matrix, Muon
from tests.torch_twin.layouts import transformer_trial
from tests.torch_twin.trial import Trial, assert_identical, bag, snapshot


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(source, target):
    target.model.load_state_dict(source.model.state_dict())
    target.optimizer.load_state_dict(through_a_file(source.optimizer.state_dict()))
    target.steps = source.steps
    return target


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": torch.bfloat16, "master_weights": True, "normuon": True},
        {"dtype": torch.float64},
        {"momentum_dtype": torch.bfloat16, "ns_dtype": torch.float16},
        {"rules": {"*.up.weight": Matrix(split=(24, 16))}, "normuon": True, "no_decay": ["*.up.*"]},
        {"lr": torch.tensor(0.1), "ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)]},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_resumed_run_is_bit_identical(options, steps_before):
    first = transformer_trial(layers=1, **options).advance(steps_before)
    second = resume(first, transformer_trial(layers=1, **options))
    assert_identical(snapshot(second.optimizer), snapshot(first.optimizer))
    assert_identical(snapshot(second.advance(2).optimizer), snapshot(first.advance(2).optimizer))


def test_the_state_of_a_bfloat16_weight_stays_float32():
    first, second = (Trial(bag(torch.bfloat16, w=(4, 4), bias=(4,))) for _ in range(2))
    state = resume(first.advance(1), second).advance(1).optimizer.state
    assert state[second.model.w]["momentum_buffer"].dtype == torch.float32
    assert state[second.model.bias]["exp_avg_sq"].dtype == torch.float32


def test_rolling_back_a_running_optimizer():
    trial = transformer_trial(normuon=True).advance(2)
    saved = copy.deepcopy(trial)
    resume(saved, trial.advance(3))
    assert_identical(snapshot(trial.advance(2).optimizer), snapshot(saved.advance(2).optimizer))


def test_loaded_options_replace_those_of_the_constructor():
    first = transformer_trial(momentum=0.5, ns_steps=3, lr=0.3).run(2)
    second = resume(first, transformer_trial().advance(1))
    second.oracle = first.oracle
    second.run(2)


def test_loading_shares_no_memory_with_a_live_optimizer():
    first, second = transformer_trial().advance(1), transformer_trial()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    before = snapshot(first.optimizer)
    second.advance(1)
    assert_identical(snapshot(first.optimizer), before)


def test_both_rates_halve_also_after_a_resume():
    def start():
        trial = Trial(bag(w=(6, 8), bias=(6,), dtype=torch.float64), lr=2e-2, adam_lr=1e-5)
        return trial, torch.optim.lr_scheduler.StepLR(trial.optimizer, 1, 0.5)

    trial, scheduler = start()
    for step in range(4):
        if step == 2:
            fresh, fresh_scheduler = start()
            fresh_scheduler.load_state_dict(through_a_file(scheduler.state_dict()))
            fresh.oracle = trial.oracle
            trial, scheduler = resume(trial, fresh), fresh_scheduler
        trial.oracle.learning_rate, trial.oracle.adam_learning_rate = 2e-2 / 2**step, 1e-5 / 2**step
        trial.run(1, tolerance=1e-9)
        scheduler.step()


def test_the_count_of_skipped_steps_is_saved():
    first, second = (Trial(bag(w=(4, 4)), skip_nonfinite=True) for _ in range(2))
    first.advance(1).assign({"w": torch.full((4, 4), float("inf"))})
    first.optimizer.step()
    assert resume(first, second).optimizer.skipped_steps == 1


def test_state_dict_hooks_run():
    first, second, calls = Trial(bag(w=(4, 4))).advance(1), Trial(bag(w=(4, 4))), []
    first.optimizer.register_state_dict_post_hook(lambda *_: calls.append("saved"))

    def double(_, state):
        state["state"][0]["momentum_buffer"] = 2 * state["state"][0]["momentum_buffer"]

    second.optimizer.register_load_state_dict_pre_hook(double)
    second.optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    resume(first, second)
    assert calls == ["saved", "loaded"]
    assert (second.state("momentum_buffer")["w"] == 2 * first.state("momentum_buffer")["w"]).all()


def test_asking_a_fresh_optimizer_for_its_distributed_state_changes_no_update():
    trial = transformer_trial()
    dcp_state.get_optimizer_state_dict(trial.model, trial.optimizer)
    trial.run(2)


def test_weights_loaded_after_a_step_are_not_overwritten_by_stale_master_weights():
    trial = Trial(bag(torch.bfloat16, w=(8, 8)), master_weights=True, lr=1e-4)
    dcp_state.get_optimizer_state_dict(trial.model, trial.optimizer)
    trial.model.load_state_dict({"w": torch.full((8, 8), 3.0)})
    assert trial.advance(1).model.w.min() > 2.9


MISFITS = {
    "transposed": (lambda: Trial(bag(a=(6, 8), last=(8, 4))), "last"),
    "broadcastable": (lambda: Trial(bag(a=(6, 8), last=(1, 8)), rules={"last": "muon"}), "last"),
    "fewer": (lambda: Trial(bag(a=(6, 8))), "(?i)param"),
    "other rule": (
        lambda: Trial(bag(a=(6, 8), last=(4, 8)), rules={"last": "adamw"}),
        "group|last",
    ),
    "other order": (lambda: Trial(bag(last=(6, 8), a=(4, 8))), "last"),
    "adamw": (
        lambda: Trial(
            bag(a=(6, 8), last=(4, 8)), build=lambda m, **_: torch.optim.AdamW(m.parameters())
        ),
        "(?i)muon|momentum",
    ),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_a_state_that_does_not_fit_is_refused_and_nothing_changes(kind):
    make, message = MISFITS[kind]
    trial = Trial(bag(a=(6, 8), last=(4, 8)), lr=0.2).run(1)
    before = snapshot(trial.optimizer)
    with pytest.raises(ValueError, match=message):
        trial.optimizer.load_state_dict(make().advance(1).optimizer.state_dict())
    assert_identical(snapshot(trial.optimizer), before)
    trial.run(1)


def test_a_state_without_its_momentum_is_refused():
    trial = Trial(bag(hidden=(6, 8))).run(1)
    state = through_a_file(trial.optimizer.state_dict())
    del state["state"][0]["momentum_buffer"]
    with pytest.raises(ValueError, match=r"(?s)hidden.*momentum"):
        trial.optimizer.load_state_dict(state)


class Quantized(torch.Tensor):
    """Like torchao's int8 training weights, it has only a few operations."""

    @staticmethod
    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("detach", "clone"):
            return cls(args[0].shape)
        if function.overloadpacket.__name__.endswith("_like"):
            return torch.zeros(args[0].shape)
        raise NotImplementedError(function)


def test_weights_that_lack_an_operation_are_refused_by_name():
    model = bag(w=(6, 12))
    model.v = torch.nn.Parameter(Quantized((12, 6)))
    model.w.grad, model.v.grad, before = torch.ones(6, 12), torch.ones(12, 6), model.w.clone()
    with pytest.raises(ValueError, match=r"'v' is a Quantized.*Keep it in floating point"):
        Muon(model).step()
    assert torch.equal(model.w, before)
