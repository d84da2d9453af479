"""The mesh step over real NCCL, among four ranks that share one card.

NCCL refuses two ranks on one card of one host. So each claims a host of its own, and they talk over
loopback. The same cases run over gloo, which checks the test itself where there is no card.
"""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

from tests.torch_twin.layouts import placed
from tests.torch_twin.ranks import RankError, run_on_ranks
from tests.torch_twin.trial import Trial, bag

SHAPES = {"up": (1024, 512), "down": (512, 1024), "ragged": (770, 520), "square": (512, 512)}
SHAPES |= {"few": (3, 64)}
LAYOUTS = {
    "FSDP": ((4,), [Shard(0)]),
    "HSDP": ((2, 2), [Replicate(), Shard(0)]),
    "FSDP x TP": ((2, 2), [Shard(0), Shard(1)]),
}
VARIANTS = [
    {"normuon": True, "offload_state": True},
    {"momentum_dtype": "int8"},
    {"wire_dtype": "int8"},
    {"dion_fraction": 0.5},
]


def _share_the_card():
    os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_NET="Socket", LOCAL_RANK="0")
    os.environ.update({f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")})
    torch.cuda.set_device(0)


def _count_the_ranks():
    _share_the_card()
    dist.all_reduce(ranks := torch.ones(1, device="cuda"))
    assert ranks.item() == 4


@functools.cache
def refusal():
    """Returns why NCCL cannot do this here, from a launch that has none of our code."""
    try:
        run_on_ranks(_count_the_ranks, 4, backend="nccl", timeout=60)
    except RankError as error:
        return str(error).strip().splitlines()[-1]


def _steps(device, layout):
    shrink, kernels = (16, ["plain"]) if device == "cpu" else (1, ["plain", "triton"])
    if device == "cuda":
        _share_the_card()
    sizes, placements = LAYOUTS[layout]
    shard = placed(init_device_mesh(device, sizes), *placements)
    shapes = {name: [max(3, n // shrink) for n in shape] for name, shape in SHAPES.items()}
    cases = [{"ns_kernel": x} for x in kernels] + [x | {"ns_kernel": kernels[-1]} for x in VARIANTS]
    for options in cases:
        limit = 5e-2 if {*options} & {"momentum_dtype", "wire_dtype"} else 1e-2
        small_buckets = {"bucket_bytes": 2**20 // shrink**2}
        trial = Trial(bag(**shapes).to(device), shard=shard, **options, **small_buckets)

        def step(optimizer=trial.optimizer):
            """Memory that was freed while a collective still uses it is soon full of NaN."""
            optimizer.step()
            return [torch.full([2**i], torch.nan, device=device) for i in range(14, 21)]

        trial.run(3, limit, step)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_ranks_of_one_card_over_nccl(layout):
    if why := refusal():
        pytest.skip(f"test_four_ranks_of_one_card_over_nccl: NCCL cannot share this card ({why})")
    run_on_ranks(_steps, 4, "cuda", layout, backend="nccl", timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_over_gloo(layout):
    run_on_ranks(_steps, 4, "cpu", layout)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL may work here")
def test_where_nccl_fails_it_is_skipped_by_name():
    with pytest.raises(pytest.skip.Exception, match=r"one_card_over_nccl: .*NCCL built in"):
        test_four_ranks_of_one_card_over_nccl("FSDP")
