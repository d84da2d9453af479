"""What earlier releases stored still resumes, and goes on as they did."""

import functools
import json

import pytest

from tests.release import in_jax, problem

pytestmark = pytest.mark.stored
each_release = pytest.mark.parametrize("release", problem.RELEASES, ids=problem.label)


@pytest.mark.parametrize("release, config", problem.STORED, ids=problem.label)
@pytest.mark.parametrize("source", ["orbax", "flax", "pickle", "interop"])
def test_a_stored_run_resumes(source, config, release):
    problem.assert_resumes(functools.partial(in_jax.Run, config), source, release / f"jax_{config}")


@pytest.mark.parametrize("source", ["orbax", "flax", "pickle", "interop"])
def test_float16_momentum_goes_on_as_float32(source):
    """The second release recorded these steps after it had widened the momentum too."""
    folder = problem.RELEASES[1] / "jax_float16_momentum"
    problem.assert_resumes(functools.partial(in_jax.Run, "default"), source, folder)


@each_release
@pytest.mark.parametrize("config", problem.EXACT_CONFIGS)
@pytest.mark.codegen
@pytest.mark.slow
def test_reproducible_gives_the_same_bits(config, release):
    assert in_jax.exact_digests(config) == json.loads((release / "bits.json").read_text())[config]
