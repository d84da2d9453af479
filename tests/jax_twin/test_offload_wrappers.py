"""Offloaded state under gradient accumulation."""

import jax
import numpy as np
import optax
import pytest

from tests.jax_twin.support import EMBEDDING, Leaf, Trial, assert_close

LEAVES = {"kernel": Leaf((8, 12)), "table": Leaf((12, 8), rule=EMBEDDING)}


def test_multi_steps_is_refused_in_init_and_in_update():
    trial = Trial(LEAVES)
    offloading = optax.MultiSteps(optax.chain(optax.identity(), trial.muon(offload_state=True)), 2)
    state = optax.MultiSteps(optax.chain(optax.identity(), trial.muon()), 2).init(trial.params)
    with pytest.raises(ValueError, match=r"offload_state.*MultiSteps.*conditionally_transform"):
        offloading.init(trial.params)
    with pytest.raises(ValueError, match=r"offload_state.*MultiSteps"):
        jax.jit(offloading.update)(trial.params, state, trial.params)


def test_the_remedy_accumulates_and_leaves_the_state_alone_between_steps():
    trial, k = Trial(LEAVES), 2
    tx = optax.chain(
        optax.apply_every(k),
        optax.scale(1 / k),
        optax.conditionally_transform(trial.muon(offload_state=True), lambda i: i % k == k - 1),
    )
    update, state = jax.jit(tx.update), tx.init(trial.params)
    for _ in range(2):
        first, second = trial.draw(), trial.draw()
        updates, state = update(first, state, trial.params)
        assert not any(map(np.any, jax.device_get(updates).values()))
        updates, state = update(second, state, trial.params)
        assert_close(updates, trial.oracle.step({n: (first[n] + second[n]) / 2 for n in first}))
        trial.apply(updates)
    assert state[2].inner_state.momentum["kernel"].sharding.memory_kind == "pinned_host"

    def on_host(program):
        return [
            step.primitive.name
            for step in program.eqns
            if any(x.aval.memory_space == jax.memory.Space.Host for x in step.invars)
        ]

    program = jax.make_jaxpr(tx.update)(first, state, trial.params)
    assert on_host(program) == ["cond"]
    idle, _ = next(x for x in program.eqns if x.primitive.name == "cond").params["branches"]
    assert not on_host(idle)
