"""A step is planned once, notices whatever changes, and holds on to no memory."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from benchmarks import torch_host
from benchmarks.shapes import llama3_8b
from muon_parity.oracle import Rule
from muon_torch import Muon, private
from muon_torch.plan import schedule
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import GAUSSIAN, Trial, bag, spelled_out

RULES = {"w": Rule(split=(4, 2))}
TRITON = {"ns_kernel": "triton", "ns_dtype": "float16", "ns_steps": 1}
each_back_end = pytest.mark.parametrize("options", [{}, TRITON], ids=["plain", "triton"])


def warm(options, shard=None):
    """Returns a trial after one step, and the limit of its back end."""
    model, limit = bag(w=(6, 12), v=(12, 6), bias=(6,)), 5e-3 if options else GAUSSIAN
    return Trial(model, RULES, shard, rules=spelled_out(RULES), **options).run(1, limit), limit


def plans():
    return mock.patch.object(schedule, "make", wraps=schedule.make)


def _schedules(options, shard=None):
    trial, limit = warm(options, shard)
    matrices, oracle = trial.optimizer.param_groups[0], trial.oracle
    with plans() as make:
        for value in 0.5, 0.0, 0.25:
            for group in trial.optimizer.param_groups:
                group["lr"] = oracle.learning_rate = 0.1 + value
            matrices["weight_decay"] = oracle.weight_decay = value
            matrices["momentum"] = oracle.momentum = value
            trial.run(1, limit)
    make.assert_not_called()


@each_back_end
def test_new_gradients_and_schedules_need_no_new_plan(options):
    _schedules(options)


def test_nor_do_they_on_a_mesh():
    run_on_ranks(_schedules, 2, {}, fsdp)


@each_back_end
def test_weights_and_state_may_move_and_their_old_memory_is_freed(options):
    trial, limit = warm(options)
    old = []
    for param in trial.params.values():
        state = trial.optimizer.state[param]
        old += [weakref.ref(x.untyped_storage()) for x in (param, param.grad, *state.values())]
        param.data, param.grad = param.data.clone(), None
        state.update({key: x.clone() for key, x in state.items()})
    gc.collect(0)
    assert not any(ref() for ref in old)
    with plans() as make:
        trial.run(1, limit)
    make.assert_not_called()


def test_nor_does_a_steady_step_look_at_each_tensor_when_some_have_no_gradient():
    trial, _ = warm({})
    trial.model.v.grad = trial.model.bias.grad = None
    trial.optimizer.step()
    with mock.patch.object(private, "guard", side_effect=AssertionError):
        trial.check_step()


@each_back_end
def test_a_plan_that_was_made_in_inference_mode_serves_outside_it(options):
    model, limit = bag(w=(6, 12), bias=(6,)), 5e-3 if options else GAUSSIAN
    trial = Trial(model, diagnostics=True, **options)
    trial.run(1, limit, step=torch.inference_mode()(trial.optimizer.step)).run(1, limit)


def test_new_weights_are_noticed_while_a_counter_is_no_tensor():
    weight = torch.nn.Parameter(torch.ones(8, 8))
    optimizer = Muon([weight], master_weights=True)
    weight.grad = torch.eye(8)
    optimizer.step()
    weight.grad, weight.data, optimizer.state[weight]["step"] = None, weight.data.bfloat16(), 1
    weight.grad = torch.eye(8).bfloat16()
    optimizer.step()
    assert optimizer.state[weight]["step"] == 2 and optimizer.state[weight]["master"][0, 0] < 1


def test_a_plan_goes_with_its_optimizer_and_needs_no_garbage_collection():
    weight = torch.nn.Parameter(torch.ones(8, 8))
    optimizer, weight.grad, alive = Muon([weight]), torch.eye(8), weakref.ref(weight)
    gc.disable()
    try:
        optimizer.step()
        del optimizer, weight
        assert alive() is None
    finally:
        gc.enable()


def transposed(x):
    return x.mT.contiguous().mT


def strided_weights(trial):
    trial.model.w.data = transposed(trial.model.w.data)


def strided_gradient(trial):
    trial.model.w.grad = transposed(trial.model.w.grad)


def strided_state(trial):
    state = trial.optimizer.state[trial.model.w]
    state["momentum_buffer"] = transposed(state["momentum_buffer"])


def narrow_gradient(trial):
    trial.model.w.grad_dtype = None
    trial.model.w.grad = trial.model.w.grad.bfloat16()


def no_gradient(trial):
    trial.model.v.grad = None


def no_state(trial):
    del trial.optimizer.state[trial.model.v]
    trial.oracle.state["v"] = {}


def another_option(trial):
    trial.optimizer.param_groups[0]["nesterov"] = trial.oracle.nesterov = False


def another_scaling(trial):
    trial.optimizer.param_groups[0]["scaling"] = trial.oracle.scaling = "spectral"


CHANGES = [
    *(strided_weights, strided_gradient, strided_state, narrow_gradient, no_gradient, no_state),
    *(another_option, another_scaling),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "options", [{}, pytest.param(TRITON, marks=pytest.mark.slow)], ids=["plain", "triton"]
)
def test_anything_else_is_noticed(change, options):
    trial, limit = warm(options)
    trial.assign(trial.gradients())
    change(trial)
    with plans() as make:
        trial.check_step(tolerance=limit)
    make.assert_called_once()
    trial.run(1, limit)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", torch_host.RANKS)
def test_a_steady_step_of_llama_3_8b_takes_few_calls(ranks):
    host = torch_host.measure(llama3_8b(), ranks)
    assert len(llama3_8b()) == 224 and 0 < host.launches < host.calls <= 8000
