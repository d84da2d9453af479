"""Finds each parameter's route and layout, and checks that its gradient fits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from muon_core.errors import check_array, state_misfit
from muon_core.routing import FROZEN, Facts, Param, Route, Router
from muon_core.routing.module_tree import leaf
from muon_core.variants import NEURON_SLOTS
from muon_jax.params import head_sizes, tree
from muon_jax.params.facts import Memory
from muon_jax.params.layout import Layout
from muon_jax.params.shardings import Shardings


class Resolved(NamedTuple):
    """The route and the layout of each array in a model, by name."""

    routes: dict[str, Route]
    layouts: dict[str, Layout]


def resolve_params(
    model: Any,
    router: Router,
    shardings: Shardings,
    memory: Memory,
    use_muon: bool | None,
    grads: Mapping[str, jax.Array] | None,
    slots: Mapping[str, Mapping[str, jax.Array]],
) -> Resolved:
    """Routes `model`. In a step, an array with neither gradient nor state counts as untrained."""
    arrays = tree.arrays(model)
    for name, grad in (grads or {}).items():
        if name not in arrays or grad.shape != arrays[name].shape:
            raise state_misfit(
                [f"{name!r} has a gradient of shape {grad.shape} and no such weight"]
            )

    shardings.hints.observe(model)
    layouts = {}
    for name, x in arrays.items():
        # Under jit some of these may show a mesh when the others do not.
        state = [y for slot, y in slots.get(name, {}).items() if slot not in NEURON_SLOTS]
        state = [y for y in state if y.shape == x.shape]
        related = x, *state, (grads or {}).get(name, x)
        if dense := [y for y in related if y.shape == x.shape and not tree.is_sparse(y)]:
            layouts[name] = shardings.layout(name, dense, state)
        else:
            layouts[name] = Layout(None, ((),) * x.ndim)

    shapes = {name: layouts[name].global_shape(x.shape) for name, x in arrays.items()}
    trained = arrays.keys() if grads is None else {*grads, *slots}
    facts = memory.facts(model, shapes, fresh=grads is None)
    params = [
        Param(
            n, shapes[n], x.dtype.name, leaf(n) != "weight", (), n in trained, facts.get(n, Facts())
        )
        for n, x in arrays.items()
    ]
    params = head_sizes.added(model, params) if router.per_head else params
    found = router.route(params, use_muon, tree.masked(model))
    routes = dict(zip(arrays, found, strict=True))

    for what, named in (("Parameter", arrays), ("The gradient of", grads or {})):
        for name, x in named.items():
            if routes[name].rule != FROZEN:
                check_array(f"{what} {name!r}", x.dtype.name, tree.is_sparse(x))
    return Resolved(routes, layouts)
