"""A resume goes on with the saved run, or raises and names the keyword."""

import copy
import io
import json
import pickle
import pickletools
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from muon_torch import Attention, Matrix, Muon, QKClip, saved_rules
from tests.torch_twin.test_state import through_a_file
from tests.torch_twin.trial import Trial, assert_identical, bag, snapshot
from tests.trainers.support import Net

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Each keyword in the saved run, and otherwise.
ROUTING = {
    "rules": ({"w": Matrix(split=2)}, {"w": Matrix(split=4)}),
    "lr_scale": ({"w": 0.1}, {"w": 0.5}),
    "weight_decay_scale": ({"w": 3.0}, {"v": 3.0}),
    "no_decay": (["w"], ["bias"]),
}
VARIANTS = {"normuon": True, "master_weights": True, "hyperball": True, "dion_fraction": 0.5}


def start(dtype=torch.float32, **options):
    trial = Trial(bag(dtype, w=(8, 12), v=(12, 8), bias=(8,)))
    trial.optimizer = Muon(trial.model, **trial.options | options)
    return trial


# Each of these reads a checkpoint, which torch does in place, and returns the call that loads it.
def by_state_dict(source, target, _):
    return partial(target.optimizer.load_state_dict, through_a_file(source.optimizer.state_dict()))


def by_distributed_checkpoint(source, target, folder):
    dcp.save(get_optimizer_state_dict(source.model, source.optimizer), checkpoint_id=folder)
    state = get_optimizer_state_dict(target.model, target.optimizer)
    dcp.load(state, checkpoint_id=folder)
    return partial(set_optimizer_state_dict, target.model, target.optimizer, state)


def by_template(source, target, folder):
    dcp.save({"optimizer": source.optimizer}, checkpoint_id=folder)
    dcp.load({"optimizer": (state := target.optimizer.state_dict())}, checkpoint_id=folder)
    return partial(target.optimizer.load_state_dict, state)


each_way = pytest.mark.parametrize("load", [by_state_dict, by_distributed_checkpoint, by_template])


def assert_goes_on(source, target):
    target.model.load_state_dict(source.model.state_dict())
    target.steps = source.steps
    assert_identical(snapshot(target.advance(2).optimizer), snapshot(source.advance(2).optimizer))


def assert_refused(target, words, load, *arguments):
    before, groups = snapshot(target.optimizer), [*map(dict, target.optimizer.param_groups)]
    with pytest.raises(ValueError, match=words):
        load(*arguments)
    assert_identical(snapshot(target.optimizer), before)
    assert target.optimizer.param_groups == groups


@each_way
def test_a_fresh_optimizer_gets_all_of_the_state(load, tmp_path):
    source, target = start(normuon=True).advance(2), start(normuon=True)
    load(source, target, tmp_path)()
    assert_goes_on(source, target)


def test_a_fresh_state_dict_is_filled_in_place(tmp_path):
    source, target = start().advance(2), start()
    by_template(source, target, tmp_path)
    assert_goes_on(source, target)


@each_way
@pytest.mark.parametrize("keyword", ROUTING)
def test_routing_that_is_not_repeated_goes_on(keyword, load, tmp_path):
    source, target = start(**{keyword: ROUTING[keyword][0]}).advance(2), start().advance(1)
    load(source, target, tmp_path)()
    assert_goes_on(source, target)


@each_way
@pytest.mark.parametrize("keyword", ROUTING)
def test_routing_that_is_contradicted_names_its_keyword(keyword, load, tmp_path):
    source, target = (start(**{keyword: value}).advance(1) for value in ROUTING[keyword])
    assert_refused(target, f"{keyword} gave 'w'", load(source, target, tmp_path))


def test_a_run_can_be_changed_on_purpose():
    source, target = start(lr_scale={"w": 0.1}).advance(2), start(lr_scale={"w": 0.0})
    groups = target.optimizer.state_dict()["param_groups"]
    target.optimizer.load_state_dict(source.optimizer.state_dict() | {"param_groups": groups})
    assert (target.state("momentum_buffer")["w"] == source.state("momentum_buffer")["w"]).all()
    before = target.weights()
    assert (target.advance(1).weights()["w"] == before["w"]).all()


@pytest.mark.parametrize("keyword", VARIANTS)
def test_a_variant_can_be_turned_on_on_purpose(keyword):
    source = start(torch.bfloat16).advance(2)
    target = start(torch.bfloat16, **{keyword: VARIANTS[keyword]})
    groups = target.optimizer.state_dict()["param_groups"]
    target.optimizer.load_state_dict(source.optimizer.state_dict() | {"param_groups": groups})
    source.optimizer.param_groups[0][keyword] = source.optimizer.param_groups[1][keyword] = (
        VARIANTS[keyword]
    )
    assert_goes_on(source, target)


@each_way
def test_a_parameter_that_is_frozen_at_the_resume_keeps_its_state_or_is_named(load, tmp_path):
    source, target = start().advance(2), start()
    target.model.v.requires_grad_(False)
    if load is not by_state_dict:
        assert_refused(target, "'v' was being trained", load(source, target, tmp_path))
        return
    load(source, target, tmp_path)()
    target.model.v.requires_grad_(True)
    assert_goes_on(source, target)


def test_saved_options_may_be_copied_into_the_groups():
    source, target = start().advance(1), start()
    saved = source.optimizer.state_dict()["param_groups"]
    for group, options in zip(source.optimizer.param_groups, saved, strict=True):
        group.update(options, params=group["params"])
    assert source.optimizer.skipped_steps == 0
    by_state_dict(source, target, None)()
    assert_goes_on(source, target)


def test_a_parameter_that_has_moved_opens_through_saved_rules():
    source = start(rules={"v": "adamw", "w": Matrix(split=2)}).advance(2)
    saved, target = source.optimizer.state_dict(), start()
    assert_refused(target, "saved_rules", target.optimizer.load_state_dict, saved)
    target = start(rules=saved_rules(saved))
    target.optimizer.load_state_dict(saved)
    assert_goes_on(source, target)


@each_way
@pytest.mark.parametrize("keyword", VARIANTS)
def test_a_variant_that_is_not_repeated_goes_on_or_is_named(keyword, load, tmp_path):
    source, target = start(torch.bfloat16, **{keyword: VARIANTS[keyword]}), start(torch.bfloat16)
    source.advance(2)
    if load is by_state_dict or keyword == "dion_fraction":  # No tensor is left unread.
        load(source, target, tmp_path)()
        assert_goes_on(source, target)
    else:
        assert_refused(target, f"pass {keyword}=True", load(source, target, tmp_path))


@pytest.mark.parametrize("keyword", ["hyperball", "dion_fraction"])
def test_a_variant_that_the_saved_run_lacks_is_named(keyword):
    source, target = start().advance(1), start(**{keyword: VARIANTS[keyword]})
    assert_refused(target, f"{keyword} was off", by_state_dict(source, target, None))


@pytest.mark.parametrize(
    ("index", "key", "value"),
    [
        (0, "step", torch.tensor(float("nan"))),
        (2, "step", torch.tensor(-1.0)),
        (2, "step", float("inf")),
        (2, "step", torch.ones(3)),
        (0, "step", "3"),
        (0, "step", 0.5),
        (2, "exp_avg_sq", torch.tensor([1.0] * 7 + [-1e-9])),
        (0, "normuon", -torch.ones(8, 1)),
    ],
)
def test_impossible_values_are_refused(index, key, value):
    target = start(normuon=True).advance(1)
    saved = through_a_file(start(normuon=True).advance(2).optimizer.state_dict())
    saved["state"][index][key] = value
    name = "bias" if index else "w"
    assert_refused(target, f"'{name}' has .*{key}", target.optimizer.load_state_dict, saved)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-9], "record.*damaged"),
        (lambda text: json.dumps(json.loads(text) | {"params": []}), "record.*damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "version 99.*Upgrade"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(change, words):
    target = start().advance(1)
    saved = target.optimizer.state_dict()
    saved["param_groups"][0]["skipped_steps"] = change(saved["param_groups"][0]["skipped_steps"])
    assert_refused(target, words, target.optimizer.load_state_dict, saved)


def test_a_float16_momentum_of_an_older_run_is_widened():
    source, target = start().advance(2), start()
    for state in source.optimizer.state.values():
        for x in filter(torch.is_tensor, [state.get("momentum_buffer")]):
            x.copy_(x.half())
    saved = copy.deepcopy(source.optimizer.state_dict())
    for group in saved["param_groups"]:
        group.update(momentum_dtype="float16", skipped_steps=0, eps=1e-15)
    for index in 0, 1:
        saved["state"][index]["momentum_buffer"] = saved["state"][index]["momentum_buffer"].half()
    target.optimizer.load_state_dict(saved)
    assert target.optimizer.param_groups[1]["eps"] == 1e-8
    assert_goes_on(source, target)


def test_a_pickle_names_no_module_of_ours_but_the_optimizers():
    clip = QKClip({"": Attention(1, query="up", key="mix")})
    rules = {"mix.weight": Matrix(split=(5, 6)), "norm.*": "frozen"}
    optimizer = Muon(Net(), torch.tensor(0.1), rules=rules, lr_scale={"up.*": 2.0})
    optimizer.qk_clip = clip
    assert optimizer.state
    pickletools.dis(pickle.dumps(optimizer, protocol=2), text := io.StringIO())
    named = [line.split("'")[1] for line in text.getvalue().splitlines() if " GLOBAL " in line]
    assert [name for name in named if "muon" in name] == ["muon_torch.optimizer Muon"]
    assert pickle.loads(pickle.dumps(optimizer)).qk_clip == clip
