"""Schedules, a rate for each layer and `adam_eps_root` on flat slices, across a checkpoint."""

import functools

import numpy as np
import pytest

from muon_parity.checks import Linear
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial as trial
from tests.trainers import test_deepspeed, test_fsdp1, zero_trial

pytestmark = pytest.mark.trainers

# Only AdamW's group has a schedule, and ZeRO steps it after Muon's.
ADAMS = {"adam_weight_decay": Linear(2.0, -0.5)}
OPTIONS = ADAMS | {
    "momentum": Linear(0.3, 0.08),
    "adam_eps_root": 0.01,
    "lr_scale": {
        "blocks.2.*": np.linspace(0.5, 2, 5),
        "blocks.1.stack": [[[0.5], [2.0]]],
        "table.weight": np.linspace(0.5, 2, 13)[:, None],
    },
    "weight_decay_scale": {"blocks.2.*": np.arange(5)},
}
SUBGROUPS = {"stage": 3, "zero": {"sub_group_size": 150}}


def in_zero(case, folder):
    return test_deepspeed.train(case, folder)[0]


def in_fsdp1(case, folder):
    return test_fsdp1.train(False, case, folder)[0]


def universal(case, folder):
    engine, _ = zero_trial.build(case)
    for number in range(trial.STEPS):
        if number == 2:
            engine.save_checkpoint(folder)
            zero_trial.make_universal(folder)
            engine, _ = zero_trial.build(
                case | {"config": {"checkpoint": {"load_universal": True}}}
            )
            assert engine.load_checkpoint(folder)[0]
        zero_trial.step(engine, number)
    return zero_trial.whole_weights(engine)


CASES = {
    "ZeRO-1": (in_zero, {"stage": 1, "options": ADAMS}),
    "ZeRO-2": (in_zero, {"stage": 2, "options": OPTIONS}),
    "ZeRO-2, universal": (universal, {"stage": 2, "options": OPTIONS}),
    "ZeRO-3, subgroups": (in_zero, SUBGROUPS | {"options": OPTIONS}),
    "FSDP1": (in_fsdp1, {"checkpoint": "sharded", "options": OPTIONS}),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    scenarios = {name: functools.partial(*x) for name, x in CASES.items()}
    return run_on_ranks(trial.run_each, 2, scenarios, tmp_path_factory.mktemp("schedules"))


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_run_is_the_oracles(ranks, name):
    for weights in trial.results(ranks, name):
        trial.assert_is_oracle(weights, 2, **CASES[name][1]["options"])
