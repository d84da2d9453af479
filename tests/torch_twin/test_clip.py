"""`clip_grad_norm_` against NumPy's norm of the whole gradients."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

from benchmarks.torch_mesh_meter import Meter
from muon_parity.oracle import as_float64, relative_error
from muon_torch import clip_grad_norm_
from tests.torch_twin.layouts import Transformer, fsdp_over, layout, mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Shards, assert_identical, bag, gaussian, local

ORDERS = (2, 1, 3.5, math.inf)


def whole_norm(grads, order=2):
    return np.linalg.norm(np.concatenate([as_float64(g).ravel() for g in grads]), order)


def with_gradients(scale=1.0, dtype=torch.float32, **shapes):
    model = bag(dtype, **shapes)
    for name, param in model.named_parameters():
        param.grad = (scale * gaussian(param.shape, name, "gradient")).to(dtype)
    return list(model.parameters())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("max_norm", [0.0, 0.5, 1e3, math.inf])
def test_one_device_agrees_with_torch(order, max_norm):
    ours, theirs = (with_gradients(w=(6, 8), bias=(5,), scalar=()) for _ in range(2))
    idle = [nn.Parameter(torch.ones(3)), *with_gradients(empty=(0, 4))]
    norm = clip_grad_norm_(iter(ours + idle + ours[:1]), max_norm, order)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs, max_norm, order))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize(
    "shape, scale, dtype",
    [
        ((2100, 2048), 1.0, torch.float32),
        ((16, 16), 1e20, torch.float32),
        ((16, 16), 1e-30, torch.float32),
        ((64, 64), 1e4, torch.float16),
        ((64, 64), 1.0, torch.bfloat16),
    ],
    ids=str,
)
def test_the_norm_is_accurate_and_neither_overflows_nor_underflows(shape, scale, dtype):
    (param,) = with_gradients(scale, dtype, w=shape)
    expected = whole_norm([param.grad])
    assert relative_error(clip_grad_norm_(param, 1.0), expected) < 1e-7
    assert relative_error(whole_norm([param.grad]), min(expected, 1)) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("arguments", [{"max_norm": -1}, {"max_norm": math.nan}, {"norm_type": 0}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        clip_grad_norm_(with_gradients(w=(2, 2)), **{"max_norm": 1.0} | arguments)


def test_parameters_that_cannot_be_measured():
    flat, sparse = with_gradients(flat=(4,), sparse=(2, 2))
    flat._is_flat_param, sparse.grad = True, sparse.grad.to_sparse()
    for param, message in ((flat, "FSDP2"), (sparse, "sparse")):
        with pytest.raises(ValueError, match=message):
            clip_grad_norm_(param, 1.0)


def test_a_generator_that_is_used_up_is_an_error():
    params = iter(with_gradients(w=(2, 2)))
    clip_grad_norm_(params, 1.0)
    with pytest.raises(ValueError, match="iterator that yields nothing"):
        clip_grad_norm_(params, 1.0)
    assert clip_grad_norm_([], 1.0) == 0


def check_model(model, shard, **arguments):
    shards, norms = Shards(model, shard), []
    shard(model)
    grads = {name: gaussian(shape, name) for name, shape in shards.shapes.items()}
    for order in ORDERS:
        for name, param in model.named_parameters():
            param.grad = shards.cut(name, grads[name], param)
        with Meter() as meter:
            norms.append(clip_grad_norm_(model.parameters(), 0.5, order, **arguments))
        assert type(norms[-1]) is torch.Tensor and meter.host_reads == 0
        expected = whole_norm(grads.values(), order)
        assert relative_error(norms[-1], expected) < 1e-7
        clipped = shards.join({name: param.grad for name, param in model.named_parameters()})
        for name, grad in grads.items():
            assert relative_error(clipped[name], grad * 0.5 / expected) < 1e-6
    return norms


def _mixed_meshes():
    grid = mesh(shard=2, tp=2)
    shards = {
        "plain": lambda module: None,
        "row": placed(grid["tp"], Shard(0)),
        "line": placed(mesh(shard=4), Shard(0)),
        "strided": fsdp_over(placed(grid["tp"], Shard(0)), grid["shard"]),
        "hybrid": placed(grid, Replicate(), Shard(0)),
        "copies": placed(grid, Replicate(), Replicate()),
        "column": placed(grid["shard"], Shard(0)),
    }

    def shard(model):
        for name, apply in shards.items():
            apply(model[name])

    model = nn.ModuleDict({name: bag(w=(9, 6), bias=(1,)) for name in shards})
    return check_model(model, shard)


def _pipeline():
    stages = mesh(pp=2, shard=2).get_group("pp")
    norms = check_model(Transformer(), layout("pp=2,shard=2"), pipeline_group=stages)
    params = with_gradients(w=(4, 4))
    lone = clip_grad_norm_(params[: stages.rank()], math.inf, pipeline_group=stages)
    assert relative_error(lone, whole_norm([params[0].grad])) < 1e-7
    return norms


class _Weighted(nn.Module):
    """Has the gradients `GRADS`."""

    GRADS = (gaussian((7, 6), "w"), gaussian((3,), "bias"))

    def __init__(self):
        super().__init__()
        self.w, self.bias = (nn.Parameter(torch.zeros_like(grad)) for grad in self.GRADS)

    def forward(self):
        return (self.w * self.GRADS[0]).sum() + (self.bias * self.GRADS[1]).sum()


def _plain_shards():
    grid, expected = mesh(copies=2, tp=2), whole_norm(_Weighted.GRADS)
    model = _Weighted()
    placed(grid["tp"], w=[Shard(0)], bias=[Replicate()])(model)
    _pre_dp_module_transform(model)
    model.w.grad = model.GRADS[0].chunk(2)[grid["tp"].get_local_rank()].clone()
    model.bias.grad = model.GRADS[1].clone()
    models = [model]
    for strategy, views in ("FULL_SHARD", False), ("HYBRID_SHARD", True), ("NO_SHARD", True):
        groups = (grid.get_group("tp"), grid.get_group("copies")) if "HYB" in strategy else None
        options = {"device_id": torch.device("cpu"), "use_orig_params": views}
        models += [
            FullyShardedDataParallel(_Weighted(), groups, ShardingStrategy[strategy], **options)
        ]
        models[-1]().backward()
    norms = [clip_grad_norm_(model, 0.5) for model in models]
    for model, norm in zip(models, norms, strict=True):
        assert relative_error(norm, expected) < 1e-6
        assert relative_error(clip_grad_norm_(model, math.inf), 0.5) < 1e-6
    return norms


@pytest.mark.parametrize("scenario", [_mixed_meshes, _pipeline, _plain_shards])
def test_each_element_counts_once_and_all_ranks_agree(scenario):
    first, *others = run_on_ranks(scenario, 4)
    assert_identical(others, [first] * 3)


def _disjoint_submeshes():
    def param(value, ranks):
        where = DeviceMesh("cpu", ranks)
        weight = nn.Parameter(distribute_tensor(torch.zeros(4), where, [Shard(0)]))
        weight.grad = distribute_tensor(torch.full((4,), value / 2), where, [Shard(0)])
        return weight

    second, both, first = param(4.0, [1]), param(3.0, [0, 1]), param(12.0, [0])
    assert clip_grad_norm_([second, both], math.inf) == 5
    assert clip_grad_norm_([second, both][1 - dist.get_rank() :], math.inf) == 5
    assert clip_grad_norm_([second, both, first], math.inf) == 13
    local(second.grad).fill_(math.nan)
    assert clip_grad_norm_([second, both, first], math.inf).isnan()


def test_gradients_on_a_submesh_count_on_every_rank():
    run_on_ranks(_disjoint_submeshes, 2, timeout=60)


def _partial_missing_and_nonfinite():
    line, rank = mesh(shard=2), dist.get_rank()
    model = bag(summed=(4, 6), sharded=(4, 6))
    placed(line, summed=[Replicate()], sharded=[Shard(0)])(model)
    terms, halves = gaussian((2, 4, 6), "terms"), gaussian((2, 2, 6), "halves")

    def assign():
        model.summed.grad = DTensor.from_local(terms[rank].clone(), line, [Partial()])
        model.sharded.grad = DTensor.from_local(halves[rank].clone(), line, [Shard(0)])

    assign()
    norm = clip_grad_norm_(model.parameters(), 1.0)
    assert relative_error(norm, whole_norm([terms.sum(0), halves])) < 1e-6
    assert relative_error(model.summed.grad.full_tensor(), terms.sum(0) / norm) < 1e-6

    for lacking in (0, 1):
        assign()
        if rank == lacking:
            model.zero_grad()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        assert relative_error(norm, whole_norm([terms[1 - lacking], halves[1 - lacking]])) < 1e-6

    for order in (2, math.inf):
        for culprit in (0, 1):
            assign()
            if rank == culprit:
                local(model.sharded.grad)[0, 0] = math.nan
            with pytest.raises(RuntimeError, match="non-finite"):
                clip_grad_norm_(model.parameters(), 1.0, order, error_if_nonfinite=True)
            assert_identical(local(model.summed.grad), terms[rank])


def test_partial_missing_and_nonfinite_gradients():
    run_on_ranks(_partial_missing_and_nonfinite, 2, timeout=60)
