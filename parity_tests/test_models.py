"""One network written in Flax and in torch, each routed automatically in its native layout."""

import pydoc_data.topics

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

import muon_jax
import muon_torch
from muon_parity.oracle import Oracle, Rule, as_float64
from muon_parity.problem import Problem
from parity_tests.support import FLOAT64, ILL_CONDITIONED, assert_close, assert_parity

WIDTH, HEADS, LENGTH, STEPS = 24, 3, 16, 10
OPTIONS = {"weight_decay": 0.1, "adam_weight_decay": 0.05, "scaling": "spectral"}


class FlaxModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(128, WIDTH, name="embed")(tokens)
        x += nn.Conv(WIDTH, (2, 1), padding=((1, 0), (0, 0)), name="conv")(x[:, :, None])[:, :, 0]
        attend = nn.MultiHeadDotProductAttention(HEADS, use_bias=False, name="attention")
        x += attend(nn.LayerNorm(1e-5, name="norm")(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(WIDTH, name="down")(nn.tanh(nn.Dense(3 * WIDTH, name="up")(x)))
        return nn.Dense(128, name="lm_head")(x)


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(128, WIDTH)
        self.conv = torch.nn.Conv2d(WIDTH, WIDTH, (2, 1))
        self.norm = torch.nn.LayerNorm(WIDTH)
        names = ["query", "key", "value", "out"]
        self.attention = torch.nn.ModuleDict(
            {name: torch.nn.Linear(WIDTH, WIDTH, bias=False) for name in names}
        )
        self.up, self.down = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(3 * WIDTH, WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, 128)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.conv(torch.nn.functional.pad(x.mT, (1, 0))[..., None])[..., 0].mT
        q, k, v = (
            self.attention[name](self.norm(x)).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for name in ["query", "key", "value"]
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention["out"](mixed.transpose(1, 2).flatten(2))
        return self.lm_head(x + self.down(self.up(x).tanh()))


RULES = {
    "embed.weight": Rule("adamw"),
    "lm_head.weight": Rule("adamw"),
    "conv.weight": Rule(inputs=(1, 2, 3)),
    **{f"attention.{name}.weight": Rule() for name in ["query", "key", "value", "out"]},
    **{f"{name}.weight": Rule() for name in ["up", "down"]},
    **{f"{name}.bias": Rule("adamw", decay=False) for name in ["conv", "norm", "up", "down"]},
    "lm_head.bias": Rule("adamw", decay=False),
    "norm.weight": Rule("adamw", decay=False),
}


def in_torch_layout(variables):
    arrays = {}
    for name, leaf in flatten_dict(variables["params"], sep=".").items():
        (layer, kind), array = name.rsplit(".", 1), as_float64(leaf)
        if name == "conv.kernel":
            array = array.transpose(3, 2, 0, 1)
        elif layer.startswith("attention"):
            array = array.reshape(WIDTH, WIDTH).T
        elif kind == "kernel":
            array = array.T
        arrays[f"{layer}.{'bias' if kind == 'bias' else 'weight'}"] = array
    return arrays


@pytest.fixture(scope="module")
def batches():
    text = pydoc_data.topics.topics["specialnames"].encode("ascii", "ignore")
    tokens = np.frombuffer(text, np.uint8)[: STEPS * 8 * (LENGTH + 1)]
    return tokens.reshape(STEPS, 8, LENGTH + 1).astype(np.int64)


@pytest.fixture(scope="module")
def flax_run(batches):
    """The initial weights and gradients as a problem, then the updates and losses, in float64."""
    model, transformation, rng = (
        FlaxModel(),
        muon_jax.muon(0.02, **OPTIONS),
        np.random.default_rng(0),
    )

    def loss_of(variables, batch):
        logits = model.apply(variables, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit
    @chex.assert_max_traces(1)
    def train(variables, state, batch):
        loss, grads = jax.value_and_grad(loss_of)(variables, batch)
        updates, state = transformation.update(grads, state, variables)
        return optax.apply_updates(variables, updates), state, (grads, updates, loss)

    with jax.enable_x64(True):
        shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), batches[0]))
        weights = {path: rng.normal(scale=0.2, size=leaf.shape) for path, leaf in shapes.items()}
        initial = variables = jax.device_put(unflatten_dict(weights))
        state, history = transformation.init(variables), []
        for batch in batches:
            variables, state, record = train(variables, state, batch)
            history.append(record)
        grads, updates, losses = zip(*history, strict=True)
    problem = Problem(in_torch_layout(initial), RULES, [in_torch_layout(g) for g in grads])
    return problem, [in_torch_layout(update) for update in updates], as_float64(losses)


@pytest.mark.slow
def test_the_flax_model_gets_the_oracles_updates(flax_run):
    problem, updates, losses = flax_run
    assert_close(updates, problem.replay(Oracle(problem.params, RULES, 0.02, **OPTIONS)), FLOAT64)
    assert losses[-1] < losses[0] - 1


def test_the_torch_model_follows_the_flax_model_on_its_own_gradients(flax_run, batches):
    problem, expected, expected_losses = flax_run
    model = TorchModel().double()
    model.load_state_dict({name: torch.tensor(w) for name, w in problem.params.items()})
    optimizer, updates, losses = muon_torch.Muon(model, lr=0.02, **OPTIONS), [], []
    for batch in torch.tensor(batches):
        before = {name: as_float64(weight) for name, weight in model.named_parameters()}
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        updates.append({name: as_float64(w) - before[name] for name, w in model.named_parameters()})
        losses.append(loss.item())
    assert_close(updates, expected, FLOAT64)
    chex.assert_trees_all_close(np.array(losses), expected_losses, rtol=FLOAT64)


def test_the_models_gradients_in_float32(flax_run):
    assert_parity(flax_run[0], ILL_CONDITIONED, learning_rate=0.02, **OPTIONS)
