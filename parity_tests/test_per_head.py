"""With `per_head=True`, a JAX model and its torch port get the same update."""

import jax.numpy as jnp
import pytest
from flax import linen
from torch import nn

from muon_jax import Matrix
from muon_parity import assert_same_update
from parity_tests.ports import LLAMA_NAMES, failure, llama, modules, shapes

OPTIONS = {"per_head": True, "weight_decay": 0.1, "scaling": "spectral"}


def stock(heads=2):
    params = shapes(linen.MultiHeadDotProductAttention(2), jnp.zeros((1, 3, 8)))
    return {"mix": params}, modules(mix=nn.MultiheadAttention(8, heads))


def test_flax_and_torch_attention_with_normuon():
    assert_same_update(*stock(), **OPTIONS, normuon=True)


@pytest.mark.slow
def test_scanned_grouped_query_attention():
    assert_same_update(*llama(), name_map=LLAMA_NAMES, **OPTIONS)


@pytest.mark.filterwarnings("ignore:per_head=True")  # From trying out the advice.
def test_other_heads_are_another_update():
    assert "mix.in_proj_weight" in failure(*stock(heads=4), **OPTIONS)
    rules = {"mix.in_proj_weight": Matrix(split=3)}
    assert "mix.in_proj_weight" in failure(*stock(), torch_rules=rules, **OPTIONS)
