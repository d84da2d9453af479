"""Reads the rules from the jaxpr of a forward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

from muon_core.errors import bad_value
from muon_core.routing import FROZEN, Param, Router
from muon_core.routing.rules import Rule
from muon_core.tracing import Decision, as_rules, decide
from muon_jax.params import tree
from muon_jax.params.facts import Memory
from muon_jax.params.resolve import resolve_params
from muon_jax.params.shardings import Shardings
from muon_jax.tracing import staging
from muon_jax.tracing.walk import Walk


def trace(
    function: Callable[..., Any], params: Any, /, *inputs: Any, **keywords: Any
) -> dict[str, Rule]:
    """Returns the rules that follow from how a forward pass uses each parameter.

    It calls `function(params, *inputs, **keywords)` once with abstract arrays, as `jax.jit` does,
    so it computes nothing and changes nothing. Vectors get no rule and keep the default, as does a
    parameter that the call does not use, or uses only inside a custom kernel.

    Args:
        function: The forward pass or the loss. Frozen weights may be closed over.
        params: A tree of arrays or of `jax.ShapeDtypeStruct`s, or an Equinox, NNX or Keras model.
        *inputs: An example of the other arguments. Only the shapes and types of arrays matter, and
            anything else is passed as it is. Bind an array whose values matter to `function`.
        **keywords: The same.

    Returns:
        A dict for the `rules` of `muon` and `explain`, which you can print, edit and keep.

    Example:
        >>> import jax
        >>> def forward(params, x):
        ...     x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])
        ...     return x @ params["last"]
        >>> params = {"layers": jnp.zeros((4, 8, 8)), "last": jnp.zeros((8, 8))}
        >>> trace(forward, params, jnp.zeros((2, 8)))
        {'last': 'adamw', 'layers': Matrix(inputs=1, outputs=2)}
    """
    return as_rules(decisions(function, params, *inputs, **keywords), _described(params))


def decisions(
    function: Callable[..., Any], params: Any, /, *inputs: Any, **keywords: Any
) -> dict[str, Decision]:
    """Returns what the forward pass shows of each parameter, with no part for the defaults."""
    if not callable(function):
        raise bad_value("function", type(function), "the forward pass, and then its parameters")
    jaxpr, sources = staging.stage(function, params, inputs, keywords)
    walk = Walk(sources)
    found = decide(walk.graph, walk.program(jaxpr))
    if not found:
        raise ValueError(
            "The function's result shows the use of none of params. Make it compute with its first "
            "argument, and not with a model or with weights that it closes over."
        )
    return found


def _described(params: Any) -> list[Param]:
    """Describes the parameters as the optimizer would, under the names that `explain` shows."""
    model, names = tree.trainable(params), staging.names(params)
    # With gradients this is a step, which leaves alone what the optimizers remember of `init`.
    router, grads = Router.of({"*": FROZEN}), tree.arrays(model)
    resolved = resolve_params(model, router, Shardings(None, ()), Memory(), None, grads, {})
    found = (route.param for route in resolved.routes.values())
    return [dataclasses.replace(x, name=names.get(x.name, x.name)) for x in found]
