"""`trace` reads factors that are merged into a weight, or gives them no rule."""

import pytest
import torch
import torch.nn.functional as F

from muon_parity.oracle import Rule
from tests.torch_twin.tracing import CONV, NO_RULE, Net, check, tokens
from tests.torch_twin.trial import ADAMW, gaussian

pytestmark = pytest.mark.oldest

X = gaussian((3, 8))
PARTS = {"w": (6, 8), "a": (2, 8), "b": (6, 2), "c": (2, 8), "d": (6, 2)}
STACK = Rule(inputs=2, outputs=1)


class Hadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, c, d):
        return (b @ a) * (d @ c) * torch.tensor(0.5)


def hidden(function, **parts):
    """Puts a head with a side of 1 after `function`."""
    return Net(lambda m, x: function(m, x).tanh().mean().expand(2) @ m.last, last=(2, 1), **parts)


def rounded(w):
    return w + (w.round() - w).detach()


MERGES = {
    "added and taken off": lambda m: (m.w + 2 * m.b @ m.a + m.d @ m.c) - m.w,
    "subtracted": lambda m: m.w - m.b @ m.a - m.d @ m.c,
    "entry by entry": lambda m: (m.w + (m.b @ m.a) * (m.d @ m.c)) - m.w,
    "custom function": lambda m: (m.w + Hadamard.apply(m.a, m.b, m.c, m.d)) - m.w,
    "bent": lambda m: m.w + (m.b @ m.a).sin() + (m.d @ m.c).relu(),
    "gated": lambda m: m.w * (m.b @ m.a).sigmoid() * (1 - m.d @ m.c),
    "masked": lambda m: torch.where(torch.eye(6, 8) > 0, m.b @ m.a, m.w + m.d @ m.c),
    "quantised": lambda m: rounded((m.w + m.b @ m.a + m.d @ m.c).clamp(-1, 1)),
    "normalised": lambda m: F.normalize(m.w + m.b @ m.a + m.d @ m.c) - m.w,
}


@pytest.mark.parametrize("name", MERGES)
def test_merged_factors_follow_their_layer(name):
    def layer(m, x):
        return F.linear(x, m.w) + F.linear(x, MERGES[name](m))

    def embed(m, x):
        return F.embedding(x, MERGES[name](m))

    check(hidden(layer, **PARTS), X)
    check(Net(layer, **PARTS), X, **dict.fromkeys(PARTS, ADAMW))
    check(hidden(embed, **PARTS), tokens(3), **dict.fromkeys(PARTS, ADAMW))


def test_factors_of_a_change_to_a_kernel():
    def layer(m, x):
        return F.conv2d(x, (m.w + (m.b.flatten(1) @ m.a.flatten(1)).view(m.w.shape)) - m.w)

    model = hidden(layer, w=(6, 4, 3, 3), a=(2, 4, 3, 3), b=(6, 2, 1, 1))
    check(model, gaussian((2, 4, 5, 5)), w=CONV, a=CONV, b=CONV)


def test_factors_of_a_kronecker_product():
    def layer(m, x):
        return F.linear(x, (m.w + torch.kron(m.c, m.b @ m.a)) - m.w)

    check(hidden(layer, w=(15, 8), c=(3, 2), a=(2, 4), b=(5, 2)), X)


UNCLEAR = {
    "multiplied and summed": lambda m, x: F.linear(x, m.w + (m.b[..., None] * m.a).sum(1)),
    "scaled by the input": lambda m, x: F.linear(x, (m.w + m.b @ m.a) * x.std()),
    "applied by a sum": lambda m, x: (x[:, None] * (m.w + m.b @ m.a)).sum(-1),
    "inverted": lambda m, x: F.linear(x, m.w) @ (m.b @ m.a)[:, :6].inverse().nan_to_num(),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_factors_that_cannot_be_read_get_no_rule(name):
    model = hidden(UNCLEAR[name], w=(6, 8), a=(7, 8), b=(6, 7))
    check(model, X, a=NO_RULE, b=NO_RULE)


STACKED = {
    "summed": (lambda m: (m.b @ m.a).sum(0), STACK),
    "weighed and summed": (lambda m: (m.b @ m.a * m.gate[:, None, None]).sum(0), STACK),
    "without a product": (lambda m: (m.b[..., None] * m.a[:, None]).sum((0, 2)), NO_RULE),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_factors_that_are_summed(name):
    merge, rule = STACKED[name]
    parts = {"w": (6, 8), "a": (4, 2, 8), "b": (4, 6, 2), "gate": (4,)}
    check(hidden(lambda m, x: F.linear(x, m.w + merge(m)), **parts), X, a=rule, b=rule)


def test_stacked_factors_that_the_input_weighs():
    def layer(m, x):
        return F.linear(x, m.w + (m.b @ m.a * x[0, :4, None, None]).sum(0))

    model = hidden(layer, w=(6, 8), a=(4, 2, 8), b=(4, 6, 2))
    check(model, X, **dict.fromkeys("wab", NO_RULE))


def test_a_network_that_makes_a_weight_reads_a_table():
    def layer(m, x):
        return F.linear(x, F.linear(F.linear(m.rows, m.first).tanh(), m.second))

    model = hidden(layer, rows=(6, 3), first=(5, 3), second=(8, 5))
    check(model, X, rows=ADAMW)
