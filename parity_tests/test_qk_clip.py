"""QK-Clip for each kind of attention, and the helper that measures the logits."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
import torch

import muon_jax
import muon_torch
from muon_parity import oracle
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Oracle, Rule
from muon_parity.problem import Problem
from parity_tests.support import GAUSSIAN, TWINS, assert_close, each_twin

WIDTH, HEADS, DIM, ROTARY = 10, 4, 3, 2
ONE_STEP = {"ns_steps": 1}  # Compiles fastest, and clipping does not depend on the iteration.
SEPARATE = {"query": "q", "key": "k"}


@dataclasses.dataclass(frozen=True)
class Kind:
    """An attention layer: the keywords of `Attention`, and the rows of each projection."""

    keywords: dict
    rows: dict

    @property
    def kv_heads(self):
        return self.keywords.get("kv_heads", HEADS)

    def shapes(self):
        weights = {f"attn.{name}.weight": (rows, WIDTH) for name, rows in self.rows.items()}
        return weights | {f"attn.{name}.bias": (rows,) for name, rows in self.rows.items()}

    def for_the_oracle(self):
        keywords = {
            key: {f"attn.{value}.weight": 0, f"attn.{value}.bias": 0}
            if isinstance(value, str)
            else value
            for key, value in self.keywords.items()
        }
        return {"attn": oracle.Attention(HEADS, **keywords)}

    def heads(self, outputs):
        """Each query head's q and k, as (..., heads, dim), from the projections' outputs."""

        def cut(x, count):
            return x.reshape(*x.shape[:-1], count, -1)

        group = HEADS // self.kv_heads
        if self.keywords.get("interleaved"):
            blocks = cut(cut(outputs["qkv"], self.kv_heads), group + 2)
            q, k = blocks[..., :group, :].reshape(len(blocks), HEADS, DIM), blocks[..., group, :]
        elif "qkv" in outputs:
            blocks = cut(outputs["qkv"], HEADS + 2 * self.kv_heads)
            q, k = blocks[:, :HEADS], blocks[:, HEADS : HEADS + self.kv_heads]
        else:
            q, k = cut(outputs["q"], HEADS), cut(outputs["k"], self.kv_heads)
        if "rotary_k" in outputs:
            shared = outputs["rotary_k"][:, None].repeat(HEADS, axis=1)
            k = np.concatenate([k[..., :DIM], shared], axis=-1)
        return q, k.repeat(group, axis=1)

    def max_logits(self, params, x):
        outputs = {
            n: x @ params[f"attn.{n}.weight"].T + params[f"attn.{n}.bias"] for n in self.rows
        }
        return np.einsum("qhd,khd->hqk", *self.heads(outputs)).max(axis=(1, 2))


KINDS = {
    "multi-head": Kind(SEPARATE, {"q": 12, "k": 12, "v": 12}),
    "grouped": Kind(SEPARATE | {"kv_heads": 2}, {"q": 12, "k": 6}),
    "fused": Kind({"qkv": "qkv"}, {"qkv": 36}),
    "fused grouped": Kind({"qkv": "qkv", "kv_heads": 2}, {"qkv": 24}),
    "interleaved": Kind({"qkv": "qkv", "interleaved": True}, {"qkv": 36}),
    "interleaved grouped": Kind({"qkv": "qkv", "interleaved": True, "kv_heads": 2}, {"qkv": 24}),
    "latent": Kind(SEPARATE | {"rotary_dim": ROTARY}, {"q": 20, "k": 28, "rotary_k": ROTARY}),
}
MULTI_HEAD = KINDS["multi-head"]


def clipping(twin, problem, keywords, threshold=100.0, glob="attn", **options):
    layer = twin.package.Attention(**{"heads": HEADS} | keywords)
    qk_clip = twin.package.QKClip({glob: layer}, threshold=threshold)
    return twin(problem.params, problem.rules, qk_clip=qk_clip, **ONE_STEP | options)


@each_twin
@pytest.mark.parametrize("name", KINDS)
def test_clipped_heads_peak_at_the_threshold_and_the_rest_keep_their_bits(name, twin):
    kind = KINDS[name]
    problem = Problem.random(kind.shapes(), steps=1)
    x = 100 * np.random.default_rng(0).normal(size=(9, WIDTH))
    before = kind.max_logits(problem.params, x)
    peaks = before.reshape(kind.kv_heads, -1).max(axis=1)
    threshold = float(np.median(peaks))

    driver = clipping(twin, problem, kind.keywords, threshold, learning_rate=0.0)
    moved = driver.step(problem.grads[0], {"attn": before.astype(np.float32)})

    after = kind.max_logits(driver.params, x).reshape(kind.kv_heads, -1).max(axis=1)
    np.testing.assert_allclose(after, np.minimum(peaks, threshold), rtol=1e-5)
    reference = Oracle(problem.params, attention=kind.for_the_oracle(), threshold=threshold)
    expected = reference.step({}, {"attn": before})
    assert_close([driver.params], [reference.params], 1e-6)
    chex.assert_trees_all_equal(*(jax.tree.map(lambda x: x != 0, m) for m in (moved, expected)))


@pytest.mark.parametrize("name", ["grouped", "interleaved", "latent"])
def test_clipping_follows_the_update_and_takes_the_maximum_over_micro_batches(name):
    kind, options = KINDS[name], {"learning_rate": 0.1, "weight_decay": 0.1, **ONE_STEP}
    problem = Problem.random(kind.shapes(), steps=5)
    maxima = np.random.default_rng(0).uniform(0, 160, (5, 2, HEADS)).astype(np.float32)
    optimizers = [clipping(twin, problem, kind.keywords, **options) for twin in TWINS]
    optimizers += [
        Oracle(problem.params, problem.rules, attention=kind.for_the_oracle(), **options)
    ]
    in_jax, in_torch, expected = (
        [
            optimizer.step(grads, [{"attn": seen} for seen in micro_batches])
            for grads, micro_batches in zip(problem.grads, maxima, strict=True)
        ]
        for optimizer in optimizers
    )
    for one, other in [(in_jax, expected), (in_torch, expected), (in_jax, in_torch)]:
        assert_close(one, other, GAUSSIAN)


LAYOUTS = {  # The kernel's name, shape and rule; the bias's shape and output axes; the layer axis.
    "dense kernel": ("kernel", (WIDTH, 12), Rule(inputs=0, outputs=1), (12,), 0, None),
    "flax heads": ("kernel", (WIDTH, 4, 3), Rule(inputs=0, outputs=(1, 2)), (4, 3), (0, 1), None),
    "per-head muon": ("weight", (12, WIDTH), Rule(split=HEADS), (12,), 0, None),
    "adamw": ("weight", (12, WIDTH), Rule("adamw"), (12,), 0, None),
    "scanned": ("weight", (2, 12, WIDTH), Rule(inputs=2, outputs=1), (2, 12), 1, 0),
    "scanned on axis 1": ("kernel", (WIDTH, 2, 4, 3), Rule(inputs=0, outputs=(2, 3)), None, (), 1),
}


@each_twin
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, twin):
    leaf, shape, rule, bias_shape, bias_axes, layer_axis = LAYOUTS[layout]
    shapes, rules, axes = {}, {}, {}
    for role, module in SEPARATE.items():
        name, bias = f"attn.{module}.{leaf}", f"attn.{module}.bias"
        shapes[name], rules[name], axes[role] = shape, rule, {name: rule.outputs}
        if bias_shape:
            shapes[bias], rules[bias], axes[role][bias] = bias_shape, Rule("adamw"), bias_axes
    problem = Problem.random(shapes, rules, steps=1)
    maxima = np.float32([[400, 3, 900, 50], [20, 1600, 100, 101]])
    max_logits = {"attn": maxima[0] if layer_axis is None else maxima}

    layer = oracle.Attention(HEADS, layer_axis=layer_axis or 0, **axes)
    reference = Oracle(problem.params, problem.rules, 0.1, attention={"attn": layer}, **ONE_STEP)
    driver = clipping(twin, problem, SEPARATE, learning_rate=0.1)
    updates = driver.step(problem.grads[0], max_logits)
    assert_close([updates], [reference.step(problem.grads[0], max_logits)], GAUSSIAN)


def test_flax_attention_needs_no_rules():
    shapes = {"kernel": (WIDTH, HEADS, DIM), "bias": (HEADS, DIM)}
    ones = {f"attn.{m}.{n}": np.ones(shapes[n]) for m in ("query", "key", "value") for n in shapes}
    ones["attn.out.kernel"] = np.ones((HEADS, DIM, WIDTH))
    keywords = {"query": "query", "key": "key"}
    driver = clipping(JaxDriver, Problem(ones, None, []), keywords, learning_rate=0.0)
    driver.step(ones, {"attn": np.float32([1, 400, 1, 1])})
    factors = np.array([1, 0.5, 1, 1])[:, None]
    expected = {n: w * factors if "query" in n or "key" in n else w for n, w in ones.items()}
    chex.assert_trees_all_equal(driver.params, expected)


@each_twin
def test_master_weights_are_clipped_too_and_an_absent_layer_is_not(twin):
    shapes = {f"{layer}.attn.{m}.weight": (4, 6) for layer in ("first", "second") for m in "qk"}
    ones = {name: np.ones(shape) for name, shape in shapes.items()}
    problem = Problem(ones, dict.fromkeys(ones, Rule()), [])
    options = {"learning_rate": 0.0, "dtype": "bfloat16", "master_weights": True}
    driver = clipping(twin, problem, SEPARATE | {"heads": 2}, glob="*.attn", **options)
    driver.step(ones, {"first.attn": np.float32([400, -3])})
    driver.step(ones, {"first.attn": np.float32([100, 100])})
    halved = np.array([0.5, 0.5, 1, 1])[:, None]
    expected = {name: w * halved if name.startswith("first") else w for name, w in ones.items()}
    chex.assert_trees_all_equal(driver.params, driver.master, expected)


@each_twin
def test_negative_and_non_finite_maxima_never_damage_a_weight(twin):
    problem = Problem.random(MULTI_HEAD.shapes(), steps=1)
    driver = clipping(twin, problem, SEPARATE, learning_rate=0.0)
    for maxima in ([np.nan, np.inf, -np.inf, -400], [0, -0.0, 1e-45, 100]):
        moved = driver.step(problem.grads[0], {"attn": np.float32(maxima)})
        assert not any(change.any() for change in moved.values())


@each_twin
def test_a_skipped_step_does_not_clip(twin):
    problem = Problem.random(MULTI_HEAD.shapes(), steps=1)
    problem.grads[0]["attn.v.bias"][0] = np.nan
    driver = clipping(twin, problem, SEPARATE, skip_nonfinite=True)
    moved = driver.step(problem.grads[0], {"attn": np.full(HEADS, 400, np.float32)})
    assert not any(change.any() for change in moved.values())


@each_twin
def test_forgetting_the_maxima_raises_and_an_empty_dict_skips_the_clip(twin):
    problem = Problem.random(MULTI_HEAD.shapes(), steps=1)
    driver, (grads,) = clipping(twin, problem, SEPARATE), problem.grads
    with pytest.raises(ValueError, match=r"no max_logits.*or \{\} to skip"):
        driver.step(grads)
    unclipped = Oracle(problem.params, problem.rules, **ONE_STEP)
    assert_close([driver.step(grads, {})], [unclipped.step(grads)], GAUSSIAN)


def measure_in_jax(q, k, mask, **options):
    measure = jax.jit(functools.partial(muon_jax.max_attention_logits, **options))
    return measure(q.swapaxes(1, 2), k.swapaxes(1, 2), mask=mask)


def measure_in_torch(q, k, mask, **options):
    mask = None if mask is None else torch.tensor(mask)
    return muon_torch.max_attention_logits(torch.tensor(q), torch.tensor(k), mask=mask, **options)


@pytest.mark.parametrize("measure", [measure_in_jax, measure_in_torch])
@pytest.mark.parametrize(
    ("kv_heads", "mask_shape", "options"),
    [
        (4, None, {}),
        (2, None, {"causal": True, "block_size": 4, "scale": 0.7}),
        (1, (2, 1, 1, 11), {"block_size": 3}),
        (2, (2, 4, 11, 11), {"causal": True, "block_size": 5}),
        (4, (11, 11), {"block_size": 1}),
    ],
    ids=["plain", "causal", "padding", "per-head mask", "2-d mask"],
)
def test_max_attention_logits_equals_the_full_computation(kv_heads, mask_shape, options, measure):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, HEADS, 11, 8), dtype=np.float32)
    k = rng.standard_normal((2, kv_heads, 11, 8), dtype=np.float32)
    mask = None if mask_shape is None else rng.random(mask_shape) < 0.3

    logits = q @ k.repeat(HEADS // kv_heads, axis=1).swapaxes(2, 3) * options.get("scale", 8**-0.5)
    visible = np.tri(11, dtype=bool) if options.get("causal") else True
    visible = visible if mask is None else visible & mask
    expected = np.where(visible, logits, -np.inf).max(axis=(0, 2, 3))
    np.testing.assert_allclose(measure(q, k, mask, **options), expected, rtol=1e-5)
