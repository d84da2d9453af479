"""Offloaded state under gradient accumulation."""

import jax
import optax
import pytest

from tests.jax_twin.support import EMBEDDING, Leaf, Trial

LEAVES = {"kernel": Leaf((8, 12)), "table": Leaf((12, 8), rule=EMBEDDING)}


def test_multi_steps_is_refused_in_init_and_in_update():
    trial = Trial(LEAVES)
    offloading = optax.MultiSteps(optax.chain(optax.identity(), trial.muon(offload_state=True)), 2)
    state = optax.MultiSteps(optax.chain(optax.identity(), trial.muon()), 2).init(trial.params)
    with pytest.raises(ValueError, match=r"offload_state.*MultiSteps.*call update once"):
        offloading.init(trial.params)
    with pytest.raises(ValueError, match=r"offload_state.*MultiSteps"):
        jax.jit(offloading.update)(trial.params, state, trial.params)
