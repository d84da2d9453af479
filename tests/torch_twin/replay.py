"""Replays a recorded problem on sharded torch parameters, for the tests that compare the twins."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from muon_parity.problem import twin_options
from muon_torch import Matrix, Muon
from tests.torch_twin.layouts import fsdp_over, mesh, placed
from tests.torch_twin.trial import Shards


def replay(problem, rates, mesh_sizes, tp_axes, options):
    """Returns the whole weights and momentum after each step, under FSDP2 x TP or on one device.

    Args:
        problem: The weights, rules and gradients.
        rates: The learning rate of each step.
        mesh_sizes: The sizes of the axes "tp", "shard" and perhaps "replicate"; None for no mesh.
        tp_axes: The axis that tensor parallelism shards, by parameter.
        options: Keywords of the optimizer.
    """
    model, shard = nn.Module(), None
    for name, weight in problem.params.items():
        model.register_parameter(name, nn.Parameter(torch.tensor(weight)))
    if mesh_sizes:
        world = mesh(**mesh_sizes)
        by_name = {name: [Shard(axis)] for name, axis in tp_axes.items()}
        data_mesh = world[tuple(axis for axis in mesh_sizes if axis != "tp")]
        shard = fsdp_over(placed(world["tp"], Replicate(), **by_name), data_mesh)
    shards = Shards(model, shard)
    if shard:
        shard(model)

    optimizer = Muon(model, **twin_options(problem.rules, Matrix), **options)
    params, history = dict(model.named_parameters()), []
    matrices = {name: p for name, p in params.items() if problem.rules[name].kind == "muon"}
    for rate, grads in zip(rates, problem.grads, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = float(rate)
        for name, param in params.items():
            param.grad = shards.cut(name, torch.tensor(grads[name]), param)
        optimizer.step()
        momentum = {name: optimizer.state[p]["momentum_buffer"] for name, p in matrices.items()}
        history.append((shards.join(params), shards.join(momentum)))
    return None if mesh_sizes and dist.get_rank() else history
