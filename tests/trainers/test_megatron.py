"""Megatron-Core's layers, wrappers and checkpoints on four ranks, against the oracle."""

import copy
import functools
import math
import random
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from muon_parity.oracle import Rule, relative_error
from muon_torch import Muon, clip_grad_norm_, explain
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial, stored, zero_trial
from tests.trainers import megatron_trial as trial
from tests.trainers.megatron_stand_ins import with_other_layers
from tests.trainers.megatron_trial import DECAY, EXPERTS, RATE, Whole, gpt, in_ddp, parallel
from tests.trainers.megatron_wrapped import (
    ADAM_RATE,
    TABLE_RATE,
    Wrapped,
    is_wrapped,
    qk_clip,
)
from tests.variant_cases import assert_same_figures

pytestmark = pytest.mark.trainers

NEURONS = {"normuon": True, "hyperball": True}
CODES = NEURONS | {"momentum_dtype": "int8"}  # Their rounding also shows the count of steps.


def trains(_, layout, model=(), given="ddp", resumes=False, make=gpt, **options):
    """`Muon` by itself, behind `clip_grad_norm_`."""
    with parallel(**layout) as sizes:
        (module,) = chunks = make(sizes, **dict(model))
        whole, told = Whole(chunks), {}
        if given == "ddp":
            (module,) = in_ddp(chunks)
        else:
            told = {"process_group": trial.load_megatron().get_data_parallel_group()}
        params = {"named": [*module.named_parameters()], "bare": [*module.parameters()]}
        if options.get("qk_clip"):
            options["qk_clip"] = qk_clip(whole.config)
        build = functools.partial(Muon, params.get(given, module), RATE, weight_decay=DECAY, **told)
        optimizer, oracle = build(**options), whole.oracle(**options)
        prefix = "module." * (given == "ddp")

        def step(number):
            grads, inputs = whole.gradients(number), {}
            if "qk_clip" in options:
                own = whole.max_logits(number, own=True)
                inputs = {"max_logits": {prefix + name: x for name, x in own.items()}}
            optimizer.step(**inputs)
            oracle.step(grads, whole.max_logits(number) if inputs else ())

        step(0)
        with whole.counting(**options):
            step(1)
        if resumes:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), build(**options)
            optimizer.load_state_dict(saved)
        step(2)
        whole.assert_is(oracle)
        if options.get("diagnostics") and layout.get("ep", 1) == 1:
            figures = {k.removeprefix(prefix): x for k, x in optimizer.diagnostics().items()}
            assert_same_figures(figures, oracle.figures, 1e-2)


def splits_as_the_attention_does(_):
    with parallel() as sizes:
        (model,) = gpt(sizes, add_bias_linear=False, attention_output_gate=True)
        attention, name = model.decoder.layers[0].self_attention, "self_attention.linear_qkv.weight"
        weight = attention.linear_qkv.weight
        weight.data = torch.arange(weight.numel()).float().view_as(weight)
        query, key, value, gate = attention.get_query_key_value_tensors(
            torch.eye(10)[:, None], output_gate=True
        )
        stated = Whole([model]).rule(name).matrices(weight.shape)
        for used, matrix in zip((query, gate, key, value), stated, strict=True):
            assert used.flatten(1).T.tolist() == matrix.tolist()


def is_explained(_):
    tables = []
    for tp in 1, 4:
        with parallel(tp=tp) as sizes:
            tables.append(str(explain(*gpt(sizes, **EXPERTS))))
    assert tables[0] == tables[1]


def goes_on_as_the_release_did(_, given=lambda model: model):
    """That kept each fused projection whole."""
    saved = torch.load(trial.STORED)
    with parallel() as sizes:
        chunks = gpt(sizes, **trial.STORED_MODEL)
        whole, optimizer = Whole(chunks), Muon(given(chunks[0]))
        oracle = whole.oracle()
        oracle.rules = {k: Rule() if x.kind == "muon" else x for k, x in oracle.rules.items()}
        chunks[0].load_state_dict(saved["model"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        for step in range(stored.STEPS + 2):
            oracle.step(whole.gradients(step))
            if step >= stored.STEPS:
                optimizer.step()
        whole.assert_is(oracle)


def trains_under_zero(_):
    with parallel(tp=2) as sizes:
        (model,) = chunks = gpt(sizes)
        whole, optimizer = Whole(chunks), Muon(model, RATE, weight_decay=DECAY, normuon=True)
        state = vars(trial.load_megatron())  # DeepSpeed asks for these by their former names.
        former = {k.replace("get_tensor_model", "get_model"): x for k, x in state.items()}
        engine, *_ = zero_trial.load_deepspeed().initialize(
            model=model,
            optimizer=optimizer,
            config=zero_trial.configuration(2),
            mpu=types.SimpleNamespace(**former | state),
        )
        model.forward = lambda grads: sum(
            (x * whole.cut(name, grads[name]).float()).sum() for name, x in whole.params.items()
        )
        oracle = whole.oracle(normuon=True)
        for step in range(3):
            oracle.step(grads := whole.gradients(step))
            model.zero_grad()
            engine.backward(engine(grads))
            with whole.counting():
                engine.step()
        whole.assert_is(oracle)


def trains_under_fsdp2(_):
    with parallel(tp=2) as sizes:
        (model,) = chunks = gpt(sizes, num_layers=1)
        whole, group = Whole(chunks), trial.load_megatron().get_data_parallel_group()
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
        optimizer = Muon(model, RATE, weight_decay=DECAY, normuon=True)
        oracle = whole.oracle(normuon=True)
        for step in range(2):
            oracle.step(whole.gradients(step))
            for name, x in model.named_parameters():
                x.grad = distribute_tensor(whole.params[name].grad, x.device_mesh, x.placements)
            with whole.counting():
                optimizer.step()
        whole.params = {name: x.full_tensor() for name, x in model.named_parameters()}
        whole.assert_is(oracle)


def at_random(folder, seed):
    pick = random.Random(seed).choice
    tp, ep = pick([1, 2, 2, 4]), pick([1, 1, 2, 4])
    layout = {"tp": tp, "ep": ep, "etp": pick([1, 4 // ep]) if ep > 1 else tp}
    model = {"hidden_size": pick([7, 10, 13]), "ffn_hidden_size": pick([4, 20, 36])}
    model |= {"num_attention_heads": pick([4, 8]), "num_query_groups": pick([1, 2, 4])}
    model |= {"kv_channels": pick([2, 6]), "gated_linear_unit": pick([True, False])}
    model |= (EXPERTS | {"moe_layer_freq": [0, 1]}) if ep > 1 or pick([True, False]) else {}
    variants = [
        *({name: True} for name in ("normuon", "hyperball", "qk_clip", "cautious_weight_decay")),
        *({name: True} for name in ("diagnostics", "offload_state")),
        *({name: "int8"} for name in ("momentum_dtype", "wire_dtype")),
        {"dion_fraction": 0.5},
    ]
    options = {k: v for variant in variants if pick([True, False]) for k, v in variant.items()}
    if "qk_clip" in options:
        options.pop("hyperball", None)  # They do not combine.
    if options.keys() & {"momentum_dtype", "wire_dtype"}:  # So that no code flips by rounding.
        model["dtype"] = torch.float64
    trains(folder, layout, model, resumes=True, **options)


def is_clipped(_, layout, model=(), make=gpt):
    with parallel(**layout) as sizes:
        chunks = make(sizes, **dict(model))
        whole, (module,) = Whole(chunks), in_ddp(chunks)
        stages = trial.load_megatron().get_pipeline_model_parallel_group()
        lists = [[*module.parameters()]] * ("tp" not in layout)
        for params, order in (module, 2), (module, math.inf), *((x, 2) for x in lists):
            grads = whole.gradients(0)
            expected = trial.norm(grads, order)
            norm = clip_grad_norm_(params, 1.0, order, pipeline_group=stages)
            assert relative_error(norm, expected) < 1e-6
            for name, x in whole.params.items():
                assert relative_error(x.main_grad, whole.cut(name, grads[name]) / expected) < 1e-5


def refuses(_):
    with parallel(tp=2) as sizes:
        from muon_torch.megatron import optimizer

        clip = qk_clip(gpt(sizes)[0].config)
        for message, case in {
            "use_distributed_optimizer": {"config": {"use_distributed_optimizer": True}},
            "optimizer_cpu_offload": {"config": {"optimizer_cpu_offload": True}},
            "no loss scaling": {"layer_wise": True, "precision": "fp16"},
            "no distributed checkpoints": {"layer_wise": True},
            "cannot follow": {"layer_wise": True, "precision": "bf16", "qk_clip": True},
            "would replace lr": {"lr": 0.1},
            "would replace the function in weight_decay": {"weight_decay": lambda step: 0.1},
            "'output_layer.weight' has the rule 'frozen'": {"rules": {"output_layer.*": "frozen"}},
            "linear_qvk": {"rules": {"*.linear_qvk.*": "adamw"}},
        }.items():
            with pytest.raises(ValueError, match=message):
                Wrapped(sizes, **case)
        with pytest.raises(ValueError, match="qk_clip needs max_logits"):
            optimizer(Wrapped(sizes).config, in_ddp(gpt(sizes)), qk_clip=clip)
        with pytest.raises(ValueError, match="Pass the module"):
            clip_grad_norm_(gpt(sizes, **UNSET)[0].parameters(), 1.0)
        with pytest.raises(ValueError, match="only a slice of each gradient"):
            Muon(*in_ddp(gpt(sizes), use_distributed_optimizer=True))


def refuses_unknown_shards(_):
    with parallel(tp=2) as sizes:
        from megatron.core.transformer.moe import experts

        (model,) = gpt(sizes, **EXPERTS)
        with mock.patch.object(experts.gg, "assert_grouped_gemm_is_available"):  # A CUDA kernel.
            model.experts = experts.GroupedMLP(4, model.config, model.pg_collection)
        for rules in None, {"experts.*": "muon"}:
            with pytest.raises(ValueError, match=r"'experts\.weight1'.*GroupedMLP"):
                Muon(model, rules=rules)
        model.experts.tp_group = model.pg_collection.ep  # One rank, so a rule can keep it whole.
        with pytest.raises(ValueError, match="GroupedMLP"):
            Muon(model)
        assert "experts.weight1" in Muon(model, rules=rules).param_groups[0]["param_names"]

        (model,) = gpt(sizes, **UNSET)
        with mock.patch("gc.get_objects", list), pytest.raises(ValueError, match="the whole model"):
            Muon(model.named_parameters())  # After `gc.freeze`, its layers cannot be found.

        (model,) = gpt(sizes)
        model.decoder.layers[0].adapter = adapter = nn.Linear(10, 3, bias=False)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        adapter.weight.grad *= dist.get_rank()  # As if it were cut, and did not say so.
        with pytest.raises(ValueError, match=r"replicas of '.*adapter\.weight' have different"):
            Muon(model).step()
        adapter.weight.tensor_model_parallel = True
        with pytest.raises(ValueError, match=r"adapter\.weight' is a tensor-parallel shard"):
            Muon(model)


def case(function, layout, **keywords):
    return functools.partial(function, layout=layout, **keywords)


BF16, UNSET = {"precision": "bf16"}, {"perform_initialization": False}
SHARED = EXPERTS | {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
LATE_EXPERTS = EXPERTS | {"moe_layer_freq": [0, 1]}
SCENARIOS = {
    "trains in its DDP": case(trains, {"tp": 2}),
    "trains fewer query groups than ranks": case(trains, {"tp": 4}, model=UNSET, given="module"),
    "trains gated attention, named": case(
        trains, {"tp": 2}, model={"attention_output_gate": True} | UNSET, given="named"
    ),
    "trains bare parameters": case(trains, {"tp": 2}, model={"tied": True}, given="bare"),
    "trains experts": case(trains, {"tp": 2, "ep": 2, "etp": 1}, model=SHARED),
    "trains cut experts": case(trains, {"ep": 2, "etp": 2}, model=EXPERTS | UNSET),
    "trains other layers": case(trains, {"tp": 2}, make=with_other_layers),
    "rounds at random": case(
        trains, {"tp": 2}, model={"dtype": torch.bfloat16}, stochastic_rounding=True, resumes=True
    ),
    **{f"trains layout {i}": functools.partial(at_random, seed=i) for i in range(2)},
    "clips shards": case(is_clipped, {"tp": 2, "ep": 2}, model=SHARED | {"add_qkv_bias": True}),
    "clips a list of experts": case(is_clipped, {"ep": 2}, model=EXPERTS),
    "clips other layers": case(is_clipped, {"tp": 2}, make=with_other_layers),
    "clips stages": case(is_clipped, {"tp": 2, "pp": 2}, model={"tied": True} | UNSET),
    "is wrapped in fp32": case(
        is_wrapped, {"tp": 2}, model=UNSET, adam_lr=ADAM_RATE, config={"decoupled_lr": TABLE_RATE}
    ),
    "is wrapped in fp16": case(
        is_wrapped, {"tp": 2}, precision="fp16", qk_clip=True, adam_weight_decay=0.3
    ),
    "is wrapped by hand": case(is_wrapped, {"tp": 2}, by_hand=True, adam_lr=ADAM_RATE, **BF16),
    "resumes the release bare": functools.partial(
        goes_on_as_the_release_did, given=nn.Module.parameters
    ),
    "resumes by hand": case(is_wrapped, {"tp": 2}, later={"tp": 4}, by_hand=True, **BF16),
    "resumes on more ranks": case(is_wrapped, {"tp": 2}, later={"tp": 4}, **CODES | BF16),
    "resumes stages and experts": case(
        is_wrapped, {"pp": 2, "ep": 2}, later={"tp": 2, "ep": 2}, model=LATE_EXPERTS, **CODES
    ),
    "resumes virtual chunks": case(
        is_wrapped,
        {"tp": 2, "pp": 2, "virtual": 2},
        later={"pp": 2},
        model={"num_layers": 4, "tied": True},
        **BF16,
    ),
    "resumes layer-wise": case(
        is_wrapped,
        {"tp": 2, "ep": 2, "etp": 1},
        later={"ep": 2},
        model=EXPERTS,
        layer_wise=True,
        **NEURONS | BF16,
    ),
}
for plain in (
    *(splits_as_the_attention_does, is_explained, goes_on_as_the_release_did),
    *(refuses, refuses_unknown_shards, trains_under_fsdp2, trains_under_zero),
):
    SCENARIOS[plain.__name__.replace("_", " ")] = plain


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(flat_trial.run_each, 4, SCENARIOS, tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_four_ranks_it(ranks, name):
    flat_trial.results(ranks, name)
