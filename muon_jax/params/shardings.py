"""Finds each parameter's layout, from its arrays and from `param_shardings`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from muon_core.errors import bad_value, nearest
from muon_jax import private
from muon_jax.params import tree
from muon_jax.params.hints import Hints
from muon_jax.params.layout import Axes, Layout, as_axes, explicit_axes, padded, varying_axes

HIDDEN_SPECS = (
    "share_replicas=False needs to know which mesh axes hold replicas, and Auto axes hide that. "
    "The update is right, but the compiler plans it, which is slow. Call init outside jit on the "
    "sharded parameters, or pass param_shardings=jax.tree.map(lambda p: p.sharding, params)."
)

# A None in `param_shardings`. For `shard_map` it means replicated, as it does in `in_specs`.
# Otherwise it says nothing: it is also the sharding of whatever `jax.eval_shape` returns.
_WHOLE_IF_MANUAL = "whole if manual"


class Shardings:
    """Finds each parameter's `Layout` from its arrays, `param_shardings` and `ensemble_axes`."""

    _ensemble: frozenset[str] = frozenset()

    def __init__(self, given: Any, ensemble_axes: str | Sequence[str] = ()) -> None:
        listed = [ensemble_axes] if isinstance(ensemble_axes, str) else ensemble_axes
        if not isinstance(listed, Collection) or not all(isinstance(x, str) for x in listed):
            raise bad_value("ensemble_axes", ensemble_axes, "a mesh axis's name, or several")
        self._ensemble = frozenset(listed)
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
                self._given[name] = _WHOLE_IF_MANUAL
            elif sharding is None or len(getattr(sharding, "device_set", ())) == 1:
                self._given[name] = None  # An array that is not placed yet tells us nothing.
            elif not callable(leaf):  # A whole Equinox model has functions among its leaves.
                wanted = "a NamedSharding, a PartitionSpec or a sharded array"
                raise bad_value(f"param_shardings[{name!r}]", leaf, wanted)

    @functools.cached_property
    def hints(self) -> Hints:
        """What the parameters have shown so far."""
        return Hints()

    def saved(self) -> dict[str, Any]:
        """Returns what it was given and has seen, without any class of ours."""
        return {"given": self._given, "hints": vars(self.hints)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Undoes `saved`."""
        self._given = dict(saved["given"])
        vars(self.hints).update(saved["hints"])

    def layout(self, name: str, arrays: Sequence[Any], state: Sequence[Any] = ()) -> Layout:
        """Returns the layout in which the parameter `name` takes its step.

        Args:
            name: Its name.
            arrays: Its arrays, the most telling first.
            state: Those of them that are state. One that Explicit axes shard decides, as under
                ZeRO-1: the weights and the gradient come to it.
        """
        context = jax.sharding.get_abstract_mesh()
        cut = next((x for x in state if any(explicit_axes(x))), None)
        arrays = arrays if cut is None else [cut, *arrays]
        ensemble = self._ensemble_within(context)
        given, shape, rank = self._lookup(name), arrays[0].shape, len(arrays[0].shape)
        if given == _WHOLE_IF_MANUAL:
            given = PartitionSpec() if context.manual_axes else None
        if given is None and not ensemble and context.manual_axes and private.is_in_pmap():
            return Layout(None, ((),) * rank)  # Each device has a whole model, maybe its own.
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
            return self.hints.added_to(Layout(None, ((),) * rank), name, shape)

        manual = mesh.manual_axes
        seen_axes = _axes(name, seen.spec if seen else PartitionSpec(), rank, mesh)
        axes = seen_axes
        if given is not None:
            axes = _axes(name, getattr(given, "spec", given), rank, mesh)
        if seen and not mesh.auto_axes:  # Explicit types cannot be wrong.
            axes = [
                tuple(a for a in g if a in manual) + s for g, s in zip(axes, seen_axes, strict=True)
            ]
        elif cut is not None:
            axes = [*map(functools.partial(_retyped, mesh), axes, explicit_axes(cut))]
        hidden = given is None and not complete and any(mesh.shape[a] > 1 for a in mesh.auto_axes)
        if hidden and mesh.are_all_axes_auto and not context.empty and context.are_all_axes_auto:
            mesh = context  # `shard_map` takes no other than the one that `jax.set_mesh` has named.
        if both := sorted(ensemble.intersection(axis for entry in axes for axis in entry)):
            raise ValueError(
                f"param_shardings shards {name!r} along {both}, which ensemble_axes says hold "
                "different models. Give the specs of one model, without those axes."
            )
        layout = Layout(mesh, tuple(axes), hidden, ensemble=ensemble).dividing(shape)
        if layout.manual:
            _check_manual(name, arrays, layout, given is not None)
        return self.hints.added_to(layout, name, shape) if hidden else layout

    @classmethod
    def of_block(cls, x: jax.Array) -> Layout:
        """Returns the layout of a lone array, which is taken whole inside a `shard_map`."""
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.manual_axes:
            return cls(None).layout("x", [x])
        axes = tuple(_axes("x", jax.typeof(x).sharding.spec, x.ndim, mesh))  # The Explicit ones.
        return Layout(mesh if any(axes) else None, axes)

    def _ensemble_within(self, context: AbstractMesh) -> frozenset[str]:
        """Returns the `ensemble_axes` that a `shard_map` has split. JAX shows any other `vmap`."""
        if context.manual_axes and (unknown := sorted(self._ensemble - {*context.axis_names})):
            raise ValueError(
                f"ensemble_axes names {unknown}, but the mesh axes of your shard_map are "
                f"{context.axis_names}. Correct the name."
            )
        return self._ensemble.intersection(context.manual_axes)

    def _lookup(self, name: str) -> Any:
        prefix = name
        while prefix and prefix not in self._given:
            prefix = prefix.rpartition(".")[0]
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
    axes = [as_axes(entry) for entry in padded(spec, rank)]
    if any(axes[rank:]) or not {axis for entry in axes for axis in entry} <= set(mesh.axis_names):
        raise ValueError(
            f"param_shardings gives {name!r} the spec {spec}, which does not fit its {rank} axes "
            f"and the mesh axes {mesh.axis_names}. Correct the spec."
        )
    return axes[:rank]


def _retyped(mesh: Mesh | AbstractMesh, axes: Axes, typed: Axes) -> Axes:
    """Returns the mesh axes of one array axis, with `typed` in place of the Explicit ones."""
    if tuple(axis for axis in axes if axis in mesh.explicit_axes) == typed:
        return axes
    return typed + tuple(axis for axis in axes if axis not in mesh.explicit_axes)


def _check_manual(name: str, arrays: Sequence[Any], layout: Layout, given: bool) -> None:
    """Raises if the caller's `shard_map` may hold shards of `name` that we were not told of."""
    tracked = varying_axes(lax.axis_index(layout.manual))
    if not given and (not tracked or any(varying_axes(x) - layout.ensemble for x in arrays)):
        raise ValueError(
            f"{name!r} may be a shard inside your shard_map, and Muon needs the whole matrix. If "
            f"the devices along some of {layout.manual} hold different models, name those in "
            "ensemble_axes. If they hold one model, pass param_shardings: the specs that shard_map "
            "has for its parameters, or PartitionSpec() if they are replicated."
        )
    sharded = layout.along(range(len(layout.axes)))
    split = {axis for axis in sharded if axis in layout.manual and layout.size([axis]) > 1}
    if tracked and (whole := sorted(split.difference(*map(varying_axes, arrays)))):
        raise ValueError(
            f"{name!r} is the same along the mesh axes {whole}, where param_shardings says that it "
            "is sharded. Give the specs that your shard_map has for the parameters."
        )
    for array in arrays:
        differing = varying_axes(array) - {*sharded} - layout.ensemble
        if stray := sorted(axis for axis in differing if layout.size([axis]) > 1):
            raise ValueError(
                f"{name!r} or its gradient varies over the mesh axes {stray}, where "
                "param_shardings says that it is replicated. Reduce the gradient with lax.pmean, "
                "or correct the spec. If those devices hold different models, name the axes in "
                "ensemble_axes."
            )
