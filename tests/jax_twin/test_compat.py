"""`muon_jax.compat.muon` against `optax.contrib.muon` itself."""

import inspect
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Numbers

from benchmarks.hlo import measure
from muon_jax import compat
from muon_parity import gradients

STEPS = 20
SHAPES = {"wide": (8, 24), "square": (16, 16), "stack": (2, 8, 8), "bias": (8,)}
SPECS = {"wide": P("a", "b"), "square": P(("a", "b")), "stack": P("a", None, "b"), "bias": P("b")}
NUMBERS = {"wide": Numbers(1, 0), "square": Numbers(1, 0), "stack": Numbers(-1, 1), "bias": None}


def problem(shapes=SHAPES, size=1.0, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    params = {name: jnp.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()}
    real = gradients.real((16, 24), STEPS).reshape(STEPS, -1)
    real = real * (size / np.abs(real).mean())
    grads = {
        name: jnp.asarray(real[:, : x.size].reshape(STEPS, *x.shape), dtype)
        for name, x in params.items()
    }
    return params, grads


def train(tx, params, grads, state=None):
    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), grads)[0]


def run(tx, *arguments):
    return jax.jit(lambda *arguments: train(tx, *arguments))(*arguments)


def assert_same_path(start, ours, theirs, tolerance=1e-4):
    for name, x in start.items():
        x, a, b = (np.asarray(y, np.float64) for y in (x, ours[name], theirs[name]))
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b - x), name


def test_the_signature_is_the_originals_plus_those_for_meshes():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (compat.muon, optax.contrib.muon)
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert ours == [*theirs, ("param_shardings", keyword, None), ("ensemble_axes", keyword, ())]


CASES = {
    "defaults": {},
    "no nesterov, Adam's options": {
        "nesterov": False,
        "beta": 0.8,
        "ns_steps": 3,
        "adam_b1": 0.7,
        "adam_b2": 0.9,
        "adam_eps_root": 0.1,
        "adam_weight_decay": 0.3,
        "adam_learning_rate": optax.linear_schedule(0.05, 0.0, STEPS),
    },
    "masked decay, consistent rms": {
        "weight_decay": 0.2,
        "weight_decay_mask": lambda params: jax.tree.map(lambda x: x.shape[0] == 8, params),
        "consistent_rms": 0.3,
        "ns_coeffs": "dion",
        "ns_steps": 7,
    },
    "aol, a tree of dimension numbers": {
        "preconditioning": "aol",
        "muon_weight_dimension_numbers": NUMBERS,
    },
    "schatten, a function for dimension numbers": {
        "preconditioning": "schatten",
        "adaptive": True,
        "ns_coeffs": ((3.0, -3.2, 1.2), (2.0, -1.5, 0.5)),
        "muon_weight_dimension_numbers": lambda params: jax.tree.map(
            lambda x: Numbers(0, tuple(range(1, x.ndim))) if x.ndim > 1 else None, params
        ),
    },
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_follows_the_original(options):
    params, grads = problem()
    rate = optax.cosine_decay_schedule(0.05, 2 * STEPS)
    ours, our_state = run(compat.muon(rate, **options), params, grads)
    theirs, their_state = run(optax.contrib.muon(rate, **options), params, grads)
    assert_same_path(params, ours, theirs)
    assert jax.tree.structure(our_state) == jax.tree.structure(their_state)
    for a, b in zip(jax.tree.leaves(our_state), jax.tree.leaves(their_state), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("kind", "size"), [("frobenius", 1e-8), ("aol", 1e-6), ("schatten", 1e-6)])
def test_eps_acts_as_in_the_original_on_tiny_gradients(kind, size):
    params, grads = problem({"square": (16, 16)}, size)
    options = {"preconditioning": kind, "eps": 1e-6, "ns_steps": 2}
    ours, theirs = (
        run(f(1.0, **options), params, grads)[0] for f in (compat.muon, optax.contrib.muon)
    )
    assert_same_path(params, ours, theirs)


def test_resumes_from_the_originals_state():
    params, grads = problem({"wide": (8, 24), "bias": (8,)})
    original = optax.contrib.muon(0.05)
    middle, state = run(original, params, grads)
    ours, theirs = (run(tx, middle, grads, state)[0] for tx in (compat.muon(0.05), original))
    assert_same_path(middle, ours, theirs)


@pytest.mark.parametrize("mu_dtype", [None, jnp.float32])
def test_updates_and_state_have_the_originals_types(mu_dtype):
    params, _ = problem(dtype=jnp.bfloat16)
    ours, theirs = (
        jax.eval_shape(tx.update, params, tx.init(params), params)
        for tx in (f(0.1, mu_dtype=mu_dtype) for f in (compat.muon, optax.contrib.muon))
    )
    assert ours == theirs


def test_dimension_numbers_may_be_a_prefix():
    leaves, grads = problem({"wide": (8, 24), "bias": (8,)})
    params, grads = ({"a": {"w": x["wide"]}, "b": [x["wide"], x["bias"]]} for x in (leaves, grads))
    options = {"muon_weight_dimension_numbers": {"a": Numbers(), "b": None}}
    ours, theirs = (
        run(f(0.05, **options), params, grads)[0] for f in (compat.muon, optax.contrib.muon)
    )
    assert_same_path(*(dict(enumerate(jax.tree.leaves(x))) for x in (params, ours, theirs)))


MESH_OPTIONS = {"muon_weight_dimension_numbers": NUMBERS, "adaptive": True, "weight_decay": 0.1}


@pytest.fixture(scope="module")
def on_one_device():
    return run(optax.contrib.muon(0.01, **MESH_OPTIONS), *problem())[0]


def place(mesh, params, grads):
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    stacked = {name: NamedSharding(mesh, P(None, *spec)) for name, spec in SPECS.items()}
    return shardings, jax.device_put(params, shardings), jax.device_put(grads, stacked)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_a_mesh_gives_the_originals_numbers_and_shards_the_state(kind, on_one_device):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    shardings, params, grads = place(mesh, *problem())
    given = shardings if kind == AxisType.Auto else None
    tx = compat.muon(0.01, **MESH_OPTIONS, param_shardings=given)
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init)(params)
        ours, _ = run(tx, params, grads, state)
    assert_same_path(params, ours, on_one_device)
    muon, adam = (state.inner_states[half].inner_state[0] for half in ("muon", "adam"))
    for name, x in [*ours.items(), ("wide", muon.mu["wide"]), ("bias", adam.nu["bias"])]:
        assert x.sharding.is_equivalent_to(shardings[name], x.ndim), name


def test_inside_a_users_shard_map(on_one_device):
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    _, params, grads = place(mesh, *problem())
    tx = compat.muon(0.01, **MESH_OPTIONS, param_shardings=SPECS)
    body = jax.shard_map(lambda *x: train(tx, *x)[0], mesh=mesh, out_specs=SPECS)
    assert_same_path(params, jax.jit(body)(params, grads), on_one_device)


def test_replicas_divide_the_work_that_the_original_repeats():
    mesh = jax.make_mesh((4,), ("data",))
    params = jax.device_put([np.ones((16, 16), np.float32)] * 4, NamedSharding(mesh, P()))
    ours, theirs = (
        measure(jax.jit(tx.update).lower(params, tx.init(params), params).compile()).flops
        for tx in (compat.muon(0.01), optax.contrib.muon(0.01))
    )
    assert 0 < ours <= theirs / 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"preconditioning": "spectral"}, "preconditioning='spectral'"),
        ({"ns_coeffs": "muon"}, "ns_coeffs='muon'"),
        ({"ns_coeffs": (1.0, 2.0)}, r"ns_coeffs=\(1.0, 2.0\)"),
        ({"ns_coeffs": "dion", "ns_steps": 4}, "ns_steps=4"),
        ({"ns_steps": 0}, "ns_steps=0"),
        ({"muon_weight_dimension_numbers": Numbers()}, "'bias' of shape"),
        ({"muon_weight_dimension_numbers": True}, "muon_weight_dimension_numbers=True"),
    ],
)
def test_what_is_not_supported_raises_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        compat.muon(0.1, **options).init(problem()[0])


def test_complex_matrices_and_traced_steps_raise_by_name():
    with pytest.raises(ValueError, match="'w' has dtype complex64"):
        compat.muon(0.1).init({"w": jnp.ones((2, 2), jnp.complex64)})
    with pytest.raises(ValueError, match="static_args='ns_steps'"):
        jax.jit(optax.inject_hyperparams(compat.muon)(0.1).init)(problem()[0])


@pytest.mark.slow
def test_the_muon_cases_of_optaxs_own_common_tests_pass(monkeypatch):
    from optax.contrib import _common_test

    built = []

    def counted(*args, **kwargs):
        built.append(None)
        return compat.muon(*args, **kwargs)

    counted.__signature__ = inspect.signature(compat.muon)
    monkeypatch.setattr(optax.contrib, "muon", counted)
    cases = unittest.defaultTestLoader.loadTestsFromTestCase(_common_test.ContribTest)
    cases = [case for case in cases if "opt_name='muon'" in case.id()]
    result = unittest.TestResult()
    unittest.TestSuite(cases).run(result)
    assert [trace for _, trace in result.errors + result.failures] + result.skipped == []
    assert len(built) >= result.testsRun >= 15
