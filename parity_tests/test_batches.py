"""A matrix gets the same update however it is batched, and whichever way it lies in memory."""

import numpy as np
import pytest
import torch

import muon_torch
from muon_core.newton_schulz.plan import ns_plan
from muon_core.options import Options
from muon_parity import oracle
from muon_parity.oracle import Rule
from muon_parity.problem import Problem
from parity_tests.support import GAUSSIAN, assert_parity, slow

LAYOUTS = {"out_in": Rule(inputs=1, outputs=0), "in_out": Rule(inputs=0, outputs=1)}


def many(count, shapes, layouts, steps):
    cases = {
        f"{layout}.{rows}x{columns}.{i}": ((rows, columns), LAYOUTS[layout])
        for layout in layouts
        for rows, columns in shapes
        for i in range(count)
    }
    shapes, rules = ({name: case[k] for name, case in cases.items()} for k in (0, 1))
    return Problem.random(shapes, rules, steps=steps)


@pytest.mark.parametrize("options", [{}, {"preconditioning": "aol", "normuon": True}], ids=str)
def test_wide_tall_and_square_matrices_in_either_layout(options):
    problem = many(2, [(12, 40), (40, 12), (12, 12)], LAYOUTS, steps=2)
    assert_parity(problem, GAUSSIAN, weight_decay=0.1, **options)


@pytest.mark.parametrize(("count", "shape"), [(11, (16, 16384)), slow(9, (1024, 512))], ids=str)
@pytest.mark.slow
def test_several_chunks_and_a_rest(count, shape):
    assert_parity(many(count, [shape], ["in_out"], steps=1), GAUSSIAN)


def test_lanes_of_unequal_length():
    assert ns_plan(32, 1024, Options().iteration(), "cpu", "float32").chunk == 32
    assert_parity(many(19, [(32, 1024)], ["in_out"], steps=1), GAUSSIAN)


@pytest.mark.slow
def test_stacks_of_many_large_matrices():
    assert_parity(many(9, [(8, 2**16), (16, 2**15)], ["out_in"], steps=1), GAUSSIAN)


@pytest.mark.parametrize("compiled", [False, True])
def test_orthogonalize_leaves_its_argument_alone(compiled):
    x = torch.arange(24.0).reshape(4, 6)
    function = muon_torch.orthogonalize
    (torch.compile(function, backend="eager") if compiled else function)(x)
    np.testing.assert_array_equal(x, np.arange(24.0).reshape(4, 6))


@pytest.mark.parametrize("shape", [(64, 97), (200, 300)], ids=str)
def test_an_earlier_chunk_leaves_no_trace(shape):
    plan = ns_plan(*shape, Options().iteration(), "torch cpu", "float32")
    x = torch.randn(2 * plan.chunk + 1, *shape, generator=torch.Generator().manual_seed(0))
    x[: plan.chunk] = np.nan
    rest = muon_torch.orthogonalize(x)[plan.chunk :]
    assert oracle.relative_error(rest, oracle.orthogonalize(x[plan.chunk :])) < GAUSSIAN


@pytest.mark.parametrize("neighbour", [0.0, 1e30, np.nan])
def test_a_neighbour_in_the_batch_changes_no_bit(neighbour):
    x = torch.randn(2, 64, 97, generator=torch.Generator().manual_seed(0))
    expected = muon_torch.orthogonalize(x)[0]
    x[1] *= neighbour
    np.testing.assert_array_equal(muon_torch.orthogonalize(x)[0], expected)
