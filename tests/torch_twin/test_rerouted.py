"""A stored run goes on as it was routed, directly or through `saved_rules`."""

import functools
import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from muon_torch import Matrix, Muon, saved_rules
from tests.release import in_torch, problem
from tests.release.rerouted import MODELS, TorchRun
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import assert_identical, snapshot

pytestmark = [pytest.mark.stored, pytest.mark.filterwarnings("ignore:torch.distributed is")]
FOLDERS = problem.rerouted_folders(MODELS)
FILES = {"state_dict": "state_dict.pt", "distributed": "distributed", "interop": "run.safetensors"}
FIRST = problem.RELEASES[0] / "rerouted"
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=problem.short)


def was_read_by_layers(folder):
    return folder.parts[-3:-1] in {("release_1", "rerouted"), ("release_2", "ruled")}


def has_moved(folder):
    if folder.name == "placed":
        return True
    return was_read_by_layers(folder) and (folder.name == "mlp" or folder == FIRST / "moved")


def own_rules(folder):
    return problem.ROUTINGS[folder.parent.name].get("rules")


def resume(folder, source, sharded=False, **keywords):
    return problem.assert_resumes(
        functools.partial(TorchRun, folder.name, sharded, **keywords), source, folder
    )


@each_folder
@pytest.mark.parametrize("source", ["state_dict", "distributed", "pickle"])
def test_the_same_program_resumes_unless_a_parameter_has_moved(folder, source):
    keywords = problem.ROUTINGS[folder.parent.name]
    if source == "pickle" or not has_moved(folder):
        resume(folder, source, **keywords)
        return
    run = TorchRun(folder.name, **keywords)
    names = [group["param_names"] for group in run.optimizer.param_groups]
    # Torch asks a distributed checkpoint for our keys before we can look.
    error = {
        "state_dict": (ValueError, "saved_rules"),
        "distributed": (BaseException, "Missing key"),
    }
    with pytest.raises(error[source][0], match=error[source][1]):
        getattr(run, f"from_{source}")(folder)
    assert [group["param_names"] for group in run.optimizer.param_groups] == names
    assert not any(key[1] != "weight" for key in snapshot(run.optimizer))


@each_folder
@pytest.mark.parametrize("source", FILES)
def test_saved_rules_open_every_format(folder, source):
    keywords = {"rules": saved_rules(folder / FILES[source], own_rules(folder))}
    if source == "interop" and was_read_by_layers(folder) and folder.name == "refined":
        keywords["no_decay"] = ["*.bias"]  # These files do not record the decays.
    resume(folder, source, **keywords)


def _on_more_ranks():
    for folder in FOLDERS:
        resume(
            folder,
            "distributed",
            True,
            rules=saved_rules(folder / "distributed", own_rules(folder)),
        )


def test_saved_rules_open_a_distributed_checkpoint_on_more_ranks():
    run_on_ranks(_on_more_ranks, 3)


def test_saved_rules_read_a_loaded_tree_and_keep_the_runs_own_matrices():
    tree = torch.load(FIRST / "moved" / "state_dict.pt", weights_only=True)
    rules = saved_rules({"run": tree}, {"conv.weight": Matrix(split=2)})
    assert {name: rule for name, rule in rules.items() if rule != "adamw"} == {
        "conv.weight": Matrix(split=2),
        "mix.weight": "muon",
        "gate_up_proj.weight": "muon",
        "actor.weight": "muon",
    }
    assert rules["fc.weight"] == "adamw"


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("flat", [True, False])
def test_saved_rules_read_a_group_that_has_both_rules(flat, is_recorded, tmp_path):
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False), "b": nn.Linear(4, 4)})
    optimizer = Muon([("a.weight", model.a.weight)])
    optimizer.add_param_group({"params": model.b.parameters()})
    assert optimizer.param_groups[-1]["use_muon"] is None
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    _, state = get_state_dict(model, optimizer, options=options)
    for group in () if is_recorded else [state] if flat else state["param_groups"]:
        group.update({key: 0 for key in group if key.endswith("skipped_steps")})
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path, no_dist=True)
    muon = Matrix(1, 0) if is_recorded else "muon"
    expected = {"a.weight": muon, "b.weight": muon, "b.bias": "adamw"}
    assert saved_rules(tmp_path) == expected | ({} if is_recorded else {"**": "auto"})


def test_saved_rules_say_what_they_need(tmp_path):
    with pytest.raises(ValueError, match=r"no param_groups of muon_torch\.Muon"):
        saved_rules(torch.optim.SGD(nn.Linear(2, 2).parameters()).state_dict())
    with pytest.raises(ValueError, match=r"no \.metadata"):
        saved_rules(tmp_path)
    layer = nn.Linear(4, 4, bias=False)
    with pytest.raises(ValueError, match=r"several optimizers.*'weight'"):
        saved_rules([Muon(layer, rules={"*": rule}).state_dict() for rule in ("muon", "adamw")])


def test_a_split_that_rests_on_the_programs_rules_is_pointed_out():
    folder = problem.RELEASES[1] / "rerouted" / "moved"  # It had no rules, and split the weight.
    with pytest.warns(UserWarning, match="whether 'gate_up_proj.weight' was split.*on whole"):
        TorchRun("moved", **problem.ROUTINGS["ruled"]).from_state_dict(folder)
    with warnings.catch_warnings(action="error"):
        resume(folder, "state_dict", rules={"*.bias": "adamw", "gate_up*t": Matrix(split=2)})


def test_saved_rules_show_that_a_run_had_no_rules_or_asked_for_the_defaults():
    folder = problem.RELEASES[1] / "rerouted" / "placed"
    with pytest.warns(UserWarning, match="on split, which is right if the run had no rules"):
        resume(folder, "state_dict", rules=saved_rules(folder / "state_dict.pt"))
    with warnings.catch_warnings(action="error"):
        resume(
            folder, "state_dict", rules=saved_rules(folder / "state_dict.pt", {"mixing": "auto"})
        )


@pytest.mark.parametrize("release", problem.RELEASES, ids=problem.label)
def test_a_split_in_a_groups_own_rules_stays(release):
    def build():
        run = in_torch.Run("default")
        run.optimizer = Muon([{"params": run.model, "rules": in_torch.RULES}], problem.RATE)
        return run

    problem.assert_resumes(build, "state_dict", release / "torch_default")


def test_a_run_keeps_its_routing_through_a_second_checkpoint():
    first, second = TorchRun("refined"), TorchRun("refined")
    first.from_state_dict(FIRST / "refined")
    second.advance(range(1))  # It has bound the default routes already.
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    problem.assert_moved_as_recorded(second.advance(), FIRST / "refined" / "next.npz")


@pytest.mark.parametrize("way", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_other_forms_of_a_state_dict_bring_its_routing(way):
    old, run = TorchRun("refined"), TorchRun("refined")
    old.from_state_dict(FIRST / "refined")
    options = StateDictOptions(**{way: True})
    torch.save(get_state_dict(old.model, old.optimizer, options=options), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    given = {"model_state_dict": weights, "optim_state_dict": state, "options": options}
    set_state_dict(run.model, run.optimizer, **given)
    assert_identical(snapshot(run.optimizer), snapshot(old.optimizer))
    problem.assert_moved_as_recorded(run.advance(), FIRST / "refined" / "next.npz")
