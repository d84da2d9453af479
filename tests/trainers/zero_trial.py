"""The model of `flat_trial` in a DeepSpeed engine on CPU ranks."""

import functools
import itertools
import logging
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

from tests.trainers import flat_trial as trial
from tests.trainers import stored

OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
NO_COPIES = {
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
}
STORED = {"zero2": {"stage": 2}, "zero3": {"stage": 3, "dtype": "bf16"}}
STORED["zero2_neurons"] = {"stage": 2, "options": stored.NEURONS}


@functools.cache
def load_deepspeed():
    """Imports it for CPU ranks that have their process group already, with nothing to compile."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its own Muon is never run here, and would have each rank spend seconds importing Inductor.
    with mock.patch.object(torch, "compile", lambda f=None, **_: f or (lambda g: g)):
        import deepspeed.runtime.zero.muon.original_muon

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It admits float16 only on a CPU that has instructions for it. Torch needs none.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def configuration(stage, micro=1, clip=0.0, dtype=None, zero=(), config=(), **_):
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    precision = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 3}}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}
        | small
        | dict(zero),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **({dtype: precision[dtype]} if dtype else {}),
        **dict(config),
    }


def initialize(model, optimizer, **case):
    config = configuration(**case)
    return load_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def build(case):
    deepspeed, config, model = load_deepspeed(), configuration(**case), trial.net()
    if case.get("partitioned"):
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
        assert model.conv.weight.numel() == 0
    told = {} if case["stage"] else {"process_group": dist.group.WORLD}
    optimizer = trial.muon(model, **told | case.get("options", {}))
    scheduler = None if "scheduler" in config else trial.schedule(optimizer)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    return engine, optimizer


def step(engine, number, factor=1.0):
    for micro in range(engine.gradient_accumulation_steps()):
        engine.backward(trial.loss(engine, number, micro, factor=factor))
        engine.step()


def whole_weights(engine):
    deepspeed, found = load_deepspeed(), {}
    stage_0 = (getattr(engine.optimizer, f"fp{bits}_groups", ()) for bits in (16, 32))
    copies = dict(zip(*map(itertools.chain.from_iterable, stage_0), strict=False))
    for name, param in engine.module.named_parameters():
        master = copies.get(param)
        # DeepSpeed's own map of the copies is wrong for these, and float32 needs none.
        is_reordered = engine.zero_round_robin_gradients() and param.dtype == torch.float32
        if master is None and param.requires_grad and not is_reordered:
            master = deepspeed.utils.safe_get_full_fp32_param(param)
        with deepspeed.zero.GatheredParameters([param]):
            found[name] = (param if master is None else master).detach().clone()
            assert torch.equal(found[name].to(param.dtype), param), name
    return found


def make_universal(folder):
    """Has rank 0 run `ds_to_universal` on the latest checkpoint in a folder."""
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        latest = folder / (folder / "latest").read_text()
        words = [f"--input_folder={latest}", f"--output_folder={folder / 'universal'}"]
        words += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        with mock.patch.object(sys, "argv", ["ds_to_universal", *words]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
