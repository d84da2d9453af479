"""The step benchmark: its arithmetic, and the whole command on tiny shapes. No time is judged."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import shapes
from benchmarks.step import report
from benchmarks.step.compare import Comparison, Row
from benchmarks.step.contenders import CONTENDERS

ROOT = Path(__file__).parents[2]


def elements(model):
    return sum(map(math.prod, model.values()))


def run_benchmark(folder, stem, *options, **environment):
    command = [sys.executable, "-m", "benchmarks.step", "--quick", "--output", folder, *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} | environment
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (folder / f"{stem}.md").read_text()
    (result,) = json.loads((folder / f"{stem}.json").read_text())["results"]
    return result, done.stdout


def test_shape_sets_have_the_sizes_of_their_models():
    assert elements(shapes.gpt2()) == 12 * 12 * 768**2
    embeddings, gains = 2 * 128_256 * 4096, 65 * 4096
    assert elements(shapes.llama3_8b()) + embeddings + gains == 8_030_261_248
    assert elements(shapes.llama3_1b()) + 128_256 * 2048 + 33 * 2048 == 1_235_814_400


def test_tables_pair_rounds_and_rank_only_peers_of_equal_precision():
    def row(name, seconds, dtype="float32"):
        framework, role = CONTENDERS[name].framework, CONTENDERS[name].role
        figures = {"error": 3e-6, "peak_bytes": 2_000_000, "compile_seconds": 0.0}
        return Row(name, framework, role, "cpu", dtype, dtype == "float32", 1e9, seconds, **figures)

    rows = [
        row("muon_torch", [1.0, 2.0, 9.0]),
        row("muon_jax+triton", []),  # not installed
        row("dense", [3.0, 8.0, 9.0]),  # 3x round by round, though the medians differ 4x
        row("optax.contrib.muon", [2.0, 4.0, 18.0]),
        row("torch.optim.Muon", [0.1], "bfloat16"),
        row("torch.optim.AdamW", [0.1, 0.1, 0.1]),
    ]
    text = report.comparison_tables([Comparison("Model", rows, {"cpu": [1e9, 1e9, 1e9]})])
    assert (
        "| muon_torch | float32 | 2,000 | 1,000 to 9,000 |  | 3.00x | 3e-06 | 1.0 | 50% |" in text
    )
    assert "2.00x the speed of the fastest peer, `optax.contrib.muon`, and 3.00x that of" in text
    assert "| torch.optim.Muon | bfloat16 (not equal precision) |" in text


def test_on_a_card_the_table_has_the_hosts_time_and_the_share_of_the_dense_rate():
    times = [0.02, 0.02], [0.003, 0.005]
    row = Row("muon_torch", "torch", "twin", "gpu", "float16", True, 9e12, *times, 1e-2, 0, 0.0)
    text = report.comparison_tables([Comparison("Model", [row], {"gpu": [6e14, 6e14]})])
    columns, _, cells = (x.split(" | ") for x in text.splitlines() if x.startswith("|"))
    table = dict(zip(columns, cells, strict=True))
    assert (table["host, ms"], table["share of dense rate"]) == ("4.00", "75%")


@pytest.mark.slow
def test_every_contender_makes_its_update_at_the_stated_precision(tmp_path):
    options = ("--shapes", "moe", "--repeats", "2", "--only", *CONTENDERS, "--patience", "1e6")
    result, _ = run_benchmark(tmp_path, "step", *options, TRITON_INTERPRET="1")
    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows) == list(CONTENDERS)
    weight_bytes = 4 * elements(shapes.mixture_of_experts(1, 32, 12, 3))
    for name, row in rows.items():
        if name in ("dion", "muon_jax+triton") and not row["seconds"]:
            assert row["note"] == "not run: it is not installed"
            continue
        assert len(row["seconds"]) == 2, row
        assert all(0 < x <= y for x, y in zip(row["host_seconds"], row["seconds"], strict=True))
        if row["role"] == "scale":
            assert 2 * weight_bytes <= row["peak_bytes"] < 4 * weight_bytes, row
            continue
        assert row["peak_bytes"] > weight_bytes, row
        if name in ("torch.optim.Muon", "dion"):
            assert not row["equal_precision"]
            assert 1e-3 < row["error"] < 0.2
        else:
            assert 0 < row["error"] < (1e-3 if "reproducible" in name else 1e-4), row
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_peer_beyond_patience_is_listed_but_not_run(tmp_path):
    options = ("--shapes", "gpt2", "--repeats", "1", "--patience", "0", "--real-gradients")
    result, text = run_benchmark(tmp_path, "step", *options, "--only", "torch.optim.Muon", "dense")
    assert [len(row["seconds"]) for row in result["rows"]] == [1, 0]
    assert 0 < result["rows"][0]["error"] < 1e-4
    assert "`torch.optim.Muon`: not run: it forces bfloat16" in text


@pytest.mark.slow
def test_depth_study_covers_both_twins_and_the_compiler(tmp_path):
    study, text = run_benchmark(tmp_path, "depth", "--depth", "1", "--repeats", "1")
    runs = [(run["name"], run["layers"]) for pair in study["runs"] for run in pair]
    assert runs == [("muon_jax", 1), ("muon_jax", 10), ("muon_torch", 1), ("muon_torch", 10)]
    assert all(run["workspace_bytes"] > 0 for pair in study["runs"] for run in pair)
    assert set(study["compile_seconds"]) == {"muon_jax", "optax.contrib.muon"}
    assert "| muon_torch | 1 to 10 |" in text
