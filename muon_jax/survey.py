"""Looks a model over: each parameter's route and layout, and whether its gradient fits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from muon_core.errors import check_array, state_misfit
from muon_core.routing import FROZEN, Route, Router
from muon_jax import routing, tree
from muon_jax.mesh import Layout, Shardings
from muon_jax.state import Slots


class Survey(NamedTuple):
    """The route and the layout of each array in a model, by name."""

    routes: dict[str, Route]
    layouts: dict[str, Layout]


def survey(
    model: Any,
    router: Router,
    shardings: Shardings,
    use_muon: bool | None,
    grads: Mapping[str, jax.Array] | None,
    slots: Mapping[str, Slots],
) -> Survey:
    """Surveys `model`. In a step, an array with neither gradient nor state is just a bystander."""
    arrays = tree.arrays(model)
    for name, grad in (grads or {}).items():
        if name not in arrays or grad.shape != arrays[name].shape:
            raise state_misfit(
                [f"{name!r} has a gradient of shape {grad.shape} and no such weight"]
            )

    layouts = {}
    for name, x in arrays.items():
        # Under jit some of these may show a mesh when the others do not.
        state = [y for slot, y in slots.get(name, {}).items() if slot != "normuon"]
        related = x, *state, (grads or {}).get(name, x)
        dense = [y for y in related if y.shape == x.shape and not tree.is_sparse(y)]
        layouts[name] = shardings.layout(name, dense) if dense else Layout(None, ((),) * x.ndim)

    shapes = {name: layouts[name].global_shape(x.shape) for name, x in arrays.items()}
    roles = routing.roles_by_type(model)
    trained = arrays.keys() if grads is None else {*grads, *slots}
    params = [
        routing.describe(name, shapes, x.dtype.name, roles.get(name), name in trained)
        for name, x in arrays.items()
    ]
    routes = dict(zip(arrays, router.route(params, use_muon), strict=True))

    for what, named in (("Parameter", arrays), ("The gradient of", grads or {})):
        for name, x in named.items():
            if routes[name].rule != FROZEN:
                check_array(f"{what} {name!r}", x.dtype.name, tree.is_sparse(x))
    return Survey(routes, layouts)
