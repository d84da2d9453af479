"""Compares what `trace` finds with rules that are written by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import muon_jax
from muon_jax.params import tree
from muon_parity.oracle import Rule

ADAMW = Rule("adamw")


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def tokens(*shape):
    return shaped(*shape, dtype=jnp.int32)


def muon(inputs=-2, outputs=-1, **splits):
    return Rule(inputs=inputs, outputs=outputs, **splits)


def matrices(rule, shape):
    """The entries of each matrix, in a form that ignores the order of rows and of columns."""
    if rule.kind != "muon":
        return rule.kind
    return {frozenset(map(frozenset, matrix.tolist())) for matrix in rule.matrices(shape)}


def assert_routes(params, rules, expected):
    """Checks that `rules` give the expected matrices. A name that is left out expects AdamW."""
    model = tree.trainable(params)
    routes = muon_jax.muon(0.1, rules=rules).init.__self__.resolve(model).routes
    routes = {route.param.facts.path or name: route for name, route in routes.items()}
    assert muon_jax.explain(params, rules).routes.keys() == routes.keys() >= expected.keys()
    wrong = {}
    for name, route in routes.items():
        found, view = Rule(route.rule), route.view
        if route.rule == "muon":
            found = Rule("muon", view.inputs, view.outputs, view.split, view.interleave)
        shape = route.param.shape
        if matrices(found, shape) != matrices(expected.get(name, ADAMW), shape):
            wrong[name] = found
        # A default that happens to be right shows nothing about the trace.
        elif route.automatic and np.sum(np.greater(shape, 1)) > 1:
            wrong[name] = "no rule"
    assert not wrong, rules


def assert_traced(function, params, *inputs, expected, **keywords):
    assert_routes(params, muon_jax.trace(function, params, *inputs, **keywords), expected)
