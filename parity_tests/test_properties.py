"""Shapes, layouts and options drawn by Hypothesis; the draws are the same on every run."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from muon_parity import gradients, oracle
from muon_parity.oracle import Rule
from muon_parity.problem import Problem
from parity_tests.support import (
    FIVE_STEP_PRESETS,
    FLOAT64,
    PRESETS,
    assert_parity,
    float32_limit,
    slow,
)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


@st.composite
def parameters(draw):
    """A shape and its rule: any axes in any order, with batches and splits."""
    sizes = st.integers(2, 5)
    interleave = draw(st.integers(1, 2))
    split = draw(st.one_of(st.integers(1, 3), st.lists(sizes, min_size=2, max_size=3).map(tuple)))
    interleave = 1 if split == 1 else interleave
    fan_out = interleave * (sum(split) if isinstance(split, tuple) else split * draw(sizes))
    factor = draw(st.sampled_from([n for n in range(1, fan_out) if fan_out % n == 0]))
    outputs = [fan_out] if factor == 1 else [factor, fan_out // factor]
    inputs = draw(st.lists(st.integers(2, 9), min_size=1, max_size=2))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    lengths = outputs + inputs + batch
    axes = draw(st.permutations(range(len(lengths))))
    shape = tuple(lengths[axes.index(axis)] for axis in range(len(lengths)))
    rule = Rule(
        outputs=tuple(sorted(axes[: len(outputs)])),
        inputs=tuple(axes[len(outputs) : len(outputs) + len(inputs)]),
        split=split,
        interleave=interleave,
        decay=draw(st.booleans()),
    )
    return shape, rule


@st.composite
def triples(draw):
    """A user's own row: between the convergent quintic and the steep default one."""
    mix = draw(st.floats(0, 1))
    gentle, steep = (1.875, -1.25, 0.375), oracle.PRESETS["original"][0]
    return tuple(mix * a + (1 - mix) * b for a, b in zip(steep, gentle, strict=True))


own_coefficients = st.one_of(
    triples(), st.lists(triples(), min_size=1, max_size=5), st.just((1.5, -0.5, 0.0))
)
common_options = {
    "momentum": st.sampled_from([0.0, 0.5, 0.95, 0.99]),
    "nesterov": st.booleans(),
    "weight_decay": st.sampled_from([0.0, 0.1, 1.0]),
    "scaling": st.sampled_from(list(oracle.SCALINGS)),
    "ns_method": st.sampled_from(["auto", "standard", "gram"]),
}
any_options = st.fixed_dictionaries(
    common_options
    | {
        "ns_coefficients": st.one_of(st.sampled_from(PRESETS), own_coefficients),
        "ns_steps": st.one_of(st.none(), st.integers(1, 9)),
        "normuon": st.booleans(),
        "cautious_weight_decay": st.booleans(),
        "preconditioning": st.sampled_from(["frobenius", "aol", "schatten"]),
    }
)
five_step_options = st.fixed_dictionaries(
    common_options
    | {"ns_coefficients": st.one_of(st.sampled_from(FIVE_STEP_PRESETS), own_coefficients)}
)
counts = pytest.mark.parametrize("count", [5, slow(60)])


@counts
def test_any_layout_and_options_in_float64(count):
    @examples(count)
    @given(st.lists(parameters(), min_size=1, max_size=2), any_options, st.integers(0, 99))
    def check(drawn, options, seed):
        shapes = {f"p{index}": shape for index, (shape, _) in enumerate(drawn)}
        rules = {f"p{index}": rule for index, (_, rule) in enumerate(drawn)}
        problem = Problem.random(shapes, rules, seed=seed)
        assert_parity(problem, FLOAT64, dtype="float64", **options)

    check()


@counts
def test_any_matrix_and_gradient_in_float32(count):
    sides = st.floats(1, 8).map(lambda power: math.floor(2**power))

    @examples(count)
    @given(sides, sides, st.sampled_from(list(gradients.KINDS)), five_step_options)
    def check(rows, columns, kind, options):
        problem = Problem.random({"w": (rows, columns)}, kind=kind)
        assert_parity(problem, float32_limit(kind), **options)

    check()
