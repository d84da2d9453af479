"""What a step costs its busiest device on JAX meshes, beside the Muons of Optax and MaxText.

Every figure is read from a compiled program whose inputs are only shapes, so nothing is timed and
no accelerator is needed. The TPU table uses the real TPU compiler (`make tpu-compiler`).

    python -m benchmarks.jax_mesh [layouts] [llama] [tpu]

MaxText's is counted where it can be imported. `make test-trainers` installs it for the newest JAX:

    PYTHONPATH=.venv-newest/maxtext .venv-newest/bin/python -m benchmarks.jax_mesh layouts llama
"""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import pathlib
import subprocess
import sys
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import mesh_utils, topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import muon_jax
from benchmarks import hlo
from benchmarks.shapes import Shapes, llama, llama3_8b

OURS, PEER, MAXTEXT = "muon_jax.muon", "optax.contrib.muon", "maxtext.optimizers.muon"

# libtpu lives outside site-packages, so that no other process ever looks for a TPU. With these
# settings it compiles offline: it asks no metadata server and sends no telemetry.
TPU_COMPILER = pathlib.Path(sys.prefix, "tpu-compiler", "libtpu", "libtpu.so")
TPU_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LIBRARY_PATH": str(TPU_COMPILER),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a transformer's kernels lie on a mesh.

    Attributes:
        mesh: The size of each mesh axis. "fsdp" cuts the model's width, "tp" the heads and hidden
            units, "expert" the stack, and "long" each kernel's longer side or a square one's
            inputs; any other axis holds replicas.
        stack_axis: The axis on which the layers' kernels are stacked, if they are.
    """

    mesh: dict[str, int]
    stack_axis: int | None = None

    @property
    def matrix_axes(self) -> tuple[int, int]:
        """The axes of a kernel's inputs and outputs."""
        return {None: (0, 1), 0: (1, 2), 1: (0, 2)}[self.stack_axis]

    def kernels(self, shapes: Shapes) -> dict[str, tuple[tuple[int, ...], PartitionSpec]]:
        """Returns the shape and spec of each Flax kernel, given (out, in) weights."""
        layers = len({name.split(".")[1] for name in shapes})
        kernels = {}
        for name, (fan_out, fan_in) in shapes.items():
            _, layer, block, projection, _ = name.split(".")
            shape = [fan_in, fan_out]
            cuts = ["tp", "fsdp"] if projection in ("o_proj", "down_proj") else ["fsdp", "tp"]
            if "long" in self.mesh:
                cuts = ["long", ""] if fan_in >= fan_out else ["", "long"]
            if self.stack_axis is not None:
                layer = "stack"
                shape.insert(self.stack_axis, layers)
                cuts.insert(self.stack_axis, "expert")
            spec = PartitionSpec(*(axis if axis in self.mesh else None for axis in cuts))
            kernels[f"blocks.{layer}.{block}.{projection}.kernel"] = (tuple(shape), spec)
        return kernels


ONE_DEVICE = Layout({"data": 1})
LAYOUTS = {
    "replicated": Layout({"data": 8}),
    "FSDP": Layout({"fsdp": 8}),
    "HSDP": Layout({"data": 2, "fsdp": 4}),
    "FSDP x TP": Layout({"fsdp": 4, "tp": 2}),
    "scanned on axis 0": Layout({"fsdp": 4, "tp": 2}, stack_axis=0),
    "scanned on axis 1": Layout({"fsdp": 8}, stack_axis=1),
    "experts": Layout({"expert": 8}, stack_axis=0),
}


def transformation(
    optimizer: str, shardings: dict[str, NamedSharding], axes: tuple[int, int], **options: Any
) -> Any:
    """Returns an optimizer that is told all it can use: the matrices' axes, and the shardings."""
    options = {"learning_rate": 1e-3, "weight_decay": 0.1} | options
    if optimizer == OURS:
        rules = {"*": muon_jax.Matrix(*axes)}
        return muon_jax.muon(rules=rules, param_shardings=shardings, **options)
    if optimizer == PEER:
        numbers = dict.fromkeys(shardings, optax.contrib.MuonDimensionNumbers(*axes))
        return optax.contrib.muon(muon_weight_dimension_numbers=numbers, **options)
    maxtext = importlib.import_module(MAXTEXT)
    numbers = {n: maxtext.ShardedMuonDimensionNumbers(*axes, x) for n, x in shardings.items()}
    return maxtext.muon(muon_weight_dimension_numbers=numbers, use_all_to_all=True, **options)


def compile_step(
    optimizer: str,
    shapes: Shapes,
    layout: Layout,
    tpu: str | None = None,
    in_place: bool = True,
    compiler: dict[str, Any] | None = None,
    **options: Any,
) -> jax.stages.Compiled:
    """Compiles a float32 step that updates weights and state in place.

    Args:
        optimizer: `OURS`, `PEER` or `MAXTEXT`.
        shapes: The model's weights.
        layout: The mesh, and how the weights lie on it.
        tpu: A TPU topology such as "v5e:2x4". None compiles for simulated CPU devices.
        in_place: If false, it compiles `update` alone and donates nothing. The compiler can then
            keep small temporaries in the results' memory.
        compiler: Options for XLA.
        **options: Keywords for the optimizer.
    """
    sizes = tuple(layout.mesh.values())
    devices = topologies.get_topology_desc(tpu, "tpu").devices if tpu else jax.devices("cpu")
    mesh = Mesh(mesh_utils.create_device_mesh(sizes, devices[: math.prod(sizes)]), (*layout.mesh,))
    params = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        for name, (shape, spec) in layout.kernels(shapes).items()
    }
    shardings = {name: param.sharding for name, param in params.items()}
    tx = transformation(optimizer, shardings, layout.matrix_axes, **options)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates) if in_place else updates, state

    def like_its_parameter(path: Any, _: Any) -> NamedSharding:
        return shardings.get(getattr(path[-1], "key", ""), NamedSharding(mesh, PartitionSpec()))

    state = jax.eval_shape(tx.init, params)
    kept = (shardings, jax.tree.map_with_path(like_its_parameter, state))
    donated = (0, 1) if in_place else ()
    jitted = jax.jit(
        step, in_shardings=(*kept, shardings), out_shardings=kept, donate_argnums=donated
    )
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
    return jitted.lower(params, state, params).compile(compiler)


def step_cost(
    optimizer: str, shapes: Shapes, layout: Layout, tpu: str | None = None, **options: Any
) -> hlo.Cost:
    """Returns the cost of the step that `compile_step` makes of these arguments."""
    # The program never runs, so its machine code need not be good. No count depends on that.
    quickly = None if tpu else {"xla_backend_optimization_level": 0}
    return hlo.measure(compile_step(optimizer, shapes, layout, tpu, compiler=quickly, **options))


def step_cost_in_subprocess(
    optimizer: str, shapes: Shapes, layout: Layout, tpu: str | None = None, **options: Any
) -> hlo.Cost:
    """Runs `step_cost` in a new process, with as many devices as it needs or the TPU compiler."""
    environment = {"JAX_NUM_CPU_DEVICES": str(math.prod(layout.mesh.values()))}
    if tpu:
        if not TPU_COMPILER.exists():
            raise FileNotFoundError(f"{TPU_COMPILER} is missing. Run `make tpu-compiler`.")
        environment = TPU_ENVIRONMENT
    child = subprocess.run(
        [sys.executable, "-c", "from benchmarks.jax_mesh import _serve; _serve()"],
        input=json.dumps([optimizer, shapes, dataclasses.asdict(layout), tpu, options]),
        stdout=subprocess.PIPE,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=pathlib.Path(__file__).parents[1],
        text=True,
        check=True,
    )
    cost = json.loads(child.stdout.splitlines()[-1])
    return hlo.Cost(**cost | {"collectives": Counter(cost["collectives"])})


def _serve() -> None:
    optimizer, shapes, layout, tpu, options = json.load(sys.stdin)
    print(json.dumps(vars(step_cost(optimizer, shapes, Layout(**layout), tpu, **options))))


def _has_maxtext() -> bool:
    return importlib.util.find_spec("maxtext") is not None


def print_table(
    title: str, rows: dict[str, tuple[Shapes, Layout]], *, large: bool, tpu: str | None = None
) -> None:
    """Prints each optimizer's costs for each row, in TFLOP and GB if `large`, else GFLOP and MB."""
    flops, size, unit = ("TFLOP", "GB", 1e9) if large else ("GFLOP", "MB", 1e6)
    print(f"\n### {title}\n")
    print(f"| layout | optimizer | {flops} | collectives | {size} moved | temporary {size} |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (shapes, layout) in rows.items():
        for optimizer in (OURS, PEER, MAXTEXT) if _has_maxtext() else (OURS, PEER):
            cost = step_cost_in_subprocess(optimizer, shapes, layout, tpu)
            print(
                f"| {name} | `{optimizer}` | {cost.flops / unit / 1e3:.2f} "
                f"| {cost.collective_count} | {cost.bytes_moved / unit:.2f} "
                f"| {cost.temp_bytes / unit:.2f} |",
                flush=True,
            )


def main() -> None:
    """Prints the tables that the command line names, or all of them."""
    known = ["layouts", "llama", "tpu"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(known)}; by default all")
    tables = parser.parse_args().tables or known
    if unknown := sorted(set(tables) - set(known)):
        parser.error(f"Unknown tables {unknown}. Choose from {known}.")

    print(f"One step on the busiest device: JAX {jax.__version__}, Optax {optax.__version__}.")
    if not _has_maxtext():
        print("MaxText is not on the path, and is left out.")
    if "layouts" in tables:
        layouts = {"one device": ONE_DEVICE} | LAYOUTS
        rows = {name: (llama(8), layout) for name, layout in layouts.items()}
        print_table("8 Llama-like layers of width 512 on 8 CPU devices", rows, large=False)
    if "llama" in tables:
        rows = {
            f"{layers} layers, FSDP {devices}": (llama3_8b(layers), Layout({"fsdp": devices}))
            for layers, devices in [(2, 8), (32, 64), (32, 256)]
        }
        print_table("Llama-3-8B on CPU devices", rows, large=True)
    if "tpu" in tables:
        # Scanned, as is usual on TPUs.
        rows = {"32 scanned layers, FSDP 64": (llama3_8b(), Layout({"fsdp": 64}, stack_axis=0))}
        print_table("Llama-3-8B compiled for 64 TPU v5e chips", rows, large=True, tpu="v5e:8x8")


if __name__ == "__main__":
    main()
