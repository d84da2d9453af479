"""`orthogonalize` on its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from muon_jax import orthogonalize
from muon_parity import oracle
from muon_parity.oracle import relative_error
from tests.jax_twin.support import FLOAT32_LIMIT, jit, make_mesh


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 24), {}),
        ((2, 3, 24, 8), {"ns_coefficients": "polar_express", "ns_steps": 6}),
        ((12, 12), {"preconditioning": "aol", "ns_steps": 4}),
    ],
)
def test_each_matrix_of_the_last_two_axes(shape, options):
    x = gaussian(*shape)
    expected = oracle.orthogonalize(x, **options)
    assert relative_error(orthogonalize(x, **options), expected) < FLOAT32_LIMIT


def test_the_result_keeps_the_inputs_dtype():
    x = gaussian(8, 24).astype(jnp.bfloat16)
    result = orthogonalize(x)
    assert result.dtype == jnp.bfloat16
    assert relative_error(result, oracle.orthogonalize(x)) < 2**-8


def test_zeros_stay_zeros_and_empty_stays_empty():
    assert not orthogonalize(jnp.zeros((8, 24))).any()
    assert orthogonalize(jnp.zeros((0, 4, 6))).shape == (0, 4, 6)


@pytest.mark.parametrize("spec", [P("x", "y"), P(None, "y", "x")], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sharded_input_keeps_its_sharding(kind, spec):
    x = jax.device_put(gaussian(4, 8, 24), NamedSharding(make_mesh(kind, x=4, y=2), spec))
    result = (jit(orthogonalize) if kind == AxisType.Explicit else orthogonalize)(x)
    assert relative_error(result, oracle.orthogonalize(x)) < FLOAT32_LIMIT
    assert result.sharding.is_equivalent_to(x.sharding, x.ndim)


def test_inside_shard_map_each_device_gets_its_own_block():
    mesh = make_mesh(x=4)
    x = jax.device_put(gaussian(4, 8, 24), NamedSharding(mesh, P("x")))
    result = jit(jax.shard_map(orthogonalize, mesh=mesh, out_specs=P("x")))(x)
    assert relative_error(result, oracle.orthogonalize(x)) < FLOAT32_LIMIT


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_reflected_batch_that_a_partial_shard_map_leaves_sharded(reproducible):
    mesh = make_mesh(x=4, y=2)
    x = jax.device_put(gaussian(8, 4, 1100), NamedSharding(mesh, P(("x", "y"))))
    body = functools.partial(orthogonalize, reproducible=reproducible, ns_steps=2)
    with jax.set_mesh(mesh):
        result = jit(jax.shard_map(body, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}))(x)
    assert relative_error(result, oracle.orthogonalize(x, ns_steps=2)) < FLOAT32_LIMIT


def test_vmap():
    x = gaussian(8, 3, 24)
    expected = oracle.orthogonalize(x.swapaxes(0, 1))
    assert relative_error(jax.vmap(orthogonalize, in_axes=1)(x), expected) < FLOAT32_LIMIT


@pytest.mark.parametrize("columns", [12, 1100], ids=["plain", "reflected"])
def test_its_gradient_is_the_oracles_slope(columns):
    x, weights, direction = np.float64(gaussian(3, 4, columns))
    gradient = jit(jax.grad(lambda x: jnp.vdot(weights, orthogonalize(x))))(np.float32(x))
    ahead, behind = (oracle.orthogonalize(x + h * direction) for h in (1e-6, -1e-6))
    slope = np.vdot(weights, ahead - behind) / 2e-6
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    ("x", "options", "culprit"),
    [
        (np.ones(4, np.float32), {}, r"\(4,\)"),
        (np.ones((4, 4), np.int32), {}, "int32"),
        (np.ones((4, 4), np.float32), {"ns_coefficients": "polar"}, "polar_express"),
    ],
)
def test_bad_input(x, options, culprit):
    with pytest.raises(ValueError, match=culprit):
        orthogonalize(x, **options)
