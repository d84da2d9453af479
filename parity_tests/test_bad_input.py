"""Bad input gets the same words from both twins, before any weight or state changes."""

import copy
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import sparse

import muon_jax
import muon_torch
from muon_parity.jax_driver import JaxDriver
from muon_parity.oracle import Rule, as_float64
from muon_parity.problem import Problem
from muon_parity.torch_driver import TorchDriver
from parity_tests.support import TWINS, each_twin

PROBLEM = Problem.random({"attn.q.weight": (8, 6), "attn.k.weight": (8, 6), "norm.bias": (6,)})
WEIGHT = "attn.q.weight"
LAYER = {"heads": 4, "query": "q", "key": "k"}


def refusal(attempt, *words, error=ValueError):
    """Asserts that `attempt(twin)` raises one message in both twins, with all these words."""
    messages = []
    for twin in TWINS:
        with pytest.raises(error) as raised:
            attempt(twin)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
    assert [word for word in words if word not in messages[0]] == [], messages[0]


def snapshot(driver):
    state = driver.state if driver.name == "jax" else driver.optimizer.state_dict()["state"]
    return driver.params, jax.tree.map(as_float64, state)


def qk_clip(twin, glob="attn", **keywords):
    return twin.package.QKClip({glob: twin.package.Attention(**LAYER | keywords)})


def test_the_twins_take_the_same_keywords_with_the_same_defaults():
    in_jax, in_torch = (
        {name: p.default for name, p in inspect.signature(entry).parameters.items()}
        for entry in (muon_jax.muon, muon_torch.Muon)
    )
    assert in_jax.keys() - in_torch.keys() == {
        "learning_rate",
        "adam_learning_rate",
        "param_shardings",
        "ensemble_axes",
        "scan_axis",
    }
    assert in_torch.keys() - in_jax.keys() == {
        *("params", "lr", "adam_lr", "process_group", "bucket_bytes", "capturable")
    }
    shared = in_jax.keys() & in_torch.keys()
    assert {name: in_jax[name] for name in shared} == {name: in_torch[name] for name in shared}


@pytest.mark.parametrize(
    ("name", "remedy"), [("momentun", "momentum"), ("betas", "adam_b1"), ("zzz", "Remove")]
)
def test_an_unknown_option(name, remedy):
    refusal(lambda twin: twin(PROBLEM.params, **{name: 7}), f"{name}=7", remedy, error=TypeError)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("momentum", 1.0, "from 0 up to"),
        ("momentum", -0.1, "from 0 up to"),
        ("momentum", "0.9", "a number"),
        ("nesterov", "yes", "True or False"),
        ("weight_decay", -1.0, "at least 0"),
        ("weight_decay", float("nan"), "finite"),
        ("eps", 0.0, "above 0"),
        ("scaling", "rms", "match_rms_adamw"),
        ("ns_coefficients", "dion", "polar_express"),
        ("ns_coefficients", (1.0, 2.0), "triple"),
        ("ns_coefficients", [(1.0, 2.0, float("inf"))], "finite"),
        ("ns_coefficients", [], "triple"),
        ("ns_steps", 0, "at least 1"),
        ("ns_steps", 2.5, "whole number"),
        ("ns_dtype", "int8", "bfloat16"),
        ("ns_method", "fast", "gram"),
        ("momentum_dtype", "complex64", "float32"),
        ("adam_b1", 1.5, "from 0 up to"),
        ("adam_b2", 1.0, "from 0 up to"),
        ("adam_eps", -1e-8, "above 0"),
        ("adam_weight_decay", float("inf"), "finite"),
        ("normuon_b2", 2.0, "from 0 up to"),
        ("preconditioning", "spectral", "schatten"),
        ("no_decay", 3, "globs"),
        ("strict_rules", None, "True or False"),
        ("qk_clip", 100.0, "QKClip"),
    ],
    ids=str,
)
def test_a_bad_value(name, value, remedy):
    refusal(lambda twin: twin(PROBLEM.params, **{name: value}), f"{name}={value!r}", remedy)


@pytest.mark.parametrize("rate", [-0.1, float("nan")])
def test_a_bad_learning_rate_is_named_in_each_ecosystems_spelling(rate):
    with pytest.raises(ValueError, match=f"learning_rate={rate}") as in_jax:
        JaxDriver(PROBLEM.params, None, rate)
    with pytest.raises(ValueError) as in_torch:
        TorchDriver(PROBLEM.params, None, rate)
    assert str(in_torch.value) == str(in_jax.value).replace("learning_rate", "lr")


def with_rules(twin, rules):
    if twin is JaxDriver:
        return muon_jax.muon(0.1, rules=rules).init(twin(PROBLEM.params).weights)
    return muon_torch.Muon(list(twin(PROBLEM.params).weights.items()), rules=rules)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({WEIGHT: "sgd"}, [WEIGHT, "'sgd'", "'adamw'"]),
        ({"atn.*.weight": "muon"}, ["atn.*.weight", WEIGHT, "strict_rules=False"]),
        ({"norm.bias": "muon"}, ["norm.bias", "(6,)", "AdamW"]),
        ([WEIGHT], ["rules=", "dict"]),
    ],
    ids=["unknown rule", "no match", "vector", "no dict"],
)
def test_a_bad_rule(rules, words):
    refusal(lambda twin: with_rules(twin, rules), *words)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"inputs": 0}, ["Matrix(inputs=0)", "outputs"]),
        ({"inputs": 0, "outputs": 2}, [WEIGHT, "(8, 6)", "out of range"]),
        ({"inputs": 1, "outputs": -1}, [WEIGHT, "twice"]),
        ({"split": 3}, [WEIGHT, "split=3", "divisor"]),
        ({"split": (4, 2)}, [WEIGHT, "split=(4, 2)", "cover 8"]),
        ({"split": (8, 0)}, ["(8, 0)", "at least 1"]),
        ({"split": 2, "interleave": 0}, ["interleave=0", "at least 1"]),
    ],
    ids=str,
)
def test_an_impossible_matrix(keywords, words):
    refusal(lambda twin: with_rules(twin, {WEIGHT: twin.package.Matrix(**keywords)}), *words)


def test_a_complex_parameter():
    refusal(lambda twin: twin({"w": np.ones((4, 4))}, dtype="complex64"), "'w'", "complex64")


def test_an_integer_parameter():
    ones = np.ones((4, 4), np.int32)
    with pytest.raises(ValueError, match=r"'w' has dtype int32.*frozen"):
        muon_jax.muon(0.1).init({"w": ones})
    # An integer tensor cannot require a gradient, so to torch it is frozen already.
    integers, weight = torch.tensor(ones), torch.nn.Parameter(torch.ones(4, 4))
    optimizer = muon_torch.Muon([("w", integers), ("other", weight)], weight_decay=0.5)
    weight.grad = torch.ones(4, 4)
    optimizer.step()
    np.testing.assert_array_equal(integers, ones)


@pytest.mark.parametrize(
    "x",
    [np.ones((3, 3), np.int32), np.ones((3, 3), np.complex64), np.ones(3, np.float32)],
    ids=repr,
)
def test_orthogonalize_wants_real_matrices(x):
    convert = {JaxDriver: jnp.asarray, TorchDriver: torch.tensor}
    refusal(lambda twin: twin.package.orthogonalize(convert[twin](x)), str(x.dtype), str(x.shape))


def test_a_sparse_gradient_changes_nothing():
    def attempt(twin):
        driver = twin(PROBLEM.params)
        driver.step(PROBLEM.grads[0])
        before = snapshot(driver)
        try:
            if twin is JaxDriver:
                grads = driver.weights | {"norm": {"bias": sparse.BCOO.fromdense(jnp.ones(6))}}
                driver.transformation.update(grads, driver.state, driver.weights)
            else:
                driver.weights["norm.bias"].grad = torch.ones(6).to_sparse()
                driver.optimizer.step()
        finally:
            chex.assert_trees_all_equal(snapshot(driver), before)

    refusal(attempt, "norm.bias", "sparse", "dense")


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [((6, 8), {}, ["(6, 8)", "(8, 6)"]), ((8, 6), {"normuon": True}, ["normuon"])],
    ids=["transposed", "other options"],
)
def test_a_state_that_does_not_fit_changes_nothing(shape, options, words):
    def attempt(twin):
        driver, donor = twin({"w": np.ones((8, 6))}), twin({"w": np.ones(shape)}, **options)
        driver.step({"w": np.ones((8, 6))})
        donor.step({"w": np.ones(shape)})
        before = snapshot(driver)
        try:
            if twin is JaxDriver:
                driver.transformation.update(driver.weights, donor.state, driver.weights)
            else:
                saved = copy.deepcopy(driver.optimizer.state_dict())
                driver.optimizer.load_state_dict(
                    saved | {"state": donor.optimizer.state_dict()["state"]}
                )
        finally:
            chex.assert_trees_all_equal(snapshot(driver), before)

    refusal(attempt, "'w'", "start a new state", *words)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"heads": 3}, ["heads=3", WEIGHT, "(8, 6)"]),
        ({"kv_heads": 2}, ["kv_heads=2", "attn.k.weight"]),
        ({"kv_heads": 3}, ["kv_heads=3", "divisor"]),
        ({"rotary_dim": 2}, ["rotary_dim=2", WEIGHT]),
        ({"query": None, "key": None, "qkv": "q"}, ["qkv='q'", WEIGHT]),
        ({"key": None}, ["query and key, or qkv"]),
        ({"key": "kay"}, ["attn.kay", "attn.k.weight"]),
        ({"glob": "attention"}, ["'attention'", "attn"]),
    ],
    ids=str,
)
def test_attention_that_does_not_fit(keywords, words):
    refusal(lambda twin: twin(PROBLEM.params, qk_clip=qk_clip(twin, **keywords)), *words)


def test_qk_clip_refuses_a_bad_threshold_and_a_frozen_weight():
    refusal(lambda twin: twin.package.QKClip({}, threshold=0), "threshold=0", "above 0")
    rules = PROBLEM.rules | {WEIGHT: Rule("frozen")}
    refusal(lambda twin: twin(PROBLEM.params, rules, qk_clip=qk_clip(twin)), WEIGHT, "frozen")


@pytest.mark.parametrize(
    ("max_logits", "words"),
    [
        ({"attn": np.full(3, 400.0)}, ["'attn'", "(3,)", "(4,)"]),
        ([{"attn": np.full(4, 400.0)}, {"attn": np.ones((1, 4))}], ["'attn'", "(1, 4)"]),
        ({"attn": np.full(4, 400.0), "atn": np.ones(4)}, ["'atn'", "'attn'"]),
    ],
    ids=["wrong shape", "wrong shape in a micro-batch", "unknown layer"],
)
def test_bad_maxima_change_nothing(max_logits, words):
    def attempt(twin):
        driver = twin(PROBLEM.params, qk_clip=qk_clip(twin))
        if twin is TorchDriver:  # Only torch has a state that a failed step could have changed.
            driver.step(PROBLEM.grads[0], {})
        before = snapshot(driver)
        try:
            driver.step(PROBLEM.grads[1], max_logits)
        finally:
            chex.assert_trees_all_equal(snapshot(driver), before)

    refusal(attempt, *words)


def test_torch_refuses_maxima_without_qk_clip():
    # In an Optax chain they may be meant for another transformation, so JAX lets them pass.
    with pytest.raises(ValueError, match="qk_clip is None"):
        TorchDriver(PROBLEM.params).step(PROBLEM.grads[0], {"attn": np.ones(4)})


@each_twin
def test_max_attention_logits_refuses_heads_that_do_not_divide(twin):
    ones = jnp.ones if twin is JaxDriver else torch.ones
    shape = (
        (lambda heads: (1, 5, heads, 8)) if twin is JaxDriver else (lambda heads: (1, heads, 5, 8))
    )
    with pytest.raises(ValueError, match="heads"):
        twin.package.max_attention_logits(ones(shape(4)), ones(shape(3)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normuon", True),
        ("preconditioning", "aol"),
        ("master_weights", True),
        ("ns_dtype", "bfloat16"),
        ("momentum_dtype", "bfloat16"),
        ("dtype", "bfloat16"),
        ("dtype", "float64"),
    ],
)
def test_reproducible_refuses_what_it_cannot_cover(name, value):
    def attempt(twin):
        twin({"w": np.ones((4, 4))}, reproducible=True, **{name: value})

    refusal(attempt, name, repr(value), "reproducible=False")


def test_reproducible_refuses_qk_clip_and_the_triton_kernel():
    def attempt(twin):
        twin(PROBLEM.params, reproducible=True, qk_clip=qk_clip(twin))

    refusal(attempt, "qk_clip", "reproducible=False")
    with pytest.raises(ValueError, match=r"reproducible=True.*ns_kernel='triton'"):
        TorchDriver(PROBLEM.params, reproducible=True, ns_kernel="triton")
