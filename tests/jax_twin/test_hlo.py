"""The reader of compiled programs, against programs small enough to count by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.hlo import measure


def cost_of(function, *shapes, dtype=jnp.float32, sharding=None):
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    return measure(jax.jit(function).lower(*arguments).compile())


def square(x):
    return jnp.tanh(x @ x)


def repeat(times, function):
    return lambda x: lax.fori_loop(0, times, lambda _, y: function(y), x)


@pytest.mark.parametrize("side", [4, 256])
def test_a_batched_product(side):
    def product(x, y):
        return jnp.einsum("bik,bjk->bij", x, y) + 1

    cost = cost_of(product, (3, side, 40), (3, 2 * side, 40))
    assert cost.flops == 2 * 3 * side * (2 * side) * 40
    assert (cost.collective_count, cost.bytes_moved) == (0, 0)


def test_nested_loops_multiply():
    inner = repeat(3, square)
    assert cost_of(repeat(5, lambda x: square(inner(x))), (16, 16)).flops == 5 * 4 * 2 * 16**3


def test_a_conditional_counts_as_its_costliest_branch():
    def choose(x):
        return lax.switch(x[0, 0].astype(int), [square, repeat(3, square), jnp.sin], x)

    assert cost_of(choose, (16, 16)).flops == 3 * 2 * 16**3


def test_a_convolution_counts_only_the_taps_that_meet_data():
    def convolve(x, kernel):
        return lax.conv(x, kernel, window_strides=(1,), padding="SAME")

    assert cost_of(convolve, (2, 4, 10), (6, 4, 3)).flops == 2 * 2 * 6 * 4 * (10 * 3 - 2)


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(ValueError, match="trip count"):
        cost_of(lambda x: lax.while_loop(lambda y: y[0, 0] < 0.5, square, x), (16, 16))


@pytest.mark.parametrize(
    ("kind", "collective", "elements"),
    [
        ("all-to-all", lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True), 16 * 32),
        ("all-gather", lambda x: lax.all_gather(x, "i").max(0), 8 * 16 * 32),
        ("all-reduce", lambda x: lax.psum(x, "i"), 16 * 32),
        ("reduce-scatter", lambda x: x + lax.psum_scatter(x, "i", tiled=True)[0], 16 * 32),
        ("collective-permute", lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]), 16 * 32),
    ],
)
def test_collectives_in_a_loop(kind, collective, elements):
    mesh = jax.make_mesh((8,), ("i",))
    body = jax.shard_map(repeat(3, collective), mesh=mesh, out_specs=P("i"), check_vma=False)
    cost = cost_of(body, (8 * 16, 32), sharding=NamedSharding(mesh, P("i")))
    assert cost.collectives == {kind: 3}
    assert cost.bytes_moved == 3 * 4 * elements


def test_temporary_memory_holds_the_intermediate_product():
    cost = cost_of(lambda x: jnp.tanh(x @ x.T) @ x, (512, 8))
    assert 4 * 512**2 <= cost.temp_bytes < 3 * 4 * 512**2
