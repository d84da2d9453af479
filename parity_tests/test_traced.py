"""One model, traced in each twin, gets the same update."""

import jax
import jax.numpy as jnp
import torch
from torch import nn

import muon_jax
import muon_torch
from muon_parity import assert_same_update

# The names say nothing. `c` and `d` are experts, `e` is their router, and `f` is used entrywise.
SHAPES = {"a": (8, 8), "b": (3, 8, 8), "c": (4, 8, 12), "d": (4, 12, 8), "e": (8, 4), "f": (2, 4)}
SHAPES |= {"g": (8, 2, 4), "h": (8, 8)}
MATRICES = {"b": ((3, 8, 8),), "c": ((4, 12, 8),), "d": ((4, 8, 12),), "g": ((1, 8, 8),)}


def forward(xp, softmax, top_k, p, tokens):
    x = p["a"][tokens]
    for layer in p["b"]:
        x = x + xp.tanh(x @ layer)
    scores = x @ p["e"]
    gate = softmax(scores, -1) * (scores >= top_k(scores, 2)[0][:, 1:])
    hidden = xp.tanh(xp.einsum("bd,edf->bef", x, p["c"]))
    x = x + xp.einsum("bef,efd->bd", hidden * gate[..., None], p["d"])
    heads = xp.einsum("bd,dnk->bnk", x, p["g"]) * p["f"]
    weights = softmax(xp.einsum("bnk,cnk->nbc", heads, heads), -1)
    return xp.einsum("nbc,cnk->bnk", weights, heads).reshape(-1, 8) @ p["h"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))

    def forward(self, tokens):
        return forward(torch, torch.softmax, torch.topk, dict(self.named_parameters()), tokens)


def test_both_traces_give_the_same_update():
    def function(params, tokens):
        return forward(jnp, jax.nn.softmax, jax.lax.top_k, params, tokens)

    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in SHAPES.items()}
    model = Model()
    in_jax = muon_jax.trace(function, params, jnp.zeros(10, int))
    in_torch = muon_torch.trace(model, torch.zeros(10, dtype=torch.long))
    for report in muon_jax.explain(params, in_jax), muon_torch.explain(model, in_torch):
        assert {name: x.matrices for name, x in report.routes.items() if x.matrices} == MATRICES
    # This scaling tells a matrix from its transpose.
    assert_same_update(params, model, jax_rules=in_jax, torch_rules=in_torch, scaling="spectral")
