"""The JAX contenders. Each gets the same jitted, donating `update` and `apply_updates`."""

import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import muon_jax
from benchmarks.shapes import Shapes
from benchmarks.step.contenders import (
    LEARNING_RATE,
    MOMENTUM,
    WEIGHT_DECAY,
    first_matrix,
    gradient,
)
from benchmarks.step.worker import Bench, Device, FirstStep, Seconds, Settings


def create(settings: Settings) -> Bench:
    """Returns the bench of this process."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    jax.config.update("jax_enable_compilation_cache", False)
    return JaxBench(settings)


class JaxBench(Bench):
    """Runs Optax transformations on the default device, with Flax's (in, out) kernels."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        device = jax.devices()[0]
        dtype = settings.dtype_on(device.platform)
        version = f"jax {jax.__version__}, optax {optax.__version__}"
        self.device = Device(
            device.platform, device.device_kind, version, dtype, device.platform == "gpu"
        )
        if dtype == "float32":
            jax.config.update("jax_default_matmul_precision", "highest")

    def dtype_of(self, name: str) -> str:
        """Returns the dtype that a contender multiplies in."""
        if name.endswith("+reproducible"):
            return "float64"
        if name == "optax.contrib.muon" and self.device.dtype == "float16":
            return "bfloat16"  # it normalizes in the same dtype, and float16 has too little range
        return self.device.dtype

    def matmul(self, size: int, dtype: str) -> Callable[[], float]:
        """Returns a function that times one product of two (size, size) matrices."""
        x = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
        return lambda: _timed(jnp.matmul, x, x)[0].total

    def prepare(self, key: str, name: str, shapes: Shapes) -> FirstStep:
        """Builds a contender, takes its first step and keeps it in `steps` under `key`."""
        tx = self._transformation(name, shapes)
        compile_seconds, compiled = _compile(tx, shapes)
        real = self.settings.real_gradients
        by_shape = {shape: gradient(shape, real).swapaxes(-1, -2) for shape in set(shapes.values())}
        grads = {_kernel(path): jnp.array(by_shape[shape]) for path, shape in shapes.items()}
        params = optax.tree.zeros_like(grads)
        state = tx.init(params)

        def step() -> Seconds:
            nonlocal params, state
            seconds, (params, state) = _timed(compiled, params, state, grads)
            return seconds

        step()
        self.steps[key] = step
        memory = compiled.memory_analysis()
        undonated = memory.output_size_in_bytes - memory.alias_size_in_bytes
        state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        peak_bytes = state_bytes + memory.temp_size_in_bytes + undonated
        paths = {shape: _kernel(path) for path, shape in shapes.items()}
        weights = {shape: first_matrix(np.array(params[path])).T for shape, path in paths.items()}
        return FirstStep(compile_seconds, state_bytes, peak_bytes, weights)

    def compile_seconds(self, name: str, shapes: Shapes) -> float:
        """Returns the time to trace and compile a step, without running it."""
        return _compile(self._transformation(name, shapes), shapes)[0]

    def _transformation(self, name: str, shapes: Shapes) -> optax.GradientTransformation:
        if name == "optax.adamw":
            return optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        if name == "optax.contrib.muon":
            return _optax_muon(shapes, self.dtype_of(name))
        options: dict[str, Any] = {"ns_dtype": self.device.dtype, "ns_kernel": "plain"}
        if name.endswith("+triton"):
            options["ns_kernel"] = "triton"
        if name.endswith("+reproducible"):
            options = {"reproducible": True}
        experts = muon_jax.Matrix(inputs=1, outputs=2)
        rules = {_kernel(path): experts for path, shape in shapes.items() if len(shape) == 3}
        return muon_jax.muon(
            LEARNING_RATE, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, rules=rules, **options
        )


def _optax_muon(shapes: Shapes, dtype: str) -> optax.GradientTransformation:
    """Returns Optax's Muon, which iterates in the dtype of its gradients and momentum."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    muon = optax.contrib.muon(
        LEARNING_RATE,
        beta=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        consistent_rms=0.2,
        mu_dtype=dtype,
        muon_weight_dimension_numbers={_kernel(path): axes for path in shapes},
    )
    return optax.chain(optax.stateless(lambda grads, _: optax.tree.cast(grads, dtype)), muon)


def _compile(tx: optax.GradientTransformation, shapes: Shapes) -> tuple[float, Any]:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {
        _kernel(path): jax.ShapeDtypeStruct((*batch, fan_in, fan_out), jnp.float32)
        for path, (*batch, fan_out, fan_in) in shapes.items()
    }
    jax.clear_caches()
    start = time.perf_counter()
    state = jax.eval_shape(tx.init, params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    return time.perf_counter() - start, compiled


def _kernel(path: str) -> str:
    return path.removesuffix("weight") + "kernel"


def _timed(function: Callable[..., Any], *args: Any) -> tuple[Seconds, Any]:
    start = time.perf_counter()
    result = function(*args)
    launched = time.perf_counter()
    jax.block_until_ready(result)
    return Seconds(time.perf_counter() - start, launched - start), result
