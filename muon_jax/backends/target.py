"""Traces a function only for the platform that the program is compiled for.

That platform decides the type and the blocks of the products, but it is not known until the program
is lowered: a CPU host may export for a TPU. `lax.platform_dependent` would trace the function once
for every platform, so a primitive of our own puts the tracing off until then. The mesh is not
known before then either, if `jit` learns of it only from `in_shardings`.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType

from muon_core import tuning


class Target(NamedTuple):
    """What a program is compiled for.

    Attributes:
        platform: The cost model's name for the devices.
        mesh: The mesh of the program's arguments, as Auto axes. It is None on one device, and
            inside a `shard_map`.
    """

    platform: str
    mesh: AbstractMesh | None


Arrays = list[jax.Array]
# Takes the target, arrays and scalars. Each result has its array's type, and is mapped by `vmap`
# only if that array or a scalar is.
Body = Callable[[Target, Arrays, Sequence[Any]], Arrays]


def default_platform() -> str:
    """Returns the cost model's name for JAX's default devices."""
    return jax.default_backend() if jax.default_backend() in ("cpu", "tpu") else _gpu()


def architecture() -> str:
    """Returns the name in `muon_core.tuning` of the card that `jax-triton` compiles for."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", tuning.ANY))
    return f"sm_{capability.replace('.', '')}" if capability[0].isdigit() else capability


def _gpu() -> str:
    return "mi200" if re.search(r"MI2\d\d|gfx90a", jax.devices()[0].device_kind) else "gpu"


def for_target(body: Body, arrays: Arrays, scalars: Sequence[Any]) -> Arrays:
    """Returns `body(target, arrays, scalars)`."""
    x64 = jax.config.read("jax_enable_x64")
    return _deferred.bind(*scalars, *arrays, body=body, scalars=len(scalars), x64=x64)


def _run(
    platform: str | None,
    *operands: Any,
    body: Body,
    scalars: int,
    x64: bool,
    mesh: AbstractMesh | None = None,
) -> Arrays:
    with jax.enable_x64(x64):  # The caller's context may have ended by now.
        return body(Target(platform or _gpu(), mesh), [*operands[scalars:]], operands[:scalars])


def _lower(platform: str | None, context: Any, *operands: Any, **params: Any) -> Any:
    mesh = _mesh_of_arguments(context.module_context)
    run = functools.partial(_run, platform, mesh=mesh)
    return mlir.lower_fun(run)(context, *operands, **params)


def _mesh_of_arguments(module: Any) -> AbstractMesh | None:
    """Reads the mesh from the signature of the program that is being lowered."""
    devices = getattr(module.axis_context, "num_devices", 1)  # A shard_map's context has none.
    if devices == 1 or "main" not in module.symbol_table:
        return None
    main = module.symbol_table["main"].attributes
    for argument in main["arg_attrs"] if "arg_attrs" in main else ():  # noqa: SIM401
        if "sdy.sharding" not in argument:
            continue
        mesh = sdy.TensorShardingAttr(argument["sdy.sharding"]).mesh_or_ref
        axes = sdy.MeshAttr(mesh).axes if sdy.MeshAttr.isinstance(mesh) else []
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, axes)}
        if math.prod(sizes.values()) == devices:
            return AbstractMesh((*sizes.values(),), (*sizes,), (AxisType.Auto,) * len(sizes))
    return None


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """Reverse mode has to see the operations, so this does trace for every platform."""
    cpu, gpu, tpu = (functools.partial(_run, name, **params) for name in ("cpu", None, "tpu"))
    branches = functools.partial(lax.platform_dependent, cpu=cpu, tpu=tpu, default=gpu)
    return jax.jvp(branches, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _map(mapping: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """Defers `vmap` too."""
    body, count = params["body"], params["scalars"]
    arrays, array_axes, scalar_axes = [*operands[count:]], [*axes[count:]], (*axes[:count],)
    for i, axis in enumerate(array_axes):
        if axis is None and scalar_axes != (None,) * count:
            arrays[i], array_axes[i] = lax.broadcast(arrays[i], (mapping.size,)), 0
    if all(axis is None for axis in axes):
        return _deferred.bind(*operands, **params), array_axes

    def mapped(target: Target, arrays: Arrays, scalars: Sequence[Any]) -> Arrays:
        each = jax.vmap(functools.partial(body, target), (array_axes, scalar_axes))
        pairs = zip(each(arrays, scalars), array_axes, strict=True)
        return [x[0] if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]

    return _deferred.bind(*operands[:count], *arrays, **params | {"body": mapped}), array_axes


_deferred = jax.extend.core.Primitive("muon_for_target")
_deferred.multiple_results = True
_deferred.def_abstract_eval(lambda *operands, scalars, **_: operands[scalars:])
_deferred.def_impl(lambda *operands, **params: _run(default_platform(), *operands, **params))
ad.primitive_jvps[_deferred] = _differentiate
batching.fancy_primitive_batchers[_deferred] = _map
for _platform in (None, "cpu", "tpu"):
    mlir.register_lowering(_deferred, functools.partial(_lower, _platform), _platform)
