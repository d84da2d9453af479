"""A tiny transformer, and the ways to spread it over ranks with torch's own functions."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.torch_twin.trial import ADAMW, Trial

VOCABULARY, WIDTH, HEAD_DIM = 19, 16, 4
TABLES = {"embed.weight": ADAMW, "lm_head.weight": ADAMW}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH // 2, bias=False)
        self.v_proj = nn.Linear(WIDTH, WIDTH // 2, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = (
            projection(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.RMSNorm(WIDTH), Attention()
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.down(F.gelu(self.up(x)))


class Transformer(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(layer): Block() for layer in range(layers)})
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks.values():
            x = block(x)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), tokens[:, 1:].flatten())


def tokens(step):
    return torch.randint(VOCABULARY, (8, 13), generator=torch.Generator().manual_seed(step))


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def tensor_parallel(model, tp_mesh):
    columns = ("attn.q_proj", "attn.k_proj", "attn.v_proj", "up")
    for block in model.blocks.values():
        plan = {name: ColwiseParallel() for name in columns}
        plan |= {name: RowwiseParallel() for name in ("attn.o_proj", "down")}
        parallelize_module(block, tp_mesh, plan, src_data_rank=None)


def parallel(**sizes):
    """Returns what shards a `Transformer` over axes named pp, replicate, shard and tp."""

    def shard(model):
        world = mesh(**sizes)
        if "pp" in sizes:
            _keep_stage(model, world.get_local_rank("pp"), sizes["pp"])
        if "tp" in sizes:
            tensor_parallel(model, world["tp"])
        if data_axes := tuple(axis for axis in ("replicate", "shard") if axis in sizes):
            for module in (*model.blocks.values(), model):
                fully_shard(module, mesh=world[data_axes])

    return shard


def _keep_stage(model, stage, stages):
    for layer in list(model.blocks):
        if int(layer) % stages != stage:
            del model.blocks[layer]
    if stage > 0:
        del model.embed
    if stage < stages - 1:
        del model.lm_head


def ddp(model):
    return DistributedDataParallel(model)


def fsdp(model):
    fully_shard(model, mesh=mesh(shard=dist.get_world_size()))


def fsdp_columns(model):
    world = mesh(shard=dist.get_world_size())
    fully_shard(model, mesh=world, shard_placement_fn=lambda param: Shard(param.ndim - 1))


def placed(device_mesh, *default, **by_name):
    """Returns what turns a module's own parameters into DTensors. None leaves one plain."""

    def shard(model):
        for name, param in list(model.named_parameters(recurse=False)):
            placements = by_name.get(name, default or [Replicate()] * device_mesh.ndim)
            if placements is not None:
                data = distribute_tensor(param.data, device_mesh, placements, src_data_rank=None)
                model.register_parameter(name, nn.Parameter(data, param.requires_grad))

    return shard


def fsdp_over(inner, data_mesh):
    """Returns what applies FSDP2 on top of another sharding, which makes strided shards."""

    def shard(model):
        inner(model)
        fully_shard(model, mesh=data_mesh)

    return shard


def layout(name):
    """Returns what shards a `Transformer`: "ddp", "plain", or axes as in "shard=2,tp=2"."""
    if "=" not in name:
        return {"ddp": ddp, "plain": None, "columns": fsdp_columns}[name]
    return parallel(**_axes(name))


def world_size(name):
    return functools.reduce(int.__mul__, _axes(name).values())


def _axes(name):
    return {axis: int(size) for axis, size in (part.split("=") for part in name.split(","))}


def transformer_trial(name="plain", expected=None, dtype=torch.float32, layers=2, **options):
    model = Transformer(layers).to(dtype)
    return Trial(model, TABLES | (expected or {}), layout(name), **options)
