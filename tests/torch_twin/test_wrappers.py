"""What trainers and wrappers do to an optimizer: its groups, its state and its checkpoints."""

import copy
import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

from muon_torch import Muon, compat
from tests.trainers import support
from tests.trainers.support import OPTIONS, RATE, STEPS, Net, batch


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).backward()
        optimizer.step()
    return support.weights(model)


def halfway(**options):
    """Returns a new model and optimizer with the weights after two steps, and the saved state."""
    model = Net()
    optimizer = Muon(model, RATE, **OPTIONS, **options)
    train(model, optimizer, range(2))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return model, Muon(model, RATE, **OPTIONS, **options), saved


def test_bare_parameters_are_routed_as_their_model():
    model = Net()
    optimizer = Muon(model.parameters(), RATE, rules={"up.weight": "muon"}, **OPTIONS)
    support.assert_same(train(model, optimizer, range(STEPS)), support.by_the_oracle())


def test_a_part_of_a_model_is_routed_as_in_the_whole():
    model = Net()
    assert Muon(model.out.parameters()).param_groups[0]["param_names"] == ["out.weight", "out.bias"]


def test_bare_parameters_in_no_module_name_the_remedy():
    with pytest.raises(ValueError, match=r"no module was found.*'param1'.*use_muon"):
        Muon([nn.Parameter(torch.ones(4, 4)), nn.Parameter(torch.ones(4))])


def test_a_state_whose_keys_became_strings_loads():
    model, optimizer, saved = halfway()
    saved = {
        "state": {str(k): x for k, x in saved["state"].items()},
        "param_groups": saved["param_groups"],
    }
    optimizer.load_state_dict(
        saved | {"param_groups": json.loads(json.dumps(saved["param_groups"]))}
    )
    support.assert_same(train(model, optimizer, range(2, STEPS)), support.by_the_oracle())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda saved: saved["state"].pop(1), "'mix.weight' has lost its"),
        (lambda saved: saved["state"][0].pop("normuon"), "'up.weight' has lost its normuon"),
        (lambda saved: saved["state"][4].pop("step"), "has lost its step"),
        (lambda saved: saved["state"].update({99: saved["state"][0]}), "entry 99 belongs to no"),
        (lambda saved: saved.pop("state"), "needs a dict with 'state' and 'param_groups'"),
    ],
)
def test_a_damaged_state_raises_and_changes_nothing(damage, words):
    model, optimizer, saved = halfway(normuon=True)
    train(model, optimizer, range(1))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    damage(saved)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("other", [Net().state_dict(), None, "optimizer.pt"], ids=type)
def test_another_kind_of_argument_is_named(other):
    with pytest.raises(ValueError, match="needs a dict with 'state'"):
        Muon(Net()).load_state_dict(other)


def emptied(saved):
    saved = copy.deepcopy(saved)
    saved["state"] = {}
    return saved


def test_an_empty_entry_starts_anew_and_a_gap_in_an_older_state_is_pointed_out():
    model, optimizer, saved = halfway()
    saved["state"][0] = {}
    optimizer.load_state_dict(saved)
    assert model.up.weight not in optimizer.state
    del saved["state"][0]
    optimizer.load_state_dict(emptied(saved))
    assert len(optimizer.state) == 0
    for group in saved["param_groups"]:
        group["skipped_steps"] = 0
    with pytest.warns(UserWarning, match=r"no entry for \['up.weight'\]"):
        optimizer.load_state_dict(dict(saved))


def test_a_wrappers_own_state_is_kept_and_resumed():
    model = Net()
    first = Muon(model, RATE, **OPTIONS)
    first.state["mode"] = "train"
    for param in model.parameters():
        first.state[param]["slow"] = param.detach().clone()
    train(model, first, range(2))
    second = Muon(model, RATE, **OPTIONS)
    second.load_state_dict(first.state_dict())
    support.assert_same(train(model, second, range(2, STEPS)), support.by_the_oracle())
    assert second.state["mode"] == "train"
    assert torch.equal(second.state[model.up.weight]["slow"], Net().up.weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_on_another_pipeline_split(tmp_path):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)

    def stages(model, cut):
        children = list(model.named_children())
        parts = [nn.ModuleDict(children[:cut]), nn.ModuleDict(children[cut:])]
        rules = {"embed.*": "adamw", "out.*": "adamw", "mix.weight": "muon"}
        return [(x, Muon(x, RATE, rules=rules, strict_rules=False, **OPTIONS)) for x in parts]

    def state_of(split):
        states = (distributed.get_optimizer_state_dict(*stage, options=options) for stage in split)
        return {key: value for state in states for key, value in state.items()}

    def run(split, steps):
        for step in steps:
            model.zero_grad()
            model(batch(step)).backward()
            for _, optimizer in split:
                optimizer.step()
        model.zero_grad()

    model = Net()
    run(before := stages(model, 3), range(2))
    dcp.save(state_of(before), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(loaded := state_of(after := stages(model, 4)), checkpoint_id=tmp_path, no_dist=True)
    for stage in after:
        distributed.set_optimizer_state_dict(*stage, loaded, options=options)
    run(after, range(2, STEPS))
    support.assert_same(support.weights(model), support.by_the_oracle())


@pytest.mark.parametrize("other", ["none", "trains it", "freezes it too"])
def test_a_loss_scale_leaves_the_gradients_of_frozen_parameters_too(other):
    model, unscaled, scaler = Net(), Net(), torch.amp.GradScaler("cpu")
    optimizer = Muon(model, rules={"up.*": "frozen"})
    others = [torch.optim.SGD(model.up.parameters(), lr=0.0)] if other == "trains it" else []
    if other == "freezes it too":
        optimizer = Muon(model, rules={"up.*": "frozen", "out.*": "frozen"})
        others = [Muon(model, rules={"out.*": "adamw", "*": "frozen"})]
    for step in range(2):
        for net in unscaled, model:
            net.zero_grad()
        unscaled.load_state_dict(model.state_dict())
        unscaled(batch(step)).backward()
        scaler.scale(model(batch(step))).backward()
        for each in optimizer, *others:
            scaler.unscale_(each)
        norms = [nn.utils.clip_grad_norm_(x.parameters(), 1.0) for x in (model, unscaled)]
        torch.testing.assert_close(*norms)
        scaler.step(optimizer)
        scaler.update()
    assert len(optimizer.param_groups) == 2 and torch.equal(model.up.weight, Net().up.weight)


def test_both_halves_answer_to_their_name_and_are_told_apart():
    optimizer = Muon([{"params": Net(), "name": "body"}])
    optimizer.load_state_dict(saved := optimizer.state_dict())
    names = [group["name"] for group in optimizer.param_groups]
    assert [{"body": 1}[name] for name in names] == [1, 1]
    assert sorted(f"{name}" for name in set(names)) == ["body/adamw", "body/muon"]
    assert {type(group["name"]) for group in saved["param_groups"]} == {str}
    torch.save(optimizer.param_groups, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[1]["name"] == "body"


def test_a_models_parameters_are_routed_alike_whatever_is_around_it():
    model = Net()
    around = nn.ModuleDict({"student": model, "critic": nn.Linear(29, 3)})
    names = [group["param_names"] for group in Muon(around.student.parameters()).param_groups]
    assert names == [group["param_names"] for group in Muon(model).param_groups]


@pytest.mark.parametrize("capturable", [False, True])
def test_a_group_says_whether_it_is_capturable(capturable):
    optimizer = Muon(Net(), capturable=capturable)
    optimizer.load_state_dict(optimizer.state_dict())
    for group in (*optimizer.param_groups, *copy.deepcopy(optimizer).param_groups):
        assert group["capturable"] is group.get("capturable") is capturable
    assert "capturable" not in optimizer.state_dict()["param_groups"][0]
    torch.save(optimizer.param_groups, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0]["use_muon"]


@pytest.mark.filterwarnings("error")
def test_steps_inside_the_backward_pass():
    model = Net()
    for name, param in model.named_parameters():
        rule = {"*": "adamw"} if name in support.RULES else None
        optimizer = Muon(
            [(name, param)] if param.ndim > 1 else [param], RATE, rules=rule, **OPTIONS
        )
        param.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    for step in range(STEPS):
        model(batch(step)).backward()
    support.assert_same(support.weights(model), support.by_the_oracle())


def test_a_float16_momentum_is_refused():
    with pytest.raises(ValueError, match=r"momentum_dtype='float16'.*bfloat16"):
        Muon(Net(), momentum_dtype="float16")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("change", ["twice", "appended"])
def test_the_drop_in_takes_a_group_as_the_original_does(change):
    moved = []
    for kind, options in (torch.optim.Muon, {}), (compat.Muon, {"ns_dtype": "bfloat16"}):
        model = Net()
        a, b = model.up.weight, model.mix.weight
        optimizer = kind([a, b, a] if change == "twice" else [a], lr=RATE, **options)
        optimizer.param_groups[0]["params"] += [b] * (change == "appended")
        for step in range(2):
            torch.manual_seed(step)
            a.grad, b.grad = torch.randn_like(a), torch.randn_like(b)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        moved.append([a - Net().up.weight, b - Net().mix.weight])
    for theirs, ours in zip(*moved, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()  # Both round to bfloat16.


def test_the_drop_ins_ns_dtype_is_the_type_of_the_products():
    def step(kind, **options):
        weight = nn.Parameter(torch.zeros(6, 9))
        weight.grad = torch.arange(54.0).sin().reshape(6, 9).square()
        kind([weight], lr=1.0, weight_decay=0.0, eps=1e-7, **options).step()
        return weight

    half = step(compat.Muon, ns_dtype="bfloat16")
    assert torch.equal(half, step(Muon, ns_dtype="bfloat16", scaling="original"))
    assert not torch.equal(half, step(compat.Muon))
