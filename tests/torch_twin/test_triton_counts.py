"""What a step of Llama-3-8B costs on an H100, counted without one."""

import pytest

from benchmarks import triton_counts
from benchmarks.shapes import llama3_8b

pytestmark = pytest.mark.slow


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("recipe", "needed", "allowed"),
    [
        ("Muon, float32", 28, 30),
        ("Muon, bfloat16", 22, 24),
        ("Muon, bfloat16, int8 momentum", 19, 20),
        ("AdamW, bfloat16", 22, 24),
    ],
)
def test_bytes_launches_and_work_space(recipe, needed, allowed):
    counts = triton_counts.count(triton_counts.RECIPES[recipe])
    assert needed <= counts.bytes <= allowed
    assert 0 < counts.launches <= (1500 if counts.flops else 8)
    assert counts.host_reads == 0
    assert bool(counts.flops) <= counts.workspace_bytes <= 2e9


def test_at_most_2_percent_more_flops_than_gram_newton_schulz_with_the_same_tiles():
    ours = triton_counts.count(triton_counts.RECIPES["Muon, float32"]).flops
    assert 1 <= ours / triton_counts.peer_flops(llama3_8b()) <= 1.02
