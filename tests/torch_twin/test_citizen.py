"""What torch users expect of any optimizer."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim import lr_scheduler

from muon_parity import oracle
from muon_parity.oracle import Rule
from muon_torch import Attention, Muon, QKClip
from tests.torch_twin.layouts import tokens, transformer_trial
from tests.torch_twin.trial import (
    ADAMW,
    EXPERTS,
    REAL,
    Trial,
    assert_identical,
    bag,
    gaussian,
    snapshot,
    spelled_out,
)

SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 1, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda t: 1 + t, lambda t: 1 / (1 + t)]),
    "warmup": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.5, total_iters=2), lr_scheduler.ExponentialLR(o, 0.9)], [2]
    ),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.4, 0.2], total_steps=10, div_factor=4),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.1, 0.3, step_size_up=2),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.05, anneal_epochs=3),
}


def small_trial(**options):
    return Trial(bag(w=(6, 10), v=(10, 6), bias=(6,)), **options)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_act_as_they_do_on_sgd(name):
    trial = small_trial(adam_lr=0.2)
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.2)]
    sgd = torch.optim.SGD(groups, momentum=0.95)
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in (trial.optimizer, sgd)]
    for _ in range(5):
        muon_half, adam_half = sgd.param_groups
        trial.oracle.learning_rate, trial.oracle.momentum = muon_half["lr"], muon_half["momentum"]
        trial.oracle.adam_learning_rate = adam_half["lr"]
        trial.run(1)
        sgd.step()
        for scheduler in schedulers:
            scheduler.step()


def test_a_rate_of_zero_moves_nothing_but_feeds_the_momentum():
    trial = small_trial(lr=0.0).run(2)
    for group in trial.optimizer.param_groups:
        group["lr"] = trial.oracle.learning_rate = 0.1
    trial.run(1)


def test_options_edited_in_a_group_take_effect():
    trial = small_trial().run(1)
    edits = {"weight_decay": 0.5, "nesterov": False, "ns_steps": 2, "scaling": "spectral"}
    for key, value in edits.items():
        trial.optimizer.param_groups[0][key] = value
        setattr(trial.oracle, key, value)
        trial.run(1)


def test_a_schedule_that_ends_a_rounding_error_below_zero_steps_at_zero():
    trial = small_trial()
    scheduler = lr_scheduler.LinearLR(trial.optimizer, 0.1, 0.0, 7)
    for _ in range(7):
        trial.advance(1)
        scheduler.step()
    assert trial.optimizer.param_groups[0]["lr"] < 0
    trial.optimizer.param_groups[0]["weight_decay"] = -1e-18
    before = copy.deepcopy(trial.model.state_dict())
    assert_identical(trial.advance(1).model.state_dict(), before)
    trial.optimizer.param_groups[0]["lr"] = -1e-6
    with pytest.raises(ValueError, match="lr="):
        trial.advance(1)


def test_eps_in_adamws_group_is_adamws():
    trial = small_trial().run(1)
    group = trial.optimizer.param_groups[1]
    assert group["eps"] == 1e-8
    group["eps"] = trial.oracle.adam_eps = 0.5
    trial.run(1).oracle.adam_eps = group["adam_eps"] = 2.0
    trial.run(1).oracle.adam_eps = 1.0
    group.update(eps=1.0)
    trial.optimizer.load_state_dict(trial.optimizer.state_dict())
    trial.run(1)


def test_a_tensor_rate_is_read_at_every_step():
    trial = small_trial(lr=torch.tensor(0.25))
    scheduler = lr_scheduler.StepLR(trial.optimizer, 1, 0.5)
    for step in range(3):  # Two groups that shared one tensor would halve it twice.
        trial.oracle.learning_rate = 0.25 / 2**step
        trial.run(1)
        scheduler.step()


@pytest.mark.parametrize("through_data", [False, True])
def test_a_tensor_rate_may_be_changed_in_place(through_data):
    rate = torch.tensor(0.25)
    trial = small_trial(lr=rate)
    for value in (0.5, 0.125, 0.0, 0.25):
        (rate.data if through_data else rate).fill_(value)
        trial.oracle.learning_rate = value
        trial.run(1)


def test_a_groups_own_rate_holds_until_the_users_tensor_changes():
    rate = torch.tensor(0.25)
    trial = small_trial(lr=rate)
    trial.optimizer.param_groups[0]["lr"].fill_(0.5)
    trial.optimizer.param_groups[1]["lr"] = 0.125
    trial.oracle.learning_rate, trial.oracle.adam_learning_rate = 0.5, 0.125
    trial.run(2)
    trial.oracle.learning_rate = trial.oracle.adam_learning_rate = rate.fill_(1.0).item()
    trial.run(1)


def test_writing_the_same_rate_again_overrules_a_checkpoint():
    rate, other = torch.tensor(0.25), torch.tensor(0.5)
    trial = small_trial(lr=rate)
    trial.optimizer.load_state_dict(small_trial(lr=torch.tensor(0.125)).optimizer.state_dict())
    trial.oracle.learning_rate = 0.125
    trial.run(1).optimizer.param_groups[1]["lr"] = other
    trial.oracle.learning_rate = rate.fill_(0.25).item()
    trial.run(1)
    assert other == 0.5


def test_a_closure_runs_once_with_gradients_on_and_its_loss_comes_back():
    trial, losses = small_trial(), []
    grads = trial.gradients()

    def closure():
        losses.append(sum((param * grads[name]).sum() for name, param in trial.params.items()))
        losses[-1].backward()
        return losses[-1]

    def step():
        with torch.no_grad():
            assert [trial.optimizer.step(closure)] == losses

    trial.check_step(grads, step=step)


def test_step_hooks_run_once_around_the_update():
    trial, seen = small_trial(), []
    before = trial.model.w.detach().clone()

    def record(*_):
        seen.append(torch.equal(trial.model.w, before))

    trial.optimizer.register_step_pre_hook(record)
    trial.optimizer.register_step_post_hook(record)
    trial.run(1)
    assert seen == [True, False]


def test_a_step_invalidates_graphs_that_saved_the_weights():
    trial = small_trial()
    losses = [param.square().sum() for param in trial.params.values()]
    trial.run(1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_copy_carries_on_independently(duplicate, steps_before):
    trial = transformer_trial(skip_nonfinite=True, rules={"*.v_proj.weight": "adamw"})
    twin = duplicate(trial.advance(steps_before))
    before = snapshot(trial.optimizer)
    twin.advance(2)
    assert_identical(snapshot(trial.optimizer), before)
    assert_identical(snapshot(trial.advance(2).optimizer), snapshot(twin.optimizer))


def test_a_loss_scaler_unscales_and_skips():
    trial, scaler = small_trial(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for overflow in (False, True, False):
        grads = trial.gradients()
        trial.optimizer.zero_grad()
        scaler.scale(sum((p * grads[name]).sum() for name, p in trial.params.items())).backward()
        if overflow:
            trial.model.bias.grad[0] = float("inf")
        trial.check_step({} if overflow else grads, step=lambda: scaler.step(trial.optimizer))
        scaler.update()
    assert scaler.get_scale() == 512


def test_autocast_does_not_reach_the_step():
    with torch.autocast("cpu", torch.bfloat16):
        small_trial().run()
        assert torch.is_autocast_enabled("cpu")


@contextlib.contextmanager
def legacy_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield torch.get_float32_matmul_precision
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def backend_precision():
    matmul = torch.backends.mkldnn.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield lambda: matmul.fp32_precision
    finally:
        matmul.fp32_precision = previous


@pytest.mark.parametrize("setting", [legacy_precision, backend_precision])
def test_float32_products_ignore_the_global_precision(setting):
    # Many CPUs have no faster float32 mode, so look at the setting that each product runs under.
    seen = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__.rstrip("_").endswith("mm"):
                seen.add(torch.backends.mkldnn.matmul.fp32_precision)
            return function(*args, **(kwargs or {}))

    with setting() as read, Watch():
        chosen = read()
        Trial(bag(w=(64, 128))).run(1)
        assert read() == chosen
    assert seen and seen <= {"ieee", "none"}


def test_the_default_dtype_does_not_reach_the_step():
    trial = small_trial(normuon=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        trial.run()
    finally:
        torch.set_default_dtype(torch.float32)


def test_parameters_may_be_cast_after_the_optimizer_is_built():
    trial = small_trial()
    trial.model.double()
    trial.run(2, tolerance=1e-10)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_follows_a_scheduler_without_recompiling(backend):
    torch.compiler.reset()
    trial = small_trial(lr=torch.tensor(0.5))
    scheduler = lr_scheduler.ExponentialLR(trial.optimizer, 0.75)
    step = torch.compile(trial.optimizer.step, backend=backend)
    for index in range(5):
        trial.oracle.learning_rate = 0.5 * 0.75**index
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            trial.run(1, step=step)
        scheduler.step()


def test_a_compiled_step_makes_no_graph_while_options_follow_schedules():
    torch.compiler.reset()
    trial, graphs = small_trial(), []
    step = torch.compile(trial.optimizer.step, backend=lambda g, _: graphs.append(g) or g)
    for index in range(4):
        for key, value in {"weight_decay": index / 10, "momentum": 0.9 - index / 10}.items():
            trial.optimizer.param_groups[0][key] = value
            setattr(trial.oracle, key, value)
        trial.run(1, step=step)
    assert not graphs


def test_a_compiled_step_moves_master_weights_as_the_eager_one_does():
    torch.compiler.reset()
    trials = [Trial(bag(torch.bfloat16, w=(8, 8)), master_weights=True, lr=2e-5) for _ in range(2)]
    eager, compiled = trials
    before, step = eager.weights()["w"], torch.compile(compiled.optimizer.step)
    for trial in trials:
        trial.assign(trial.gradients())
    for _ in range(100):
        eager.optimizer.step()
        step()
    assert_identical(snapshot(compiled.optimizer), snapshot(eager.optimizer))
    assert (compiled.weights()["w"] != before).mean() > 0.5


@pytest.mark.slow
def test_a_compiled_step_with_every_variant():
    torch.compiler.reset()
    model = bag(fused=(12, 6), experts=(2, 4, 6))
    model.attn = nn.ModuleDict({"q": nn.Linear(4, 4), "k": nn.Linear(4, 4, bias=False)})
    rules = {"fused": Rule(split=(8, 4)), "experts": EXPERTS}
    clip = QKClip({"attn": Attention(2, query="q", key="k")})
    options = {"normuon": True, "cautious_weight_decay": True, "qk_clip": clip, "no_decay": []}
    trial = Trial(model, rules | {"attn.q.bias": ADAMW}, rules=spelled_out(rules), **options)
    query = {"attn.q.weight": 0, "attn.q.bias": 0}
    trial.oracle.attention = {"attn": oracle.Attention(2, query=query, key={"attn.k.weight": 0})}
    step = torch.compile(trial.optimizer.step, backend="aot_eager")
    for index, peak in enumerate((400.0, 200.0, 900.0)):
        maxima = {"attn": torch.tensor([peak, 10.0])}
        trial.assign(trial.gradients())
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            trial.check_step(step=functools.partial(step, max_logits=maxima), max_logits=maxima)


def test_one_optimizer_per_parameter_inside_backward():
    trial = transformer_trial()
    reference = copy.deepcopy(trial.model)
    reference(tokens(0)).backward()
    for name, param in trial.params.items():
        group = {"params": [(name, param)], "use_muon": name not in trial.oracle.rules}
        optimizer = Muon([group], **trial.options)
        param.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    grads = {name: param.grad for name, param in reference.named_parameters()}
    trial.check_step(grads, REAL, step=lambda: trial.model(tokens(0)).backward())


def test_plain_leaf_tensors_can_be_optimized():
    weight, target = torch.zeros(6, 8, requires_grad=True), gaussian((6, 8))
    optimizer = Muon([weight], lr=0.2)
    for _ in range(60):
        optimizer.zero_grad(set_to_none=False)
        (weight - target).square().sum().backward()
        optimizer.step()
    assert (weight - target).norm() < 0.2 * target.norm()
    assert "momentum" in repr(optimizer)


def test_the_default_device_does_not_matter():
    trial = small_trial()

    def step():
        with torch.device("meta"):
            trial.optimizer.step()

    trial.run(2, step=step)
    assert {state["step"].item() for state in trial.optimizer.state.values()} == {2}


def test_a_dry_run_on_fake_tensors_makes_the_state():
    with FakeTensorMode():
        weight = torch.zeros(6, 8, requires_grad=True)
        weight.grad = torch.ones(6, 8)
        optimizer = Muon([weight])
        optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"].shape == (6, 8)
