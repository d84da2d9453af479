"""The torch twin on ranks of its own, which meet in a file and talk over loopback."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from muon_parity.mesh import SHAPE, SIZE, Layout
from muon_parity.oracle import as_float64
from muon_parity.problem import Arrays
from muon_parity.torch_driver import TorchDriver

_TIMEOUT = datetime.timedelta(minutes=10)


class Ranks:
    """Processes that each hold a sharded driver. They start on the first call."""

    def __init__(self) -> None:
        self._pipes: list[Any] = []
        self._running = contextlib.ExitStack()

    def driver(self, layout: Layout) -> Any:
        """Returns a class like `TorchDriver`, whose work the ranks do."""
        call = self.call

        class Remote:
            name = TorchDriver.name

            def __init__(self, *args: Any, **options: Any) -> None:
                call("start", layout, args, options)

            @staticmethod
            def platform() -> str:
                return "cpu"

            def step(self, grads: Mapping[str, Any]) -> Arrays:
                return call("step", grads)

        return Remote

    def call(self, *request: Any) -> Any:
        """Returns the first rank's answer. If any rank fails or hangs, it ends them all."""
        try:
            for pipe in self._pipes or self._start():
                pipe.send(request)
            answers: dict[Any, Any] = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                ready: Any = multiprocessing.connection.wait(waiting, _TIMEOUT.total_seconds())
                if not ready:
                    raise TimeoutError(f"The ranks gave no answer within {_TIMEOUT}.")
                answers[ready[0]], error = ready[0].recv()
                if error:
                    raise RuntimeError(f"on rank {self._pipes.index(ready[0])}: {error}")
            return answers[self._pipes[0]]
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise RuntimeError("A rank has died.") from error
            raise

    def close(self) -> None:
        """Ends the processes."""
        self._running.close()
        self._pipes = []

    def _start(self) -> list[Any]:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        store = os.path.join(self._running.enter_context(tempfile.TemporaryDirectory()), "store")
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            for end in ours.close, process.join, process.kill:  # They run last to first.
                self._running.callback(end)
            self._pipes.append(ours)
        return self._pipes


class _Sharded(TorchDriver):
    def __init__(self, mesh: Any, layout: Layout, *args: Any, **options: Any) -> None:
        self._mesh, self._layout = mesh, layout
        super().__init__(*args, **options)

    @property
    def params(self) -> Arrays:
        weights: Any = self.weights
        return {name: as_float64(x.full_tensor()) for name, x in weights.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        x = super()._tensor(array)
        places = [Replicate() if a is None or a >= x.ndim else Shard(a) for a in self._layout]
        return distribute_tensor(x, self._mesh, places, src_data_rank=None)


def _serve(rank: int, store: str, pipe: Any) -> None:
    """Answers each request with a result and an error, until the pipe closes."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        meeting = dist.FileStore(store, SIZE)
        dist.init_process_group("gloo", store=meeting, rank=rank, world_size=SIZE, timeout=_TIMEOUT)
        mesh = init_device_mesh("cpu", SHAPE)
        while True:
            match pipe.recv():
                case "start", layout, args, options:
                    driver, answer = _Sharded(mesh, layout, *args, **options), None
                case "step", grads:
                    answer = driver.step(grads)
            pipe.send((None if rank else answer, None))
    except EOFError:
        return
    except Exception as error:
        pipe.send((None, traceback.format_exception_only(error)[-1].strip()))
