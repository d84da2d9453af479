"""The JAX twin on a mesh of CPU devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from muon_parity.jax_driver import JaxDriver
from muon_parity.mesh import SHAPE, SIZE, Layout

_AXES = "outer", "inner"


def driver(layout: Layout, axis_type: str) -> type[JaxDriver]:
    """Returns a driver whose weights, gradients and state are sharded."""

    class Sharded(JaxDriver):
        def __init__(self, *args: Any, **options: Any) -> None:
            if len(devices := jax.devices("cpu")) < SIZE:
                raise RuntimeError(f"JAX has too few CPU devices. Set JAX_NUM_CPU_DEVICES={SIZE}.")
            types = (AxisType[axis_type],) * len(SHAPE)
            self.mesh = jax.make_mesh(SHAPE, _AXES, types, devices=devices[:SIZE])
            super().__init__(*args, **options)

        @classmethod
        def platform(cls) -> str:
            return "cpu"

        def _place(self, array: np.ndarray) -> jax.Array:
            cutting = dict(zip(layout, _AXES, strict=True))
            spec = PartitionSpec(*map(cutting.get, range(array.ndim)))
            return jax.device_put(array, NamedSharding(self.mesh, spec))

    return Sharded
