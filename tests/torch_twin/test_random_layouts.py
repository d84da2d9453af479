"""Seeded random meshes and shapes, times random variants, against one device and across a resume.

`tests/trainers` does the same for ZeRO, FSDP1 and Megatron.
"""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from muon_parity.oracle import relative_error
from muon_torch import Attention, Matrix, Muon, QKClip
from tests.torch_twin.layouts import mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Shards, bag, gaussian
from tests.trainers.support import counting

STEPS, LIMIT = 4, 1e-5
SOURCES = "dtensor", "fsdp2", "ddp", "ddp over tensor parallelism"
VARIANTS = [
    {"normuon": True},
    {"dion_fraction": 0.4},
    {"momentum_dtype": "int8"},
    {"wire_dtype": "int8"},
    {"cautious_weight_decay": True},
    {"adam_dtype": "bfloat16"},
    {"offload_state": True},
    {"diagnostics": True},
    {"scaling": "spectral"},
    {"bucket_bytes": 500},
]
FINAL = [{"qk_clip": QKClip({"": Attention(2, query="q", key="k")})}, {"hyperball": True}, {}]


def random_model(rng):
    def n():
        return rng.choice([5, 7, 11, 13, 17])

    parts, width = (n(), n(), n()), n()
    shapes = {"wide": (n(), 19), "tall": (23, n()), "fused": (sum(parts), n()), "row": (1, n())}
    shapes |= {"experts": (3, n(), 14), "scanned": (n(), 2, n()), "conv": (n(), 3, 2, 2)}
    model = nn.Module()
    model.x = bag(**shapes, table=(n(), n()), gain=(n(),))
    model.q, model.k = (bag(weight=(10, width), bias=(10,)) for _ in range(2))
    rules = {
        "x.fused": Matrix(1, 0, parts),
        "x.experts": Matrix(1, 2, 2, rng.choice([1, 7])),
        "x.scanned": Matrix(0, 2),
        "x.conv": Matrix((1, 2, 3), 0),
        "x.table": "adamw",
        **dict.fromkeys(("x.wide", "x.tall", "x.row", "?.weight"), Matrix(1, 0)),
    }
    return model, rules


def random_layout(rng, source, model):
    """Returns what shards the model in place, and may return a wrapper."""
    ranks = dist.get_world_size()
    world = mesh(a=2, b=2) if ranks == 4 else mesh(a=1, b=ranks)
    on = world if source == "dtensor" else world["b"]
    placements = {
        name: {
            leaf: [rng.choice([Replicate(), *map(Shard, range(x.ndim))]) for _ in range(on.ndim)]
            for leaf, x in module.named_parameters()
        }
        for name, module in model.named_children()
    }

    def shard(model):
        if source == "ddp":
            return DistributedDataParallel(model)
        if source == "fsdp2":
            return fully_shard(model, mesh=world)
        for name, module in model.named_children():
            placed(on, **placements[name])(module)
        if source != "dtensor":
            return DistributedDataParallel(model, device_mesh=world["a"])

    return shard


def run(model, shard, options, resume):
    """Returns the whole weights, the diagnostics, and the matrices that this rank iterated on."""
    shards, wrapper = Shards(model, shard), shard and shard(model)
    optimizer, params = Muon(wrapper or model, **options), dict(model.named_parameters())
    with counting() as counts:
        for step in range(STEPS):
            if resume and step == 2:
                saved, optimizer = optimizer.state_dict(), Muon(wrapper or model, **options)
                optimizer.load_state_dict(saved)
            for name, param in params.items():
                param.grad = shards.cut(name, gaussian(shards.shapes[name], name, step), param)
            optimizer.param_groups[0]["lr"] *= 0.9
            logits = {"": torch.tensor([400.0, 50.0 * step])} if "qk_clip" in options else None
            optimizer.step(max_logits=logits)
    figures = optimizer.diagnostics() if options.get("diagnostics") else {}
    return shards.join(params), figures, sum(counts)


def _compare(seeds):
    found, alone = [], {"process_group": dist.new_subgroups(1)[0]}
    for seed in seeds:
        rng, source = random.Random(seed), SOURCES[seed % len(SOURCES)]
        model, rules = random_model(rng)
        options = {"lr": 0.05, "weight_decay": 0.1, "adam_weight_decay": 0.1, "rules": rules}
        for variant in (*rng.sample(VARIANTS, 3), rng.choice(FINAL)):
            options |= variant
        start = {name: x.detach().numpy().copy() for name, x in model.named_parameters()}
        expected, figures, once = run(copy.deepcopy(model), None, options | alone, resume=False)
        actual, ours, count = run(model, random_layout(rng, source, model), options, resume=True)
        for name, weights in actual.items():
            error = relative_error(weights - start[name], expected[name] - start[name])
            assert error <= LIMIT, f"seed {seed}, {source}, {options}: {name} is off by {error:.1e}"
        torch.testing.assert_close(ours, figures, rtol=1e-4, atol=1e-6)
        found.append((count, once))
    return found


@pytest.mark.parametrize(
    "ranks, seeds",
    [
        (4, range(4)),
        *(pytest.param(n, range(20 * n, 20 * n + 12), marks=pytest.mark.slow) for n in (2, 3, 4)),
    ],
    ids=str,
)
def test_they_equal_one_device_and_orthogonalize_each_matrix_once(ranks, seeds):
    counts = np.array(run_on_ranks(_compare, ranks, seeds))
    np.testing.assert_array_equal(counts[..., 0].sum(0), counts[0, :, 1])
