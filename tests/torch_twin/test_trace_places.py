"""`trace` tells heads and routers from hidden layers by where their results go."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Linear

from muon_parity.oracle import Rule
from tests.torch_twin.tracing import CONV, NO_RULE, Net, check, tokens
from tests.torch_twin.trial import ADAMW, gaussian

pytestmark = pytest.mark.oldest

X, SEQUENCE, IMAGE = gaussian((3, 6)), gaussian((2, 5, 6)), gaussian((2, 3, 7, 7))


def after_trunk(function, **parts):
    """A model whose `function` gets a hidden state of width 16."""
    return Net(
        lambda m, x, *rest: function(m, m.trunk(x).relu(), *rest), trunk=Linear(6, 16), **parts
    )


def mlp(*widths):
    layers = (Linear(a, b) for a, b in itertools.pairwise(widths))
    return nn.Sequential(*[x for layer in layers for x in (layer, nn.Tanh())][:-1])


@pytest.mark.parametrize("widths", [(10, 64, 10), (784, 256, 1000), (10, 64, 9), (8, 8, 8)])
def test_the_last_layer_is_the_head_whatever_its_width(widths):
    check(mlp(*widths), torch.ones(2, widths[0]), **{"2": ADAMW})


def test_names_mean_nothing():
    parts = {name: Linear(16, 16) for name in ("mix_tokens", "score", "lm_head", "q_proj")}
    model = after_trunk(lambda m, h: m.q_proj(m.lm_head(m.score(m.mix_tokens(h)))), **parts)
    check(model, X, q_proj=ADAMW)


def test_an_actor_critic():
    model = Net(
        lambda m, x: (m.action_net(m.pi(x).tanh()), m.value_net(m.vf(x).tanh())),
        pi=mlp(11, 64, 64),
        vf=mlp(11, 64, 64),
        action_net=Linear(64, 3),
        value_net=Linear(64, 1),
    )
    check(model, torch.ones(2, 11), action_net=ADAMW)


@dataclasses.dataclass(slots=True)
class Output:
    logits: torch.Tensor


def keep(m, y):
    m.kept = y


ENDINGS = {
    "dict": lambda m, y: {"a": [y]},
    "dataclass": lambda m, y: Output(y),
    "distribution": lambda m, y: torch.distributions.Categorical(logits=y),
    "attribute": keep,
    "loss": lambda m, y: F.cross_entropy(y, tokens(3)),
    "argmax": lambda m, y: y.argmax(-1),
    "relu": lambda m, y: y.relu(),
    "soft cap": lambda m, y: 30 * (y / 30).tanh(),
    "scale for each class": lambda m, y: y * m.scale,
    "expectation": lambda m, y: y.softmax(-1) @ torch.linspace(-1, 1, 20),
    "learned expectation": lambda m, y: y.softmax(-1) @ m.scale,
    "constant basis": lambda m, y: y @ torch.eye(20),
    "inverse transform": lambda m, y: torch.fft.irfft(torch.polar(y.exp(), y)),
    "similarity": lambda m, y: F.normalize(y) @ F.normalize(y).T,
    "written into a buffer": lambda m, y: torch.zeros(3, 20).index_add_(0, tokens(3), y),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_may_follow_a_head(ending):
    parts = {"out": Linear(16, 20), "scale": (20,)}
    check(after_trunk(lambda m, h: ENDINGS[ending](m, m.out(h)), **parts), X, out=ADAMW)


@pytest.mark.parametrize("join", [lambda *x: x, torch.add, lambda a, b: a.softmax(-1) * b])
def test_several_heads(join):
    model = after_trunk(lambda m, h: join(m.a(h), m.b(h)), a=Linear(16, 9), b=Linear(16, 9))
    check(model, X, a=ADAMW, b=ADAMW)


def test_a_layer_that_is_returned_and_read_is_hidden():
    model = after_trunk(lambda m, h: (z := m.a(h), m.b(z)), a=Linear(16, 4), b=Linear(4, 6))
    check(model, X, b=ADAMW)


def test_a_head_whose_guess_is_fed_back_without_a_gradient():
    def forward(m, h):
        return m.out(h + m.back(m.out(h).detach()))

    check(after_trunk(forward, out=Linear(16, 9), back=Linear(9, 16)), X, out=ADAMW)


def test_a_head_that_refines_boxes():
    def forward(m, h):
        boxes = m.first(h)
        return boxes + m.last(h.repeat(1, 2) + m.place(boxes))

    model = after_trunk(forward, first=Linear(16, 4), place=Linear(4, 32), last=Linear(32, 4))
    check(model, X, last=ADAMW)


def test_a_head_that_refines_a_prediction():
    model = after_trunk(lambda m, h: (y := m.a(h), y + m.f(y)), a=Linear(16, 8), f=mlp(8, 16, 8))
    check(model, X, f__2=ADAMW)


@pytest.mark.parametrize("classes", [2, 14])
def test_a_head_with_a_shortcut(classes):
    parts = {"a": Linear(16, classes), "out": Linear(classes, classes)}
    check(after_trunk(lambda m, h: (y := m.a(h).relu()) + m.out(y), **parts), X, out=ADAMW)


def test_a_normalised_and_rectified_mask_for_the_input():
    layers = nn.Sequential(Linear(6, 5), nn.Tanh(), Linear(5, 6), nn.BatchNorm1d(6), nn.ReLU())
    check(Net(lambda m, x: m.f(x) * x, f=layers), X, f__2=ADAMW)
    check(layers, X)


def test_features_that_a_head_is_matched_with():
    parts = {"a": Linear(16, 7), "out": Linear(16, 7)}
    check(after_trunk(lambda m, h: m.out(h) @ m.a(h).relu().T, **parts), X, out=ADAMW)


def test_a_head_that_corrects_the_input():
    check(Net(lambda m, x: x + m.f(x), f=mlp(6, 16, 6)), X, f__2=ADAMW)


def test_a_head_that_predicts_a_hidden_state():
    check(after_trunk(lambda m, h: F.mse_loss(m.p(h), h), p=Linear(16, 16)), X, p=ADAMW)


def test_a_head_that_ends_with_a_depthwise_convolution():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 5, 1), nn.Conv2d(5, 5, 3, groups=5)
    check(nn.Sequential(*layers), IMAGE, **{"0": CONV, "2": ADAMW, "3": ADAMW})


def test_a_wide_head_whose_result_a_fixed_filter_resamples():
    def forward(m, h):
        return F.conv1d(m.out(h).view(-1, 1, 16), torch.ones(1, 1, 2), stride=2)

    check(after_trunk(forward, out=Linear(16, 16)), X, out=ADAMW)


def test_graph_attention_may_be_the_head():
    def forward(m, h):
        y = m.out(h)
        return F.leaky_relu((y * m.score).sum(-1) + torch.eye(3)).softmax(-1) @ y

    check(after_trunk(forward, out=Linear(16, 7), score=(1, 7)), X, out=ADAMW)


def attend(m, h):
    return (m.a(h) @ m.b(h).mT).softmax(-1) @ m.c(h)


BACKBONES = {
    "residual": lambda m, h: h + m.c(m.b(m.a(h)).relu()),
    "parallel branches": lambda m, h: h + m.a(h) + m.c(m.b(h).relu()),
    "in place": lambda m, h: m.c(m.b(m.a(h))).add_(h),
    "attention": attend,
    "fused attention": lambda m, h: F.scaled_dot_product_attention(
        *(layer(h)[None] for layer in (m.a, m.b, m.c))
    ),
    "squeeze and excite": lambda m, h: h * m.c(m.b(m.a(h.mean(1, True)))).sigmoid(),
    "gate": lambda m, h: m.a(h).sigmoid() * m.c(m.b(h)).tanh(),
    "rectified": lambda m, h: m.c(m.b(m.a(h))).relu(),
    "normalised": lambda m, h: m.norm(m.c(m.b(m.a(h)))),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_has_no_head(name):
    parts = {name: Linear(16, 16) for name in "abc"}
    check(after_trunk(BACKBONES[name], norm=nn.LayerNorm(16), **parts), SEQUENCE)


def test_an_update_that_reads_more_than_its_state():
    check(after_trunk(lambda m, h: h + m.f(torch.cat([h, h.flip(0)], 1)), f=Linear(32, 16)), X)


@pytest.mark.parametrize(("cell", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_recurrent_weights_are_hidden_and_keep_their_gates(cell, gates):
    names = [f"weight_{x}_l0{way}" for x in ("ih", "hh") for way in ("", "_reverse")]
    check(cell(6, 8, bidirectional=True), SEQUENCE, **dict.fromkeys(names, Rule(split=gates)))


@pytest.mark.parametrize(("cell", "gates"), [(nn.GRUCell, 3), (nn.LSTMCell, 4)])
def test_one_step_of_a_cell(cell, gates):
    check(cell(6, 8), X, weight_ih=Rule(split=gates), weight_hh=Rule(split=gates))


@pytest.mark.parametrize("is_training", [True, False])
def test_a_stock_transformer(is_training):
    layer = nn.TransformerEncoderLayer(6, 2, 64, batch_first=True).train(is_training)
    check(layer, SEQUENCE, self_attn__in_proj_weight=Rule(split=3))


@pytest.mark.parametrize(
    "score", [lambda m, h: h @ m.items.weight.T, lambda m, h: (h * m.items(tokens(3))).sum(-1)]
)
def test_a_table_that_scores_items_is_the_head(score):
    parts = {"project": Linear(16, 8), "items": nn.Embedding(30, 8)}
    check(after_trunk(lambda m, h: score(m, m.project(h)), **parts), X, items=ADAMW)


def test_a_head_that_is_tied_to_the_embedding():
    model = nn.Sequential(nn.Embedding(9, 8), Linear(8, 8), Linear(8, 9))
    model[2].weight = model[0].weight
    check(model, tokens(2, 4), **{"0": ADAMW})


def test_a_layer_whose_result_is_dropped_gets_no_rule():
    parts = {name: Linear(16, 4) for name in ("a", "dropped", "idle")}
    model = after_trunk(lambda m, h: (m.a(h), m.dropped(h))[0], **parts)
    check(model, X, a=ADAMW, dropped=NO_RULE, idle=NO_RULE)


def by_loop(m, h, gates, chosen):
    y = torch.zeros_like(h)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        y.index_add_(0, rows, h[rows] @ m.experts[expert] * gates[rows, slots, None])
    return y


def by_mask(m, h, gates, chosen):
    dense = torch.zeros(len(h), 4).scatter(1, chosen, gates)
    return (torch.stack([h @ w for w in m.experts], 1) * dense[..., None]).sum(1)


def by_index(m, h, gates, chosen):
    return (torch.einsum("bd,bkdf->bkf", h, m.experts[chosen]) * gates[..., None]).sum(1)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mix", [by_loop, by_mask, by_index])
def test_a_router_feeds_a_top_k(mix, device):
    def forward(m, h):
        return m.out(h + mix(m, h, *m.r(m.before(h).relu()).softmax(-1).topk(2)))

    parts = {"before": Linear(16, 8), "r": Linear(8, 4), "experts": (4, 16, 16)}
    model = after_trunk(forward, out=Linear(16, 9), **parts).to(device)
    check(model, X, r=ADAMW, out=ADAMW, experts=Rule(inputs=1, outputs=2))


def test_a_router_whose_gates_are_gathered():
    def forward(m, h):
        scores = m.r(h).sigmoid()
        return m.out(m.expert(h) * scores.gather(1, scores.argsort()[:, :1]))

    parts = {"r": Linear(16, 4), "expert": Linear(16, 16), "out": Linear(16, 9)}
    check(after_trunk(forward, **parts), X, r=ADAMW, out=ADAMW)


NO_ROUTERS = {
    "k-max pooling": lambda h: h.topk(2, dim=1).values,
    "maximum": lambda h: h.max(1).values,
    "sparsemax": lambda h: (h - h.sort().values.cumsum(-1).mean(-1, True)).clamp(min=0),
    "sampled state": lambda h: F.gumbel_softmax(h, hard=True),
    "neighbours": lambda h: h[0][(h[0, :, None] - h[0]).square().sum(-1).topk(2).indices],
}


@pytest.mark.parametrize("name", NO_ROUTERS)
def test_not_every_top_k_routes(name):
    parts = {"a": Linear(16, 5), "out": Linear(5, 9)}
    check(after_trunk(lambda m, h: m.out(NO_ROUTERS[name](m.a(h))), **parts), SEQUENCE, out=ADAMW)


def lora(fan_in, fan_out, form):
    forms = {
        "beside": lambda m, x: m.base(x) + 2 * F.linear(F.linear(F.dropout(x), m.a), m.b),
        "merged": lambda m, x: F.linear(x, m.base.weight + 2 * m.b @ m.a),
    }
    return Net(forms[form], base=Linear(fan_in, fan_out), a=(2, fan_in), b=(fan_out, 2))


@pytest.mark.parametrize("form", ["beside", "merged"])
def test_adapters_follow_their_layer(form):
    def forward(m, h):
        return m.out(m.hidden(h) * m.r(h).topk(1).values)

    parts = {"hidden": lora(16, 16, form), "r": lora(16, 4, form), "out": lora(16, 9, form)}
    expected = {f"{layer}__{x}": ADAMW for layer in ("r", "out") for x in ("base", "a", "b")}
    check(after_trunk(forward, **parts), X, **expected)


@pytest.mark.parametrize(
    "embed", [lambda m, x: m.table[x] + m.a[x] @ m.b, lambda m, x: (m.table + m.a @ m.b)[x]]
)
def test_an_adapter_on_an_embedding(embed):
    model = Net(lambda m, x: m.f(embed(m, x)), table=(9, 8), a=(9, 2), b=(2, 8), f=mlp(8, 8, 9))
    check(model, tokens(2, 4), table=ADAMW, a=ADAMW, b=ADAMW, f__2=ADAMW)
