"""Compares what `trace` finds with rules that are written by hand."""

import warnings

import torch
from torch import nn

import muon_torch
from muon_parity.oracle import Rule
from tests.torch_twin.trial import ADAMW, gaussian

MUON, IN_OUT, NO_RULE = Rule(), Rule(inputs=0, outputs=1), Rule("no rule")
CONV = Rule(inputs=(1, 2, 3))


class Net(nn.Module):
    """Calls `function(self, *inputs)`. A part is a module, or the shape of a bare parameter."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_bare = isinstance(part, tuple)
            setattr(self, name, nn.Parameter(gaussian(part, name)) if is_bare else part)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def tokens(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) % 5


def matrices(rule, shape):
    """The entries of each matrix, in a form that ignores the order of rows and of columns."""
    if rule.kind != "muon":
        return rule.kind
    return {frozenset(map(frozenset, matrix.tolist())) for matrix in rule.matrices(shape)}


def assert_routes(model, rules, **expected):
    """Checks each parameter of two axes or more. One that is not named is a plain Muon matrix.

    A name has `__` for a dot, and leaves out a last "weight".
    """
    with warnings.catch_warnings(action="ignore"):  # There may be no matrix to train.
        optimizer = muon_torch.Muon(model, rules=rules | {"*": "frozen"})
    routes = {route.param.name: route for group in optimizer._routes for route in group}
    wrong = {}
    for name, param in model.named_parameters():
        if sum(side > 1 for side in param.shape) > 1:
            key = name.removesuffix(".weight").replace(".", "__")
            found, wanted = _rule(routes.get(name)), expected.pop(key, MUON)
            if matrices(found, param.shape) != matrices(wanted, param.shape):
                wrong[name] = found
    assert not expected, "no such parameters"
    assert not wrong, f"{wrong} under {rules}"


def _rule(route):
    if route is None or route.rule != "muon":
        return ADAMW if route else NO_RULE
    view = route.view
    return Rule("muon", view.inputs, view.outputs, view.split, view.interleave)


def check(model, /, *inputs, **expected):
    assert_routes(model, muon_torch.trace(model, *inputs), **expected)
