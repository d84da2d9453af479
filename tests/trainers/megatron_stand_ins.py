"""Layers that need CUDA to build, as Muon would see them."""

import functools

import torch
from torch import nn

from tests.trainers.megatron_trial import gpt


def marked(shape, dim=None):
    param = nn.Parameter(torch.empty(shape))
    param.tensor_model_parallel = True
    vars(param).update({} if dim is None else {"partition_dim": dim, "partition_stride": 1})
    return param


def engine_layer(kind, shape, mode=None, group=None, leaves=("weight",), told=True):
    """Stands for a layer of Transformer Engine, as its source and Megatron's describe it.

    It marks even a weight that it does not cut, and is `told` nothing of how experts are cut.
    """
    layer = type(kind, (nn.Module,), {"__module__": "megatron.core.extensions"})()
    layer._tp_group, layer.parallel_mode = group, mode if told else None
    layer.tp_group, layer.tp_size = (group, group.size()) if told and mode else (None, 1)
    for leaf in leaves:
        setattr(layer, leaf, marked(shape, int(layer.parallel_mode == "row")))
    return layer


def with_other_layers(sizes):
    """Has stand-ins for Transformer Engine, for an adapter, and for Mamba's convolution."""
    (model,) = gpt(sizes, num_layers=1, add_bias_linear=False)
    block, group = model.decoder.layers[0], model.pg_collection.tp
    column = functools.partial(engine_layer, mode="column", group=group)
    row = functools.partial(engine_layer, mode="row", group=group)
    for parent, name in (block.self_attention, "linear_qkv"), (block.mlp, "linear_fc1"):
        layer = column("TELayerNormColumnParallelLinear", getattr(parent, name).weight.shape)
        layer.layer_norm_weight = nn.Parameter(torch.empty(10))
        setattr(parent, name, layer)
    block.mlp.linear_fc2 = row("TERowParallelLinear", (10, 14))
    block.duplicated = engine_layer("TELinear", (6, 10), group=group)
    block.column = column("TELinear", (3, 10))
    block.experts = type("TEGroupedMLP", (nn.Module,), {"__module__": "megatron.core"})()
    block.experts.config, grouped = model.config, {"leaves": ("weight0", "weight1"), "told": False}
    block.experts.linear_fc1 = column("TEColumnParallelGroupedLinear", (8, 10), **grouped)
    block.experts.linear_fc2 = row("TERowParallelGroupedLinear", (10, 4), **grouped)
    block.adapter = nn.ModuleDict({"down": nn.Linear(10, 2, False), "row": nn.Linear(3, 7, False)})
    block.adapter["row"].weight = marked((7, 3), 1)
    block.conv1d = nn.Conv1d(3, 3, 4, groups=3, bias=False)
    block.conv1d.weight = marked((3, 1, 4))
    return [model]
