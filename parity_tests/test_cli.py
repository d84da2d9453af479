"""The `muon-parity` command."""

import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys

import pytest

from muon_parity import checks, cli, mesh
from muon_parity.checks import Check
from muon_parity.mesh import in_jax
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver

SMALL = ["--size", "8", "--steps", "2"]


@pytest.fixture
def one_check(monkeypatch):
    monkeypatch.setattr(cli, "CHECKS", [Check({})])


def uninstall(monkeypatch, *modules):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name in modules else find_spec(name, *a),
    )


def spoil_torch(monkeypatch, factor):
    step = TorchDriver.step
    monkeypatch.setattr(
        TorchDriver,
        "step",
        lambda self, *args: {name: factor * update for name, update in step(self, *args).items()},
    )


def test_every_check_passes_for_the_torch_twin(capsys):
    assert cli.main([*SMALL, "--only", "torch"]) == 0
    assert f"{len(checks.CHECKS)} of {len(checks.CHECKS)} checks passed" in capsys.readouterr().out


def test_float64_checks_need_no_global_x64(monkeypatch):
    monkeypatch.setattr(cli, "CHECKS", [Check({"dtype": "float64", "ns_steps": 1}, limit=1e-10)])
    assert cli.main([*SMALL, "--only", "jax"]) == 0


@pytest.mark.slow
@pytest.mark.codegen
def test_the_command_with_its_defaults():
    output = subprocess.check_output([sys.executable, "-m", "muon_parity.cli"], text=True)
    assert output.count(" ok\n") == len(checks.CHECKS)
    assert "jax vs torch" in output


def test_the_table_has_versions_and_every_pair(one_check, capsys):
    assert cli.main(SMALL) == 0
    output = capsys.readouterr().out
    for words in ["optax 0.", "torch 2.", "jax vs torch", "jax vs oracle", "torch vs oracle"]:
        assert words in output
    (row,) = (line.split() for line in output.splitlines() if line.startswith("baseline"))
    assert all(0 < float(error) < 2e-5 for error in row[2:5])
    assert row[5:] == ["2e-05", "ok"]


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_a_mismatch_exits_with_1(factor, one_check, monkeypatch, capsys):
    spoil_torch(monkeypatch, factor)
    assert cli.main([*SMALL, "--only", "torch"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_reproducible_twins_may_not_differ_at_all():
    check = Check({"reproducible": True}, limit=1e-3)
    assert check.passes({("jax", "torch"): 0.0, ("jax", "oracle"): 1e-4})
    assert not check.passes({("jax", "torch"): 1e-12, ("jax", "oracle"): 1e-4})


def test_a_check_that_raises_fails_without_hiding_the_rest(monkeypatch, capsys):
    monkeypatch.setattr(cli, "CHECKS", [Check({"scaling": "wrong"}), Check({})])
    assert cli.main([*SMALL, "--only", "torch"]) == 1
    output = capsys.readouterr().out
    assert "ERROR ValueError" in output
    assert "1 of 2 checks passed" in output


def test_a_device_without_float64_leaves_those_checks_out(monkeypatch, capsys):
    monkeypatch.setattr(cli, "CHECKS", [Check({"reproducible": True}), Check({})])
    monkeypatch.setattr(TorchDriver, "platform", staticmethod(lambda: "mps"))
    assert cli.main([*SMALL, "--only", "torch"]) == 0
    output = capsys.readouterr().out
    assert "not run: no float64 on mps" in output
    assert "1 of 1 checks passed" in output


@pytest.mark.parametrize(("missing", "present"), [("jax", "torch"), ("torch", "jax")])
def test_one_twin_is_held_against_the_oracle(missing, present, one_check, monkeypatch, capsys):
    uninstall(monkeypatch, missing)
    assert cli.main(SMALL) == 0
    output = capsys.readouterr().out
    assert f"muon-twins[{missing}]" in output
    assert f"{present} vs oracle" in output
    assert "jax vs torch" not in output


@pytest.mark.parametrize(
    ("missing", "argv"), [(["optax", "torch"], []), (["torch"], ["--only", "torch"])]
)
def test_checking_nothing_is_not_a_success(missing, argv, monkeypatch, capsys):
    uninstall(monkeypatch, *missing)
    assert cli.main(argv) == 2
    assert "nothing was checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv",
    [
        ["--size", "9"],
        ["--size", "2"],
        ["--steps", "0"],
        ["--torch-device", "abacus"],
        ["--match", "abacus"],
    ],
)
def test_a_bad_argument_is_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    error = capsys.readouterr().err
    assert f"argument {argv[0]}" in error
    assert repr(argv[1]) in error


@pytest.mark.parametrize(
    ("argv", "flag", "remedy"),
    [
        (["--match", "mesh"], "--mesh", "Add --mesh"),
        (["--quick", "--match", "normuon"], "--quick", "Leave --quick out\n"),
    ],
)
def test_the_flag_that_hides_the_matching_rows_is_named(argv, flag, remedy, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    error = capsys.readouterr().err
    assert f"argument {flag}:" in error
    assert remedy in error


def labels(output):
    return [line[:45].strip() for line in output.splitlines() if line.endswith(" ok")]


def test_quick_runs_the_main_rows(capsys):
    assert cli.main([*SMALL, "--only", "torch", "--quick"]) == 0
    main = ["baseline", "baseline", "ns_dtype=None", "reproducible=True"]
    assert labels(capsys.readouterr().out) == main


def test_match_picks_rows_by_options_or_gradients(capsys):
    assert cli.main([*SMALL, "--only", "torch", "--match", "DION", "--match", "rank one"]) == 0
    dion = ["dion_fraction=0.25", "dion_fraction=0.25, normuon=True"]
    assert labels(capsys.readouterr().out) == ["baseline", *dion]


def test_rows_that_cannot_run_are_not_a_success(monkeypatch):
    monkeypatch.setattr(TorchDriver, "platform", staticmethod(lambda: "mps"))
    assert cli.main([*SMALL, "--only", "torch", "--match", "float64"]) == 2


def test_the_rows_of_a_mesh_are_sharded():
    problem = Problem.random({"w": (8, 8)})
    for name, shard in {"FSDP x TP": (4, 4), "HSDP": (4, 8)}.items():
        weight = in_jax.driver(mesh.LAYOUTS[name], "Auto")(problem.params).weights["w"]
        assert [x.data.shape for x in weight.addressable_shards] == [shard] * mesh.SIZE


@pytest.mark.slow
@pytest.mark.codegen
def test_the_mesh_against_real_ranks():
    command = [sys.executable, "-m", "muon_parity.cli", *SMALL, "--mesh", "--match", "explicit"]
    environment = {k: x for k, x in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    output = subprocess.check_output(command, text=True, env=environment)
    assert len(labels(output)) == 4
    (exact,) = (line.split() for line in output.splitlines() if "reproducible" in line)
    assert exact[-5] == "0"


@pytest.mark.slow
def test_an_error_on_the_ranks_ends_them_and_fails_its_row(monkeypatch, capsys):
    monkeypatch.setattr(mesh, "CHECKS", [("HSDP", "Auto", Check({"scaling": "wrong"}))])
    assert cli.main([*SMALL, "--only", "torch", "--mesh", "--match", "mesh"]) == 1
    assert re.search(r"ERROR RuntimeError: on rank \d: .*scaling", capsys.readouterr().out)
    assert not multiprocessing.active_children()
