"""What ZeRO-1 and a sweep cost one of 8 simulated devices, on Explicit axes.

The figures are read from the compiled float32 step, for 8 Llama-like layers of width 512.

    python -m benchmarks.jax_explicit
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import muon_jax
from benchmarks import hlo
from benchmarks.shapes import Shapes, llama

WHOLE, CUT = jax.P(), jax.P("data")
# The specs of the weights and of the state. Gradients lie like the state.
SHARDINGS = {"replicated": (WHOLE, WHOLE), "ZeRO-1": (WHOLE, CUT), "FSDP": (CUT, CUT)}


def compile_step(shapes: Shapes, weights: jax.P, state: jax.P) -> jax.stages.Compiled:
    """Compiles the step of one model."""
    tx = muon_jax.muon(1e-3, weight_decay=0.1, rules={"*": "muon"})
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        grads = _abstract(shapes, state)
        return _compile(
            _step(tx), _abstract(shapes, weights), jax.eval_shape(tx.init, grads), grads
        )


def compile_sweep(shapes: Shapes) -> jax.stages.Compiled:
    """Compiles the steps of 8 models, one on each device."""
    tx = muon_jax.muon(1e-3, weight_decay=0.1, rules={"*": "muon"}, ensemble_axes="data")
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        init, step = (
            jax.shard_map(jax.vmap(function), in_specs=CUT, out_specs=CUT)
            for function in (tx.init, _step(tx))
        )
        params = _abstract({name: (8, *shape) for name, shape in shapes.items()}, CUT)
        return _compile(step, params, jax.eval_shape(init, params), params)


def _abstract(shapes: Shapes, spec: jax.P) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        n: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=spec) for n, shape in shapes.items()
    }


def _step(tx: optax.GradientTransformation) -> Callable[..., Any]:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def _compile(step: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)
    return lowered.compile({"xla_backend_optimization_level": 0})  # It never runs.


def _print_row(name: str, step: jax.stages.Compiled) -> None:
    cost, (_, state, _), (_, shardings, _) = (
        hlo.measure(step),
        step.args_info[0],
        step.input_shardings[0],
    )
    pairs = zip(jax.tree.leaves(state.momentum), jax.tree.leaves(shardings.momentum), strict=True)
    held = sum(4 * math.prod(sharding.shard_shape(x.shape)) for x, sharding in pairs)
    print(
        f"| {name} | {cost.flops / 1e9:.1f} | {cost.collective_count} "
        f"| {cost.bytes_moved / 1e6:.0f} | {held / 1e6:.0f} | {cost.temp_bytes / 1e6:.0f} |",
        flush=True,
    )


def main() -> None:
    """Prints one row for each way to use the devices."""
    jax.config.update("jax_num_cpu_devices", 8)
    print("| | GFLOP | collectives | MB moved | state MB | temporary MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, specs in SHARDINGS.items():
        _print_row(name, compile_step(llama(8), *specs))
    _print_row("a sweep of 8 models", compile_sweep(llama(8)))


if __name__ == "__main__":
    main()
