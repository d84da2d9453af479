"""The fine-tuning benchmark reports what it ran, here on tiny random models."""

import json
import math
import types

import pytest
import torch

from benchmarks.finetune import __main__ as cli
from benchmarks.finetune import report, tasks
from benchmarks.finetune.training import Result, Run, train
from tests.torch_twin.hf import tiny


def cells(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")][2:]


def test_the_table_has_means_spreads_and_the_best_rates():
    losses = {"AdamW": [(3, 5), (1, 2), (0, math.nan)], "Muon": [(6, 6), (5, 4), (2, 3)]}
    results = {
        Run("model", "full", name, rate, 10, seed): Result(loss, seed, rate, len(name))
        for name, rows in losses.items()
        for rate, row in zip((0.1, 0.2, 0.4), rows, strict=True)
        for seed, loss in enumerate(row)
    }
    table = report.table(results)
    assert cells(table) == [
        ["0.1", "4.000 ± 1.414", "6.000 ± 0.000", "0.50, 0.50", "0.10, 0.10", "5.00, 4.00"],
        ["0.2", "**1.500 ± 0.707**", "4.500 ± 0.707", "0.50, 0.50", "0.20, 0.20", "5.00, 4.00"],
        ["0.4", "diverged", "**2.500 ± 0.707**", "0.50, 0.50", "0.40, 0.40", "5.00, 4.00"],
    ]
    assert "Muon's best rate is at an end" in table and "AdamW's best" not in table


class Slope(torch.nn.Module):
    """A matrix whose gradient is always the same, beside a frozen one."""

    def __init__(self, gradient):
        super().__init__()
        self.up, self.down = (torch.nn.Linear(4, 4, bias=False) for _ in range(2))
        torch.nn.init.zeros_(self.up.weight)
        self.down.requires_grad_(False)
        self.gradient = gradient

    def forward(self, input_ids, labels):
        return types.SimpleNamespace(loss=labels * (self.up.weight * self.gradient).sum())


def test_steps_are_measured_in_units_of_the_rate():
    def measure(optimizer, gradient):
        ones = torch.ones(3)
        task = tasks.Task(Slope(gradient), ones, ones, ones, torch.tensor([1.0, 2.0, 6.0]))
        return train(task, Run("slope", "full", optimizer, 0.01, 20, 0))

    # Two steps of warm-up and 18 of decay add up to ten full rates. The held-out labels average 3.
    travel = 3 * 10 * 0.01
    assert measure("AdamW", torch.ones(4, 4)) == pytest.approx((-16 * travel, 1, 1, 1), rel=1e-4)

    value = 0.5  # Each singular value of the identity, over its Frobenius norm.
    for _ in range(5):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    expected = (-4 * 0.4 * value * travel, 0.2 * value, 1 / 4, 0.2 * value)
    assert measure("Muon", torch.eye(4)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"], ids=["tied", "untied"])
def test_a_cut_vocabulary_keeps_the_logits_of_its_tokens(architecture):
    model, tokens = tiny.build(architecture).eval(), torch.tensor([[40, 3, 1, 17, 3]])
    expected = model(tokens).logits[..., [1, 3, 17, 40]]
    renumbered = tasks.keep_only_used_tokens(model, tokens)
    torch.testing.assert_close(model(renumbered).logits, expected)


def test_no_held_out_window_is_trained_on_and_each_has_its_module(tmp_path, monkeypatch):
    count = len(tasks.MODULES) * tasks.TOKENS_PER_MODULE

    def positions_for_tokens(model, windows):
        return torch.arange(count).view(len(windows), -1)

    monkeypatch.setattr(tasks, "keep_only_used_tokens", positions_for_tokens)
    task = tasks.load(tiny.save("bert", tmp_path, cls_token="\1"))
    inputs = torch.cat([task.inputs, task.held_out_inputs])
    assert inputs.flatten().sort().values.equal(torch.arange(count))
    labels = torch.cat([task.labels, task.held_out_labels])
    assert labels.equal(inputs[..., 0] // tasks.TOKENS_PER_MODULE)


def test_a_study_prints_its_runs_and_resumes(tmp_path, capsys):
    models = [
        tiny.save("gpt_neox", tmp_path / "neox"),
        tiny.save("bert", tmp_path / "bert", cls_token="\1"),
    ]
    out = tmp_path / "runs.jsonl"
    command = ["--models", *models, "--rates=0.01", "--steps=10", "--seeds=1", f"--out={out}"]
    cli.main(command)
    printed, lines = capsys.readouterr().out, out.read_text().splitlines(keepends=True)
    losses = [result["loss"] for _, result in map(json.loads, lines)]
    rows = [cells(table)[0] for table in printed.split("held-out loss")[1:]]
    assert [cell for row in rows for cell in row[1:3]] == [f"**{x:.3f}**" for x in losses]
    assert len(set(losses)) == 8
    start = float(printed.split("from ")[1].split()[0])
    assert max(losses[2:4]) < min(losses[:2]) and max(losses[:2]) < start

    out.write_text("".join(lines[:-1]))
    cli.main(command)
    assert capsys.readouterr().out == printed
    assert out.read_text() == "".join(lines)


@pytest.mark.parametrize("flag", ["--steps=9", "--seeds=0", "--rates=0", "--models=mine"])
def test_a_study_that_cannot_run_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        cli.parse_arguments([flag])
    assert "error: give --" in capsys.readouterr().err
