"""The host's share of a steady torch step, beside AdamW's. It needs no GPU.

    python -m benchmarks.torch_host

Llama-3-8B's blocks are sharded by FSDP2 over simulated ranks, as tensors without data on
H100s. Each step has new gradients and a new rate. Launches, products and collectives are stubbed,
so what remains is the Python between them. AdamW runs on the same DTensors, with its fused kernel
stubbed likewise.
"""

import contextlib
import cProfile
import logging
import multiprocessing
import pstats
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import torch_mesh_peers as peers
from benchmarks.shapes import Shapes, llama3_8b
from muon_torch import devices
from muon_torch.backends.triton import launch

RANKS = 8, 64, 256


class Host(NamedTuple):
    """One rank's steady step: what `cProfile` counts, what was stubbed, and median times."""

    calls: int
    launches: int
    ms: float
    adamw_ms: float


class _Stubs:
    """Counts what would have gone to the device."""

    count = 0

    def launch(self, *_: Any, **__: Any) -> "_Stubs":
        """Stands for a kernel or a collective."""
        self.count += 1
        return self

    def wait(self) -> None:
        """Stands for the end of a collective."""

    def product(self, a: torch.Tensor, b: torch.Tensor, **_: Any) -> torch.Tensor:
        """Stands for `torch.bmm`."""
        self.count += 1
        return torch.empty(a.shape[0], a.shape[1], b.shape[2], dtype=a.dtype, device=a.device)


@contextlib.contextmanager
def _stubbed(stubs: _Stubs) -> Iterator[None]:
    """A meta tensor's own kernels are written in Python, and would count as the optimizer's."""
    kernels = torch.library.Library("aten", "IMPL", "Meta")
    for name in "_fused_adamw_", "_foreach_add_.Scalar":
        kernels.impl(name, lambda *_, **__: None, allow_override=True)
    with (
        mock.patch.multiple(launch, launch=stubs.launch, check_supported=mock.DEFAULT),
        mock.patch.multiple(dist, all_to_all_single=stubs.launch, all_reduce=stubs.launch),
        mock.patch.object(devices, "architecture", lambda _: "sm_90"),
        mock.patch.object(torch, "bmm", stubs.product),
        mock.patch.object(torch.Tensor, "add_", stubs.launch),
        mock.patch("muon_torch.private.foreach_copy_", stubs.launch),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
    ):
        yield


def _measure(shapes: Shapes, ranks: int, rounds: int) -> Host:
    logging.disable(logging.WARNING)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("shard",))
    params, stubs = peers.sharded_parameters(shapes, mesh, "meta"), _Stubs()
    muon = peers.ours(params, "float16", ns_kernel="triton")
    adamw = torch.optim.AdamW(params.values(), weight_decay=0.1, fused=True)

    def renew(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= 0.99
        for param in params.values():
            param.grad = torch.empty_like(param)

    def timed(optimizer: torch.optim.Optimizer) -> float:
        renew(optimizer)
        start = time.perf_counter()
        optimizer.step()
        return 1e3 * (time.perf_counter() - start)

    with _stubbed(stubs):
        timed(muon)
        times = [(timed(muon), timed(adamw)) for _ in range(rounds)] or [(0.0, 0.0)]
        renew(muon)
        stubs.count = 0
        with cProfile.Profile() as profile:
            muon.step()
    calls = pstats.Stats(profile).total_calls  # type: ignore[attr-defined]
    return Host(calls, stubs.count, *map(statistics.median, zip(*times, strict=True)))


def measure(shapes: Shapes, ranks: int, rounds: int = 0) -> Host:
    """Measures rank 0, which is among the busiest, in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with context.Pool(1) as pool:
        return pool.apply(_measure, (shapes, ranks, rounds))


if __name__ == "__main__":
    print("| FSDP ranks | calls | launches | `muon_torch`, ms | fused AdamW, ms | ratio |")
    print("|--:|--:|--:|--:|--:|--:|")
    for count in RANKS:
        host = measure(llama3_8b(), count, rounds=41)
        cells = count, f"{host.calls:,}", host.launches, f"{host.ms:.1f}", f"{host.adamw_ms:.1f}"
        print("|", " | ".join(map(str, cells)), f"| {host.ms / host.adamw_ms:.2f}x |")
