"""What a step of Llama-3-8B costs on an H100, counted without one."""

import pytest

from benchmarks import triton_counts
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.shapes import llama3_8b
from muon_torch import Matrix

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
    counts = triton_counts.count(RECIPES[recipe])
    assert needed <= counts.bytes <= allowed
    assert 0 < counts.launches <= (1500 if counts.flops else 8)
    assert counts.host_reads == 0
    assert bool(counts.flops) <= counts.workspace_bytes <= 2e9


def test_at_most_2_percent_more_flops_than_gram_newton_schulz_with_the_same_tiles():
    with triton_counts.same_tiles() as card:
        ours = triton_counts.count(RECIPES["Muon, float32"], card).flops
        assert 1 <= ours / triton_counts.peer_flops(llama3_8b(), card) <= 1.02


def fused(name, **split):
    return {f"*.{name}.weight": Matrix(inputs=-1, outputs=-2, **split)}


@pytest.mark.parametrize(
    ("block", "rules"),
    [
        (
            {
                "qkv": (6144, 4096),
                "gate_up": (28672, 4096),
                "o": (4096, 4096),
                "down": (4096, 14336),
            },
            fused("qkv", split=(4096, 1024, 1024)) | fused("gate_up", split=2),
        ),
        ({"gate_up": (128, 1536, 2048)}, fused("gate_up", split=2)),
        ({"q": (4096, 4096), "k": (4096, 4096)}, fused("?", split=32)),
    ],
    ids=["fused Llama", "experts", "heads"],
)
def test_split_matrices_cost_no_more(block, rules):
    shapes = {f"blocks.{i}.{name}.weight": x for i in range(16) for name, x in block.items()}
    counts = triton_counts.count(Recipe(shapes, "bfloat16", {"rules": rules}))
    assert 22 <= counts.bytes <= 24 and 0 < counts.workspace_bytes <= 2e9


@pytest.mark.parametrize(("bucket_bytes", "allowed"), [(2**28, 1.6e9), (2**24, 0.25e9)])
def test_bucket_bytes_bounds_what_shares_launches_on_the_plain_stages(bucket_bytes, allowed):
    shapes = {f"conv{i}.weight": (2048, 2048, 3) for i in range(64)}
    options = {"rules": {"*": Matrix(inputs=(1, 2), outputs=0)}, "bucket_bytes": bucket_bytes}
    assert 0 < triton_counts.traffic(Recipe(shapes, "float32", options)).peak_bytes <= allowed
