"""ZeRO over DeepSpeed's own expert and tensor parallelism, on four ranks, equals one device."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import muon_torch
from muon_parity.oracle import Oracle, Rule, relative_error
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import ADAMW, UNDECAYED
from tests.trainers import flat_trial as trial
from tests.trainers import zero_trial

pytestmark = pytest.mark.trainers

RANKS, WIDTH, EXPERTS, STEPS = 4, 7, 4, 3
OPTIONS = {"weight_decay": 0.1, "normuon": True, "adam_eps": 1e-4}
MIXTURES = {
    "ZeRO-1, DeepSpeed's groups": (1, "split"),
    "ZeRO-2, DeepSpeed's groups": (2, "split"),
    "ZeRO-2, an empty group": (2, "empty"),
    "ZeRO-2, named groups": (2, "named"),
}


def mixture():
    from deepspeed.moe.layer import MoE

    torch.manual_seed(0)
    expert = nn.Sequential(nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH))
    model = nn.ModuleDict({"mix": nn.Linear(WIDTH, WIDTH), "moe": MoE(WIDTH, expert, EXPERTS, 2)})
    for name, param in model.named_parameters():
        param.data = trial.start_values(own_name(name), param.shape)
    model.forward = lambda step: sum(
        (x * trial.numbers(x.shape, own_name(name), step, dist.get_rank())).sum()
        for name, x in model.named_parameters()
    )
    return model


def own_name(name, rank=None):
    """Ranks have other experts under the same names. Every second rank has the same ones."""
    return (
        f"{name}@{(dist.get_rank() if rank is None else rank) % 2}" if "experts" in name else name
    )


def mixture_groups(model, how):
    from deepspeed.moe.utils import is_moe_param
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    if how == "named":
        dense, experts = (
            [x for x in model.named_parameters() if is_moe_param(x[1]) == side] for side in (0, 1)
        )
        return [{"params": dense}, {"params": experts, "moe": True, "name": "ep_size_2"}]
    if how == "empty":  # The split leaves nothing in the first group.
        sides = ([x for x in model.parameters() if is_moe_param(x) == side] for side in (1, 0))
        return split([{"params": x, "name": str(i)} for i, x in enumerate(sides)])
    return split({"params": [*model.parameters()], "name": "all"})


def train_mixture(stage, how, folder):
    def build():
        model = mixture()
        optimizer = muon_torch.Muon(mixture_groups(model, how), 0.1, **OPTIONS)
        return zero_trial.initialize(model, optimizer, stage=stage), optimizer

    zero_trial.load_deepspeed()
    engine, optimizer = build()
    for step in range(STEPS):
        if step == STEPS - 1:
            engine.save_checkpoint(folder)
            engine, optimizer = build()
            engine.load_checkpoint(folder)
            flops = trial.count_flops(optimizer)
        engine.backward(engine(step))
        engine.step()
    return {name: x.detach() for name, x in engine.module.named_parameters()}, sum(flops)


SIZES = {"vocab_size": 51, "hidden_size": 24, "intermediate_size": 45, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "pad_token_id": 0}
FUSED = {"qkv_proj": [[24, 12, 12], -1], "gate_up_proj": [2, -1]}
SPECS = [
    *({"patterns": [f".*{x}"], "partition_type": "row"} for x in ("o_proj.*", "down_proj.*")),
    *(
        {"patterns": [f".*{x}.*"], "partition_type": "column", "shape": shape, "partition_dim": 0}
        for x, shape in FUSED.items()
    ),
]
CUT = {f"llama, stage {stage}": ("llama", stage) for stage in (0, 1, 3)}
CUT |= {"phi3, whose layers are fused": ("phi3", 2)}


def language_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    more = {"llama": {"attention_bias": True, "mlp_bias": True}}.get(kind, {})
    # With smaller weights attention is nearly uniform, so the heads of a group give the same. Then
    # o_proj's gradient is nearly singular, and Muon magnifies its rounding.
    more["initializer_range"] = 0.1
    config = AutoConfig.for_model(kind, **SIZES | HEADS | more, eos_token_id=1, bos_token_id=2)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def language_loss(model, step, part):
    tokens = torch.randint(51, (4, 9), generator=torch.Generator().manual_seed(2 * step + part))
    return model(input_ids=tokens, labels=tokens).loss


def cut(model, stage, muon=None):
    """Returns an engine that cuts the layers in two, and then slices each shard in two."""
    told = (
        {} if stage else {"process_group": dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]}
    )
    muon = muon or muon_torch.Muon(model, 0.01, **OPTIONS | told)
    section = {"autotp_size": 2}
    if model.config.model_type == "phi3":
        section["partition_config"] = {"use_default_specs": False, "layer_specs": SPECS}
    engine = zero_trial.initialize(model, muon, stage=stage, config={"tensor_parallel": section})
    if model.config.model_type == "phi3":  # It splits its QKV by a number that AutoTP leaves whole.
        layer = model.model.layers[0].self_attn
        layer.config = copy.copy(layer.config)
        layer.config.num_attention_heads = layer.o_proj.weight.shape[1] // layer.head_dim
    return engine, muon


def train_cut(kind, stage, folder):
    from deepspeed.module_inject.layers import GatherReplacedLayerParams

    engine, optimizer = cut(language_model(kind), stage)
    for step in range(STEPS):
        if step == STEPS - 1:
            engine.save_checkpoint(folder)
            engine, optimizer = cut(language_model(kind), stage)
            engine.load_checkpoint(folder)
            flops = trial.count_flops(optimizer)
        engine.backward(language_loss(engine, step, dist.get_rank() // 2))
        engine.step()
    weights, widths = {}, set()
    for path, module in engine.module.named_modules():
        own = dict(module.named_parameters(path, recurse=False))
        with zero_trial.load_deepspeed().zero.GatheredParameters([*own.values()]):
            widths.update(x.shape for x in own.values())
            with GatherReplacedLayerParams([*own.values()], module):
                weights |= {name: x.detach().clone() for name, x in own.items()}
    return weights, sum(flops), widths


def refuses_unknown_cuts(_):
    with pytest.raises(ValueError, match=r"c_attn.weight' is a tensor-parallel shard"):
        cut(language_model("gpt_bigcode"), 2)  # Each rank gets all of its keys and values.
    model = language_model("phi3")
    with pytest.raises(ValueError, match=r"replaced the layer of .*Build Muon first"):
        cut(model, 2, lambda _: muon_torch.Muon(model))
    model, config = language_model("llama"), zero_trial.configuration(3)
    zero_trial.load_deepspeed().zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"new parameters in place.*outside zero.Init"):
        cut(model, 3)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    # DeepSpeed keeps its tensor-parallel groups for the life of a process, so those go last.
    scenarios = {name: functools.partial(train_mixture, *x) for name, x in MIXTURES.items()}
    scenarios |= {name: functools.partial(train_cut, *x) for name, x in CUT.items()}
    scenarios |= {"refuses": refuses_unknown_cuts}
    return run_on_ranks(trial.run_each, RANKS, scenarios, tmp_path_factory.mktemp("ranks"))


def assert_moved_alike(weights, expected, start):
    assert weights.keys() == expected.keys()
    for name, x in weights.items():
        error = relative_error(x - start[name], torch.as_tensor(expected[name]) - start[name])
        assert error <= trial.LIMIT, f"{name} is off by {error:.1e}"


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_experts_resumes_and_matches_the_oracle(ranks, name):
    found = trial.results(ranks, name)
    holders, weights = {}, {}
    for rank, (own, _) in enumerate(found):
        for key, x in own.items():
            holders.setdefault(own_name(key, rank), []).append(rank)
            assert torch.equal(weights.setdefault(own_name(key, rank), x), x)
    start = {key: trial.start_values(key, x.shape) for key, x in weights.items()}
    rules = {key: UNDECAYED if x.ndim == 1 else Rule() for key, x in start.items()}
    oracle = Oracle(start, rules | {"moe.deepspeed_moe.gate.wg.weight": ADAMW}, 0.1, **OPTIONS)
    for step in range(STEPS):
        grads = {
            k: [trial.numbers(x.shape, k, step, r) for r in holders[k]] for k, x in start.items()
        }
        oracle.step({key: sum(each) / RANKS for key, each in grads.items()})
    assert_moved_alike(weights, oracle.params, start)

    matrices = [nn.Parameter(x) for key, x in start.items() if x.ndim == 2 and "gate" not in key]
    flops = trial.count_flops(optimizer := muon_torch.Muon(matrices))
    sum(x.sum() for x in matrices).backward()
    optimizer.step()
    assert sum(count for _, count in found) == sum(flops) > 0


@pytest.mark.parametrize("name", CUT)
def test_tensor_parallelism_resumes_and_matches_one_device(ranks, name):
    model = language_model(CUT[name][0])
    start = {key: x.detach().clone() for key, x in model.named_parameters()}
    optimizer = muon_torch.Muon(model, 0.01, **OPTIONS)
    flops = trial.count_flops(optimizer)
    for step in range(STEPS):
        (sum(language_loss(model, step, part) for part in (0, 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = trial.results(ranks, name)
    for weights, _, _ in found:
        assert_moved_alike(weights, dict(model.named_parameters()), start)
    assert sum(count for _, count, _ in found) == flops[-1] > 0
    assert found[0][2] != found[1][2], "The shards should be uneven."


def test_a_cut_that_muon_cannot_follow_is_refused_by_initialize(ranks):
    trial.results(ranks, "refuses")
