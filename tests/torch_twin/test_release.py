"""What earlier releases stored still resumes, and goes on as they did."""

import functools
import json
import pickle

import pytest
import torch

from tests.release import in_torch, problem
from tests.torch_twin.ranks import run_on_ranks

pytestmark = pytest.mark.stored
each_release = pytest.mark.parametrize("release", problem.RELEASES, ids=problem.label)


def resume(source, config, folder, sharded=False):
    return problem.assert_resumes(functools.partial(in_torch.Run, config, sharded), source, folder)


@pytest.mark.parametrize("release, config", problem.STORED, ids=problem.label)
@pytest.mark.parametrize("source", ["state_dict", "pickle", "distributed", "interop"])
def test_a_stored_run_resumes(source, config, release):
    resume(source, config, release / f"torch_{config}")


@pytest.mark.parametrize("source", ["state_dict", "pickle", "distributed", "interop"])
def test_a_float16_momentum_goes_on_in_float32(source):
    resume(source, "default", problem.RELEASES[1] / "torch_float16_momentum")


def _resume_sharded():
    for release, config in problem.STORED:
        resume("distributed", config, release / f"torch_{config}", sharded=True)


def test_a_distributed_checkpoint_resumes_on_more_ranks():
    run_on_ranks(_resume_sharded, 3)


@each_release
@pytest.mark.parametrize("name", in_torch.PICKLED)
def test_other_pickled_optimizers_resume(name, release):
    resume("pickle", "default", release / f"torch_{name}")


@each_release
def test_a_pickled_optimizer_still_knows_what_it_could_not_route(release):
    run = in_torch.Run("default")
    run.from_pickle(release / "torch_qk_clip")
    run.model.stack.grad = torch.ones_like(run.model.stack)
    with pytest.raises(ValueError, match="'stack' was not trainable"):
        run.optimizer.step()


@each_release
def test_a_pickled_explanation_prints_as_it_did(release):
    explanation, printed = pickle.loads((release / "explanation.pickle").read_bytes())
    assert str(explanation) == printed


@each_release
@pytest.mark.parametrize("config", problem.EXACT_CONFIGS)
def test_reproducible_gives_the_same_bits(config, release):
    assert in_torch.exact_digests(config) == json.loads((release / "bits.json").read_text())[config]
