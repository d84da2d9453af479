"""The state is there whenever it is asked for, so no step is hidden, and every step counts."""

import collections
import copy
import runpy
from importlib.metadata import distribution

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.torch_twin.layouts import ddp, fsdp
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_state import through_a_file
from tests.torch_twin.trial import Trial, bag

pytestmark = pytest.mark.oldest


def small_trial(**options):
    return Trial(bag(w=(6, 10), bias=(6,)), **options)


def counts(trial):
    return [int(trial.optimizer.state[param]["step"]) for param in trial.params.values()]


def set_rate(trial, rate):
    for group in trial.optimizer.param_groups:
        group["lr"] = trial.oracle.learning_rate = rate


def test_a_users_function_may_have_any_name():
    trial = small_trial()

    def _init_optim_state():
        trial.optimizer.step()

    trial.run(2, step=_init_optim_state)
    assert counts(trial) == [2, 2]


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.125)], ids=["number", "tensor"])
def test_torchs_checkpoints_take_no_step(rate):
    trial = small_trial(lr=rate)
    with trial.optimizer.register_step_pre_hook(lambda *_: pytest.fail("it stepped")):
        state = get_optimizer_state_dict(trial.model, trial.optimizer)["state"]
    assert state["bias"].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert counts(trial) == [0, 0]
    trial.run(2)


@pytest.mark.slow
@pytest.mark.parametrize("steps_before", [0, 2])
def test_torchtitan_takes_no_step(steps_before):
    # The packages around this file import far more than the benchmarks install.
    path = distribution("torchtitan").locate_file("torchtitan/components/optim/utils.py")
    init_optim_state = runpy.run_path(path)["init_optim_state"]
    trial = small_trial()
    trial.model.bias.requires_grad_(False)
    trial.run(steps_before)
    trial.model.bias.requires_grad_(True)
    init_optim_state(trial.optimizer)
    assert counts(trial) == [steps_before, 0]
    trial.run(2)


@pytest.mark.parametrize("rate, scale", [(0.0, 1.0), (0.1, 0.0), (0.0, 0.0)])
def test_a_first_step_with_zeros_is_counted(rate, scale):
    trial = small_trial(lr=rate)
    trial.assign({name: scale * grad for name, grad in trial.gradients().items()})
    trial.check_step()
    set_rate(trial, 0.1)
    assert counts(trial.run(1)) == [2, 2]


def test_accelerate_gets_no_state_to_copy_before_it_shards_the_model(request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    trial = small_trial()
    Accelerator(cpu=True).prepare(trial.optimizer)
    assert len(trial.optimizer.state) == 0
    trial.run(2)


@pytest.mark.parametrize("keep", [lambda x: x, copy.deepcopy, through_a_file])
def test_a_fresh_state_dict_starts_the_run_again(keep):
    trial = small_trial()
    saved, oracle = keep(trial.optimizer.state_dict()), copy.deepcopy(trial.oracle)
    trial.run(2).optimizer.load_state_dict(saved)
    trial.oracle = oracle
    assert counts(trial.run(2)) == [2, 2]


def test_state_that_was_asked_for_follows_a_model_that_is_materialized_later():
    trial = small_trial()
    weights, params = copy.deepcopy(trial.model.state_dict()), trial.params

    def swap(name, value):
        torch.utils.swap_tensors(params[name], torch.nn.Parameter(value))

    for name, value in weights.items():
        swap(name, value.to("meta"))
    assert trial.optimizer.state[trial.model.w]["momentum_buffer"].is_meta
    for name, value in weights.items():
        swap(name, value)
    trial.run(2)


def test_state_that_is_first_asked_for_in_inference_mode_can_be_trained():
    trial = small_trial()
    with torch.inference_mode():
        assert trial.optimizer.state
    trial.run(1)


def test_a_wrapper_may_put_its_own_dict_in_place_of_the_state():
    trial = small_trial()
    trial.optimizer.state = theirs = collections.defaultdict(dict)
    assert trial.run(2).optimizer.state is theirs
    assert theirs[trial.model.w]["step"] == 2


def _asked_for_before_a_trainer_shards():
    trial, sharded = small_trial(), small_trial(shard=fsdp)
    assert trial.optimizer.state
    sharded.optimizer = trial.optimizer
    for group in sharded.optimizer.param_groups:
        group["params"] = [sharded.params[name] for name in group["param_names"]]
    assert sharded.run(2).optimizer.state_dict()["state"].keys() == {0, 1}


def _warm_up_with_one_rank_of_zeros():
    trial = small_trial(shard=fsdp, lr=0.0)
    grads = trial.gradients()
    for grad in grads.values():
        grad[:3] = 0
    trial.assign(grads)
    trial.check_step()
    set_rate(trial, 0.1)
    assert counts(trial.run(1)) == [2, 2]


def _one_rank_saves_alone():
    for shard in ddp, fsdp:
        for options in {}, {"skip_nonfinite": True}:
            trial = small_trial(shard=shard, **options)
            if dist.get_rank() == 0:
                get_optimizer_state_dict(trial.wrapped, trial.optimizer)
            assert counts(trial.run(2)) == [2, 2]


def _stages_that_skip_together():
    trial = small_trial(lr=0.0, skip_nonfinite=True)
    trial.assign({name: dist.get_rank() * grad for name, grad in trial.gradients().items()})
    trial.optimizer.step()
    assert counts(trial) == [1, 1]


def _stages_that_differ_in_what_is_new():
    trial = small_trial(skip_nonfinite=True)
    get_optimizer_state_dict(trial.model, trial.optimizer)
    assert counts(trial) == [0, 0]
    if dist.get_rank() == 1:
        trial.optimizer.add_param_group(
            {"params": [("late", torch.ones(4, 4, requires_grad=True))]}
        )
    set_rate(trial, 0.0)
    trial.assign(trial.gradients())
    trial.optimizer.step()
    assert counts(trial) == [1, 1]


def _on_ranks():
    _stages_that_differ_in_what_is_new()
    _warm_up_with_one_rank_of_zeros()
    _one_rank_saves_alone()
    _asked_for_before_a_trainer_shards()
    _stages_that_skip_together()


def test_no_rank_waits_in_vain():
    run_on_ranks(_on_ranks, 2, timeout=60)
