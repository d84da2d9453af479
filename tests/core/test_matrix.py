"""How a `Matrix` rule reads a parameter."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muon_core.matrix import Matrix, View
from tests.core.support import examples


@st.composite
def views(draw):
    split = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=4)))
    interleave = draw(st.integers(1, 3))
    outputs = draw(st.sampled_from([[sum(split) * interleave], [interleave, sum(split)]]))
    inputs = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    sizes = outputs + inputs + draw(st.lists(st.integers(1, 3), max_size=2))
    axes = draw(st.permutations(range(len(sizes))))
    shape = tuple(sizes[axes.index(axis)] for axis in range(len(sizes)))
    negative = [axis - len(sizes) for axis in axes[len(outputs) : len(outputs + inputs)]]
    return View.of("w", shape, Matrix(negative, axes[: len(outputs)], split, interleave))


def numbered(view):
    return np.arange(math.prod(view.shape)).reshape(view.shape)


def as_slabs(view, x):
    return x.transpose(view.order).reshape(view.slabs, view.fan_out, view.fan_in)


def by_indexing(view, x):
    """Lists the matrices, reading one element at a time."""
    owners = [i for _ in range(view.interleave) for i, n in enumerate(view.split) for _ in range(n)]
    batch = [axis for axis in range(x.ndim) if axis not in view.inputs + view.outputs]

    def positions(axes):
        return [dict(zip(axes, at, strict=True)) for at in np.ndindex(*(x.shape[a] for a in axes))]

    def read(at):
        return x[tuple(at[axis] for axis in range(x.ndim))]

    return [
        [
            [read(slab | row | column) for column in positions(view.inputs)]
            for row, owner in zip(positions(view.outputs), owners, strict=True)
            if owner == index
        ]
        for slab in positions(batch)
        for index in range(len(view.split))
    ]


@examples
@given(views())
def test_cut_gives_the_matrices_and_join_gives_the_parameter_back(view):
    x = numbered(view)
    pieces = view.cut(as_slabs(view, x))
    assert [piece.shape for piece in pieces] == view.matrices
    assert sorted(m for piece in pieces for m in piece.tolist()) == sorted(by_indexing(view, x))
    joined = view.join(pieces, np.concatenate).reshape(view.sizes(view.order))
    np.testing.assert_array_equal(joined.transpose(view.inverse), x)


@examples
@given(views())
def test_each_element_gets_the_scale_of_its_own_matrix(view):
    scales = np.broadcast_to(view.scale("spectral"), view.shape)
    for matrix in map(np.array, by_indexing(view, scales)):
        np.testing.assert_allclose(matrix, math.sqrt(matrix.shape[0] / matrix.shape[1]))


@examples
@given(views())
def test_one_slab_has_the_same_matrices_and_each_row_has_one_neuron(view):
    assert [(n * view.slabs, *sides) for n, *sides in view.slab.matrices] == view.matrices
    neurons = np.arange(view.slabs * view.fan_out).reshape(view.neuron_shape)
    rows = as_slabs(view, np.broadcast_to(neurons, view.shape))
    assert (rows == rows[..., :1]).all()


@pytest.mark.parametrize(
    ("shape", "matrix", "matrices"),
    [
        ((5, 4, 6), Matrix(inputs=1, outputs=2), [(5, 6, 4)]),
        ((3, 3, 4, 8), Matrix(inputs=(0, 1, 2), outputs=3), [(1, 8, 36)]),
        ((64, 10), Matrix(1, 0, split=8), [(8, 8, 10)]),
        ((768, 10), Matrix(1, 0, split=(512, 128, 128)), [(1, 512, 10), (2, 128, 10)]),
        ((16, 10), Matrix(1, 0, split=(4, 2, 2), interleave=2), [(1, 8, 10), (2, 4, 10)]),
        ((16, 10), Matrix(1, 0, split=2, interleave=8), [(2, 8, 10)]),
    ],
)
def test_the_documented_rules(shape, matrix, matrices):
    assert View.of("w", shape, matrix).matrices == matrices


@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        (Matrix(0, 2), "out of range"),
        (Matrix(-3, 1), "out of range"),
        (Matrix(1, -1), "appears twice"),
        (Matrix(1, 0, split=5), "5 equal blocks cannot cover 24"),
        (Matrix(1, 0, split=(4, 4, 2), interleave=2), "covers 20 outputs"),
    ],
)
def test_a_rule_that_does_not_fit_names_the_parameter(matrix, words):
    with pytest.raises(ValueError, match=rf"'attn.qkv' of shape \(24, 8\).*{words}"):
        View.of("attn.qkv", (24, 8), matrix)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"inputs": 0}, "one side only"),
        ({"inputs": (), "outputs": 0}, "inputs="),
        ({"inputs": 0, "outputs": 1.0}, "outputs=1.0"),
        ({"split": 0}, "split=0"),
        ({"split": (4, -1)}, "split="),
        ({"split": "4"}, "split='4'"),
        ({"interleave": 0}, "interleave=0"),
    ],
)
def test_a_malformed_rule_raises(keywords, words):
    with pytest.raises(ValueError, match=words):
        Matrix(**keywords)


def test_a_rule_is_plain_hashable_data_that_prints_as_it_is_written():
    matrix = Matrix(np.int64(1), [0], split=[4, np.int32(2)])
    assert repr(matrix) == "Matrix(inputs=1, outputs=(0,), split=(4, 2))"
    assert {matrix} == {Matrix(inputs=1, outputs=(0,), split=(4, 2))}
