"""An optimizer whose parameters the model has replaced says so, and trains no dead tensors."""

import pytest
import torch
from torch import nn

from muon_torch import Muon, compat
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import support
from tests.trainers.support import OPTIONS, RATE, STEPS, Net, batch

REMEDY = "no longer a parameter of its model.*build the optimizer afterwards"
GIVEN = {
    "module": lambda model: model,
    "group": lambda model: [{"params": model}],
    "named": nn.Module.named_parameters,
    "bare": nn.Module.parameters,
    "use_muon": lambda model: [{"params": [model.up.weight, model.mix.weight], "use_muon": True}],
}


def step(model, optimizer, index=0):
    optimizer.zero_grad()
    model(batch(index)).backward()
    optimizer.step()


@pytest.mark.parametrize("given", GIVEN)
def test_weights_that_are_assigned_later(given):
    model = Net()
    optimizer = Muon(GIVEN[given](model))
    model.load_state_dict(Net().state_dict(), assign=True)
    with pytest.raises(ValueError, match=REMEDY):
        step(model, optimizer)


@pytest.mark.parametrize("given", GIVEN)
def test_one_layer_that_is_replaced_in_a_run(given):
    model = Net()
    step(model, optimizer := Muon(GIVEN[given](model)))
    model.mix = nn.Linear(13, 11)
    before = support.weights(model)
    with pytest.raises(ValueError, match=f"'(mix.weight|param1)' is {REMEDY}"):
        step(model, optimizer)
    support.assert_same(support.weights(model), before)


def test_a_drop_in_notices_too():
    model = Net()
    optimizer = compat.Muon([model.up.weight])
    model.load_state_dict(Net().state_dict(), assign=True)
    with pytest.raises(ValueError, match=REMEDY):
        step(model, optimizer)


def test_a_new_head_that_another_optimizer_trains_is_no_fault():
    model = Net()
    optimizer = Muon(model, RATE, **OPTIONS)
    model.out = Net().out
    head = Muon(model.out, RATE, rules={"*": "adamw"}, **OPTIONS)
    for index in range(STEPS):
        head.zero_grad()
        step(model, optimizer, index)
        head.step()
    support.assert_same(support.weights(model), support.by_the_oracle())


def _sharded_later():
    model = Net()
    optimizer = Muon(model)
    fsdp(model)
    with pytest.raises(ValueError, match=REMEDY):
        step(model, optimizer)


def test_a_model_that_is_sharded_later():
    run_on_ranks(_sharded_later, 2, timeout=60)


def test_a_layer_that_is_unused_or_removed_is_no_fault():
    model = Net()
    model.unused, model.removed = nn.LayerNorm(3), nn.LayerNorm(3)
    optimizer = Muon(model, RATE, **OPTIONS)
    del model.removed
    with torch.no_grad():
        optimizer.step()
    for index in range(STEPS):
        step(model, optimizer, index)
    del model.unused
    support.assert_same(support.weights(model), support.by_the_oracle())
