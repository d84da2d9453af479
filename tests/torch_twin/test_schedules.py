"""Options that are functions of the step, a rate for each layer of a stack, and `adam_eps_root`."""

import copy
import io
import json
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Replicate, Shard

from muon_kernels import adamw
from muon_parity.checks import Linear
from muon_parity.oracle import Rule
from muon_torch import Muon, compat, explain
from muon_torch.backends.triton import launch
from muon_torch.plan import chunks
from tests.torch_twin.layouts import mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_capture import TRITON, Graph, capturing
from tests.torch_twin.test_triton_auto import as_if_on_a_gpu
from tests.torch_twin.test_triton_step import launches
from tests.torch_twin.trial import ADAMW, UNDECAYED, Trial, bag, spelled_out

SHAPES = {"qkv": (4, 10, 6), "up": (6, 4, 8), "gains": (4, 6), "w": (6, 8), "bias": (6,)}
RULES = {
    "qkv": Rule(inputs=2, outputs=1, split=(6, 2, 2)),
    "up": Rule(inputs=0, outputs=2),
    "gains": ADAMW,
    "bias": UNDECAYED,
}
BY_DEPTH = torch.tensor([0.25, 1.0, 1.5, 3.0])
SCHEDULES = {
    "momentum": Linear(0.3, 0.08),
    "weight_decay": Linear(0.0, 1.0),
    "adam_weight_decay": Linear(2.0, -0.25),
    "adam_b2": Linear(0.5, 0.06),
    "adam_eps": Linear(0.1, 0.2),
    "adam_eps_root": Linear(0.0, 0.5),
}
FACTORS = {
    "lr_scale": {"qkv": BY_DEPTH, "up": BY_DEPTH[None, :, None], "gains": BY_DEPTH[:, None]},
    "weight_decay_scale": {"qkv": [2, 0, 1, 4], "gains": [[4], [1], [0], [2]]},
}
ROOT = {"adam_eps_root": 0.5}


def trial_of(shard=None, **options):
    return Trial(bag(**SHAPES), RULES, shard, rules=spelled_out(RULES), **options)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "options",
    [
        SCHEDULES,
        SCHEDULES | FACTORS | {"cautious_weight_decay": True, "normuon": True},
        FACTORS | {"hyperball": True, "bucket_bytes": 1},
        FACTORS | {"lr": torch.tensor([0.125]), "adam_lr": 0.1, "offload_state": True},
        FACTORS | {"lr": torch.tensor(0.125), "reproducible": True},
        ROOT,
        ROOT | {"cautious_weight_decay": True},
    ],
    ids=["schedules", "cautious", "sphere", "tensor rate", "exact", "root", "root, plain"],
)
def test_the_update_is_the_oracles(options):
    trial = trial_of(**options)
    trial.oracle.learning_rate = float(trial.options["lr"])
    with mock.patch.object(chunks, "CHUNK", 12):
        trial.run()


def test_a_group_has_its_own_number_or_schedule_and_a_later_one_joins_the_count():
    model = bag(a=(4, 4), b=(4, 4), c=(4, 4))
    groups = [{"params": [model.a]}, {"params": [model.b], "weight_decay": 0.5}]
    optimizer = Muon(groups, lr=0.1, weight_decay=lambda step: float(step))
    start = {name: x.detach().clone() for name, x in model.named_parameters()}
    for step in range(4):
        if step == 2:
            optimizer.add_param_group({"params": [model.c]})
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
    for name, left in {"a": 0.9 * 0.8 * 0.7, "b": 0.95**4, "c": 0.8 * 0.7}.items():
        torch.testing.assert_close(getattr(model, name).detach(), left * start[name])


def test_a_schedule_that_is_set_later_starts_at_the_steps_taken():
    trial = trial_of().run(2)
    trial.optimizer.param_groups[0]["momentum"] = trial.oracle.momentum = SCHEDULES["momentum"]
    trial.optimizer.param_groups[1]["adam_eps_root"] = trial.oracle.adam_eps_root = 0.5
    trial.run(2)


def test_a_skipped_step_is_not_counted():
    trial = trial_of(skip_nonfinite=True, **SCHEDULES).run(1)
    trial.model.bias.grad[0] = torch.inf
    trial.check_step()
    assert trial.run(2).optimizer.skipped_steps == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["state_dict", "dcp", "deepcopy"])
def test_a_resumed_run_goes_on(how, tmp_path):
    """The parameters take turns, so that no counter in the state has the number of steps."""
    trial = trial_of(**SCHEDULES, **FACTORS)
    for names in ("qkv", "gains"), ("up", "w", "bias"), ("up", "gains"):
        trial.assign({name: x for name, x in trial.gradients().items() if name in names})
        trial.check_step()
    saved = trial.optimizer
    # The factors come from the checkpoint.
    trial.optimizer = Muon(
        trial.model, **{k: x for k, x in trial.options.items() if k not in FACTORS}
    )
    if how == "state_dict":
        trial.optimizer.load_state_dict(through_a_file(saved.state_dict()))
    elif how == "dcp":
        dcp.save(get_optimizer_state_dict(trial.model, saved), checkpoint_id=tmp_path)
        state = get_optimizer_state_dict(trial.model, trial.optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(trial.model, trial.optimizer, state)
    else:
        trial.model, trial.optimizer = copy.deepcopy((trial.model, saved))
    trial.run(2)


def test_a_checkpoint_without_schedules_may_get_some():
    trial = trial_of().run(2)
    saved = through_a_file(trial.optimizer.state_dict())
    trial.oracle.momentum = SCHEDULES["momentum"]
    trial.optimizer = Muon(trial.model, **trial.options, momentum=SCHEDULES["momentum"])
    trial.optimizer.load_state_dict(saved)
    trial.run(1)


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ({"momentum": SCHEDULES["momentum"]}, {}, "same function as momentum"),
        ({"adam_weight_decay": Linear(1, 0)}, {}, "same function as adam_weight_decay"),
        ({}, ROOT, "adam_eps_root was 0"),
        (FACTORS, {"lr_scale": {"qkv": BY_DEPTH.flip(0)}}, "lr_scale gave 'qkv'"),
    ],
)
def test_another_run_is_refused_by_its_keyword(then, now, message):
    saved = through_a_file(trial_of(**then).advance(1).optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        trial_of(**now).optimizer.load_state_dict(saved)


def test_a_checkpoint_brings_its_root():
    trial = trial_of(**ROOT).run(1)
    saved = through_a_file(trial.optimizer.state_dict())
    trial.optimizer = Muon(trial.model, rules=trial.options["rules"])
    trial.optimizer.load_state_dict(saved)
    trial.run(1)


@pytest.mark.parametrize(("field", "value"), [("steps", -1), ("lr_scale", [[[1.0]], [[2.0]]])])
def test_a_damaged_record_is_refused(field, value):
    optimizer = trial_of(**FACTORS).optimizer
    saved = optimizer.state_dict()
    record = json.loads(saved["param_groups"][0]["skipped_steps"])
    (record if field == "steps" else record["kinds"][0])[field] = value
    saved["param_groups"][0]["skipped_steps"] = json.dumps(record)
    with pytest.raises(ValueError, match=f"is damaged.*{field}"):
        optimizer.load_state_dict(saved)


def test_a_schedule_that_leaves_its_range_changes_nothing():
    trial = trial_of(momentum=Linear(0.5, 0.5)).run(1)
    before = trial.model.w.detach().clone()
    with pytest.raises(ValueError, match=r"momentum=1\.0 is not valid"):
        trial.advance(1)
    assert torch.equal(trial.model.w, before)


def test_what_cannot_follow_a_schedule_says_so():
    with pytest.raises(ValueError, match="momentum is a function of the step, and a CUDA graph"):
        trial_of(capturable=True, **SCHEDULES)
    optimizer = trial_of(**SCHEDULES).advance(3).optimizer
    with capturing(), pytest.raises(ValueError, match="is a function of the step"):
        optimizer.step()
    with pytest.raises(ValueError, match="no schedules"):
        compat.Muon(bag(w=(4, 4)).parameters(), momentum=SCHEDULES["momentum"])


def test_explain_shows_each_layers_rate_and_the_first_decay():
    options = {"lr": 2.0, "weight_decay": Linear(0.5, 1.0), **FACTORS}
    row = explain(bag(**SHAPES), spelled_out(RULES), **options).routes["qkv"]
    assert torch.tensor([row.rate, row.decay]).flatten().tolist() == [0.5, 2, 3, 6, 1, 0, 0.5, 2]


@pytest.mark.slow
def test_a_graph_replays_factors_and_the_root_under_a_scheduler():
    trial, graph = trial_of(capturable=True, **FACTORS, **ROOT, **TRITON), Graph()
    limit = 5e-3
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trial.optimizer, 0.5)
    trial.run(1, limit).assign(trial.gradients())
    trial.check_step(tolerance=limit, step=graph.capture()(trial.optimizer.step))
    scheduler.step()
    trial.oracle.learning_rate = 0.05
    for name, grad in trial.gradients().items():
        trial.params[name].grad.copy_(grad)
    trial.check_step(tolerance=limit, step=graph.replay)


@pytest.mark.slow
def test_the_triton_kernel_takes_the_root_and_schedules(device):
    model = bag(table=(150, 64), bias=(65,), w=(8, 8)).to(device)
    trial = Trial(model, {"table": ADAMW}, rules={"table": "adamw"}, **SCHEDULES, **TRITON)
    for launched in 0, 2, 2:  # While the root is zero, torch's fused kernel does the work.
        trial.assign(trial.gradients() | {"w": None})
        with launches() as counts:
            trial.check_step()
        assert counts["adamw"] == launched


def _on_a_mesh(options):
    for places in (
        {"qkv": [Shard(0), Shard(1)], "up": [Shard(1), Shard(2)], "gains": [Shard(0), Shard(1)]},
        {"qkv": [Replicate(), Shard(0)], "up": [Shard(0), Shard(1)], "gains": [Shard(0), Shard(0)]},
    ):
        places |= {"w": [Shard(0), Replicate()], "bias": [Shard(0), Replicate()]}
        trial_of(placed(mesh(x=2, y=2), **places), **SCHEDULES, **FACTORS, **options).run(2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"hyperball": True}], ids=str)
def test_layers_that_lie_on_different_ranks(options):
    run_on_ranks(_on_a_mesh, 4, options)


@pytest.mark.slow
def test_the_first_use_check_notices_a_kernel_that_drops_the_root():
    place, original = adamw.adamw.arg_names.index("eps_root"), launch.launch

    def without_root(kernel, programs, *arguments, **options):
        if kernel is adamw.adamw:
            arguments = *arguments[:place], None, *arguments[place + 1 :]
        original(kernel, programs, *arguments, **options)

    trial = Trial(bag(w=(4, 4), bias=(8,)), ns_steps=1, **ROOT)
    trial.model.w.requires_grad_(False)
    with as_if_on_a_gpu(without_root), pytest.warns(UserWarning, match="differs from the plain"):
        trial.run(1)
