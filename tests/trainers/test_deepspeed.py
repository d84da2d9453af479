"""DeepSpeed ZeRO gives the update of one device, orthogonalizes each matrix once, and resumes."""

import contextlib
import functools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import muon_torch
from muon_torch.placement import zero
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import FROZEN
from tests.trainers import flat_trial as trial
from tests.trainers import stored
from tests.trainers.zero_trial import (
    NO_COPIES,
    OFFLOAD,
    STORED,
    build,
    configuration,
    load_deepspeed,
    make_universal,
    step,
    whole_weights,
)
from tests.variant_cases import AT_RANDOM

pytestmark = pytest.mark.trainers

ROUND_ROBIN = {"round_robin_gradients": True}
CASES = {
    f"ZeRO-{stage}, {name}": case | {"stage": stage}
    for stage in (1, 2, 3)
    for name, case in {
        "plain": {},
        "accumulation, clipping and offload": {"micro": 2, "clip": 1.0, "zero": OFFLOAD},
        "bfloat16": {"dtype": "bf16", "micro": 2, "options": {"bucket_bytes": 1000}},
        "float16 with an overflow": {"dtype": "fp16", "clip": 1.0},
    }.items()
} | {
    "ZeRO-1, bfloat16 with float32 gradients": {
        "stage": 1,
        "dtype": "bf16",
        "config": {"data_types": {"grad_accum_dtype": "fp32"}},
    },
    **{f"ZeRO-{stage}, reordered": {"stage": stage, "zero": ROUND_ROBIN} for stage in (1, 2)},
    "ZeRO-2, reordered and aligned": {
        "stage": 2,
        "zero": ROUND_ROBIN | {"parameter_alignment": True},
        "options": {"cautious_weight_decay": True, "rules": {"blocks.1.up.weight": "frozen"}},
    },
    **{
        f"ZeRO-{stage}, no float32 copies": {
            "stage": stage,
            "config": NO_COPIES,
            "oracle": AT_RANDOM,
        }
        for stage in (2, 3)
    },
    "ZeRO-2, bfloat16 moments": {"stage": 2, "options": {"adam_dtype": "bfloat16"}},
    **{
        f"stage 0, {dtype or 'float32'}": {"stage": 0, "dtype": dtype}
        for dtype in (None, "bf16", "fp16")
    },
    "ZeRO-3, subgroups of a partitioned model": {
        "stage": 3,
        "partitioned": True,
        "zero": {"sub_group_size": 150, "offload_param": {"device": "cpu"}} | OFFLOAD,
    },
}


def train(case, folder):
    engine, optimizer = build(case)
    assert not any(state.get("step") for state in optimizer.state.values())
    for number in range(trial.STEPS):
        if number == 1 and case.get("dtype") == "fp16":
            step(engine, number, torch.inf if dist.get_rank() == 1 else 1.0)
            assert engine.skipped_steps == 1
        if number == 2:
            engine.save_checkpoint(folder)
            engine, optimizer = build(case)
            engine.load_checkpoint(folder)
        if number == 3:
            flops = trial.count_flops(optimizer)
        step(engine, number)
    held = sum(x.numel() for state in optimizer.state.values() for x in state.values())
    return whole_weights(engine), sum(flops), held


def resume_stored(name, folder):
    engine, _ = build(STORED[name])
    engine.load_checkpoint(stored.unpack(name, folder / str(dist.get_rank())))
    for number in range(stored.STEPS, trial.STEPS):
        step(engine, number)
    return whole_weights(engine)


def convert_stored(name, folder):
    """Older checkpoints lack the `exp_avg_sq` that the converter wants, until saved again."""
    engine, _ = build(STORED[name])
    engine.load_checkpoint(stored.unpack(name, folder / str(dist.get_rank())))
    engine.save_checkpoint(folder / "again")
    make_universal(folder / "again")
    return folder / "again"


def resume_converted(name, converted, _):
    engine, _ = build(STORED[name] | {"config": {"checkpoint": {"load_universal": True}}})
    assert engine.load_checkpoint(converted)[0]
    for number in range(stored.STEPS, trial.STEPS):
        step(engine, number)
    return whole_weights(engine)


def train_natively_pinned(_):
    """Only the extension that allocates and locks the memory is replaced."""
    handle = mock.Mock(new_cpu_locked_tensor=lambda size, like: like.new_empty(size + 16))
    builder = load_deepspeed().ops.op_builder.PinMemoryBuilder
    with (
        mock.patch.dict(os.environ, DS_PIN_MEMORY_BACKEND="native"),
        mock.patch.object(builder, "load", lambda _: mock.Mock(pin_handle=lambda: handle)),
    ):
        offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
        engine, optimizer = build({"stage": 2, "zero": offload})
        assert optimizer.param_groups[0]["params"][0]._base is not None
        for number in range(trial.STEPS):
            step(engine, number)
    return whole_weights(engine)


def routes_as_unpartitioned(_):
    model = trial.net()
    expected = str(muon_torch.explain(model, trial.RULES))
    config = configuration(3)
    load_deepspeed().zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
    assert str(muon_torch.explain(model, trial.RULES)) == expected
    with pytest.raises(ValueError, match=r"ZeRO-3.*deepspeed.initialize"):
        trial.muon(model).step()


def refuses_to_be_wrapped(_):
    def assert_refused(message, **case):
        with pytest.raises(ValueError, match=message):
            build(case)

    assert_refused("skip_nonfinite.*one group at", stage=1, options={"skip_nonfinite": True})
    rate = {"lr": torch.tensor(0.1), "adam_lr": None}
    assert_refused("tensor as lr.*Give a number", stage=2, options=rate)
    elastic = {"elastic_checkpoint": True}
    assert_refused("normuon.*elastic_checkpoint", stage=2, zero=elastic, options={"normuon": True})
    # DeepSpeed sets up its files first, with an extension that it would have to compile.
    third_stage = load_deepspeed().runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3
    no_files = {"_configure_tensor_swapping": mock.DEFAULT}
    with mock.patch.multiple(
        third_stage, **no_files, _swappable_optimizer_subgroup=lambda *_: False
    ):
        assert_refused("on NVMe", stage=3, zero={"offload_optimizer": {"device": "nvme"}})
    partial = {"offload_optimizer": OFFLOAD["offload_optimizer"] | {"ratio": 0.5}}
    with pytest.raises(AssertionError, match="Only Supports DeepSpeedCPUAdam"):
        build({"stage": 3, "zero": partial})  # Or an AdamW of its own would train some matrices.

    initialize = load_deepspeed().initialize
    for config in configuration(2), configuration(3), configuration(0, dtype="bf16"):
        model = trial.net()
        optimizer = trial.muon(model)
        trial.loss(model, 0, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
        with pytest.raises(ValueError, match="had state before DeepSpeed"):
            initialize(model=model, optimizer=optimizer, config=config)

    model = trial.net()
    optimizer = trial.muon(model)
    model.conv.weight.tensor_model_parallel = True
    with pytest.raises(ValueError, match=r"'conv.weight' is a tensor-parallel shard"):
        initialize(model=model, optimizer=optimizer, config=configuration(1))


def refuses(folder):
    def assert_refused(message, change=lambda engine: contextlib.nullcontext(), **case):
        engine, optimizer = build(case)
        before = whole_weights(engine)
        with change(engine), pytest.raises(ValueError, match=message):
            step(engine, 0)
        assert not any(optimizer.state.values())
        if case["stage"] < 3:
            torch.testing.assert_close(dict(engine.module.named_parameters()), before)

    @contextlib.contextmanager
    def without_a_record(engine):
        del engine.module.conv.weight._dp_group
        yield

    assert_refused("version of DeepSpeed.*_dp_group", without_a_record, stage=2)

    def reloaded(engine):
        engine.module.conv.weight.data.add_(1)
        undo = contextlib.ExitStack()
        undo.callback(engine.module.conv.weight.data.sub_, 1)
        return undo

    def shifted(engine):  # On one rank alone.
        real = zero.slices

        def slices(*args):
            return [x._replace(offset=max(0, x.offset - 1)) for x in real(*args)]

        return mock.patch.object(zero, "slices", slices if dist.get_rank() == 1 else real)

    assert_refused("copy of 'conv.weight' does not have the model's values", reloaded, stage=2)
    assert_refused("does not have the model's values", shifted, stage=3)

    engine, _ = build({"stage": 2})
    step(engine, 0)
    engine.save_checkpoint(folder)
    swapped = {"conv.weight": "adamw", "last.weight": "muon"}
    other, _ = build({"stage": 2, "options": {"rules": swapped}})
    with pytest.raises(ValueError, match="would get the state of"):
        other.load_checkpoint(folder)

    engine, _ = build({"stage": 2})
    with pytest.raises(ValueError, match="gradient_clipping"):
        muon_torch.clip_grad_norm_(engine.parameters(), 1.0)


def rates_after(steps, kind, stage=2, options=(), **params):
    config = {"scheduler": {"type": kind, "params": params}}
    engine, optimizer = build({"stage": stage, "config": config, "options": dict(options)})
    for number in range(steps):
        step(engine, number)
    return [group["lr"] for group in optimizer.param_groups]


def keeps_two_rates(_):
    both, short = list(trial.RATES.values()), {"warmup_num_steps": 2}
    for kind, key, rest in (
        ("WarmupLR", "warmup_max_lr", short),
        ("WarmupDecayLR", "warmup_max_lr", short | {"total_num_steps": 10**9}),
        ("OneCycle", "cycle_max_lr", {"cycle_min_lr": 0, "cycle_first_step_size": 3}),
        ("LRRangeTest", "lr_range_test_min_lr", {"lr_range_test_step_rate": 0}),
    ):
        with pytest.raises(ValueError, match=re.escape(f'"{key}": {both}')):
            rates_after(0, kind, **{key: 0.1}, **rest)
        assert rates_after(3, kind, **{key: both}, **rest) == pytest.approx(both)
    for stage, steps in (3, 0), (0, 1):  # In float32, stage 0 does not touch the groups.
        with pytest.raises(ValueError, match="warmup_max_lr"):
            rates_after(steps, "WarmupDecayLR", stage, total_num_steps=10**9)
    assert rates_after(3, "WarmupLR", **short) == both
    assert rates_after(3, "WarmupCosineLR", total_num_steps=10**9, **short) == pytest.approx(both)
    one = {"adam_lr": None}
    assert rates_after(3, "WarmupLR", options=one, warmup_max_lr=0.3, **short) == [0.3, 0.3]


def cycles_two_rates(_):
    both = list(trial.RATES.values())
    for kind, rest in (  # Two steps take each rate halfway from a fifth of its peak to the peak.
        ("OneCycleLR", {"total_steps": 10, "pct_start": 0.5, "div_factor": 5}),
        ("CyclicLR", {"base_lr": [rate / 5 for rate in both], "step_size_up": 4}),
    ):
        with pytest.raises(ValueError, match=f"the {kind} .*" + re.escape(f'"max_lr": {both}')):
            rates_after(0, kind, max_lr=0.1, **rest)
        assert rates_after(2, kind, max_lr=both, **rest) == pytest.approx([0.6 * x for x in both])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    scenarios = {name: functools.partial(resume_stored, name) for name in STORED}
    scenarios |= {"cycles": cycles_two_rates, "wrapping": refuses_to_be_wrapped}
    scenarios |= {(name, "converted"): functools.partial(convert_stored, name) for name in STORED}
    scenarios |= {"pinned": train_natively_pinned}
    return run_on_ranks(trial.run_each, 2, scenarios, tmp_path_factory.mktemp("zero"))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, two_ranks):
    scenarios = {name: functools.partial(train, case) for name, case in CASES.items()}
    scenarios |= {"routes": routes_as_unpartitioned, "refuses": refuses, "rates": keeps_two_rates}
    for name in STORED:
        scenarios[name] = functools.partial(resume_converted, name, two_ranks[0][name, "converted"])
    return run_on_ranks(trial.run_each, 3, scenarios, tmp_path_factory.mktemp("zero"), timeout=400)


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_resume_and_match_the_oracle(ranks, name):
    case, found = CASES[name], trial.results(ranks, name)
    options, micro, clip = case.get("options", {}), case.get("micro", 1), case.get("clip")
    expected = dict.fromkeys(options.get("rules", ()), FROZEN)
    for weights, _, _ in found:
        told = options | case.get("oracle", {})
        trial.assert_is_oracle(weights, 3, micro, clip, expected, **told)
    _, flops, held = zip(*found, strict=True)
    once = trial.one_device_flops(**options)
    assert sum(flops) == once and max(flops) < 0.6 * once
    if case["stage"]:
        assert max(held) < 0.45 * sum(x.numel() for x in trial.net().parameters())


@pytest.mark.parametrize("name", STORED)
def test_a_stored_checkpoint_resumes(two_ranks, name):
    for weights in trial.results(two_ranks, name):
        trial.assert_is_oracle(weights, 2, **STORED[name].get("options", {}))


@pytest.mark.parametrize("name", STORED)
def test_a_stored_checkpoint_becomes_universal_and_resumes_on_more_ranks(two_ranks, ranks, name):
    trial.results(two_ranks, (name, "converted"))
    for weights in trial.results(ranks, name):
        trial.assert_is_oracle(weights, [2, 2, 3, 3], **STORED[name].get("options", {}))


def test_offload_works_with_deepspeeds_own_pinned_memory(two_ranks):
    for weights in trial.results(two_ranks, "pinned"):
        trial.assert_is_oracle(weights, 2)


def test_a_section_with_a_cycle_of_torch_keeps_both_rates_or_raises(two_ranks):
    trial.results(two_ranks, "cycles")


def test_a_scheduler_section_keeps_both_rates_or_raises(ranks):
    trial.results(ranks, "rates")


def test_routing_is_that_of_the_unpartitioned_model(ranks):
    trial.results(ranks, "routes")


def test_what_cannot_work_is_refused_by_initialize(two_ranks):
    trial.results(two_ranks, "wrapping")


def test_what_has_changed_since_is_refused_on_every_rank(ranks):
    trial.results(ranks, "refuses")
