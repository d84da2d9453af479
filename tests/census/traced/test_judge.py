"""The judge passes right routes, catches planted mistakes, and counts each failure in its place."""

import types

import jax.numpy as jnp
import pytest
import torch
from torch import nn

from muon_core.matrix import View
from muon_torch import Matrix
from tests.census.specimen import Either, Jax, Torch, specimen
from tests.census.traced import judge, report, twins, verdict

LABELS = {
    "0.weight": Either("muon"),
    "2.weight": Matrix((1, 2), 0, split=2),
    "5.weight": "adamw",
}


def network():
    layers = nn.Conv1d(3, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3, groups=2), nn.ReLU()
    return Torch(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10)), torch.randn(2, 3, 8))


@pytest.mark.parametrize(
    ("rules", "wrong", "tolerated", "split"),
    [
        ({}, [], 0, 0),
        ({"0.weight": "adamw"}, [], 1, 0),
        ({"2.weight": Matrix()}, ["2.weight"], 0, 0),
        ({"2.weight": Matrix(split=4)}, [], 0, 1),
        ({"0.weight": Matrix(0, (1, 2))}, ["0.weight"], 0, 0),
        ({"2.weight": "adamw"}, ["2.weight"], 0, 0),
        ({"5.weight": "muon"}, ["5.weight"], 0, 0),
        ({"5.bias": "frozen"}, ["5.bias"], 0, 0),
    ],
)
def test_planted_routes(rules, wrong, tolerated, split):
    model = twins.of(network())
    verdicts = verdict.from_decisions(model.decisions(), model.routes())
    score = judge.score(model, rules | {"0.weight": rules.get("0.weight", "muon")}, verdicts)
    assert (list(score.wrong), score.tolerated, score.split) == (wrong, tolerated, split)
    assert (score.tensors, score.open_tensors) == (3, 1)


@pytest.mark.parametrize(
    ("matrices", "is_right"),
    [([(4, 24, 16)], True), ([(8, 12, 16)], True), ([(1, 96, 16)], False), ([(4, 16, 24)], False)],
)
@pytest.mark.parametrize(
    "view",
    [
        View.of("stacked", (4, 16, 24), Matrix(1, 2)),
        View.of("packed", (16, 96), Matrix(0, 1, split=4)),
        View.of("interleaved", (16, 96), Matrix(0, 1, split=4, interleave=24)),
    ],
)
def test_a_stack_is_taken_matrix_by_matrix(view, matrices, is_right):
    stack = verdict.Verdict(view, "experts")
    assert stack.allows(types.SimpleNamespace(rule="muon", matrices=matrices)) == is_right


@pytest.mark.parametrize(
    ("changed", "wrong"),
    [
        ({}, []),
        ({"5.weight": "unused"}, []),
        ({"5.weight": "muon"}, ["5.weight"]),
        ({"2.weight": Matrix((1, 2), 0, split=4)}, ["2.weight"]),
    ],
)
def test_trace_is_scored_against_labels(changed, wrong):
    result = judge.examine("a/b", specimen(network, labels=LABELS | changed))
    assert list(result.trace_by_labels.wrong) == wrong


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"0.weight": "muon"}, "2.weight has no label"), (LABELS | {"7.*": "muon"}, "match no")],
)
def test_labels_must_fit(labels, message):
    result = judge.examine("a/b", specimen(network, labels=labels))
    assert message in result.misfit
    assert result.trace_by_labels is None


def test_a_head_on_the_raw_input_may_have_either_rule():
    model = twins.of(Torch(nn.Linear(8, 4), torch.ones(2, 8)))
    verdicts = verdict.from_decisions(model.decisions(), model.routes())
    scores = [judge.score(model, {"weight": rule}, verdicts) for rule in ("adamw", "muon")]
    assert [(score.outcome, score.tolerated) for score in scores] == [("right", 0), ("right", 1)]


def test_a_jax_label_has_its_outputs_last():
    @specimen(labels={"a": "muon", "b": "adamw"})
    def model():
        params = {"a": jnp.ones((8, 16)), "b": jnp.ones((16, 4))}
        return Jax(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], params, jnp.ones((2, 8)))

    score = judge.examine("a/b", model).trace_by_labels
    assert (score.outcome, score.tensors) == (judge.RIGHT, 2)


def test_another_forward_keeps_the_names_and_may_call_the_model():
    case = network()
    model = twins.of(Torch(case.model, *case.inputs, forward=lambda net, x: net(x).softmax(-1)))
    assert model.decisions()["5.weight"].matrix is None


def test_failures_are_counted_apart(monkeypatch):
    broken = judge.examine("a/broken", specimen(lambda: Torch(nn.Linear(3, 4), torch.ones(5))))
    right = judge.examine("a/right", specimen(network, labels=LABELS))
    monkeypatch.setattr(twins.InTorch, "trace", lambda self: 1 / 0)
    untraced = judge.examine("a/untraced", specimen(network))
    text = report.render("half", [broken, right, untraced])
    assert "Do not build or run:\n  a/broken: RuntimeError" in text
    assert "trace raises:\n  a/untraced: ZeroDivisionError" in text
    totals = [line.split()[1:] for line in text.splitlines() if line.startswith("  all")]
    assert totals == [["2", "1", "1", "0"], *[["1", "1", "0", "0"]] * 2]
    assert "Of 3 models in half, the defaults are right for 1," in text
    assert "1 do not run, and trace raises for 1." in text
