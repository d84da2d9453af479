"""Flax's and torch's own layers get the same update with no rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import muon_jax.interop
import muon_torch.interop
from muon_jax import Matrix
from muon_jax.params import tree
from muon_parity import assert_same_update
from muon_parity.models import partners, routes, samples, twins
from muon_parity.oracle import relative_error
from parity_tests.ports import advice, failure, modules, shapes

OPTIONS = {"weight_decay": 0.1, "adam_weight_decay": 0.2, "scaling": "spectral"}
SECOND_BIAS = "ignore:.*two biases"
X, TEXT, IMAGE = jnp.zeros((2, 6)), jnp.zeros((2, 5, 6)), jnp.zeros((2, 5, 5, 6))
STATE, MEMORY = jnp.zeros((2, 4)), jnp.zeros((2, 5, 10))


def in_linen(layer, *inputs):
    return lambda: shapes(layer, *inputs)


def in_nnx(kind, *args, **keywords):
    def build():
        return kind(*args, **keywords, rngs=nnx.Rngs(0))

    return lambda: nnx.state(nnx.eval_shape(build), nnx.Param)


def bidirectional(rngs):
    cells = (nnx.RNN(nnx.GRUCell(6, 4, rngs=rngs)) for _ in range(2))
    return nnx.Bidirectional(*cells)


# The name that the layer has in both models, the torch layer, and its like in Linen and in NNX.
LAYERS = {
    "dense": ("mix", nn.Linear(6, 8), in_linen(linen.Dense(8), X), in_nnx(nnx.Linear, 6, 8)),
    "dense to heads": (
        *("mix", nn.Linear(6, 8)),
        in_linen(linen.DenseGeneral((2, 4)), X),
        in_nnx(nnx.LinearGeneral, 6, (2, 4)),
    ),
    "embedding": (
        *("lookup", nn.Embedding(9, 6)),
        in_linen(linen.Embed(9, 6), X.astype(int)),
        in_nnx(nnx.Embed, 9, 6),
    ),
    "convolution 1d": (
        *("mix", nn.Conv1d(6, 8, 3)),
        in_linen(linen.Conv(8, 3), TEXT),
        in_nnx(nnx.Conv, 6, 8, 3),
    ),
    "convolution 2d": (
        *("mix", nn.Conv2d(6, 8, (3, 2))),
        in_linen(linen.Conv(8, (3, 2)), IMAGE),
        in_nnx(nnx.Conv, 6, 8, (3, 2)),
    ),
    "convolution 3d": (
        *("mix", nn.Conv3d(6, 8, 2)),
        in_linen(linen.Conv(8, (2, 2, 2)), IMAGE[None]),
        in_nnx(nnx.Conv, 6, 8, (2, 2, 2)),
    ),
    "convolution without a bias": (
        *("conv", nn.Conv2d(6, 8, 3, bias=False)),
        in_linen(linen.Conv(8, (3, 3), use_bias=False), IMAGE),
        in_nnx(nnx.Conv, 6, 8, (3, 3), use_bias=False),
    ),
    "depthwise convolution": (
        *("mix", nn.Conv2d(6, 12, 3, groups=6)),
        in_linen(linen.Conv(12, (3, 3), feature_group_count=6), IMAGE),
        in_nnx(nnx.Conv, 6, 12, (3, 3), feature_group_count=6),
    ),
    "transposed convolution": (
        *("up", nn.ConvTranspose2d(6, 8, 3)),
        in_linen(linen.ConvTranspose(8, (3, 3)), IMAGE),
        in_nnx(nnx.ConvTranspose, 6, 8, (3, 3)),
    ),
    "transposed convolution 1d": (
        *("up", nn.ConvTranspose1d(6, 8, 3)),
        in_linen(linen.ConvTranspose(8, (3,)), TEXT),
        in_nnx(nnx.ConvTranspose, 6, 8, (3,)),
    ),
    "transposed kernel": (
        *("up", nn.ConvTranspose2d(6, 8, 3)),
        in_linen(linen.ConvTranspose(8, (3, 3), transpose_kernel=True), IMAGE),
        in_nnx(nnx.ConvTranspose, 6, 8, (3, 3), transpose_kernel=True),
    ),
    "attention": (
        *("mix", nn.MultiheadAttention(6, 2)),
        in_linen(linen.MultiHeadDotProductAttention(2), TEXT),
        in_nnx(nnx.MultiHeadAttention, 2, 6, decode=False),
    ),
    "attention without biases": (
        *("mix", nn.MultiheadAttention(6, 3, bias=False)),
        in_linen(linen.MultiHeadDotProductAttention(3, use_bias=False), TEXT),
        in_nnx(nnx.MultiHeadAttention, 3, 6, use_bias=False, decode=False),
    ),
    "attention with one head": (
        *("mix", nn.MultiheadAttention(6, 1)),
        in_linen(linen.MultiHeadDotProductAttention(1), TEXT),
        in_nnx(nnx.MultiHeadAttention, 1, 6, decode=False),
    ),
    "cross-attention": (
        *("mix", nn.MultiheadAttention(6, 2, kdim=10, vdim=10)),
        in_linen(linen.MultiHeadDotProductAttention(2), TEXT, MEMORY),
        in_nnx(nnx.MultiHeadAttention, 2, 6, in_kv_features=10, decode=False),
    ),
    "LSTM cell": (
        *("mix", nn.LSTMCell(6, 4)),
        in_linen(linen.LSTMCell(4), (STATE, STATE), X),
        in_nnx(nnx.LSTMCell, 6, 4),
    ),
    "LSTM": (
        *("mix", nn.LSTM(6, 4)),
        in_linen(linen.RNN(linen.OptimizedLSTMCell(4)), TEXT),
        in_nnx(nnx.OptimizedLSTMCell, 6, 4),
    ),
    "GRU cell": (
        *("mix", nn.GRUCell(6, 4)),
        in_linen(linen.GRUCell(4), STATE, X),
        in_nnx(nnx.GRUCell, 6, 4),
    ),
    "bidirectional GRU": (
        *("mix", nn.GRU(6, 4, bidirectional=True)),
        in_linen(linen.Bidirectional(*(linen.RNN(linen.GRUCell(4)) for _ in range(2))), TEXT),
        in_nnx(bidirectional),
    ),
    "plain RNN": (
        *("mix", nn.RNN(6, 4)),
        in_linen(linen.SimpleCell(4), STATE, X),
        in_nnx(nnx.SimpleCell, 6, 4),
    ),
    "layer norm": (
        "post",
        nn.LayerNorm(6),
        in_linen(linen.LayerNorm(), X),
        in_nnx(nnx.LayerNorm, 6),
    ),
    "layer norm on two axes": (
        *("post", nn.LayerNorm((5, 6))),
        in_linen(linen.LayerNorm(reduction_axes=(1, 2), feature_axes=(1, 2)), TEXT),
        None,
    ),
    "RMS norm": ("post", nn.RMSNorm(6), in_linen(linen.RMSNorm(), X), in_nnx(nnx.RMSNorm, 6)),
    "batch norm": (
        *("post", nn.BatchNorm2d(6)),
        in_linen(linen.BatchNorm(False), IMAGE),
        in_nnx(nnx.BatchNorm, 6),
    ),
    "group norm": (
        *("post", nn.GroupNorm(2, 6)),
        in_linen(linen.GroupNorm(2), IMAGE),
        in_nnx(nnx.GroupNorm, 6, 2),
    ),
    "instance norm": (
        *("post", nn.InstanceNorm2d(6, affine=True)),
        in_linen(linen.InstanceNorm(), IMAGE),
        in_nnx(nnx.InstanceNorm, 6),
    ),
}
CASES = [
    pytest.param(name, layer, build, id=f"{kind}, {library}")
    for kind, (name, layer, *builds) in LAYERS.items()
    for library, build in zip(("Linen", "NNX"), builds, strict=True)
    if build
]


def beside_a_hidden_layer(name, params, layer):
    hidden = {"kernel": jnp.zeros((6, 6))}
    port = modules(**{name: layer}, hidden=nn.Linear(6, 6, bias=False))
    return {name: params, "hidden": hidden}, port


@pytest.fixture
def routes_only(monkeypatch):
    """Leaves out the steps, which the slow tests take."""
    monkeypatch.setattr(samples, "batches", lambda links: ())


@pytest.mark.filterwarnings(SECOND_BIAS)
@pytest.mark.parametrize(("name", "layer", "build"), CASES)
def test_a_layer_is_routed_alike(name, layer, build, routes_only):
    assert_same_update(*beside_a_hidden_layer(name, build(), layer), **OPTIONS)


@pytest.mark.slow
@pytest.mark.filterwarnings(SECOND_BIAS)
@pytest.mark.parametrize("library", ["Linen", "NNX"])
def test_the_layers_take_the_same_steps(library):
    cases = [case.values for case in CASES if case.id.endswith(library)]
    params = {f"part{i}x": {name: build()} for i, (name, _, build) in enumerate(cases)}
    port = {f"part{i}x": modules(**{name: layer}) for i, (name, layer, _) in enumerate(cases)}
    assert_same_update(params, modules(**port), **OPTIONS, normuon=True)


@pytest.mark.parametrize("kind", ["attention", "LSTM cell", "GRU cell"])
def test_whole_fused_weights_are_another_update(kind):
    name, layer, build, _ = LAYERS[kind]
    models = beside_a_hidden_layer(name, build(), layer)
    text = failure(*models, torch_rules={"mix.*weight*": Matrix()})
    assert "mix.in_proj_weight" in text or "mix.weight_ih" in text


def test_a_second_bias_is_pointed_out_unless_it_is_frozen(routes_only, recwarn):
    name, layer, build, _ = LAYERS["LSTM cell"]
    models = beside_a_hidden_layer(name, build(), layer)
    assert_same_update(*models, torch_rules={"*.bias_ih": "frozen"})
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"\['mix.bias_ih'\].*twice as far") as caught:
        assert_same_update(*models)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings(SECOND_BIAS)
def test_the_layers_of_one_lstm_pair_with_numbered_cells(routes_only):
    cell = linen.LSTMCell(4)
    params = {f"LSTMCell_{i}": shapes(cell, (STATE, STATE), x) for i, x in enumerate((X, STATE))}
    port = modules(lstm=nn.LSTM(6, 4, num_layers=2))
    assert_same_update(params, port, name_map={"LSTMCell_*": "lstm.*"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM cell", "GRU cell", "cross-attention"])
def test_the_paired_entries_compute_the_same(kind):
    """So each gate and projection has met its own partner."""
    rng = np.random.default_rng(0)
    _, port, build, _ = LAYERS[kind]
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, "f"), build())
    options = twins.read_options({"jax_rules": None, "torch_rules": None})
    both = twins.route(params, port, options)
    links, _ = partners.find(both, None, routes.Comparison(both, options))
    weights = {name: torch.zeros_like(x) for name, x in port.named_parameters()}
    for link in links:
        moved = link.move(tree.arrays(params)[link.source.record.name][link.source.box])
        weights[link.target.record.name][link.target.box] = torch.tensor(moved)

    x, h, memory = (rng.standard_normal((2, n), "f") for n in (6, 4, 10))
    layer, in_jax, in_torch = {
        "LSTM cell": (linen.LSTMCell(4), ((h, h), x), (x, (h, h))),
        "GRU cell": (linen.GRUCell(4), (h, x), (x, h)),
        "cross-attention": (linen.MultiHeadAttention(2), (x, memory), (x, memory, memory)),
    }[kind]
    expected = jax.tree.leaves(layer.apply({"params": params}, *in_jax))[-1]
    actual = torch.func.functional_call(port, weights, jax.tree.map(torch.tensor, in_torch))
    assert relative_error(jax.tree.leaves(actual)[0], expected) < 1e-5


def test_a_file_cannot_fill_a_second_bias(tmp_path):
    _, port, build, _ = LAYERS["GRU cell"]
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), build())
    muon_jax.interop.save(tmp_path / "run", params, muon_jax.muon(0.1).init(params), options={})
    with pytest.raises(ValueError, match=r"'bias_hh' of shape .* is in the model only"):
        muon_torch.interop.load(tmp_path / "run", muon_torch.Muon(port))


def test_flax_must_be_told_the_groups_of_a_convolution():
    params = shapes(linen.Conv(8, (3, 3), feature_group_count=2), IMAGE)
    models = {"conv": params}, modules(conv=nn.Conv2d(6, 8, 3, groups=2))
    mended = advice(failure(*models))
    assert mended == {"jax_rules": {"conv.kernel": Matrix((0, 1, 2), 3, split=2)}}
    assert_same_update(*models, **mended)


def test_a_square_transposed_kernel_is_not_guessed(routes_only):
    params = shapes(linen.ConvTranspose(6, (3, 3)), IMAGE)
    models = {"up": params}, modules(up=nn.ConvTranspose2d(6, 6, 3))
    assert "(2, 3, 0, 1) in Flax by default, and (3, 2, 0, 1) with" in failure(*models)
    assert_same_update(*models, name_map={"up.kernel": ("up.weight", (2, 3, 0, 1))})
    swapped = {"up.kernel": ("up.weight", (3, 2, 0, 1))}
    mended = advice(failure(*models, name_map=swapped))
    assert mended == {"jax_rules": {"up.kernel": Matrix((0, 1, 3), 2)}}
