"""The decisions of a trace, on graphs that are written by hand."""

import itertools
import math

import numpy as np
import pytest

from muon_core.matrix import Matrix, View
from muon_core.routing import Param
from muon_core.tracing import Decision, Graph, Op, as_rules, decide


def dense(graph, x, name, width):
    weight = graph.parameter(name, (x.shape[-1], width))
    return graph.product(x, weight, ([len(x.shape) - 1], [0]))


def rearranged(graph, node, entries, rng):
    """Does the same random things to a node and to an array."""
    for _ in range(rng.integers(4)):
        step = rng.integers(3)
        if step == 0:
            order = [*map(int, rng.permutation(entries.ndim))]
            node, entries = graph.transpose(node, order), entries.transpose(order)
        elif step == 1 and entries.ndim > 2:
            axis = int(rng.integers(entries.ndim - 1))
            entries = entries.reshape(*entries.shape[:axis], -1, *entries.shape[axis + 2 :])
            node = graph.reshape(node, entries.shape)
        elif entries.shape[0] in (4, 6):
            entries = entries.reshape(2, -1, *entries.shape[1:])
            node = graph.reshape(node, entries.shape)
    return node, entries


def blocks(matrices):
    """Ignores the order of the rows and of the columns, and which are which."""
    return {frozenset(frozenset(line) for line in (*x.tolist(), *x.T.tolist())) for x in matrices}


def test_a_rule_gives_the_matrices_that_numpy_multiplies_by():
    readable = 0
    for seed in range(400):
        rng, graph = np.random.default_rng(seed), Graph()
        shape = tuple(map(int, rng.choice([2, 3, 4, 6], rng.integers(2, 5))))
        stored = np.arange(math.prod(shape)).reshape(shape)
        weight, entries = rearranged(graph, graph.parameter("w", shape), stored, rng)
        batch = [*range(entries.ndim - 2)]
        x = graph.add(Op.INPUT, (), (*entries.shape[:-2], 5, entries.shape[-2]))
        y = graph.product(x, weight, ([len(batch) + 1], [len(batch)]), (batch, batch))
        head = dense(graph, graph.reshape(y, (1, math.prod(y.shape))), None, 7)
        found = decide(graph, [head]).get("w")
        if found and found.matrix:
            readable += 1
            view = View.of("w", shape, found.matrix)
            slabs = stored.transpose(view.order).reshape(view.slabs, view.fan_out, view.fan_in)
            used = entries.reshape(-1, *entries.shape[-2:])
            assert blocks(itertools.chain(*view.cut(slabs))) == blocks(used), seed
    assert readable > 320


@pytest.mark.parametrize("names", itertools.permutations(["embed", "lm_head", "router"]))
def test_no_name_plays_a_part(names):
    graph = Graph()
    x = graph.add(Op.INPUT, (), (5, 8))
    x = graph.add(Op.MULTIPLY, [x, graph.parameter("gain", (8,))], x.shape)
    for name in names:
        x = dense(graph, x, name, 8)
    found = decide(graph, [x])
    assert [found[name] for name in names] == [
        Decision(Matrix(0, 1), "contracted", reads_input=True),
        Decision(Matrix(0, 1), "contracted"),
        Decision(None, "head"),
    ]


def test_an_unknown_operation_gives_no_decision_and_makes_no_head():
    graph = Graph()
    x = dense(graph, graph.add(Op.INPUT, (), (5, 8)), "before", 4)
    y = graph.add(Op.UNKNOWN, [x, graph.parameter("inside", (4, 4))], x.shape)
    assert {name: x.matrix for name, x in decide(graph, [y]).items()} == {"before": Matrix(0, 1)}


def test_a_graph_may_be_deeper_than_pythons_stack():
    graph = Graph()
    x = graph.add(Op.INPUT, (), (5, 8))
    for i in range(1100):
        x = dense(graph, x, str(i), 8)
    assert [name for name, found in decide(graph, [x]).items() if not found.matrix] == ["1099"]


def test_no_glob_reaches_a_parameter_that_was_not_seen():
    params = [Param(f"layers.{i}.w", (4, 8), "float32", inputs_first=True) for i in range(3)]
    seen = {x.name: Decision(Matrix(0, 1), "contracted") for x in params}
    assert as_rules(seen, params) == {"layers.*.w": "muon"}
    del seen["layers.1.w"]
    seen["layers.2.w"] = Decision(Matrix(1, 0), "contracted")
    assert as_rules(seen, params) == {"layers.0.w": "muon", "layers.2.w": Matrix(1, 0)}
