"""Layers of each library pair up, and compute in torch what they did in JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import muon_jax
import muon_jax.interop
import muon_torch
import muon_torch.interop
from muon_jax import Matrix
from muon_parity.oracle import as_float64, relative_error
from tests.torch_twin.trial import bag

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def randomized(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), shapes)


@pytest.fixture
def move(tmp_path):
    """Takes a JAX run with random state to torch, and checks that it comes back bit for bit."""

    def there_and_back(params, model, names=None, rules=None, torch_rules=None, **options):
        keywords = {"options": options | {"rules": rules}, "names": names}
        blank = jax.eval_shape(muon_jax.muon(0.1, **keywords["options"]).init, params)
        state = randomized(blank)._replace(count=np.int32(7), skipped=np.int32(2))
        squares = {x: jax.tree.map(np.abs, getattr(state, x)) for x in ("adam_nu", "normuon")}
        state = state._replace(**squares)
        if options.get("master_weights"):
            master = jax.tree.map(lambda p: p.astype(np.float32) * np.float32(1.0001), params)
            state = state._replace(master=master)
        muon_jax.interop.save(tmp_path / "jax", params, state, **keywords)
        optimizer = muon_torch.Muon(model, rules=torch_rules, **options)
        assert muon_torch.interop.load(tmp_path / "jax", optimizer) == 7  # With the file's map.
        assert optimizer.skipped_steps == 2

        muon_torch.interop.save(tmp_path / "torch", optimizer)
        back = muon_jax.interop.load(
            tmp_path / "torch", jax.tree.map(np.zeros_like, params), blank, **keywords
        )
        for ours, theirs in zip(*map(jax.tree.leaves, (back, (params, state))), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        return state, optimizer

    return there_and_back


def modules(**children):
    return nn.ModuleDict(children)


def test_equinox(move):
    def build():
        return {
            "table": eqx.nn.Embedding(6, 6, key=KEY),
            "conv": eqx.nn.Conv1d(6, 6, 6, key=KEY),
            "attention": eqx.nn.MultiheadAttention(2, 6, key=KEY),
            "mlp": eqx.nn.Sequential([eqx.nn.Linear(6, 6, key=KEY), eqx.nn.LayerNorm(6)]),
        }

    params, static = eqx.partition(build(), eqx.is_array)
    params = randomized(params)
    twin = modules(
        table=nn.Embedding(6, 6),
        conv=nn.Conv1d(6, 6, 6),
        attention=nn.MultiheadAttention(6, 2, bias=False),
        mlp=nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)),
    )
    move(params, twin, torch_rules={"*.in_proj_weight": Matrix(split=3)}, normuon=True)

    @eqx.filter_jit
    def forward(model, tokens):
        x = model["conv"](jax.vmap(model["table"])(tokens).T).T
        return jax.vmap(model["mlp"])(model["attention"](x / 9, x / 9, x))

    tokens = np.arange(9) ** 2 % 6
    x = twin.conv(twin.table(torch.tensor(tokens)).T).T
    actual = twin.mlp(twin.attention(x / 9, x / 9, x)[0])
    assert relative_error(actual, forward(eqx.combine(params, static), tokens)) < 1e-5


def test_nnx_with_grouped_and_one_dimensional_convolutions(move):
    def build():
        rngs = nnx.Rngs(0)
        conv = nnx.Conv(4, 4, (2,), padding="VALID", feature_group_count=2, rngs=rngs)
        return nnx.Sequential(conv, nnx.Linear(4, 4, rngs=rngs), nnx.RMSNorm(4, rngs=rngs))

    graph, shapes = nnx.split(nnx.eval_shape(build))
    params = randomized(shapes)
    twin = nn.Sequential(nn.Conv1d(4, 4, 2, groups=2), nn.Linear(4, 4), nn.RMSNorm(4, 1e-6))
    move(params, twin, rules={"layers.0.kernel": Matrix(split=2)})  # Flax does not tell its groups.
    x = normal(3, 5, 4)
    expected = jax.jit(lambda p: nnx.merge(graph, p)(x))(params)
    assert relative_error(twin[1:](twin[0](torch.tensor(x).mT).mT), expected) < 1e-5


def test_a_transposed_convolution_needs_its_axes(move):
    layer, x = (
        linen.ConvTranspose(3, (3, 3), padding="VALID", transpose_kernel=True),
        normal(4, 4, 3),
    )
    params = {"up": randomized(jax.eval_shape(layer.init, KEY, x))["params"]}
    twin, rules = modules(up=nn.ConvTranspose2d(3, 3, 3)), {"up.kernel": Matrix((0, 1, 3), 2)}
    with pytest.raises(ValueError, match=r"ambiguous how 'up\.kernel'.*transposed convolutions"):
        move(params, twin, rules=rules)
    move(params, twin, {"up.kernel": ("up.weight", (3, 2, 0, 1))}, rules)
    actual = twin.up(torch.tensor(x).movedim(-1, 0)).movedim(0, -1)
    assert relative_error(actual, layer.apply({"params": params["up"]}, x)) < 1e-5


def test_one_map_renames_layers_scanned_on_axis_one_and_fuses_them(move):
    shapes = {"q": (4, 4, 4), "kv": (4, 4, 2)}
    params = {
        "Scan_0": {n: {"kernel": normal(*s), "bias": normal(s[2], 4)} for n, s in shapes.items()}
    }
    twin = modules(h=nn.ModuleList(modules(qkv=nn.Linear(4, 6)) for _ in range(4)))
    names = {("Scan_0.q", "Scan_0.kv"): "h.qkv"}
    rules = {"*.kernel": Matrix(0, 2)}, {"*.weight": Matrix(split=(4, 2))}
    state, optimizer = move(params, twin, names, *rules, normuon=True)
    for i, layer in enumerate(twin.h):
        q, kv = params["Scan_0"]["q"], params["Scan_0"]["kv"]
        weight = np.concatenate([q["kernel"][:, i].T, kv["kernel"][:, i].T])
        np.testing.assert_array_equal(layer.qkv.weight.detach(), weight)
        np.testing.assert_array_equal(
            layer.qkv.bias.detach(), [*q["bias"][:, i], *kv["bias"][:, i]]
        )
        neurons = np.concatenate([state.normuon[f"Scan_0.{n}.kernel"][0, i] for n in shapes])
        np.testing.assert_array_equal(optimizer.state[layer.qkv.weight]["normuon"][:, 0], neurons)


def test_scanned_experts_against_separate_ones(move):
    params = {"blocks": {"experts": {"kernel": normal(3, 2, 4, 4)}}}  # Experts, then layers.
    experts = [nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3)) for _ in range(2)]
    twin = modules(blocks=nn.ModuleList(modules(experts=layer) for layer in experts))
    move(params, twin, rules={"*": Matrix(2, 3)})
    actual = [[expert.weight.detach().T for expert in layer] for layer in experts]
    np.testing.assert_array_equal(np.swapaxes(actual, 0, 1), params["blocks"]["experts"]["kernel"])


def test_heads_as_a_batch_against_heads_as_a_split(move):
    params, twin = {"q": {"kernel": normal(4, 2, 2)}}, modules(q=nn.Linear(4, 4, bias=False))
    with pytest.raises(ValueError, match=r"'q\.kernel' has the matrices 2 of 2 x 4.* 1 of 4 x 4"):
        move(params, twin, rules={"*": Matrix(0, 2)})
    with pytest.raises(ValueError, match="Give both the same matrices"):
        move(params, twin, None, {"*": Matrix(0, 2)}, {"*": Matrix(split=2, interleave=2)})
    move(params, twin, None, {"*": Matrix(0, 2)}, {"*": Matrix(split=2)}, normuon=True)
    np.testing.assert_array_equal(twin.q.weight.detach().T, params["q"]["kernel"].reshape(4, 4))


def test_an_unrecognised_square_matrix_is_not_guessed(move):
    params, twin = (
        {"mix": normal(4, 4), "pos_embed": normal(4, 4)},
        bag(mix=(4, 4), pos_embed=(4, 4)),
    )
    with pytest.raises(ValueError, match="ambiguous how 'mix'"):
        move(params, twin)
    move(params, twin, {"mix": ("mix", (1, 0))})
    np.testing.assert_array_equal(twin.mix.detach(), params["mix"].T)
    np.testing.assert_array_equal(twin.pos_embed.detach(), params["pos_embed"])
    move(params, twin, None, {"mix": Matrix(0, 1)}, {"mix": Matrix(0, 1)})
    np.testing.assert_array_equal(twin.mix.detach(), params["mix"])


def test_frozen_weights_move_too(move):
    params = {name: {"kernel": normal(4, 4) + i} for i, name in enumerate("abc")}
    params["order"] = np.arange(3, dtype=np.int32)
    twin = modules(**{name: nn.Linear(4, 4, bias=False) for name in "abc"})
    twin.a.requires_grad_(False)
    twin.order = nn.Parameter(torch.zeros(3, dtype=torch.int64), requires_grad=False)
    _, optimizer = move(params, twin, None, {"[abo]*": "frozen"}, {"b.*": "frozen"})
    for name in "abc":
        np.testing.assert_array_equal(twin[name].weight.detach().T, params[name]["kernel"])
    assert twin.order.tolist() == [0, 1, 2]
    assert [param is twin.c.weight for param in optimizer.state] == [True]


@pytest.mark.parametrize("master_weights", [False, True])
def test_bfloat16_is_exact(move, master_weights):
    kernel = normal(4, 4) * np.float32(10) ** np.array([-36, -5, 5, 36])
    params = {"kernel": kernel.astype(jnp.bfloat16)}
    twin = nn.Linear(4, 4, bias=False).bfloat16()
    options = {"master_weights": master_weights, "momentum_dtype": "bfloat16"}
    state, optimizer = move(params, twin, **options)
    np.testing.assert_array_equal(as_float64(twin.weight).T, as_float64(params["kernel"]))
    stored = optimizer.state[twin.weight]
    assert stored["momentum_buffer"].dtype == torch.bfloat16
    if master_weights:
        np.testing.assert_array_equal(stored["master"].T, state.master["kernel"])


def test_jax_refuses_an_adamw_parameter_that_missed_steps(tmp_path):
    twin = bag(w=(2, 4), often=(3,), seldom=(3,), never=(3,))
    optimizer = muon_torch.Muon(twin)
    for used in (["w", "often", "seldom"], ["often"]):
        optimizer.zero_grad()
        sum(getattr(twin, name).sum() for name in used).backward()
        optimizer.step()
    muon_torch.interop.save(tmp_path / "run", optimizer)
    params = {"w": normal(4, 2), "often": normal(3), "seldom": normal(3), "never": normal(3)}
    state = jax.eval_shape(muon_jax.muon(0.1).init, params)
    with pytest.raises(ValueError, match="'seldom' has taken 1 steps, but would share") as raised:
        muon_jax.interop.load(tmp_path / "run", params, state, options={})
    assert str(raised.value).count("has taken") == 1
