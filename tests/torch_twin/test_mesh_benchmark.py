"""The mesh benchmark runs, and its counts meet their limits on Llama-3-8B's shapes."""

import pytest

from benchmarks import torch_mesh_counts as counts
from benchmarks import torch_mesh_peers as peers
from benchmarks.shapes import llama3_8b


@pytest.mark.slow
def test_the_counts_on_eight_simulated_ranks():
    _, _, row = counts.table([peers.OURS], ["FSDP 8"], layers=4)
    _, _, _, busiest, total, _, _, payload, _ = row.strip("| ").split(" | ")
    assert 1 <= float(busiest) <= 1.1 and 1 <= float(total) <= 1.02 and 1 <= float(payload) <= 2.2


@pytest.mark.slow
def test_extra_memory_stops_growing_once_the_buckets_are_full():
    shallow, deep = (
        counts.count_ranks(peers.OURS, llama3_8b(layers), {"shard": 8}, [0])[0].extra_bytes
        for layers in (64, 128)
    )
    assert deep <= 1.02 * shallow


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["torch.optim.Muon", "DistMuon"])
def test_the_peers_are_counted_in_full(peer):
    sides = [sorted(shape) for shape in llama3_8b(1).values()]
    five_plain_steps = sum(20 * n * n * m + 10 * n**3 for n, m in sides)
    assert counts.count_ranks(peer, llama3_8b(1), {"shard": 1}, [0])[0].flops == five_plain_steps
