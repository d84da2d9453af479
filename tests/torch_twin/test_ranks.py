"""The launcher must turn every kind of failure into a failed test."""

import pytest
import torch
import torch.distributed as dist

from tests.torch_twin.ranks import RankError, run_on_ranks


def _total(offset):
    value = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(value)
    return dist.get_rank(), value


def _raise_on_rank_one():
    assert dist.get_rank() != 1, "the reason"
    dist.barrier()


def _hang_on_rank_zero():
    if dist.get_rank() == 0:
        dist.barrier()


def test_results_come_back_in_rank_order():
    assert run_on_ranks(_total, 3, offset=10) == [(0, 33), (1, 33), (2, 33)]


def test_a_failure_brings_its_traceback():
    with pytest.raises(RankError, match=r"(?s)rank 1 failed.*_raise_on_rank_one.*the reason"):
        run_on_ranks(_raise_on_rank_one, 2)


def test_a_hang_fails():
    with pytest.raises(RankError, match="rank 0 was still running"):
        run_on_ranks(_hang_on_rank_zero, 2, timeout=1)
