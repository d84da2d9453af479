"""The model of `flat_trial` under FSDP1 on CPU ranks, and its sharded checkpoint."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    FullOptimStateDictConfig,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from tests.trainers import flat_trial as trial
from tests.trainers import stored

KINDS = {"flat": False, "views": True}
STORED = {f"fsdp1_{kind}": (views, {}) for kind, views in KINDS.items()}
STORED["fsdp1_neurons"] = False, stored.NEURONS


def wrap(views, strategy="FULL_SHARD", dtype=None, offload=False, **case):
    model = trial.net().to(torch.bfloat16 if case.get("pure") else torch.float32)
    if case.get("channels_last"):
        model.conv.to(memory_format=torch.channels_last)
    nested = model.blocks[0], model.blocks[1], model.fixed
    ignored = [model.blocks[2]] if case.get("ignored") else None
    return wrap_model(model, nested, views, strategy, dtype, offload, ignored)


def wrap_model(model, nested, views, strategy, dtype=None, offload=False, ignored=None):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names="ab") if "HYBRID" in strategy else None
    wrapper = FSDP(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in nested,
        device_id=torch.device("cpu"),
        process_group=mesh and (mesh.get_group(1), mesh.get_group(0)),
        ignored_states=ignored,
        use_orig_params=views,
        sharding_strategy=ShardingStrategy[strategy],
        cpu_offload=CPUOffload(offload),
        mixed_precision=dtype and MixedPrecision(dtype, dtype),
    )
    # From CPU ranks, "offloading" copies nothing, and all keys of a state would share one buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(wrapper, StateDictType.FULL_STATE_DICT, None, config)
    return wrapper


def save_sharded(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load_sharded(model, optimizer, folder):
    loaded = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    # By default it takes a checkpoint for an old one if some rank has an empty shard.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(loaded, checkpoint_id=folder, planner=planner)
    set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])


def advance(model, optimizer, steps):
    """Takes these steps at the rates of `flat_trial.schedule`."""
    for number in steps:
        for group in optimizer.param_groups:
            group["lr"] *= max(number, 1) / (number + 1)  # So a resume needs the saved rates.
        trial.loss(model, number, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
