"""`trace` takes any module, leaves no mark on it, and returns ordinary rules."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel

import muon_torch
from muon_parity.oracle import Rule
from muon_torch import Matrix, trace
from tests.torch_twin import layouts
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.tracing import NO_RULE, Net, assert_routes, check, tokens
from tests.torch_twin.trial import ADAMW, UNDECAYED, Trial, gaussian

pytestmark = pytest.mark.oldest

X = gaussian((3, 8))
HIDDEN = "attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.o_proj", "up", "down"
RULES = {"embed.weight": "adamw", "lm_head.weight": "adamw"}
RULES |= {f"blocks.*.{name}.weight": "muon" for name in HIDDEN}


def banks():
    def forward(m, x):
        h = m.table[x]
        for layer in range(2):
            h = h * m.lambdas[layer, 0] + torch.einsum("btd,hdk->bthk", h, m.q[layer]).flatten(2)
        return m.rnn(h)[0] @ m.out

    shapes = {"table": (9, 8), "lambdas": (2, 3), "q": (2, 2, 8, 4), "out": (6, 9)}
    return Net(forward, rnn=nn.GRU(8, 6), **shapes)


def test_the_update_under_traced_rules_is_the_oracles():
    model = banks()
    expected = dict.fromkeys(("table", "lambdas", "out"), ADAMW)
    expected |= {f"rnn.weight_{x}_l0": Rule(split=3) for x in ("ih", "hh")}
    expected["q"] = Rule(inputs=2, outputs=(1, 3))
    Trial(model, expected, rules=trace(model, tokens(2, 3))).run()


def test_rules_can_be_printed_edited_and_kept():
    model = banks()
    rules = trace(model, tokens(2, 3))
    assert rules["rnn.weight_hh_l0"] == "muon"
    assert eval(repr(rules), {"Matrix": Matrix}) == rules
    routes = muon_torch.explain(model, rules=rules | {"out": "frozen"}).routes
    assert (routes["out"].rule, routes["q"].matrices) == ("frozen", ((2, 8, 8),))


def test_a_frozen_layer_stays_frozen_and_still_hides_the_one_before_it():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 9).requires_grad_(False))
    routes = muon_torch.explain(model, rules=trace(model, X)).routes
    assert (routes["0.weight"].rule, routes["1.weight"].rule) == ("muon", "frozen")


def test_a_gain_with_two_axes_keeps_its_exemption_from_decay():
    model = nn.Sequential(nn.LayerNorm((3, 8)), nn.Linear(8, 4), nn.Linear(4, 4))
    expected = {"0.weight": UNDECAYED, "0.bias": UNDECAYED, "2.weight": ADAMW}
    Trial(model, expected, rules=trace(model, X)).run(1)


def test_a_complex_weight_is_traced_and_then_refused_by_name():
    model = Net(lambda m, x: m.f((x.cfloat() @ m.w).abs()), f=nn.Linear(5, 2))
    model.w = nn.Parameter(torch.ones(8, 5, dtype=torch.cfloat))
    rules = trace(model, X)
    assert rules == {"w": Matrix(inputs=0, outputs=1), "f.weight": "adamw"}
    with pytest.raises(ValueError, match="'w' has dtype complex64"):
        muon_torch.Muon(model, rules=rules)


@pytest.mark.parametrize("inputs", ["cpu", "meta"])
@pytest.mark.parametrize("weights", ["cpu", "meta"])
def test_weights_and_inputs_need_no_values(weights, inputs):
    assert trace(layouts.Transformer().to(weights), layouts.tokens(0).to(inputs)) == RULES


def test_fake_weights_inside_their_mode_and_after_it():
    with FakeTensorMode():
        model, text = layouts.Transformer(), tokens(2, 5)
        assert trace(model, text) == RULES
    assert trace(model, text) == RULES


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_nothing_real_is_computed_where_shapes_suffice(device):
    def forward(m, x):
        return m.b(m.a(x).repeat(10**6, 10**6, 1))

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 4)).to(device)
    check(model, X, b=ADAMW)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pass_may_ask_for_values_and_move_its_layers(device):
    def forward(m, x):
        h = m.a(x)
        return m.idle(h) if h.isnan().any() else m.b.to(h.dtype)(h[h[:, 0] > -99])

    parts = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 4), "idle": nn.Linear(8, 4)}
    check(Net(forward, **parts).to(device), X, b=ADAMW, idle=NO_RULE)


@pytest.mark.parametrize("needs_values", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_inference_mode_and_the_tensors_that_it_made(is_inside, needs_values):
    def forward(m, x):
        h = m.norm(m.a(x)) * m.table.mul_(2)
        if needs_values:
            h.sum().item()
        return m.b(h)

    with torch.inference_mode():
        model = Net(forward, a=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), b=nn.Linear(8, 4))
        model.table, x = torch.ones(8), X.clone()
    with torch.inference_mode(is_inside):
        assert trace(model, x) == {"a.weight": "muon", "b.weight": "adamw"}
        assert torch.is_inference_mode_enabled() == is_inside
    assert (model.table.tolist(), model.norm.running_mean.tolist()) == ([1] * 8, [0] * 8)


def test_inputs_may_be_arrays_or_keywords():
    def forward(m, *, batch):
        return (torch.as_tensor(batch["x"]) @ (m.a @ m.b)).relu() @ m.out

    model = Net(forward, a=(8, 2), b=(2, 8), out=(8, 3))
    for x in X, X.numpy(), X.tolist():
        assert_routes(
            model,
            trace(model, batch={"x": x}),
            a=Rule(inputs=0, outputs=1),
            b=Rule(inputs=0, outputs=1),
            out=ADAMW,
        )


def in_blocks(wrap):
    def wrapper(model):
        for name, block in model.blocks.items():
            model.blocks[name] = wrap(block)
        return model

    return wrapper


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [torch.compile, in_blocks(torch.compile), in_blocks(checkpoint_wrapper)]
)
def test_a_wrapper_changes_nothing(wrap):
    assert trace(wrap(layouts.Transformer()), layouts.tokens(0)) == RULES


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module():
    model = torch.jit.script(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8)))
    before = copy.deepcopy(model.state_dict())
    check(model, tokens(2, 3), **{"0": ADAMW, "2": ADAMW})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def sharded(names):
    found = []
    for name in names:
        model = layouts.Transformer()
        model = layouts.layout(name)(model) or model
        if dist.get_rank() == 0:  # It would hang if it waited for the other rank.
            found.append(trace(model, layouts.tokens(0)))
        model(layouts.tokens(0)).backward()
        found.append(trace(model, layouts.tokens(0)))
        muon_torch.Muon(model, rules=found[-1]).step()
        model(layouts.tokens(1)).backward()
    return found


@pytest.mark.slow
def test_sharded_modules_are_traced_whole_and_train_on():
    first, second = run_on_ranks(sharded, 2, ["ddp", "shard=2", "tp=2", "shard=1,tp=2"])
    assert first == 2 * second == [RULES] * 8


def flattened():
    found = []
    for keeps in True, False:
        model = FullyShardedDataParallel(
            layouts.Transformer(), device_id=torch.device("cpu"), use_orig_params=keeps
        )
        found.append(trace(model, layouts.tokens(0)))
        model(layouts.tokens(0)).backward()
    model = layouts.Transformer().to("meta")
    layouts.layout("shard=2")(model)
    return [*found, trace(model, layouts.tokens(0))]


@pytest.mark.slow
def test_fsdp1_and_shards_that_have_no_values_yet():
    assert run_on_ranks(flattened, 2) == [[RULES] * 3] * 2


def restless(m, x, needs_values, fails):
    m.calls += 1
    m.count.add_(1)
    m.cache.append(x.mul_(2))
    m.b.weight.data.clamp_(-0.1, 0.1)
    noise = random.random() + np.random.rand() + torch.rand((), generator=m.generator)
    h = m.drop(m.norm(m.a(x))) + noise
    m.mean = h.mean(0).detach()
    if needs_values:
        h.sum().item()
    if fails:
        raise KeyError("the model's own")
    return m.b(h)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("needs_values", [False, True])
def test_a_trace_leaves_no_mark(needs_values, fails):
    layers = {"a": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8), "b": nn.Linear(8, 4)}
    model, x = Net(restless, drop=nn.Dropout().eval(), **layers), X.clone()
    model.calls, model.cache, model.generator = 0, [], torch.Generator()
    model.count = torch.zeros(())
    model.register_buffer("mean", torch.zeros(8))
    model.a.weight.grad = torch.ones(8, 8)

    def marks():
        tensors = [*model.state_dict().values(), model.count, model.a.weight.grad, x]
        tensors += [torch.get_rng_state(), model.generator.get_state()]
        return (
            [t.tolist() for t in tensors],
            [(id(p), p.grad is None, p._version) for p in model.parameters()],
            [(module.training, [*vars(module)]) for module in model.modules()],
            (model.calls, len(model.cache), random.getstate(), np.random.get_state()[1].tolist()),
            (np.random.get_state()[2], torch.backends.mkldnn.enabled, torch.is_grad_enabled()),
        )

    with torch.no_grad():
        before = marks()
        if fails:
            with pytest.raises(KeyError, match="the model's own"):
                trace(model, x, needs_values, fails)
        else:
            assert trace(model, x, needs_values, fails) == {"a.weight": "muon", "b.weight": "adamw"}
        assert marks() == before


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (torch.relu, TypeError, "needs an nn.Module"),
        (nn.LazyLinear(4), ValueError, "Call the model once"),
        (nn.Linear(7, 4), RuntimeError, "cannot be multiplied"),
        (nn.Linear(7, 4, device="meta"), ValueError, "Check the inputs"),
        (
            Net(lambda m, x: m.f(x).sum().item(), f=nn.Linear(8, 4)),
            ValueError,
            "returned no tensor",
        ),
        (Net(lambda m, x: x + 1, f=nn.Linear(8, 4)), ValueError, "used none of"),
    ],
)
def test_bad_input(model, error, message):
    with pytest.raises(error, match=message):
        trace(model, X)
