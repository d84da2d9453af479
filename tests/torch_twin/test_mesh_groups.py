"""Process groups that the optimizer needs, beside those that the user has made."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from muon_parity.oracle import Rule
from tests.torch_twin.layouts import placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Trial, bag, spelled_out


def _part_of_the_world(private_groups):
    for ranks in private_groups:
        dist.new_group(ranks)
    # Rank 4 holds nothing, so no existing group spans just the mesh.
    shard = placed(DeviceMesh("cpu", [[0, 1], [2, 3]]), Shard(0), Shard(1))
    rules = {"w": Rule(split=(6, 2))}
    Trial(bag(w=(8, 6), v=(6, 8)), rules, shard, rules=spelled_out(rules)).run(2)
    dist.barrier(dist.new_group([0, 1, 2, 3, 4]))


def test_a_mesh_that_leaves_a_rank_out():
    run_on_ranks(_part_of_the_world, 5, [], timeout=60)


def test_ranks_that_belong_to_different_numbers_of_groups():
    # Torch names a group that only its members create after how many groups each one has.
    run_on_ranks(_part_of_the_world, 5, [[0, 1]], timeout=60)
