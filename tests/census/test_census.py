"""Real architectures need no rules, and none is routed wrongly in silence."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import pytest

SHARDS = 2
NEED_RULES = {"transformers/recurrent_gemma", "transformers/zamba"}
SAMPLE = 16  # It takes one model in so many.
# A broken installation must not pass by building little.
FLOORS = {"transformers": 600, "timm": 32, "diffusers": 18, "torchvision": 18}


def census(shard, shards, folder):
    """Returns each model's result. The libraries stay in a process of their own."""
    output = folder / "results.json"
    command = [sys.executable, "-m", "tests.census", "--shard", str(shard), str(shards)]
    subprocess.run([*command, "--json", output], cwd=Path(__file__).parents[2], check=True)
    return json.loads(output.read_text())


@pytest.mark.census
def test_a_sample(tmp_path):
    results = census(0, SAMPLE, tmp_path)
    assert {result["name"].partition("/")[0] for result in results} == FLOORS.keys()
    assert len(results) >= sum(FLOORS.values()) / SAMPLE
    assert [result["name"] for result in results if result["wrong"]] == []
    assert {result["name"] for result in results if result["error"]} <= NEED_RULES


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_census(shard, tmp_path):
    """Each shard meets the bounds, so the whole does."""
    results = census(shard, SHARDS, tmp_path)
    built = collections.Counter(result["name"].partition("/")[0] for result in results)
    for library, floor in FLOORS.items():
        assert built[library] >= floor / SHARDS, library
    assert [result["name"] for result in results if result["wrong"]] == []
    need_rules = [result["name"] for result in results if result["error"]]
    assert len(need_rules) <= 0.02 * len(results), need_rules
    # The judge must not pass the router by allowing everything.
    assert sum(r["open_tensors"] for r in results) < 0.03 * sum(r["tensors"] for r in results)
