"""Each variant on 2-D meshes with uneven and empty shards, and across checkpoints."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.torch_mesh_meter import Meter
from muon_parity import rounding
from muon_parity.oracle import Rule
from muon_torch import Muon, ops
from tests.torch_twin.layouts import ddp, fsdp, mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_mesh_checkpoints import load, training_state
from tests.torch_twin.test_mesh_options import check_clipped_step, clipped_transformer
from tests.torch_twin.trial import (
    ADAMW,
    EXPERTS,
    Trial,
    assert_identical,
    bag,
    gaussian,
    spelled_out,
)
from tests.variant_cases import (
    ALONE,
    AT_RANDOM,
    CASES,
    assert_same_figures,
    assert_same_step,
    dtype_for,
)

SHAPES = {
    "wide": (13, 27),
    "tall": (27, 13),
    "square": (11, 11),
    "fused": (23, 9),
    "gated": (3, 20, 7),
    "experts": (3, 9, 21),
    "one_row": (1, 7),
    "table": (7, 5),
    "bias": (5,),
}
RULES = {
    "fused": Rule(split=(13, 5, 5)),
    "gated": Rule(inputs=2, outputs=1, split=2, interleave=2),
    "experts": EXPERTS,
    "one_row": Rule(),
    "table": ADAMW,
}


def two_axes(model):
    by_name = {
        "tall": (Shard(0), Replicate()),
        "experts": (Shard(0), Shard(2)),
        "gated": (Shard(1), Shard(2)),
        "bias": (Shard(0), Replicate()),
    }
    placed(mesh(a=2, b=2), Shard(0), Shard(1), **by_name)(model)


def trial_of(options, shard=None):
    model = bag(getattr(torch, dtype_for(options)), **SHAPES)
    return Trial(model, RULES, shard, rules=spelled_out(RULES), lr=0.01, **options)


def checked_step(trial, grads=None):
    trial.assign(grads or trial.gradients())
    before, grads = trial.weights(), trial.backward_gradients()
    trial.oracle.params = {name: weight.copy() for name, weight in before.items()}
    trial.optimizer.step()
    trial.oracle.step(grads)
    assert_same_step(before, trial.weights(), trial.oracle.params, trial.options)
    assert_identical(trial.backward_gradients(), grads)
    if trial.options.get("diagnostics"):
        assert_same_figures(trial.optimizer.diagnostics(), trial.oracle.figures)


def whole_state(trial):
    return {key: trial.state(key) for key in ("momentum_buffer", "exp_avg", "exp_avg_sq")}


def _save(folder, cases):
    found = {}
    for case in cases:
        trial = trial_of(CASES[case], two_axes)
        for _ in range(3):
            checked_step(trial)
        dcp.save(training_state(trial), checkpoint_id=folder / case)
        found[case] = trial.oracle, whole_state(trial)
    return found


def _resume(folder, shard, saved):
    for case, (oracle, state) in saved.items():
        trial = load(trial_of(CASES[case], shard), folder / case, steps=3)
        assert_identical(whole_state(trial), state)
        trial.oracle = oracle
        for _ in range(2):
            checked_step(trial)


@pytest.mark.parametrize(
    "cases",
    [["together"], pytest.param([x for x in CASES if x != "together"], marks=pytest.mark.slow)],
    ids=["together", "the others"],
)
def test_a_run_on_a_mesh_goes_on_from_a_checkpoint_on_another(cases, tmp_path):
    saved = run_on_ranks(_save, 4, tmp_path, cases)[0]
    run_on_ranks(_resume, 3, tmp_path, fsdp, saved)
    _resume(tmp_path, None, saved)


def _replicas():
    for case, share in [("together", True), ("all", True), ("all", False)]:
        trial = trial_of(CASES[case] | {"share_replicas": share}, ddp)
        for _ in range(2):
            checked_step(trial)


@pytest.mark.oldest
def test_replicas_agree():
    run_on_ranks(_replicas, 2)


def _tie():
    trial = Trial(bag(torch.float64, w=(14, 9)), None, fsdp, **ALONE["dion2"])
    random = np.random.default_rng(0)
    line = random.standard_normal(14)
    grad = np.stack([random.permutation(line) for _ in range(9)], 1)
    checked_step(trial, {"w": torch.tensor(grad)})
    return trial.state("momentum_buffer")["w"][0] / (0.05 * grad[0])


def test_the_mesh_does_not_break_a_tie():
    np.testing.assert_allclose(run_on_ranks(_tie, 3)[0], [0.95] * 3 + [1] * 6)


def _zero_expert():
    model = bag(experts=(3, 4, 6))
    model.experts.data[2] = 0
    rules = {"experts": EXPERTS}
    trial = Trial(model, rules, fsdp, rules=spelled_out(rules), hyperball=True)
    before = trial.weights()
    with pytest.raises(ValueError, match="'experts' has a matrix of zeros"):
        trial.advance(1)
    assert_identical(trial.weights(), before)
    dist.barrier()


def _zero_on_one_rank_alone():
    model = bag(own=(4, 6), shared=(4, 6))
    model.own.data *= dist.get_rank()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own"])
    optimizer = Muon(ddp(model), rules={"*": "muon"}, hyperball=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="'own' has a matrix of zeros"):
            model.own.grad = model.shared.grad = torch.ones(4, 6)
            optimizer.step()


@pytest.mark.parametrize("scenario", [_zero_expert, _zero_on_one_rank_alone])
def test_every_rank_names_a_matrix_of_zeros_that_one_holds(scenario):
    run_on_ranks(scenario, 2)


def _chunks():
    options = AT_RANDOM | ALONE["bfloat16 moments"] | ALONE["offload"]
    trial = Trial(
        bag(torch.bfloat16, table=(301, 64)),
        {"table": ADAMW},
        fsdp,
        rules={"table": "adamw"},
        lr=0.01,
        **options,
    )
    with mock.patch("muon_torch.plan.chunks.CHUNK", 500):
        for _ in range(3):
            checked_step(trial)
        with Meter() as meter:
            trial.optimizer.step()
    assert meter.peak_bytes < 60 * 500


def test_a_large_table_is_stepped_a_few_rows_at_a_time():
    run_on_ranks(_chunks, 2)


def test_qk_clip_finds_its_rows_in_such_a_run():
    trial = clipped_transformer("plain", layers=1, cautious_weight_decay=True)
    maxima = {"blocks.0.attn": torch.tensor([5.0, 1.0, 400.0, 3.0])}
    with mock.patch("muon_torch.plan.chunks.CHUNK", 5):
        check_clipped_step(trial, maxima, maxima)


@pytest.mark.parametrize("saved_with", [True, False])
def test_a_distributed_checkpoint_does_not_mind_how_a_run_rounds(saved_with, tmp_path):
    options = AT_RANDOM | ALONE["int8 wire"] | ALONE["bfloat16 moments"] | ALONE["diagnostics"]
    first, second = (
        Trial(bag(torch.bfloat16, w=(6, 12), bias=(6,)), **options if on else {})
        for on in (saved_with, not saved_with)
    )
    dcp.save(training_state(first.advance(2)), checkpoint_id=tmp_path, no_dist=True)
    assert_identical(
        load(second, tmp_path, 2).state("momentum_buffer"), first.state("momentum_buffer")
    )
    moment = second.advance(1).optimizer.state[second.model.bias]["exp_avg"]
    assert moment.dtype == (torch.float32 if saved_with else torch.bfloat16)


def test_a_keyword_of_the_whole_optimizer_is_refused_in_a_group():
    trial = trial_of({})
    trial.optimizer.param_groups[0]["stochastic_rounding"] = True
    with pytest.raises(ValueError, match="stochastic_rounding cannot differ from group to group"):
        trial.advance(1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_a_block_at_a_time_changes_no_bit_and_bounds_the_copies(dtype):
    x = gaussian((2, 3, 5000))
    expected = rounding.at_random(x.numpy(), "weight", 7, dtype)
    out = torch.empty_like(x, dtype=getattr(torch, dtype))
    plan = mock.Mock(indices=[(0, x.shape, x.stride())])
    batch = mock.Mock(plan=plan, pieces=lambda _: [out], counters=lambda: [torch.tensor(7.0)])
    with mock.patch.object(ops, "_CPU_BLOCK", 700), Meter() as meter:
        ops.store_at_random(batch, "weight", [x])
    np.testing.assert_array_equal(out.double(), expected)
    assert 0 < meter.peak_bytes < 60 * 700


def test_float32_weights_meet_no_hook_and_keep_the_fused_adamw():
    trial = Trial(bag(w=(6, 12), bias=(6,)))
    with mock.patch("muon_torch.adamw.direction", side_effect=AssertionError):
        assert trial.run(1).optimizer._engine.bindings[()].hooks == []
        trial.model.w.data = trial.model.w.data.bfloat16()  # Nor do they beside a narrow one.
        assert len(trial.advance(1).optimizer._engine.bindings[()].hooks) == 1


def test_no_variant_makes_the_host_read_a_tensor():
    model = bag(torch.bfloat16, **SHAPES).to("meta")  # Reading one of these raises.
    optimizer = Muon(model, rules=spelled_out(RULES), **CASES["all"])
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    optimizer.step()
    figures = optimizer.diagnostics()
    assert figures.keys() == SHAPES.keys() - {"table", "bias"}
    assert all(x.is_meta and x.shape == () for x in figures["experts"].values())


@pytest.mark.parametrize("saved", ["int8", None])
def test_codes_are_never_read_as_values_nor_values_as_codes(saved):
    state = trial_of({"momentum_dtype": saved}).advance(1).optimizer.state_dict()
    trial = trial_of({"momentum_dtype": None if saved else "int8"})
    trial.optimizer.load_state_dict(state)
    assert {group["momentum_dtype"] for group in trial.optimizer.param_groups} == {saved}
    for group in trial.optimizer.param_groups:
        group["momentum_dtype"] = None if saved else "int8"
    with pytest.raises(ValueError, match=r"'wide' has \w+ momentum, not"):
        trial.advance(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_inside_torch_compile():
    torch.compiler.reset()
    trial = Trial(bag(torch.bfloat16, w=(6, 12), bias=(6,)), lr=0.01, ns_steps=2, **CASES["all"])
    trial.optimizer.step = torch.compile(trial.optimizer.step, backend="aot_eager")
    for _ in range(3):
        checked_step(trial)
