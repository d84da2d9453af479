"""Times a step of each optimizer on two real ranks, under FSDP2 on gloo."""

import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks import torch_mesh_peers as peers
from benchmarks.shapes import Shapes

_RANKS = 2


def run(shapes: Shapes, rounds: int) -> None:
    """Starts the ranks, the first of which prints a Markdown table."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (shapes, rounds, Path(folder) / "store"), _RANKS)


def _rank(rank: int, shapes: Shapes, rounds: int, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // _RANKS))
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=_RANKS)
    mesh = init_device_mesh("cpu", (_RANKS,), mesh_dim_names=("shard",))
    lines = list(_table(shapes, rounds, mesh))
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def _table(shapes: Shapes, rounds: int, mesh: DeviceMesh) -> Iterator[str]:
    builders: dict[tuple[str, str], Callable[[peers.Params], torch.optim.Optimizer]] = {
        (peers.OURS, "bfloat16"): peers.ours,
        ("muon-fsdp2", "bfloat16"): peers.muon_fsdp2,
        ("DistMuon", "bfloat16"): peers.dist_muon,
        (peers.OURS, "float32"): lambda params: peers.ours(params, "float32"),
    }
    optimizers, absent = {}, []
    for key, build in builders.items():
        try:
            optimizers[key] = build(peers.sharded_parameters(shapes, mesh, "cpu"))
        except ImportError as error:
            absent.append(f"| {' | '.join(key)} | not run: {error} | | |")

    # Taking turns spreads any drift of the machine evenly. The first round plans and compiles.
    seconds: dict[tuple[str, str], list[float]] = {key: [] for key in optimizers}
    for _ in range(1 + rounds):
        for key, optimizer in optimizers.items():
            seconds[key].append(_time_step(optimizer))

    size = sum(map(math.prod, shapes.values()))
    yield f"{len(shapes)} matrices, {size / 1e6:.1f} M weights, {_RANKS} ranks, {rounds} rounds.\n"
    yield "| optimizer | ns_dtype | median, ms | range, ms | x ours in bfloat16 |"
    yield "|---|---|--:|--:|--:|"
    baseline = statistics.median(seconds[peers.OURS, "bfloat16"][1:])
    for (name, dtype), (_, *steady) in seconds.items():
        median, span = statistics.median(steady), f"{1e3 * min(steady):.0f}-{1e3 * max(steady):.0f}"
        yield f"| {name} | {dtype} | {1e3 * median:.0f} | {span} | {median / baseline:.2f} |"
    yield from absent


def _time_step(optimizer: torch.optim.Optimizer) -> float:
    for group in optimizer.param_groups:
        for param in group["params"]:  # muon-fsdp2 overwrites its gradients.
            param.grad.to_local().normal_()
    dist.barrier()
    start = time.perf_counter()
    optimizer.step()
    dist.barrier()
    return time.perf_counter() - start
