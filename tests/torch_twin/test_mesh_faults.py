"""Missing gradients and bad input: the same outcome on every rank, and never a hang."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from muon_torch import Attention, Matrix, Muon, QKClip, interop
from tests.torch_twin.layouts import ddp, fsdp, mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_mesh_options import clipped_transformer
from tests.torch_twin.trial import Trial, assert_identical, bag, local, snapshot

SHAPES = {"first": (8, 6), "second": (8, 6), "bias": (8,)}


def assert_refused(optimizer, message, **arguments):
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step(**arguments)
    assert_identical(snapshot(optimizer), before)


def with_gradients(params):
    params = list(params)
    for _, param in params:
        param.grad = torch.ones_like(param)
    return params


def _missing_everywhere():
    for shard in (fsdp, ddp):
        trial = Trial(bag(**SHAPES), shard=shard, normuon=True)
        for missing in (["first"], [], ["second", "bias"], list(SHAPES), []):
            trial.assign(trial.gradients() | dict.fromkeys(missing))
            trial.check_step()


def _missing_in_one_shard():
    trial = Trial(bag(**SHAPES), shard=fsdp)
    for missing in (["first"], [], ["second", "bias"], list(SHAPES), []):
        grads = trial.gradients()
        for name in missing:
            grads[name][4:] = 0
        trial.assign(grads | dict.fromkeys(missing if dist.get_rank() == 1 else []))
        trial.check_step(grads, tolerance=1e-4)  # The matrices have lost rank.


def _missing_in_one_replica():
    for shard in (ddp, placed(mesh(shard=2), Replicate())):
        trial = Trial(bag(**SHAPES), shard=shard)
        for name in ("second", "bias"):
            trial.assign(trial.gradients() | ({name: None} if dist.get_rank() == 1 else {}))
            assert_refused(trial.optimizer, name)
            trial.run(1)


def _missing_where_others_are_partial():
    line = mesh(shard=2)
    trial = Trial(bag(**SHAPES), shard=placed(line, Shard(0))).run(1)
    grads = trial.gradients()
    trial.assign(grads)
    trial.model.second.grad = DTensor.from_local(grads["second"], line, [Partial()])
    if dist.get_rank() == 1:
        trial.model.second.grad = None
    assert_refused(trial.optimizer, "second")


def _sparse_on_one_rank():
    trial = Trial(bag(**SHAPES), shard=ddp).run(1)
    if dist.get_rank() == 1:
        trial.model.second.grad = trial.model.second.grad.to_sparse()
    assert_refused(trial.optimizer, "(?i)sparse|rank")
    trial.run(1)


def _bad_maxima_on_one_rank():
    trial = clipped_transformer("shard=2")
    trial.assign(trial.gradients())
    maxima = {"blocks.0.attn": torch.ones(4 + dist.get_rank())}
    assert_refused(trial.optimizer, r"(?i)blocks\.0\.attn|rank", max_logits=maxima)


@pytest.mark.parametrize(
    "scenario",
    [
        _missing_everywhere,
        _missing_in_one_shard,
        _missing_in_one_replica,
        _missing_where_others_are_partial,
        _sparse_on_one_rank,
        _bad_maxima_on_one_rank,
    ],
)
def test_gradients_and_maxima(scenario):
    run_on_ranks(scenario, 2, timeout=60)


def _fault_on_a_submesh():
    # Ranks outside the submesh must hear of it too, or they would wait in the exchange.
    def shard(model):
        grid = mesh(shard=2, tp=2)
        placed(grid, Shard(0), Shard(1))(model["wide"])
        placed(grid["tp"], Replicate())(model["narrow"])

    trial = Trial(nn.ModuleDict({"wide": bag(w=(8, 6)), "narrow": bag(bias=(8,))}), shard=shard)
    for _ in range(2):
        trial.assign(trial.gradients() | ({"narrow.bias": None} if dist.get_rank() == 3 else {}))
        assert_refused(trial.optimizer, "narrow.bias" if dist.get_rank() > 1 else "no gradient")
        trial.run(1)


def test_a_fault_on_a_submesh_stops_every_rank():
    run_on_ranks(_fault_on_a_submesh, 4, timeout=60)


def _disagree(shapes=SHAPES, options=()):
    odd = dist.get_rank() == 1
    for sharded in (True, False):
        model = bag(**shapes if odd else SHAPES)
        if sharded:
            placed(mesh(shard=2), Shard(0))(model)
        group = {} if sharded else {"process_group": dist.group.WORLD}
        params = with_gradients(model.named_parameters())
        assert_refused(Muon(params, **group, **dict(options if odd else ())), "(?i)rank")


DISAGREEMENTS = {
    "shape": {"shapes": SHAPES | {"second": (8, 4)}},
    "name": {"shapes": {"first": (8, 6), "other": (8, 6), "bias": (8,)}},
    "order": {"shapes": {"second": (8, 6), "first": (8, 6), "bias": (8,)}},
    "count": {"shapes": SHAPES | {"third": (8, 6)}},
    "dtype": {"shapes": SHAPES | {"dtype": torch.float64}},
    "rule": {"options": {"rules": {"second": "adamw"}}},
    "split": {"options": {"rules": {"second": Matrix(split=2)}}},
    "steps": {"options": {"ns_steps": 3}},
    "wire": {"options": {"ns_dtype": "float16"}},
    "buckets": {"options": {"bucket_bytes": 1}},
    "sharing": {"options": {"share_replicas": False}},
    "skipping": {"options": {"skip_nonfinite": True}},
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_ranks_that_disagree(kind):
    run_on_ranks(_disagree, 2, timeout=60, **DISAGREEMENTS[kind])


def _placements_disagree():
    model = bag(w=(8, 8))
    placed(mesh(shard=2), Shard(dist.get_rank()))(model)
    assert_refused(Muon(with_gradients(model.named_parameters())), "(?i)rank")


def _zero_redundancy():
    # Each rank's optimizer gets other matrices of the same shapes, and must not mix them.
    def build(wrapped, **options):
        return ZeroRedundancyOptimizer(wrapped.parameters(), Muon, **options)

    Trial(bag(a=(8, 6), b=(8, 6), c=(8, 6), d=(8, 6)), shard=ddp, build=build).run(2)


def _fsdp1():
    warnings.simplefilter("ignore", FutureWarning)
    for original in (False, True):
        model = FullyShardedDataParallel(
            nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)),
            device_id=torch.device("cpu"),
            use_orig_params=original,
        )
        model(torch.ones(2, 6)).sum().backward()
        before = [param.detach().clone() for param in model.parameters()]
        for params in (
            model.module,
            model.parameters(),
            [{"params": model.parameters(), "use_muon": False}],
        ):
            with pytest.raises(ValueError, match=r"(?s)FSDP1.*the wrapper itself"):
                Muon(params).step()
        assert_identical([param.detach() for param in model.parameters()], before)


def _fsdp1_after_construction():
    warnings.simplefilter("ignore", FutureWarning)
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4))
    optimizer = Muon(model)
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    wrapped(torch.ones(2, 6)).sum().backward()
    assert_refused(optimizer, r"(?s)FSDP1.*the wrapper itself")


def _an_interop_file_under_ddp_over_tensor_parallelism():
    grid = mesh(replicate=1, tp=2)
    model = parallelize_module(nn.Sequential(nn.Linear(6, 8)), grid["tp"], {"0": ColwiseParallel()})
    nn.parallel.DistributedDataParallel(model, device_mesh=grid["replicate"])
    with pytest.raises(ValueError, match=r"tensor-parallel shard.*FSDP2"):
        interop.save(os.devnull, Muon(model))


def _clipping_replicas_that_it_was_not_told_of():
    model = nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2)})
    optimizer = Muon(model, qk_clip=QKClip({"attn": Attention(2, qkv="in_proj")}))
    with pytest.raises(ValueError, match="process_group"):
        optimizer.step(max_logits={"attn": [400.0, 1.0]})


@pytest.mark.parametrize(
    "scenario",
    [
        _placements_disagree,
        _zero_redundancy,
        _fsdp1,
        _fsdp1_after_construction,
        _an_interop_file_under_ddp_over_tensor_parallelism,
        _clipping_replicas_that_it_was_not_told_of,
    ],
)
def test_other_ways_to_shard(scenario):
    run_on_ranks(scenario, 2, timeout=60)


def _unsafe_placements():
    line, grid, rank = mesh(shard=4), mesh(shard=2, tp=2), dist.get_rank()
    strided = _StridedShard(0, split_factor=2)
    for rows, device_mesh, placements in (
        (16, line, [Partial()]),
        (4, grid, [strided, strided]),
        (4, line, [strided]),  # Nothing accounts for the split factor.
        ([4, 4, 5, 3][rank], line, [Shard(0)]),  # Wrong on two ranks only.
    ):
        data = DTensor.from_local(
            torch.ones(rows, 6), device_mesh, placements, shape=(16, 6), stride=(6, 1)
        )
        param = nn.Parameter(data)
        param.grad = data.clone()
        with pytest.raises(ValueError, match="culprit"):
            Muon([("culprit", param)]).step()
        assert_identical(local(param), torch.ones(rows, 6))


def test_unsafe_placements():
    run_on_ranks(_unsafe_placements, 4, timeout=60)
