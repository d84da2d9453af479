"""torchtitan's debug models under its own parallelisms, optimizer container and checkpoints."""

import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FSDPModule

from muon_torch import Matrix, Muon
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import support

pytestmark = pytest.mark.torchtitan

RATE, TOKENS, STEPS = 0.002, 64, 3
# The model, its flavor, how many of its layers to keep, and the degrees of parallelism.
RUNS = {
    "Llama, TP": ("llama3", "debugmodel", 2, {"dp_shard": 1, "tp": 2}),
    "Llama, uneven": ("llama3", "debugmodel", 1, {"dp_shard": 3}),
    "Qwen3, EP": ("qwen3", "debugmodel_moe", 1, {"dp_shard": 2, "ep": 2}),
    "DeepSeek, TP and EP": ("deepseek_v3", "debugmodel", 2, {"dp_shard": 1, "tp": 2, "ep": 2}),
}
# What the one-device run is told, where the sharded one finds it by itself.
RULES = {
    "tok_embeddings.*": "adamw",
    "lm_head.*": "adamw",
    "*.router.*": "adamw",
    "*norm.weight": "adamw",
    "*": Matrix(inputs=-1, outputs=-2),
}


def import_for_a_cpu():
    """It wants CUDA for its devices and attention, and a nightly torch for three names."""
    from torch.distributed import pipelining

    for name in "analyze_pipeline_activation_liveness", "PipelineStageInfo":
        vars(pipelining).setdefault(name, object)
    utils = importlib.import_module("torchtitan.tools.utils")
    utils.device_type, utils.device_module = "cpu", torch.cpu

    fsdp = importlib.import_module("torchtitan.distributed.fsdp")
    policy = fsdp.MixedPrecisionPolicy  # Everything here is float32.
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **rest: policy(**rest)

    def all_to_all(outputs, inputs, group):  # Gloo's own takes only pieces of one size.
        sizes = [[len(x) for x in side] for side in (outputs, inputs)]
        dist.all_to_all_single(joined := torch.cat(outputs), torch.cat(inputs), *sizes, group=group)
        for output, piece in zip(outputs, joined.split(sizes[0]), strict=True):
            output.copy_(piece)

    dist.all_to_all = all_to_all

    def attention(self, q_THK, k_THK, v_THV, *, scale=None, **_):
        q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=True, scale=scale, enable_gqa=True)[0].transpose(0, 1)

    module = importlib.import_module("torchtitan.models.common.attention.attention")
    module.FlexInnerAttention.forward = attention


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


def _train(run, folder):
    import_for_a_cpu()
    from torchtitan import config as configs
    from torchtitan.components.optim import OptimizersContainer
    from torchtitan.distributed import ParallelismContext

    from muon_torch import titan

    name, flavor, layers, degrees = RUNS[run]
    degrees = {"dp_replicate": 1, "cp": 1, "tp": 1, "pp": 1, "ep": 1} | degrees
    context = ParallelismContext(
        **degrees, world_size=dist.get_world_size(), enable_sequence_parallel=False
    )
    parallelism = configs.ParallelismConfig(
        tensor_parallel_degree=degrees["tp"],
        expert_parallel_degree=degrees["ep"],
        enable_sequence_parallel=False,
    )
    config = importlib.import_module(f"torchtitan.models.{name}").build_model_config(
        flavor, parallelism=parallelism, seq_len=TOKENS, attn_backend="flex"
    )
    config.layers = config.layers[:layers]
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        training=configs.TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        local_compile_regions=[],
        activation_remat=None,
        dump_folder=str(folder),
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):  # Gloo has only the plain sum.
            module.set_force_sum_reduction_for_comms(True)
    with context.activate_spmd(), torch.no_grad():
        torch.manual_seed(0)
        model.to_empty(device="cpu")
        model.init_weights(buffer_device=None)

    def container():
        made = OptimizersContainer.Config(optimizers=[titan.Muon.Config(lr=RATE)])
        return made.build(model_parts=[model])

    params = dict(model.named_parameters())
    alone = {key: torch.nn.Parameter(whole(x).detach()) for key, x in params.items()}
    decay = {"weight_decay": 0.1, "adam_weight_decay": 0.1}
    reference = Muon(alone, RATE, rules=RULES, strict_rules=False, **decay)
    optimizers, count = container(), 0
    with mock.patch.object(titan.Muon, "step", side_effect=AssertionError):
        assert any("momentum_buffer" in key for key in optimizers.state_dict())
    for step in range(STEPS):
        if step == 2:
            dcp.save(optimizers.state_dict(), checkpoint_id=folder / "run")
            optimizers = container()
            dcp.load(state := optimizers.state_dict(), checkpoint_id=folder / "run")
            optimizers.load_state_dict(state)
        torch.manual_seed(step + STEPS * dist.get_rank() * (degrees["tp"] == 1))
        optimizers.zero_grad()
        with context.activate_spmd():
            denominators = torch.tensor([float(TOKENS)])
            logits = model(torch.randint(2048, (TOKENS,)), aux_loss_denominators=denominators)
            (logits * torch.randn(logits.shape)).sum().backward()
        for key, param in params.items():
            alone[key].grad = whole(param.grad)
        with support.counting() as counts:
            optimizers.step()
        count += sum(counts)
        with support.counting() as expected:
            if dist.get_rank() == 0:
                reference.step()
    ours = {key: whole(x).detach().numpy() for key, x in params.items()}
    if dist.get_rank() == 0:
        support.assert_same(ours, {key: x.detach().numpy() for key, x in alone.items()})
    return count, STEPS * sum(expected)


@pytest.mark.parametrize("run", RUNS)
def test_a_debug_model_trains_saves_and_resumes_as_on_one_device(run, tmp_path):
    degrees = RUNS[run][-1]
    results = run_on_ranks(
        _train, degrees["dp_shard"] * degrees.get("tp", 1), run, tmp_path, timeout=600
    )
    assert sum(count for count, _ in results) == results[0][1] > 0
