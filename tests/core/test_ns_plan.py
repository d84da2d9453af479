"""The cost model against the products that the iteration really does."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.shapes import gpt2
from muon_core.coefficients import PRESETS
from muon_core.matrix import Matrix, View
from muon_core.newton_schulz.iteration import newton_schulz, together
from muon_core.newton_schulz.plan import ns_plan, shared_launches, slab_flops
from muon_core.options import Options
from tests.core.support import CountingProducts, examples

sides = st.integers(1, 300) | st.integers(1, 20_000)
platforms = st.sampled_from(["cpu", "torch cpu", "gpu", "tpu"])
keywords = st.fixed_dictionaries(
    {
        "ns_coefficients": st.sampled_from([*PRESETS, (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]),
        "ns_steps": st.none() | st.integers(1, 12),
        "ns_dtype": st.sampled_from([None, "float16", "bfloat16", "float32", "float64"]),
        "ns_method": st.sampled_from(["auto", "standard", "gram"]),
    }
)


def planned(n, m, platform="cpu", kernel=None, **options):
    return ns_plan(n, m, Options(**options).iteration(kernel), platform, "float32")


def lengths(plan):
    return [len(segment) for segment in plan.segments]


def plain_flops(n, m):
    n, m = sorted((n, m))
    return 20 * m * n**2 + 10 * n**3


def by_singular_values(x, rows, preconditioning):
    x = x / np.linalg.norm(x)
    if preconditioning == "aol":
        x = x / np.sqrt(np.abs(x @ x.T).sum(1, keepdims=True))
    elif preconditioning == "schatten":
        x = x / np.sqrt(np.linalg.norm(x @ x.T))
    u, sigma, vt = np.linalg.svd(x, full_matrices=False)
    for a, b, c in rows:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return u * sigma @ vt


def check_against_a_run(n, m, kernel=None, **options):
    iteration, plan = Options(**options).iteration(kernel), planned(n, m, "cpu", kernel, **options)
    x, ops = np.random.default_rng(0).normal(size=(n, m)), CountingProducts(plan.edges)
    (result,) = newton_schulz(x[None], 1e-15, iteration, plan, ops)
    assert ops.flops == plan.flops
    expected = by_singular_values(x, iteration.rows, iteration.preconditioning)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-8)
    return plan


@examples
@given(
    st.integers(1, 12),
    st.integers(0, 60),
    keywords,
    st.sampled_from(["frobenius", "aol", "schatten"]),
)
def test_every_schedule_costs_what_it_says_and_computes_the_polynomials(n, more, options, kind):
    check_against_a_run(n, n + more, preconditioning=kind, **options)


@pytest.mark.parametrize(
    ("n", "m", "kernel"), [(256, 256, None), (390, 800, None), (150, 400, "triton")]
)
def test_so_do_schedules_with_block_triangles(n, m, kernel):
    assert len(check_against_a_run(n, m, kernel).edges) > 2


@pytest.mark.parametrize("kind", ["frobenius", "aol", "schatten"])
def test_and_so_do_schedules_that_work_on_a_mirror_image(kind):
    assert check_against_a_run(12, 600, preconditioning=kind).householder


@examples
@given(sides, sides, platforms, keywords)
def test_a_schedule_runs_each_step_once_over_blocks_that_cover_the_side(n, m, platform, options):
    plan = planned(n, m, platform, **options)
    assert tuple(itertools.chain(*plan.segments)) == Options(**options).iteration().rows
    assert (plan.edges[0], plan.edges[-1]) == (0, min(n, m))
    assert all(start < stop for start, stop in itertools.pairwise(plan.edges))
    assert plan.chunk == 1 or 0 < plan.chunk * n * m <= 2**26
    assert plan == planned(m, n, platform, **options)


@examples
@given(sides, sides, platforms, keywords)
def test_auto_never_costs_more_than_standard_steps(n, m, platform, options):
    auto, standard = (
        planned(n, m, platform, **options | {"ns_method": method})
        for method in ("auto", "standard")
    )
    assert set(lengths(standard)) == {1}
    assert auto.flops <= standard.flops


def test_plain_steps_cost_20_r_plus_10_cubes():
    assert planned(64, 256, ns_method="standard").flops == (20 * 4 + 10) * 64**3


@pytest.mark.parametrize("ratio", [1, 2, 4, 8])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_with_fine_blocks_the_cost_nears_its_floor(ratio, dtype):
    n = 2**14
    plan = planned(n, ratio * n, "gpu", "triton", ns_dtype=dtype)
    restarts = len(plan.segments) - 1
    floor = (3 * ratio + 17 + 3 * (ratio - 1) * restarts) * n**3
    assert floor <= plan.flops <= 1.01 * floor
    assert ratio == 1 or restarts < 4


def test_gpt2s_blocks_take_half_the_flops_of_plain_steps():
    shapes = gpt2().values()
    ours = sum(planned(*shape).flops for shape in shapes)
    assert 1.9 <= sum(plain_flops(*shape) for shape in shapes) / ours <= 2.7


def test_square_matrices_take_standard_steps_unless_gram_is_asked_for():
    assert lengths(planned(768, 768)) == [1] * 5
    assert max(lengths(planned(768, 768, ns_method="gram"))) > 1


@pytest.mark.parametrize("preset", ["polar_express", "you", "deepseek_v4"])
def test_steep_or_long_presets_restart_even_in_float32(preset):
    steps = lengths(planned(768, 3072, ns_coefficients=preset))
    assert 1 < len(steps) < sum(steps)


@examples
@given(sides, sides, platforms, keywords, st.sampled_from(["float16", "bfloat16"]))
def test_in_half_precision_only_the_last_segment_is_long(n, m, platform, options, dtype):
    *earlier, last = lengths(planned(n, m, platform, **options | {"ns_dtype": dtype}))
    assert max(earlier, default=0) <= 2
    assert last <= (3 if dtype == "float16" and earlier and min(n, m) >= 256 else 2)


@pytest.mark.parametrize("kernel", ["plain", "triton"])
@pytest.mark.parametrize(
    ("preset", "float16", "bfloat16"),
    [("original", [2, 3], 3), ("you", [2, 3], 3), ("polar_express", [1, 2, 2], 4)],
)
def test_float16_restarts_once_unless_the_coefficients_are_steep(preset, float16, bfloat16, kernel):
    def steps(n, dtype):
        return lengths(planned(n, 4 * n, "gpu", kernel, ns_coefficients=preset, ns_dtype=dtype))

    assert steps(256, "float16") == steps(4096, "float16") == float16
    assert len(steps(4096, "bfloat16")) == len(steps(255, "float16")) == bfloat16


def test_batches_share_launches_if_they_have_one_short_side_and_fit_one_chunk():
    up, square, keys = (
        planned(*x, "gpu", "triton") for x in [(4096, 14336), (4096,) * 2, (1024, 4096)]
    )
    assert (up.chunk, square.chunk) == (4, 7)
    batches = [(4, up), (2, up), (3, keys), (3, square), (1, up), (1, keys), (9, up), (2, square)]
    shares = [(count / plan.chunk, plan) for count, plan in batches]
    assert shared_launches(shares) == [[0], [1, 3], [2, 5], [4, 7], [6]]


@pytest.mark.parametrize(
    "options", [{"kernel": "plain"}, {"ns_dtype": "float32"}, {"preconditioning": "aol"}], ids=str
)
def test_only_the_kernel_in_half_precision_shares(options):
    plan = planned(64, 256, "gpu", **{"kernel": "triton"} | options)
    assert shared_launches([(0.1, plan), (0.1, plan)]) == [[0], [1]]


def test_matrices_that_iterate_together_each_get_their_own_polynomials():
    plan, random = planned(12, 40, ns_method="gram"), np.random.default_rng(0)
    xs = [random.normal(size=shape) for shape in [(2, 12, 40), (1, 12, 12), (3, 12, 17)]]
    xs = [x / np.linalg.norm(x, axis=(1, 2), keepdims=True) for x in xs]
    ops = CountingProducts(plan.edges)
    done = together(xs, plan, [ops] * 3, lambda xs: np.concatenate([*map(ops.gram, xs)]))
    for x, result in zip(itertools.chain(*xs), itertools.chain(*done), strict=True):
        expected = by_singular_values(x, Options().iteration().rows, "frobenius")
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("preset", PRESETS)
def test_restarts_follow_from_the_coefficients_and_not_from_their_name(preset):
    rows = [list(row) for row in Options(ns_coefficients=preset).iteration().rows]
    assert planned(768, 3072, ns_coefficients=rows) == planned(768, 3072, ns_coefficients=preset)


def test_a_users_gentle_rows_need_no_restart_and_diverging_ones_restart_at_every_step():
    assert lengths(planned(768, 3072, ns_coefficients=(1.5, -0.5, 0.0), ns_steps=8)) == [8]
    assert lengths(planned(768, 3072, ns_coefficients=(30.0, -1.0, 50.0))) == [1] * 5


def test_the_platform_chooses_the_type_unless_the_user_or_float64_does():
    auto, chosen = Options().iteration(), Options(ns_dtype="bfloat16").iteration()
    for platform, dtype in {"cpu": "float32", "gpu": "float16", "tpu": "bfloat16"}.items():
        assert ns_plan(8, 8, auto, platform, "bfloat16").dtype == dtype
        assert ns_plan(8, 8, auto, platform, "float64").dtype == "float64"
        assert ns_plan(8, 8, chosen, platform, "float64").dtype == "bfloat16"


def test_a_reproducible_schedule_is_the_same_on_every_platform():
    cpu, gpu = (planned(2048, 8192, platform, reproducible=True) for platform in ("cpu", "gpu"))
    assert cpu == dataclasses.replace(gpu, chunk=cpu.chunk)


def test_a_slab_costs_the_sum_of_its_matrices():
    view = View.of("w", (3, 48, 20), Matrix(2, 1, split=(16, 4, 4), interleave=2))
    expected = planned(32, 20).flops + 2 * planned(8, 20).flops
    assert slab_flops(view, Options().iteration(), "cpu", "float32") == expected
