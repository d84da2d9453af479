"""Gives a model of either framework the same few calls."""

from unittest import mock

import equinox

import muon_jax
import muon_torch
from muon_torch.tracing import api
from tests.census.specimen import Torch


def of(case):
    return InTorch(case) if isinstance(case, Torch) else InJax(case)


class InTorch:
    outputs_first = True

    def __init__(self, case):
        self.model, self.inputs, self.keywords = case.model, case.inputs, case.keywords
        if case.forward:
            self.model.forward = instead(case.model, case.forward)

    def run(self):
        self.model(*self.inputs, **self.keywords)

    def routes(self, rules=None):
        return muon_torch.explain(self.model, rules).routes

    def decisions(self):
        return api.decisions(self.model, *self.inputs, **self.keywords)

    def trace(self):
        return muon_torch.trace(self.model, *self.inputs, **self.keywords)


class InJax:
    outputs_first = False

    def __init__(self, case):
        self.params, self.call = case.params, (case.function, case.params, *case.inputs)

    def run(self):
        equinox.filter_eval_shape(*self.call)

    def routes(self, rules=None):
        return muon_jax.explain(self.params, rules).routes

    def decisions(self):
        return muon_jax.tracing.decisions(*self.call)

    def trace(self):
        return muon_jax.trace(*self.call)


def instead(model, forward):
    """A `forward` for the model itself, whose names a wrapper would change."""
    own = model.forward

    def call(*inputs, **keywords):
        with mock.patch.object(model, "forward", own):
            return forward(model, *inputs, **keywords)

    return call
