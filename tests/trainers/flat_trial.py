"""A model whose gradients are known exactly, and the oracle's run on them.

Each layer returns the sum of its weights times small whole numbers that differ by rank and pass. An
engine's mean over ranks and micro-batches is then exact even in bfloat16, so every precision can be
held to the same limit. No shape divides by 2 or 3 ranks along with its neighbours.
"""

import sys
import traceback
import warnings
import zlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from muon_parity.checks import oracle_options
from muon_parity.oracle import Oracle, Rule, relative_error
from muon_torch import Matrix, Muon
from tests.torch_twin.trial import ADAMW, FROZEN, UNDECAYED, gaussian

STEPS, LIMIT = 4, 1e-5
RATES = {"lr": 0.1, "adam_lr": 0.05}
OPTIONS = {"weight_decay": 0.1, "adam_weight_decay": 0.05}
RULES = {
    "blocks.0.qkv.weight": Matrix(split=(17, 5, 5)),
    "blocks.1.stack": Matrix(inputs=0, outputs=2),
}
# The rest is found from types, names and declarations, which flattening must not hide.
EXPECTED = {
    "table.weight": ADAMW,
    "last.weight": ADAMW,
    "conv.weight": Rule(inputs=(1, 2, 3), outputs=0),
    "blocks.0.qkv.weight": Rule(split=(17, 5, 5)),
    "blocks.1.stack": Rule(inputs=0, outputs=2),
    "blocks.2.gate_up_proj": Rule(inputs=2, outputs=1, split=2),
    "blocks.2.down_proj": Rule(inputs=2, outputs=1),
    "fixed.weight": FROZEN,
}


def numbers(shape, *seed):
    rng = np.random.default_rng(zlib.crc32(repr((tuple(shape), seed)).encode()))
    return torch.from_numpy(rng.integers(-10, 11, tuple(shape))).float() * 3 / 64


class Probe(nn.Module):
    """A layer whose gradient in a pass is `numbers`, times the input."""

    def forward(self, x, seed):
        total = x.new_zeros((), dtype=torch.float32)
        for leaf, name in self.names.items():
            weight = getattr(self, leaf)
            total = total + (weight.float() * numbers(weight.shape, name, *seed)).sum() * x.sum()
        for child in self.children():
            for layer in child if isinstance(child, nn.ModuleList) else [child]:
                total = total + layer(x, seed)
        return total


class Dense(Probe, nn.Linear): ...


class Lookup(Probe, nn.Embedding): ...


class Window(Probe, nn.Conv2d): ...


class Block(Probe):
    def __init__(self, **members):
        super().__init__()
        for name, x in members.items():
            setattr(self, name, nn.Parameter(torch.empty(x)) if isinstance(x, tuple) else x)


class Net(Block):
    def __init__(self):
        experts = Block(gate_up_proj=(5, 14, 11), down_proj=(5, 11, 7), is_transposed=False)
        blocks = [
            Block(qkv=Dense(11, 27), out=Dense(17, 11, bias=False)),
            Block(stack=(7, 2, 13), gain=(1,), up=Dense(11, 41), down=Dense(41, 11)),
            experts,
        ]
        super().__init__(
            table=Lookup(13, 11),
            conv=Window(5, 7, (1, 2)),
            blocks=nn.ModuleList(blocks),
            fixed=Dense(7, 5, bias=False).requires_grad_(False),
            last=Dense(11, 19, bias=False),
            tied=Dense(11, 13, bias=False),
        )
        self.tied.weight = self.table.weight

    def get_output_embeddings(self):
        return self.last


def start_values(name, shape):
    return (0.1 * gaussian(shape, name)).bfloat16().float()


def started(model):
    """Gives each parameter its first values, and the name that its gradients follow from."""
    for module in model.modules():
        module.names = {}
    for name, param in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        model.get_submodule(path).names[leaf] = name
        param.data = start_values(name, param.shape)
    return model


def net():
    return started(Net())


def muon(model, **options):
    options["rules"] = RULES | options.get("rules", {})
    return Muon(model, **RATES | OPTIONS | options)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def loss(model, step, micro, dtype=torch.float32, factor=1.0):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return model(torch.full((1,), factor, dtype=dtype, requires_grad=True), (step, micro, rank))


def count_flops(optimizer):
    """Returns a list that gains the FLOPs of each call of `step`."""
    counts, counter = [], FlopCounterMode(display=False)

    def begin(*_):
        counter.__enter__()

    def end(*_):
        counter.__exit__(None, None, None)
        counts.append(counter.get_total_flops())

    optimizer.register_step_pre_hook(begin)
    optimizer.register_step_post_hook(end)
    return counts


def one_device_flops(**options):
    model = net()
    optimizer = muon(model, **options)
    counts = count_flops(optimizer)
    loss(model, 0, 0).backward()
    optimizer.step()
    assert counts[0] > 0
    return counts[0]


def assert_is_oracle(weights, ranks, micro=1, clip=None, expected=(), **options):
    """Compares how far each weight has moved in `STEPS` steps of `schedule`.

    The number of `ranks` may be a list, with one for each step.
    """
    ranks = np.broadcast_to(ranks, STEPS)
    start = {name: x.detach().double().numpy() for name, x in net().named_parameters()}
    rules = {name: UNDECAYED for name, x in start.items() if x.ndim < 2} | EXPECTED | dict(expected)
    options.pop("rules", None)
    oracle = Oracle(
        dict(start),
        rules,
        learning_rate=lambda step: RATES["lr"] / (1 + step),
        adam_learning_rate=lambda step: RATES["adam_lr"] / (1 + step),
        **oracle_options(OPTIONS | options),
    )
    for step in range(STEPS):
        seeds = [(step, i, rank) for i in range(micro) for rank in range(ranks[step])]
        grads = {
            name: sum(numbers(x.shape, name, *seed).double() for seed in seeds).numpy() / len(seeds)
            for name, x in start.items()
            if name != "fixed.weight"
        }
        if clip:
            norm = np.sqrt(sum((x**2).sum() for x in grads.values()))
            assert norm > clip
            grads = {name: x * clip / norm for name, x in grads.items()}
        oracle.step(grads)
    assert weights.keys() == start.keys()
    for name, weight in weights.items():
        if options.get("stochastic_rounding"):  # Other random bits would change half of them.
            differ = np.count_nonzero(weight.double().numpy() != oracle.params[name])
            assert differ <= 1 + weight.numel() // 100, f"{differ} entries of {name} differ"
            continue
        moved = weight.double().numpy() - start[name]
        error = relative_error(moved, oracle.params[name] - start[name])
        assert error <= LIMIT, f"{name} is off by {error:.1e}"


def run_each(scenarios, folder):
    """Runs many scenarios on one set of ranks. Returns each one's result, or its traceback."""
    warn = warnings.warn

    def strict(message, *args, **kwargs):
        """A filter would not do, since it sees the module that a warning blames."""
        if sys._getframe(1).f_globals["__name__"].startswith("muon_"):
            raise AssertionError(f"Muon warned: {message}")
        warn(message, *args, **kwargs)

    warnings.warn = strict
    found = {}
    for index, (name, scenario) in enumerate(scenarios.items()):
        try:
            found[name] = scenario(folder / str(index))
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
            print(found[name], flush=True)  # The launch fails if the other ranks did not raise too.
    return found


def results(ranks, name):
    """Returns each rank's result of one scenario."""
    for rank in ranks:
        assert not isinstance(rank[name], str), rank[name]
    return [rank[name] for rank in ranks]
