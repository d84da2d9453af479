"""timm's factory, which hands over groups of bare parameters."""

import copy
import importlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

from muon_parity.oracle import Oracle, Rule
from muon_torch import Muon
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import support

pytestmark = pytest.mark.trainers

RATE, DECAY, STEPS = 0.02, 0.1, 4


def gradients(model, step):
    torch.manual_seed(step)
    return {name: torch.randn_like(param) for name, param in model.named_parameters()}


def _run():
    importlib.import_module("tests.census.libraries")  # It lets torchvision load.
    import timm.optim
    import timm.scheduler

    timm.optim._optim_factory.default_registry.register(timm.optim.OptimInfo("twins", Muon))

    def build(name, state=None):
        optimizer = timm.optim.create_optimizer_v2(
            model, name, RATE, DECAY, layer_decay=0.5, process_group=dist.group.WORLD
        )
        scheduler = timm.scheduler.StepLRScheduler(optimizer, decay_t=100)
        scheduler.step(0)
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        return optimizer

    def train(optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            wrapped(torch.ones(1, 3, 4, 4)).sum().backward()
            for name, grad in gradients(model, step).items():
                model.get_parameter(name).grad.copy_(grad)
            optimizer.step()
        return optimizer.state_dict()

    torch.manual_seed(0)
    model = timm.models.VisionTransformer(4, 2, 3, 5, embed_dim=9, depth=2, num_heads=3)
    start, wrapped = support.weights(model), torch.nn.parallel.DistributedDataParallel(model)
    with support.counting() as counts:
        train(build("twins", train(build("twins"), range(2))), range(2, STEPS))
    plain = support.weights(model)

    ends = []
    for pause in 8, 7:  # Lookahead keeps slow weights in our state, from step 6 on.
        model.load_state_dict({name: torch.tensor(x) for name, x in start.items()})
        state = train(build("lookahead_twins"), range(pause))
        train(build("lookahead_twins", state), range(pause, 12))
        ends.append(support.weights(model))
    support.assert_same(*ends)
    assert "lookahead_slow_buff" in state["state"][0]
    grads = [{n: x.numpy() for n, x in gradients(model, step).items()} for step in range(STEPS)]
    dist.barrier()
    return sum(counts), start, plain, grads


def test_layer_decay_under_ddp_with_a_resume():
    results = run_on_ranks(_run, 2)
    assert sum(count for count, *_ in results) == STEPS * (2 * 4 + 1)
    _, start, weights, grads = results[0]
    rules = {name: Rule("adamw", decay=False) for name, x in start.items() if np.ndim(x) in (1, 3)}
    rules |= {"head.weight": Rule("adamw"), "patch_embed.proj.weight": Rule(inputs=(1, 2, 3))}
    scales = {"blocks.0.*": 0.25, "blocks.1.*": 0.5, "norm.*": 0.5, "head.*": 1, "*": 0.125}
    oracle = Oracle(
        start, rules, RATE, weight_decay=DECAY, adam_weight_decay=DECAY, lr_scale=scales
    )
    for grad in grads:
        oracle.step(grad)
    support.assert_same(weights, oracle.params)
