"""Hugging Face's Trainer on DeepSpeed and FSDP1 trains and resumes as it does on one device."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle

from muon_parity.oracle import relative_error
from muon_torch.private import clean_name
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial as trial
from tests.trainers.zero_trial import load_deepspeed

pytestmark = pytest.mark.trainers

SIZES = {"vocab_size": 51, "intermediate_size": 45, "experts_implementation": "eager"}
THRESHOLD = 0.03  # Low enough to clip heads of a new model.
FSDP = {"version": 1, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "sync_module_states": False}
MODES = {
    "FSDP1": {
        "fsdp": True,
        "fsdp_config": FSDP | {"use_orig_params": False, "state_dict_type": "FULL_STATE_DICT"},
    },
    "FSDP1 with views": {
        "fsdp": True,
        "fsdp_config": FSDP | {"use_orig_params": True, "state_dict_type": "SHARDED_STATE_DICT"},
    },
    **{
        f"ZeRO-{stage}": {
            "use_cpu": False,  # Or Accelerate leaves DeepSpeed out.
            "deepspeed": {
                "train_micro_batch_size_per_gpu": "auto",
                "gradient_accumulation_steps": "auto",
                "gradient_clipping": "auto",
                "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000}
                | {"round_robin_gradients": stage == 2},
            },
        }
        for stage in (0, 2, 3)
    },
}


def train(settings, folder):
    """Returns the last weights and log, and the FLOPs of two steps. Ranks stop and resume."""
    from accelerate import PartialState
    from accelerate.state import AcceleratorState

    from muon_torch import hf
    from tests.torch_twin.hf import test_resume, tiny

    def make(*callbacks, **extra):
        AcceleratorState._reset_state(reset_partial_state=True)
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        common = dict(max_steps=4, learning_rate=0.02, weight_decay=0.1, adam_epsilon=1e-4)
        common |= dict(per_device_train_batch_size=4 // ranks, gradient_accumulation_steps=2)
        args = tiny.arguments(folder, lr_scheduler_type="linear", **common | settings | extra)
        if "fsdp" in settings:
            test_resume.shard_on_cpu(args)
            PartialState._shared_state["device"] = torch.device("cpu")
        model = tiny.build("mixtral", **SIZES)
        callbacks += hf.QKClipCallback(THRESHOLD), hf.DiagnosticsCallback()
        return tiny.trainer(model, args, tiny.examples(32), *callbacks, diagnostics=True)

    if "deepspeed" in settings:
        deepspeed = load_deepspeed()
    checkpoint = None
    if dist.is_initialized():
        make(test_resume.StopAtCheckpoint(), save_strategy="steps", save_steps=2).train()
        dist.barrier()
        checkpoint = str(folder / "checkpoint-2")
    trainer = make()
    create, counts = trainer.create_optimizer, []

    def create_and_count(*args):
        optimizer = create(*args)
        counts.append(trial.count_flops(optimizer))
        return optimizer

    trainer.create_optimizer = create_and_count
    trainer.train(resume_from_checkpoint=checkpoint)
    if "deepspeed" in settings:
        stage = settings["deepspeed"]["zero_optimization"]["stage"]
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
            weights = tiny.weights(trainer.model)
    else:
        is_wrapped = isinstance(trainer.model, FullyShardedDataParallel)
        assert is_wrapped == ("fsdp" in settings)
        with FullyShardedDataParallel.summon_full_params(trainer.model):
            weights = {clean_name(name): x for name, x in tiny.weights(trainer.model).items()}
    log = trainer.state.log_history[-2]
    log = {key: x for key, x in log.items() if key.startswith(("muon/", "qk_clip/"))}
    return weights, log, sum(counts[0] if checkpoint else counts[0][2:])


def refuses_sections(settings, folder):
    from muon_torch import hf
    from tests.torch_twin.hf import tiny

    def arguments(**section):
        return tiny.arguments(folder, **settings | {"deepspeed": settings["deepspeed"] | section})

    load_deepspeed()
    with pytest.raises(ValueError, match='an "optimizer" section'):
        hf.optimizer(arguments(optimizer={"type": "AdamW", "params": {"lr": "auto"}}))
    args = arguments(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}})
    hf.optimizer(args)
    for keyword in "lr", "adam_lr":
        with pytest.raises(ValueError, match=f'"scheduler" section .* replace {keyword} '):
            hf.optimizer(args, **{keyword: 0.5})


def on_a_rank(run, settings, folder):
    from accelerate import DistributedType, PartialState

    # Accelerate keeps its engine in the environment. Under DeepSpeed it sees no CPU ranks.
    backend = mock.patch.object(
        PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU)
    )
    # To save weights FSDP1 moves them to the CPU and frees the originals, which here are the same.
    stay = mock.patch.object(FlatParamHandle, "to_cpu", contextlib.nullcontext)
    with mock.patch.dict(os.environ), backend, stay:
        return run(settings, folder)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    scenarios = {name: functools.partial(on_a_rank, train, x) for name, x in MODES.items()}
    scenarios["sections"] = functools.partial(on_a_rank, refuses_sections, MODES["ZeRO-2"])
    return run_on_ranks(trial.run_each, 2, scenarios, tmp_path_factory.mktemp("ranks"), timeout=400)


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    from tests.torch_twin.hf import tiny

    start = tiny.weights(tiny.build("mixtral", **SIZES))
    return start, *train({}, tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_resume_and_match_one_device(one_device, ranks, mode):
    (start, expected, logged, once), found = one_device, trial.results(ranks, mode)
    weights, log, _ = found[0]
    assert logged["qk_clip/clipped_heads"] > 0 and len(logged) > 2
    assert log == pytest.approx(logged, rel=1e-4)
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        error = relative_error(weight - start[name], expected[name] - start[name])
        assert error <= trial.LIMIT, f"{name} is off by {error:.1e}"
    assert sum(flops for *_, flops in found) == once > 0


def test_deepspeed_sections_that_would_replace_the_optimizer_or_its_rates_are_refused(ranks):
    trial.results(ranks, "sections")
