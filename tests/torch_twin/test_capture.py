"""Capture and replay, with a stand-in for a CUDA graph. `test_gpu.py` uses a real one."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.torch_mesh_meter import Meter
from muon_torch import Muon, private
from muon_torch.backends.triton import launch
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Trial, assert_identical, bag, snapshot

pytestmark = pytest.mark.oldest

TRITON = {"ns_kernel": "triton", "ns_dtype": "float16", "ns_steps": 1}


def capturing():
    return mock.patch("muon_torch.devices.is_capturing", return_value=True)


class Graph(TorchDispatchMode):
    """Like a CUDA graph, repeats the same work on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "lift_fresh"), "the host is in the way"
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or "empty" in name or function.namespace == "profiler"):
            self.nodes.append((function, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def capture(self):
        def record(*args, **kwargs):
            self.nodes.append((original, args, kwargs, None))
            with private.without_dispatch_modes():
                original(*args, **kwargs)

        original = launch.launch
        with capturing(), mock.patch.object(launch, "launch", record), self:
            yield

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, kept in self.nodes:
            new = function(*args, **kwargs)
            for old, value in zip(tree_leaves(kept), tree_leaves(new), strict=True):
                if torch.is_tensor(old) and old is not value:
                    old.copy_(value)


def test_replays_follow_a_scheduler_and_new_gradients():
    options = {"capturable": True, "normuon": True, "cautious_weight_decay": False, **TRITON}
    trial, graph = Trial(bag(w=(6, 12), v=(12, 6), bias=(6,)), **options), Graph()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trial.optimizer, 0.5)
    trial.run(1, 5e-3).assign(trial.gradients())
    trial.check_step(tolerance=5e-3, step=graph.capture()(trial.optimizer.step))
    for step in (1, 2):
        scheduler.step()
        trial.oracle.learning_rate = 0.1 / 2**step
        for name, grad in trial.gradients().items():
            trial.params[name].grad.copy_(grad)
        trial.check_step(tolerance=5e-3, step=graph.replay)


def test_replays_see_a_rate_that_is_assigned_between_them():
    trial, graph = Trial(bag(w=(6, 12), bias=(6,)), capturable=True, **TRITON), Graph()
    trial.run(1, 5e-3).assign(trial.gradients())
    trial.check_step(tolerance=5e-3, step=graph.capture()(trial.optimizer.step))
    for rate in 0.3, torch.tensor(0.05), 0.2:
        for group in trial.optimizer.param_groups:
            group["lr"], trial.oracle.learning_rate = rate, float(rate)
        trial.check_step(tolerance=5e-3, step=graph.replay)


def test_one_of_two_groups_that_a_graph_reads_from_one_tensor_cannot_get_another_rate():
    model, rate = bag(w=(6, 12), v=(12, 6)), torch.tensor(0.125)
    optimizer = Muon([{"params": [x]} for x in model.parameters()], rate, capturable=True)
    model.w.grad, model.v.grad = torch.ones(6, 12), torch.ones(12, 6)
    optimizer.step()
    with capturing():
        optimizer.step()
    with pytest.raises(ValueError, match="several groups from one tensor"):
        optimizer.param_groups[0]["lr"] = 0.5
    assert rate == 0.125


def _a_captured_mesh_step_sends_no_flags():
    trial = Trial(bag(w=(6, 12), v=(12, 6)), shard=fsdp, capturable=True).run(1)
    trial.assign(trial.gradients())

    def step():
        with capturing(), mock.patch("torch.tensor", side_effect=AssertionError), Meter() as meter:
            trial.optimizer.step()
        assert {collective.name for collective in meter.collectives} == {"alltoall_base_"}

    trial.check_step(step=step)


def test_a_captured_mesh_step_copies_nothing_from_the_host():
    run_on_ranks(_a_captured_mesh_step_sends_no_flags, 2)


def test_what_a_replay_would_get_wrong_is_refused_and_changes_nothing():
    trial = Trial(bag(w=(6, 12), v=(12, 6)), capturable=True)
    trial.assign(trial.gradients())
    with capturing(), pytest.raises(ValueError, match="one ordinary step"):
        trial.optimizer.step()
    before = snapshot(trial.run(1).optimizer)
    trial.model.v.grad = None
    with capturing(), pytest.raises(ValueError, match="'v' has no gradient"):
        trial.optimizer.step()
    assert_identical(snapshot(trial.optimizer), before)
    with pytest.raises(ValueError, match="skip_nonfinite=True has the host wait"):
        Muon(trial.model, capturable=True, skip_nonfinite=True)


def test_a_rate_that_a_graph_would_freeze_warns():
    trial = Trial(bag(w=(6, 12))).run(1)
    with capturing(), pytest.warns(UserWarning, match="capturable=True"):
        trial.run(1)


def test_a_scheduled_rate_that_a_graph_would_freeze_is_refused():
    trial = Trial(bag(w=(6, 12))).run(1)
    torch.optim.lr_scheduler.ExponentialLR(trial.optimizer, 0.5)
    with capturing(), pytest.raises(ValueError, match=r"scheduler.*capturable=True"):
        trial.run(1)


def test_a_number_assigned_as_the_rate_lands_in_the_tensor_that_a_graph_reads():
    trial = Trial(bag(w=(6, 12)), capturable=True).run(1)
    (group,) = trial.optimizer.param_groups
    captured, group["lr"], trial.oracle.learning_rate = group["lr"], 0.25, 0.25
    with capturing(), pytest.raises(ValueError, match="replaced by a number"):
        trial.optimizer.step()
    trial.run(1)
    assert group["lr"] is captured and captured == 0.25


def test_a_rate_on_another_device_is_refused_unless_a_checkpoint_brought_it():
    weight = torch.zeros(4, 8, device="meta", requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = Muon([weight], lr=torch.tensor(0.1), capturable=True)
    with pytest.raises(ValueError, match="needs lr on meta, but it is a tensor on cpu"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"].is_meta
