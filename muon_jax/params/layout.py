"""Where a parameter lies on its mesh, whatever the types of the mesh's axes."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from muon_core.matrix import View
from muon_jax import private

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one array is sharded.

    Attributes:
        mesh: Its mesh, or None on one device.
        axes: For each array axis, the mesh axes that shard it, major first.
        hidden: Whether Auto axes may shard it too, in a way that we cannot see.
        hints: What `axes` may be with the Auto ones included, the likeliest first. This and
            `family` are kept if it is hidden, and also without a mesh: `jit` may yet get one from
            `in_shardings`.
        family: A name that it shares with arrays that are probably sharded alike.
        vmapped: The mesh axes over which the caller's `vmap` spreads its members. The devices along
            them hold different models, so they share no work.
        ensemble: Likewise, the `ensemble_axes` of the caller's `shard_map`.
    """

    mesh: Mesh | AbstractMesh | None
    axes: tuple[Axes, ...]
    hidden: bool = False
    hints: tuple[tuple[Axes, ...], ...] = ()
    family: str = ""
    vmapped: frozenset[str] = dataclasses.field(default_factory=private.vmapped_mesh_axes)
    ensemble: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if untyped := self._untyped:
            kept = tuple(tuple(a for a in axes if a not in untyped) for axes in self.axes)
            object.__setattr__(self, "axes", kept)

    def size(self, axes: Collection[str]) -> int:
        """Returns the number of devices along these mesh axes."""
        return math.prod(self.mesh.shape[axis] for axis in axes) if self.mesh else 1

    def along(self, array_axes: Sequence[int]) -> Axes:
        """Returns the mesh axes that shard these array axes, in the mesh's order."""
        used = {axis for i in array_axes for axis in self.axes[i]}
        return tuple(axis for axis in self.mesh_axes if axis in used)

    @property
    def mesh_axes(self) -> Axes:
        """The names of the mesh axes along which one model's devices may exchange arrays."""
        left_out = self.vmapped | self.ensemble | self._untyped
        return tuple(axis for axis in self._all_axes if axis not in left_out)

    @property
    def manual(self) -> Axes:
        """The mesh axes along which the caller's own `shard_map` has split one model's devices."""
        split = self.mesh.manual_axes if self.mesh else ()
        return tuple(axis for axis in split if axis not in self.ensemble)

    @property
    def auto(self) -> Axes:
        """The mesh axes along which the compiler decides the shardings."""
        return tuple(self.mesh.auto_axes) if self.mesh else ()

    def spec(self, within: Collection[str]) -> PartitionSpec:
        """Returns the spec, keeping only the mesh axes in `within`."""
        return PartitionSpec(*(tuple(a for a in axes if a in within) or None for axes in self.axes))

    def replicated(self, rank: int) -> "Layout":
        """Returns the layout of an array that every device of this mesh holds whole."""
        return self.with_axes(((),) * rank)

    def with_axes(self, axes: Iterable[Axes]) -> "Layout":
        """Returns the layout of another array of this model, which is known to lie along these."""
        return Layout(self.mesh, tuple(axes), vmapped=self.vmapped, ensemble=self.ensemble)

    def dividing(self, shape: Sequence[int]) -> "Layout":
        """Puts manual axes first, and drops the others where `shard_map` cannot divide by them."""
        kept = []
        for entry, manual, length in zip(self.axes, self._manual_axes, shape, strict=True):
            rest = tuple(axis for axis in entry if axis not in manual)
            kept.append(manual if length % self.size(rest) else manual + rest)
        return dataclasses.replace(self, axes=tuple(kept))

    def as_hinted(self, shape: Sequence[int]) -> "Layout | None":
        """Returns the layout by the first hint that adds only Auto axes of this mesh, if any."""
        for hint in self.hints:
            used = [axis for entry in hint for axis in entry]
            typed = tuple(tuple(axis for axis in entry if axis not in self.auto) for entry in hint)
            if typed == self.axes and len(used) == len({*used}):
                return self.with_axes(hint).dividing(shape)
        return None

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

    def receive(self, x: Any) -> Any:
        """Returns x, moved here if its type puts it elsewhere. Only Explicit axes show in types."""
        here = [tuple(a for a in axes if a in self._explicit) for axes in self.axes]
        return x if x is None else self._resharded(x, here)

    def hand_back(self, x: jax.Array, given: Any) -> jax.Array:
        """Undoes `receive(given)` for x. If `given` is not on the mesh, x stays here."""
        is_placed = self._explicit and not jax.typeof(given).sharding.mesh.empty
        return self._resharded(x, explicit_axes(given)) if is_placed else x

    def zeros_like(self, x: jax.Array, dtype: Any = None) -> jax.Array:
        """Returns zeros that are sharded like x, which has this layout."""
        zeros = jnp.zeros_like(x, dtype)
        return self.constrain(sharded_like(x, zeros) if isinstance(x, jax.core.Tracer) else zeros)

    def shard_map(self, body: Any, in_specs: Any, out_specs: Any) -> Any:
        """Returns `body` mapped over the mesh axes that are not manual yet."""
        split = {*self.manual, *self.ensemble}
        if not (rest := frozenset(self._all_axes) - split - self.vmapped):
            return body
        if self.size(rest) > 1 and (spread := self.vmapped & {*self._all_axes}):
            raise ValueError(
                f"vmap maps over an axis that is sharded along the Explicit mesh axes "
                f"{sorted(spread)}, and Muon cannot also share each member's work along "
                f"{sorted(rest)}. Make the mesh's axes Auto, or leave the mapped axis unsharded."
            )
        if split:  # JAX cannot lower the residuals of a nested shard_map, so keep none.
            body = jax.checkpoint(body)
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
        return self._completed(x.sum(over, keepdims=True, dtype=x.dtype), over, lax.psum)

    def whole_max(self, x: jax.Array, over: tuple[int, ...]) -> jax.Array:
        """Is `whole_sum` for the maximum."""
        return self._completed(x.max(over, keepdims=True), over, lax.pmax)

    def _completed(self, x: jax.Array, over: tuple[int, ...], reduce: Any) -> jax.Array:
        for i, axes in enumerate(self._manual_axes):
            if axes and i in over:
                x = reduce(_varying_over(x, axes), axes)
            elif axes:
                x = lax.all_gather(x, axes, axis=i, tiled=True, to="invarying")
        return self.replicated(x.ndim).constrain(x)

    def _resharded(self, x: Any, axes: list[Axes]) -> Any:
        if self.mesh is None or not self._explicit or explicit_axes(x) == axes:
            return x
        return jax.reshard(x, NamedSharding(self.mesh, PartitionSpec(*(a or None for a in axes))))

    @property
    def _explicit(self) -> Axes:
        return tuple(self.mesh.explicit_axes) if self.mesh else ()

    @property
    def _all_axes(self) -> Axes:
        return tuple(self.mesh.axis_names) if self.mesh else ()

    @property
    def _untyped(self) -> set[str]:
        """The mesh axes that JAX leaves out of types, and then refuses in collectives.

        MaxText turns that setting on, and most of its mesh axes have one device.
        """
        if not getattr(jax.config, "jax_remove_size_one_mesh_axis_from_type", False):
            return set()
        return {axis for axis in self._all_axes if self.size([axis]) == 1}

    @property
    def _manual_axes(self) -> list[Axes]:
        return [tuple(axis for axis in axes if axis in self.manual) for axes in self.axes]


class Matrices(NamedTuple):
    """What a parameter's matrices are, and where they lie."""

    view: View
    layout: Layout


def as_axes(entry: Any) -> Axes:
    """Returns the mesh axes that one entry of a spec names."""
    if isinstance(entry, tuple | list):
        return tuple(entry)
    return (entry,) if isinstance(entry, str) else ()


def padded(spec: PartitionSpec, rank: int) -> list[Any]:
    """Returns the entries of a spec, at least `rank` of them."""
    entries = list(getattr(spec, "partitions", spec))
    return entries + [None] * (rank - len(entries))


def explicit_axes(x: Any) -> list[Axes]:
    """Returns for each axis of x the Explicit mesh axes that shard it."""
    return [as_axes(entry) for entry in padded(jax.typeof(x).sharding.spec, len(x.shape))]


def sharded_like(model: jax.Array, x: jax.Array) -> jax.Array:
    """Returns x. Its idle use of `model` has the compiler give both the same sharding."""
    return jnp.where(False, model.astype(x.dtype), x)


def varying_axes(x: Any) -> frozenset[str]:
    """Returns the manual axes along which the type of x says that it may differ."""
    kind = jax.typeof(x).manual_axis_type
    return kind.varying | kind.unreduced


def max_over(x: jax.Array, manual: Axes) -> jax.Array:
    """Returns the maximum over the devices along these manual axes."""
    return lax.pmax(_varying_over(x, manual), manual) if manual else x


def _varying_over(x: jax.Array, axes: Axes) -> jax.Array:
    """Types x as varying along all these axes, since JAX 0.12 refuses to reduce over a mix."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x
