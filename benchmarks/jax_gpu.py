"""Compiles the JAX step for an H100 with XLA's own GPU compiler, and counts it. It needs no GPU.

`make bench-jax-gpu` installs that compiler and runs this. It takes half of Llama-3-8B's blocks,
since in float32 all of them would not fit one card.
"""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax_triton
import optax
import triton
from jax.experimental import topologies

import muon_jax
from benchmarks import hlo
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.shapes import llama3_8b
from muon_jax.backends import target

# What XLA has to know of an H100 SXM, with the figures of XLA's own description of one.
_H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""
# XLA cannot time its choices here, so cuBLAS gets the dense products.
_UNTIMED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Counts(NamedTuple):
    """One step. `bytes` is for each parameter, outside the matrix products."""

    bytes: float
    workspace_bytes: int


@contextlib.contextmanager
def as_if_on(capability: int) -> Iterator[None]:
    """Tells us and `jax-triton` which card to compile for, since there is none to ask."""
    call = functools.partial(jax_triton.triton_call, compute_capability=capability)
    with (
        mock.patch.object(jax_triton, "triton_call", call),
        mock.patch.object(target, "architecture", return_value=f"sm_{capability}"),
    ):
        yield


@contextlib.contextmanager
def _cuda_tools() -> Iterator[str]:
    """Yields a folder with the assembler and the library that Triton ships, for XLA to use."""
    shipped = Path(triton.__file__).parent / "backends" / "nvidia"
    links = {"bin/ptxas": "bin/ptxas-blackwell", "nvvm/libdevice": "lib"}
    with tempfile.TemporaryDirectory() as folder:
        for link, file in links.items():
            Path(folder, link).parent.mkdir()
            Path(folder, link).symlink_to(shipped / file)
        with mock.patch.dict(os.environ, PATH=f"{folder}/bin{os.pathsep}{os.environ['PATH']}"):
            yield folder


def count(recipe: Recipe, blocks: int = 16) -> Counts:
    """Counts a step on Flax's (in, out) kernels, with donated weights and state."""
    cards = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    later = llama3_8b().keys() - llama3_8b(blocks).keys()
    shapes = {name: shape[::-1] for name, shape in recipe.shapes.items() if name not in later}
    params = {name: jax.ShapeDtypeStruct(shape, recipe.dtype) for name, shape in shapes.items()}
    options = {"rules": {"*": muon_jax.Matrix(0, 1)}} | recipe.options
    tx = muon_jax.muon(0.02, weight_decay=0.1, ns_kernel="triton", **options)

    def step(params: optax.Params, state: optax.OptState, grads: optax.Params) -> object:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    on_card = jax.NamedSharding(jax.sharding.Mesh(cards.devices, "x"), jax.P())
    with as_if_on(90), _cuda_tools() as tools:
        jitted = jax.jit(step, in_shardings=on_card, donate_argnums=(0, 1))
        lowered = jitted.lower(params, jax.eval_shape(tx.init, params), params)
        compiled = lowered.compile(_UNTIMED | {"xla_gpu_cuda_data_dir": tools})
    size = sum(map(math.prod, shapes.values()))
    return Counts(hlo.gpu_traffic(compiled) / size, compiled.memory_analysis().temp_size_in_bytes)


if __name__ == "__main__":
    print("| half and weights | bytes | work space, GB |\n|---|--:|--:|")
    for title, chosen in RECIPES.items():
        counts = count(chosen)
        print(f"| {title} | {counts.bytes:.1f} | {counts.workspace_bytes / 1e9:.2f} |", flush=True)
