"""The PyTorch contenders."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

import muon_torch
from benchmarks.shapes import Shapes
from benchmarks.step.contenders import MOMENTUM, first_matrix, gradient
from benchmarks.step.torch_peers import COMMON, COMPILED_PEERS, HAS_QUACK, MATRICES_ONLY, PEERS
from benchmarks.step.worker import Bench, Device, FirstStep, Seconds, Settings


def create(settings: Settings) -> Bench:
    """Returns the bench of this process."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler logs every start and stop
    torch.compiler.config.force_disable_caches = True  # an earlier run must not hide compile time
    torch.set_float32_matmul_precision("highest")
    # Peers compile once per shape, and would fall back to eager code at the usual limit.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return TorchBench(settings)


class TorchBench(Bench):
    """Runs optimizers on the accelerator if there is one."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.target = torch.accelerator.current_accelerator(True) or torch.device("cpu")
        self.on_cpu = self.target.type == "cpu"
        self.compile_peers = settings.compile_peers
        if self.compile_peers is None:
            self.compile_peers = not self.on_cpu
        platform = "cpu" if self.on_cpu else "gpu"
        on_cuda = self.target.type == "cuda"
        name = torch.cuda.get_device_name() if on_cuda else self.target.type
        version = f"torch {torch.__version__}"
        self.device = Device(platform, name, version, settings.dtype_on(platform), on_cuda)

    def clear(self) -> None:
        """Also frees the gradients, and hands the card's memory back for JAX to use."""
        super().clear()
        _source.cache_clear()
        _buffer.cache_clear()
        torch.cuda.empty_cache()

    def dtype_of(self, name: str) -> str:
        """Returns the dtype that a contender multiplies in."""
        if name.endswith("+reproducible"):
            return "float64"
        if name in ("torch.optim.Muon", "dion"):
            return "bfloat16"
        if name in COMPILED_PEERS and self.device.dtype != "float32":
            return COMPILED_PEERS[name]
        return self.device.dtype

    def matmul(self, size: int, dtype: str) -> Callable[[], float]:
        """Returns a function that times one product of two (size, size) matrices."""
        x = torch.randn(size, size, device=self.target).to(getattr(torch, dtype))
        return lambda: self._timed(lambda: x @ x).total

    def prepare(self, key: str, name: str, shapes: Shapes) -> FirstStep:
        """Builds a contender, takes its first step and keeps it in `steps` under `key`."""
        compile_seconds = self._compile(name, shapes)
        trial = _Trial(name, shapes, self.target, self.settings.real_gradients)
        peak_bytes = self._peak_bytes(lambda: self._step(trial))
        self.steps[key] = lambda: self._step(trial)
        state = tree_leaves(list(trial.optimizer.state.values()))
        state_bytes = sum(x.nbytes for x in state if isinstance(x, Tensor))
        return FirstStep(
            compile_seconds, state_bytes, peak_bytes, trial.examples(), self._note(name)
        )

    def _compile(self, name: str, shapes: Shapes) -> float:
        """Lets a contender compile in throwaway steps, and returns how much longer they took."""
        if not (name.endswith("+triton") or (name in COMPILED_PEERS and self.compile_peers)):
            return 0.0
        trial = _Trial(name, shapes, self.target, self.settings.real_gradients)
        first, second, warm = (self._step(trial).total for _ in range(3))
        return max(first + second - 2 * warm, 0.0)

    def _step(self, trial: "_Trial") -> Seconds:
        if not hasattr(trial, "optimizer"):
            trial.optimizer = self._optimizer(trial.name, trial.weights)
        trial.restore_gradients()
        eager = trial.name in COMPILED_PEERS and not self.compile_peers
        with torch.compiler.set_stance("force_eager" if eager else "default"):
            return self._timed(trial.optimizer.step)

    def _optimizer(self, name: str, weights: dict[str, Tensor]) -> Optimizer:
        if name in PEERS:
            return PEERS[name](list(weights.values()), getattr(torch, self.device.dtype))
        options: dict[str, Any] = {"ns_dtype": self.device.dtype, "ns_kernel": "plain"}
        if name.endswith("+triton"):
            options["ns_kernel"] = "triton"
        if name.endswith("+reproducible"):
            options = {"reproducible": True}
        experts = muon_torch.Matrix(inputs=2, outputs=1)
        rules = {path: experts for path, weight in weights.items() if weight.ndim == 3}
        return muon_torch.Muon(weights.items(), momentum=MOMENTUM, rules=rules, **COMMON, **options)

    def _note(self, name: str) -> str:
        notes = []
        if name in COMPILED_PEERS and self.dtype_of(name) == "float32":
            notes.append(f"its cast to {COMPILED_PEERS[name]} is patched out")
        if name in COMPILED_PEERS and not self.compile_peers:
            notes.append("without torch.compile, which `--compile-peers` turns on")
        if name == "gram-newton-schulz" and not self.on_cpu:
            lacks = "without its own kernels, which need the quack-kernels package"
            notes.append("its symmetric products count as dense ones" if HAS_QUACK else lacks)
        return "; ".join(notes)

    def _timed(self, function: Callable[[], Any]) -> Seconds:
        synchronize = (lambda: None) if self.on_cpu else torch.accelerator.synchronize
        synchronize()
        start = time.perf_counter()
        function()
        launched = time.perf_counter()
        synchronize()
        return Seconds(time.perf_counter() - start, launched - start)

    def _peak_bytes(self, function: Callable[[], Any]) -> int:
        """Returns the most that torch's allocator lent to a call at once."""
        if not self.on_cpu:
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
            function()
            return torch.accelerator.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            function()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))


# The contenders share these, or those of a large model would not fit on one card together.
@functools.cache
def _source(shape: tuple[int, ...], device: torch.device, real: bool) -> Tensor:
    return torch.from_numpy(gradient(shape, real)).to(device)


@functools.cache
def _buffer(path: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device)


class _Trial:
    """One contender's weights and gradients. Its optimizer is built in the first step."""

    optimizer: Optimizer

    def __init__(self, name: str, shapes: Shapes, device: torch.device, real: bool) -> None:
        self.name = name
        self.weights: dict[str, Tensor] = {}
        self._examples: dict[tuple[int, ...], Tensor] = {}
        self._gradients: list[tuple[Tensor, Tensor, Tensor]] = []
        for path, shape in shapes.items():
            whole = _source(shape, device, real), _buffer(path, shape, device)
            parts = {path: whole}
            if name in MATRICES_ONLY and len(shape) == 3:
                parts = {f"{path}.{i}": x for i, x in enumerate(zip(*whole, strict=True))}
            for part, (source, buffer) in parts.items():
                weight = self.weights[part] = torch.nn.Parameter(torch.zeros_like(source))
                self._gradients.append((weight, buffer, source))
                self._examples.setdefault(shape, weight)

    def restore_gradients(self) -> None:
        """Stands in for the backward pass, since some peers overwrite or drop their gradients."""
        for weight, buffer, source in self._gradients:
            weight.grad = buffer.copy_(source)

    def examples(self) -> dict[tuple[int, ...], Any]:
        """Returns the first matrix of each shape."""
        return {shape: first_matrix(x.numpy(force=True)) for shape, x in self._examples.items()}
