"""Where a parameter lies on its mesh, whatever the types of the mesh's axes."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from muon_core import names
from muon_core.errors import bad_value, nearest
from muon_jax import tree

Axes = tuple[str, ...]

HIDDEN_SPECS = (
    "Muon cannot see how the parameters are sharded, because the mesh has Auto axes. The update is "
    "right, but the compiler plans it, which is slow. Pass "
    "param_shardings=jax.tree.map(lambda p: p.sharding, params), or use Explicit axes."
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one array is sharded.

    Attributes:
        mesh: Its mesh, or None on one device.
        axes: For each array axis, the mesh axes that shard it, major first.
        hidden: Whether Auto axes may shard it too, in a way that we cannot see.
    """

    mesh: Mesh | AbstractMesh | None
    axes: tuple[Axes, ...]
    hidden: bool = False

    def size(self, axes: Collection[str]) -> int:
        """Returns the number of devices along these mesh axes."""
        return math.prod(self.mesh.shape[axis] for axis in axes) if self.mesh else 1

    def along(self, array_axes: Sequence[int]) -> Axes:
        """Returns the mesh axes that shard these array axes, in the mesh's order."""
        used = {axis for i in array_axes for axis in self.axes[i]}
        return tuple(axis for axis in self.mesh_axes if axis in used)

    @property
    def mesh_axes(self) -> Axes:
        """The names of all mesh axes."""
        return tuple(self.mesh.axis_names) if self.mesh else ()

    @property
    def manual(self) -> Axes:
        """The mesh axes that the caller's own `shard_map` has split already."""
        return tuple(self.mesh.manual_axes) if self.mesh else ()

    def spec(self, within: Collection[str]) -> PartitionSpec:
        """Returns the spec, keeping only the mesh axes in `within`."""
        return PartitionSpec(*(tuple(a for a in axes if a in within) or None for axes in self.axes))

    def replicated(self, rank: int) -> "Layout":
        """Returns the layout of an array that every device of this mesh holds whole."""
        return Layout(self.mesh, ((),) * rank, self.hidden)

    def global_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the whole array, from the shape that the caller sees."""
        return tuple(n * self.size(axes) for n, axes in zip(shape, self._manual_axes, strict=True))

    def constrain(self, x: jax.Array) -> jax.Array:
        """Returns x sharded like this."""
        if self.mesh is None:
            return x
        explicit, auto = self.mesh.explicit_axes, self.mesh.auto_axes
        if explicit:
            x = jax.reshard(x, NamedSharding(self.mesh, self.spec(explicit)))
        if not auto or self.hidden:
            return x
        spec = self.spec(explicit + auto)
        if explicit:
            return self.shard_map(lambda shard: shard, spec, spec)(x)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def shard_map(self, body: Any, in_specs: Any, out_specs: Any) -> Any:
        """Returns `body` mapped over the mesh axes that are not manual yet."""
        if not (rest := frozenset(self.mesh_axes) - set(self.manual)):
            return body
        return jax.shard_map(
            body, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, axis_names=rest
        )

    def local(self, whole: Any) -> Any:
        """Cuts an array that broadcasts to the global shape down to the caller's shard."""
        for i, axes in enumerate(self._manual_axes):
            if axes and jnp.ndim(whole) and whole.shape[i] > 1:
                length = whole.shape[i] // self.size(axes)
                whole = lax.dynamic_slice_in_dim(whole, lax.axis_index(axes) * length, length, i)
        return whole

    def whole_sum(self, x: jax.Array, over: tuple[int, ...]) -> jax.Array:
        """Sums the global array over these array axes, and gives every device all of the sums."""
        x = x.sum(over, keepdims=True)
        for i, axes in enumerate(self._manual_axes):
            if axes and i in over:
                x = lax.psum(_varying_over(x, axes), axes)
            elif axes:
                x = lax.all_gather(x, axes, axis=i, tiled=True, to="invarying")
        return self.replicated(x.ndim).constrain(x)

    @property
    def _manual_axes(self) -> list[Axes]:
        return [tuple(axis for axis in axes if axis in self.manual) for axes in self.axes]


class Shardings:
    """The `param_shardings` option: finds each parameter's `Layout` from it and from the arrays."""

    def __init__(self, given: Any) -> None:
        self._given: dict[str, Any] = {}
        for name, leaf in ({} if given is None else tree.leaves(given)).items():
            if isinstance(leaf, jax.core.Tracer):
                raise ValueError(
                    f"param_shardings[{name!r}] is being traced, which hides its sharding. Pass "
                    "shardings or specs, and under inject_hyperparams name it in static_args."
                )
            sharding = getattr(leaf, "sharding", leaf)
            if isinstance(sharding, NamedSharding | PartitionSpec):
                self._given[name] = sharding
            elif leaf is None:
                self._given[name] = PartitionSpec()
            elif sharding is None or len(getattr(sharding, "device_set", ())) == 1:
                self._given[name] = None  # An array that is not placed yet tells us nothing.
            elif not callable(leaf):  # A whole Equinox model has functions among its leaves.
                wanted = "a NamedSharding, a PartitionSpec or a sharded array"
                raise bad_value(f"param_shardings[{name!r}]", leaf, wanted)

    def layout(self, name: str, arrays: Sequence[Any]) -> Layout:
        """Returns the layout of the parameter `name`, given its arrays, the most telling first."""
        context = jax.sharding.get_abstract_mesh()
        given, rank = self._lookup(name), len(arrays[0].shape)
        seen, complete = next(filter(None, map(_visible_sharding, arrays)), (None, False))
        mesh: Mesh | AbstractMesh
        if context.manual_axes:
            mesh = context
        elif isinstance(given, NamedSharding):
            mesh = given.mesh
        else:
            mesh = seen.mesh if seen else context
        if mesh.empty:
            if given is not None and any(given):
                raise ValueError(
                    f"param_shardings gives {name!r} the spec {given}, but there is no mesh. Give "
                    "a NamedSharding, or call the optimizer under jax.set_mesh(mesh)."
                )
            return Layout(None, ((),) * rank)

        manual = mesh.manual_axes
        seen_axes = _axes(name, seen.spec if seen else PartitionSpec(), rank, mesh)
        axes = seen_axes
        if given is not None:
            axes = _axes(name, getattr(given, "spec", given), rank, mesh)
        if seen and not mesh.auto_axes:  # Explicit types cannot be wrong.
            axes = [
                tuple(a for a in g if a in manual) + s for g, s in zip(axes, seen_axes, strict=True)
            ]
        hidden = given is None and not complete and any(mesh.shape[a] > 1 for a in mesh.auto_axes)
        layout = Layout(mesh, _dividing(axes, arrays[0].shape, mesh), hidden)
        if manual:
            _check_manual(name, arrays, layout, given is not None)
        return layout

    @classmethod
    def of_block(cls, x: jax.Array) -> Layout:
        """Returns the layout of a lone array, which is taken whole inside a `shard_map`."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            return Layout(None, ((),) * x.ndim)
        return cls(None).layout("x", [x])

    def _lookup(self, name: str) -> Any:
        prefix = name
        while prefix and prefix not in self._given:
            prefix = names.parent(prefix)
        if self._given and prefix not in self._given:
            raise ValueError(
                f"param_shardings has nothing for {name!r}. Its nearest names are "
                f"{nearest(name, self._given)}. Give it the structure of the parameters, or a "
                "prefix of that."
            )
        return self._given.get(prefix)


def _visible_sharding(x: Any) -> tuple[NamedSharding, bool] | None:
    """Returns what x shows of its sharding, and whether that includes Auto axes."""
    traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
        return sharding, not traced
    return None


def _axes(name: str, spec: PartitionSpec, rank: int, mesh: Mesh | AbstractMesh) -> list[Axes]:
    entries = getattr(spec, "partitions", spec)
    axes = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]
    if any(axes[rank:]) or not {axis for entry in axes for axis in entry} <= set(mesh.axis_names):
        raise ValueError(
            f"param_shardings gives {name!r} the spec {spec}, which does not fit its {rank} axes "
            f"and the mesh axes {mesh.axis_names}. Correct the spec."
        )
    return (axes + [()] * rank)[:rank]


def _dividing(axes: list[Axes], shape: Sequence[int], mesh: Any) -> tuple[Axes, ...]:
    """Puts manual axes first, and drops the others where `shard_map` could not divide by them."""
    kept = []
    for entry, length in zip(axes, shape, strict=True):
        manual = tuple(axis for axis in entry if axis in mesh.manual_axes)
        rest = tuple(axis for axis in entry if axis not in manual)
        kept.append(manual if length % math.prod(mesh.shape[a] for a in rest) else manual + rest)
    return tuple(kept)


def _check_manual(name: str, arrays: Sequence[Any], layout: Layout, given: bool) -> None:
    """Raises if the caller's `shard_map` may hold shards of `name` that we were not told of."""
    tracked = varying_axes(lax.axis_index(layout.manual))
    if not given and (not tracked or any(map(varying_axes, arrays))):
        raise ValueError(
            f"{name!r} may be a shard inside your shard_map, and Muon needs the whole matrix. Pass "
            "param_shardings: the specs that shard_map has for the parameters, or "
            "PartitionSpec() if they are replicated."
        )
    sharded = layout.along(range(len(layout.axes)))
    split = {axis for axis in sharded if axis in layout.manual and layout.size([axis]) > 1}
    if tracked and (whole := sorted(split.difference(*map(varying_axes, arrays)))):
        raise ValueError(
            f"{name!r} is the same along the mesh axes {whole}, where param_shardings says that it "
            "is sharded. Give the specs that your shard_map has for the parameters."
        )
    for array in arrays:
        if stray := sorted(a for a in varying_axes(array) - set(sharded) if layout.size([a]) > 1):
            raise ValueError(
                f"{name!r} or its gradient varies over the mesh axes {stray}, where "
                "param_shardings says that it is replicated. Reduce the gradient with lax.pmean, "
                "or correct the spec."
            )


def varying_axes(x: Any) -> frozenset[str]:
    """Returns the manual axes along which the type of x says that it may differ."""
    kind = jax.typeof(x).manual_axis_type
    return kind.varying | kind.unreduced


def max_over_manual_axes(x: jax.Array) -> jax.Array:
    """Returns the maximum over the devices of the caller's `shard_map`, if there is one."""
    manual = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.pmax(_varying_over(x, manual), manual) if manual else x


def _varying_over(x: jax.Array, axes: Axes) -> jax.Array:
    """Types x as varying along all these axes, since JAX 0.12 refuses to reduce over a mix."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x
