"""Runs a function on real ranks: one process each, joined by gloo over loopback.

    def total(offset):
        value = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(value)
        return value.item()

    assert run_on_ranks(total, 2, 10) == [21, 21]

Ranks are forked from a server that has already imported torch, so only the first launch is
slow, and they inherit nothing from the test process (JAX's threads, say). Each rank imports
the module that defines the function, so keep JAX out of that module.
"""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_PRELOADED = [
    "torch",
    "torch._dynamo",  # The first optimizer of a process imports it.
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",  # It compiles its optimizers with TorchScript.
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",  # The first step imports it.
    "torch.testing._comparison",
    "pytest",
    "muon_torch.interop",
    "muon_parity.checks",
]
_GRACE_SECONDS = 2.0  # How long the other ranks may go on after one has failed.


class RankError(AssertionError):
    """A rank raised, died or hung."""


def run_on_ranks(function, world_size, *args, timeout=180.0, backend="gloo", **kwargs):
    """Calls `function(*args, **kwargs)` on every rank of a new default process group.

    Args:
        function: A module-level function. It, its arguments and its result are pickled.
        world_size: The number of ranks.
        *args: Passed to `function`.
        timeout: Seconds after which the launch counts as hung.
        backend: The backend of the process group.
        **kwargs: Passed to `function`.

    Returns:
        Each rank's result, in rank order.

    Raises:
        RankError: With the traceback of every rank that raised or was still running.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory(prefix="ranks-") as name:
        folder = Path(name)
        # Files, not pipes: torch would hand tensors over through shared memory that dies with
        # the rank.
        (folder / "call").write_bytes(pickle.dumps((function, args, kwargs)))
        processes = [
            context.Process(
                target=_rank_main,
                args=(rank, world_size, backend, timeout, folder, dict(os.environ)),
                daemon=True,
            )
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _wait(processes, timeout)
            if any(process.exitcode != 0 for process in processes):
                raise RankError(_describe(processes, folder))
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"result{r}").read_bytes()) for r in range(world_size)]


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if time.monotonic() >= deadline:
            return
        multiprocessing.connection.wait(running, deadline - time.monotonic())


def _describe(processes, folder):
    reports = []
    for rank, process in enumerate(processes):
        if process.is_alive():
            verdict = "was still running"
            os.kill(process.pid, signal.SIGTERM)  # Makes it write its stack.
            process.join(_GRACE_SECONDS)
        elif process.exitcode:
            verdict = f"failed with exit code {process.exitcode}"
        else:
            continue
        log = folder / f"log{rank}"
        reports.append(f"--- rank {rank} {verdict}\n{log.read_text() if log.exists() else ''}")
    return "\n".join(reports)


def _rank_main(rank, world_size, backend, timeout, folder, environment):
    gc.freeze()  # Or a collection would copy every page that the rank shares with the server.
    os.environ.clear()
    os.environ.update(
        environment,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        OMP_NUM_THREADS="1",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    torch.set_num_threads(1)
    with open(folder / f"log{rank}", "w") as log:
        faulthandler.enable(log)
        faulthandler.register(signal.SIGTERM, log, all_threads=False, chain=True)
        try:
            function, args, kwargs = pickle.loads((folder / "call").read_bytes())
            store = dist.FileStore(str(folder / "store"), world_size)
            dist.init_process_group(
                backend,
                store=store,
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=2 * timeout),
            )
            result = function(*args, **kwargs)
            (folder / f"result{rank}").write_bytes(pickle.dumps(result))
            # Leaving early would close connections that a slower rank is still reading from.
            store.set(f"done{rank}", "")
            store.wait([f"done{r}" for r in range(world_size)], timedelta(seconds=2 * timeout))
            status = 0
        except BaseException:
            traceback.print_exc(file=log)
            status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down the groups is slow, and blocks once a peer has gone.
