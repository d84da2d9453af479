"""Random layouts and variants under ZeRO and FSDP1 equal one device, across two resumes.

Each run takes two steps, is resumed and at once saved again, and is resumed for a third step. It
takes the fourth on another number of ranks. FLAT_SEEDS="100 140" tries other seeds, and "-2 -1"
the Triton stages, which take minutes in the interpreter.
"""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial as trial
from tests.trainers import fsdp1_trial, zero_trial
from tests.trainers.random_trial import Draw, outcome

pytestmark = pytest.mark.trainers

SEEDS = range(*map(int, os.environ.get("FLAT_SEEDS", "-1 3").split()))
LAUNCHES = 3, 4, 2  # A run starts in one of these, and ends in the next.


class Zero:
    def __init__(self, draw):
        self.draw, pick = draw, draw.rng.choice
        self.stage = 1 + draw.seed % 3
        self.zero = {"sub_group_size": pick([60, 200, 10**9])}
        self.zero |= {} if draw.is_half else pick([{}, zero_trial.OFFLOAD])

    def build(self, universal=False):
        config = {"checkpoint": {"load_universal": universal}}
        config |= zero_trial.NO_COPIES if self.draw.is_half else {}
        model = self.draw.net()
        self.optimizer = self.draw.muon(model)
        self.engine = zero_trial.initialize(
            model, self.optimizer, stage=self.stage, zero=self.zero, config=config
        )

    def step(self, number):
        zero_trial.step(self.engine, number)

    def save(self, folder, for_others=False):
        self.engine.save_checkpoint(folder)
        if for_others:
            zero_trial.make_universal(folder)

    def load(self, folder, from_others=False):
        self.build(from_others)
        assert self.engine.load_checkpoint(folder)[0]

    def weights(self):
        return zero_trial.whole_weights(self.engine)


class Fsdp1:
    def __init__(self, draw):
        self.draw, pick = draw, draw.rng.choice
        self.views, self.is_sharded = draw.seed % 2 == 0, pick([False, True])
        self.strategy = pick(["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD"])
        self.nested = [pick([False, True]) for _ in draw.matrices]

    def build(self):
        model, strategy = self.draw.net(), self.strategy
        if strategy == "HYBRID_SHARD" and dist.get_world_size() != 4:
            strategy = "FULL_SHARD"
        nested = [block for block, alone in zip(model.blocks, self.nested, strict=True) if alone]
        self.model = fsdp1_trial.wrap_model(model, nested, self.views, strategy)
        self.optimizer = self.draw.muon(self.model)

    def step(self, number):
        trial.loss(self.model, number, 0).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder, for_others=False):
        if self.is_sharded:
            fsdp1_trial.save_sharded(self.model, self.optimizer, folder)
            return
        saved = self.model.state_dict(), FSDP.optim_state_dict(self.model, self.optimizer)
        if dist.get_rank() == 0:
            folder.mkdir(parents=True)
            torch.save(saved, folder / "full.pt")
        dist.barrier()

    def load(self, folder, from_others=False):
        self.build()
        if self.is_sharded:
            fsdp1_trial.load_sharded(self.model, self.optimizer, folder)
            return
        weights, state = torch.load(folder / "full.pt")
        self.model.load_state_dict(weights)
        state = FSDP.optim_state_dict_to_load(self.model, self.optimizer, state)
        self.optimizer.load_state_dict(state)

    def weights(self):
        return self.model.state_dict()


def advance(run, numbers):
    for number in run.draw.steps(numbers, run.optimizer):
        run.step(number)


def last_step(run, number):
    flops = trial.count_flops(run.optimizer)
    advance(run, [number])
    return outcome(run.weights(), run.optimizer, flops)


def start(kind, seed, shared, folder):
    run = kind(Draw(seed))
    run.build()
    advance(run, (0, 1))
    for name in "first", "again":
        run.save(folder / name)
        run.load(folder / name)
    found = last_step(run, 2)
    run.save(shared / f"{kind.__name__}{seed}", for_others=True)
    return found


def finish(kind, seed, shared, _):
    run = kind(Draw(seed))
    run.load(shared / f"{kind.__name__}{seed}", from_others=True)
    return last_step(run, 3)


def launch_of(seed):
    return seed // 3 % (len(LAUNCHES) - 1)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    shared, found = tmp_path_factory.mktemp("shared"), []
    for index, size in enumerate(LAUNCHES):
        scenarios = {
            (part, kind, seed): functools.partial(part, kind, seed, shared)
            for part, at in ((finish, index - 1), (start, index))
            for kind in (Zero, Fsdp1)
            for seed in SEEDS
            if launch_of(seed) == at
        }
        folder = tmp_path_factory.mktemp("ranks")
        found.append(run_on_ranks(trial.run_each, size, scenarios, folder, timeout=400))
    return found


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Zero, Fsdp1])
def test_a_random_run_equals_one_device(launches, kind, seed):
    at = launch_of(seed)
    ranks = [LAUNCHES[at]] * 3
    Draw(seed).check(trial.results(launches[at], (start, kind, seed)), ranks)
    ranks.append(LAUNCHES[at + 1])
    # DeepSpeed loads a universal checkpoint's state in the type of its flat weights.
    found, draw = trial.results(launches[at + 1], (finish, kind, seed)), Draw(seed)
    draw.check(found, ranks, rounds_state=kind is Zero and draw.is_half)
