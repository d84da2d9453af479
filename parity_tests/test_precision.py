"""Accuracy at the sizes where the iteration changes its schedule, and in half precision."""

import functools
import hashlib
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import muon_jax
import muon_torch
from muon_core.options import Options
from muon_parity import gradients, oracle
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Rule, as_float64, relative_error
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver
from parity_tests.support import (
    FIVE_STEP_PRESETS,
    FLOAT64,
    GAUSSIAN,
    ILL_CONDITIONED,
    PRESETS,
    assert_parity,
    each_twin,
    every_kind,
    float32_limit,
    slow,
)

pytestmark = pytest.mark.codegen

# Eight times the spacing of each type's numbers at 1.
CONSTANT_FLOOR = {"float32": 2.0**-20, "float16": 2.0**-7, "bfloat16": 2.0**-4}


@pytest.fixture(scope="module", autouse=True)
def one_decomposition_for_each_matrix():
    """The oracle would decompose the same large matrices again for every preset, twin and type."""
    svd, known = np.linalg.svd, {}

    @functools.wraps(svd)
    def remembering(x, **options):
        key = x.shape, hashlib.sha256(x.tobytes()).digest()
        if key not in known:
            known[key] = svd(x, **options)
        return known[key]

    with mock.patch.object(np.linalg, "svd", remembering):
        yield


def largest_singular_value(x):
    return np.linalg.eigvalsh(x @ x.T if len(x) <= len(x.T) else x.T @ x)[-1] ** 0.5


def orthogonalize(twin, x, **options):
    if twin.name == "jax":
        return as_float64(jax.jit(functools.partial(muon_jax.orthogonalize, **options))(x))
    return as_float64(muon_torch.orthogonalize(torch.tensor(x), **options))


@functools.cache
def inputs_and_reference(shape, preset):
    x = np.stack([draw(shape, 1, 0)[0] for draw in gradients.KINDS.values()])
    return x, oracle.orthogonalize(x, preset)


def assert_auto_is_as_good_as_standard(twin, x, expected, names, floor=0.0, **options):
    auto = orthogonalize(twin, x, ns_method="auto", **options)
    standard = orthogonalize(twin, x, ns_method="standard", **options)
    for name, ours, plain, exact in zip(names, auto, standard, expected, strict=True):
        assert np.isfinite(ours).all(), name
        assert largest_singular_value(ours) < 1.5, name
        allowed = max(4 * relative_error(plain, exact), floor)
        if name == "constant":
            # All entries share one rounding error, so the standard steps can be exact by luck.
            allowed = max(allowed, CONSTANT_FLOOR[options.get("ns_dtype", "float32")])
        assert relative_error(ours, exact) <= allowed, name


@pytest.mark.parametrize(
    ("shape", "preset"),
    [
        *(((128, 512), preset) for preset in FIVE_STEP_PRESETS),
        ((601, 257), "original"),
        slow((512, 800), "original"),
        *(
            slow(shape, preset)
            for shape in [(256, 256), (511, 2000), (512, 512), (768, 3072), (1024, 1536)]
            for preset in FIVE_STEP_PRESETS
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_float32_at_larger_sizes(shape, preset):
    assert_parity(every_kind(shape, 1), float32_limit, ns_coefficients=preset)


@each_twin
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((512, 800), {}),
        ((2000, 128), {"ns_coefficients": "polar_express"}),
        slow((768, 3072), {}),
        slow((768, 3072), {"reproducible": True}),
        slow((8192, 512), {}),
        slow((255, 2000), {"ns_coefficients": "polar_express", "ns_method": "standard"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_equal_rows_or_columns_keep_the_float32_limit(shape, options, twin):
    """They make long sums of equal terms, whose rounding errors all point one way."""
    left, right = (np.random.default_rng(side).normal(size=side) for side in shape)
    pairs = [(left**0, right**0), (left**0, right), (left, right**0), (np.sign(left), right)]
    x = np.stack([np.outer(*pair) for pair in pairs]).astype(np.float32)
    gain = oracle.orthogonalize([[1.0]], options.get("ns_coefficients", "original")).item()
    for result, given in zip(orthogonalize(twin, x, **options), as_float64(x), strict=True):
        assert relative_error(result, gain * given / np.linalg.norm(given)) < ILL_CONDITIONED


@each_twin
@pytest.mark.parametrize("kind", ["frobenius", "aol", "schatten"])
def test_in_a_long_matrix_zeros_stay_zero_and_faint_rows_stay_accurate(kind, twin):
    """NorMuon would raise any noise in them to full size."""
    x = gradients.gaussian((16, 600), 2)
    x[0, 3], x[0, :, 5], x[1] = 0, 0, 0
    x[0, 7] *= 1e-5
    result = orthogonalize(twin, x, preconditioning=kind)
    assert not result[x == 0].any()
    expected = oracle.orthogonalize(x[0], preconditioning=kind)
    assert relative_error(result[0], expected) < GAUSSIAN
    assert relative_error(result[0, 7], expected[7]) < GAUSSIAN


@each_twin
def test_the_zeros_around_separate_blocks_stay_zero(twin):
    """Cautious weight decay would take the sign of any noise there."""
    x = gradients.gaussian((16, 1200), 1)[0]
    x[:8, :600] = x[8:, 600:] = 0
    result = orthogonalize(twin, x)
    assert not result[x == 0].any()
    assert relative_error(result, oracle.orthogonalize(x)) < GAUSSIAN


@pytest.mark.parametrize(
    ("shape", "preset"),
    [((128, 512), "polar_express"), slow((257, 601), "original"), slow((768, 3072), "you")],
    ids=str,
)
def test_float64_at_larger_sizes(shape, preset):
    assert_parity(every_kind(shape, 1), FLOAT64, dtype="float64", ns_coefficients=preset)


def peers_error(x, preset):
    """That of the usual standard steps, which round every result to bfloat16."""
    rows, y = Options(ns_coefficients=preset).iteration().rows, torch.tensor(x).bfloat16()
    y = y.mT if x.shape[0] > x.shape[1] else y

    def rounded(wide):
        return wide.bfloat16().float()

    y = (y / y.norm()).float()
    for a, b, c in rows:
        gram = rounded(y @ y.mT)
        y = rounded(a * y + rounded(b * gram + c * gram @ gram) @ y)
    return relative_error(y.mT if x.shape[0] > x.shape[1] else y, oracle.orthogonalize(x, preset))


def assert_float16_is_within_its_limits(twin, x, expected, names, preset, **options):
    ours = orthogonalize(twin, x, ns_dtype="float16", ns_coefficients=preset, **options)
    for name, given, result, exact in zip(names, x, ours, expected, strict=True):
        assert largest_singular_value(result) <= 1.05 * largest_singular_value(exact), name
        if name == "real" and preset in FIVE_STEP_PRESETS:
            assert relative_error(result, exact) <= peers_error(given, preset) / 2


@pytest.mark.parametrize("twin", [TorchDriver, slow(JaxDriver)])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "shape", [(256, 264), slow((128, 136)), slow((64, 64)), slow((512, 2048))], ids=str
)
def test_float16_has_half_the_peers_error_and_no_large_singular_value(shape, preset, twin):
    """Nearly square matrices at the least side of a schedule are its hardest."""
    x, expected = inputs_and_reference(shape, preset)
    assert_float16_is_within_its_limits(
        twin, x, expected, gradients.KINDS, preset, ns_method="gram"
    )


@pytest.mark.parametrize("twin", [TorchDriver, slow(JaxDriver)])
@pytest.mark.parametrize(
    ("ns_dtype", "preset"), [*(("bfloat16", x) for x in PRESETS), ("float16", "deepseek_v4")]
)
@pytest.mark.parametrize("shape", [(128, 512), slow((64, 64)), slow((512, 2048))], ids=str)
def test_bfloat16_and_ten_steps_are_within_4x_of_standard(shape, ns_dtype, preset, twin):
    """Ten steps orthogonalize the rounding of a singular input itself, under any schedule."""
    x, expected = inputs_and_reference(shape, preset)
    options = {"ns_dtype": ns_dtype, "ns_coefficients": preset}
    assert_auto_is_as_good_as_standard(twin, x, expected, gradients.KINDS, **options)


@each_twin
@pytest.mark.parametrize(("ns_dtype", "limit"), [("float16", 4e-3), ("bfloat16", 4e-2)])
def test_half_precision_is_really_used_and_close_on_gaussian_input(ns_dtype, limit, twin):
    x = gradients.gaussian((64, 192), 1)
    error = relative_error(orthogonalize(twin, x, ns_dtype=ns_dtype), oracle.orthogonalize(x))
    assert limit / 40 < error < limit


@each_twin
@pytest.mark.parametrize(
    ("ns_dtype", "limit"), [("float32", GAUSSIAN), ("float16", 4e-3), ("bfloat16", 4e-2)]
)
@pytest.mark.parametrize("shape", [(64, 97), slow((193, 400))], ids=str)
def test_coefficients_that_are_zero(shape, ns_dtype, limit, twin):
    rows = [(1.5, -0.5, 0), (1.25, 0, -0.25), (1.5, 0, 0), (1.5, -0.5, 0), (1.5, -0.5, 0)]
    x = gradients.gaussian(shape, 1)
    result = orthogonalize(twin, x, ns_dtype=ns_dtype, ns_coefficients=rows)
    assert relative_error(result, oracle.orthogonalize(x, rows)) < limit


@each_twin
@pytest.mark.slow
def test_ten_steps_in_float32_are_within_4x_of_standard(twin):
    x, expected = inputs_and_reference((128, 512), "deepseek_v4")
    assert_auto_is_as_good_as_standard(
        twin, x, expected, gradients.KINDS, ILL_CONDITIONED, ns_coefficients="deepseek_v4"
    )


@pytest.fixture(scope="module")
def distilgpt2_gradients():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer(np.linalg.svd.__doc__, truncation=True, return_tensors="pt").input_ids
    model(tokens, labels=tokens).loss.backward()
    block = model.transformer.h[3].named_parameters()
    return {name: weight.grad.numpy() for name, weight in block if weight.ndim == 2}


@pytest.mark.slow
@pytest.mark.parametrize("preset", FIVE_STEP_PRESETS)
def test_float32_on_a_pretrained_models_gradients(distilgpt2_gradients, preset):
    problem = Problem(
        params={name: np.zeros_like(grad) for name, grad in distilgpt2_gradients.items()},
        rules=dict.fromkeys(distilgpt2_gradients, Rule(inputs=0, outputs=1)),
        grads=[distilgpt2_gradients],
    )
    assert_parity(problem, ILL_CONDITIONED, ns_coefficients=preset)


@pytest.mark.slow
@each_twin
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("ns_dtype", ["float16", "bfloat16"])
def test_half_precision_on_a_pretrained_models_gradient(
    distilgpt2_gradients, ns_dtype, preset, twin
):
    x = distilgpt2_gradients["mlp.c_fc.weight"][None]
    expected, options = oracle.orthogonalize(x, preset), {"ns_coefficients": preset}
    if ns_dtype == "float16":
        assert_float16_is_within_its_limits(twin, x, expected, ["real"], preset)
    if ns_dtype == "bfloat16" or preset not in FIVE_STEP_PRESETS:
        assert_auto_is_as_good_as_standard(twin, x, expected, ["mlp"], ns_dtype=ns_dtype, **options)
