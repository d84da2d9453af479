"""`trace` follows a parameter's axes through torch's operators, and is silent where it cannot."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import muon_torch
from muon_parity.oracle import Rule
from tests.torch_twin.tracing import CONV, IN_OUT, MUON, NO_RULE, Net, check, tokens
from tests.torch_twin.trial import ADAMW, gaussian

pytestmark = pytest.mark.oldest

X, IMAGE = gaussian((3, 8)), gaussian((2, 4, 6, 6))
STACK = Rule(inputs=1, outputs=2)


def check_hidden(function, inputs, parts, **expected):
    """Puts a head with a side of 1 after `function`."""

    def forward(m, x):
        return function(m, x).tanh().mean().expand(2) @ m.last

    check(Net(forward, last=(2, 1), **parts), inputs, **expected)


def layers(x, stack):
    for w in stack:
        x = (x @ w).tanh()
    return x


def into(w, blank):
    blank[:, :4] = w
    return blank


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()


class Opaque(torch.autograd.Function):
    """Multiplies as a kernel from Triton or C++ does, out of the dispatcher's sight."""

    @staticmethod
    def forward(ctx, x, w):
        y = x.new_empty(len(x), w.shape[1])
        ctypes.memset(y.data_ptr(), 0, y.nbytes)
        return y


@torch.library.custom_op("muon_tests::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


SPARSE = torch.eye(8).to_sparse()
# The shape of `w`, its use on an `x` of (3, 8), and its rule.
USES = {
    "linear": ((5, 8), F.linear, MUON),
    "matmul": ((8, 5), torch.matmul, IN_OUT),
    "from the left": ((5, 8), lambda x, w: w @ x.T, MUON),
    "vector": ((5, 8), lambda x, w: w @ x[0], MUON),
    "cast": ((5, 8), lambda x, w: F.linear(x.double(), w.double()).float(), MUON),
    "autocast": ((5, 8), lambda x, w: torch.autocast("cpu")(F.linear)(x, w).float(), MUON),
    "masked": ((5, 8), lambda x, w: F.linear(x, w.tril() * torch.rand(5, 8)), MUON),
    "scaled by the input": ((5, 8), lambda x, w: F.linear(x, w * x.std()), MUON),
    "straight through": ((5, 8), lambda x, w: F.linear(x, w + (w.round() - w).detach()), MUON),
    "binary": ((5, 8), lambda x, w: F.linear(x, Sign.apply(w)), MUON),
    "concatenated": ((5, 4), lambda x, w: F.linear(x, torch.cat([w, -w], 1)), MUON),
    "copied": ((5, 4), lambda x, w: F.linear(x, into(w, torch.zeros(5, 8))), MUON),
    "multiplied and summed": ((5, 8), lambda x, w: (x[:, None] * w).sum(-1), MUON),
    "checkpointed": ((5, 8), lambda *x: checkpoint(F.linear, *x, use_reentrant=False), MUON),
    "reentrant": ((5, 8), lambda *x: checkpoint(F.linear, *x, use_reentrant=True), MUON),
    "to heads": (
        (8, 2, 3),
        lambda *x: torch.einsum("bd,dhk->bhk", *x),
        Rule(inputs=0, outputs=(1, 2)),
    ),
    "from heads": (
        (2, 4, 5),
        lambda x, w: torch.tensordot(x.view(3, 2, 4), w),
        Rule(inputs=(0, 1), outputs=2),
    ),
    "batch": ((2, 4, 5), lambda x, w: torch.einsum("bgi,gio->bgo", x.view(3, 2, 4), w), STACK),
    "loop": ((3, 8, 8), layers, STACK),
    "bank in one axis": ((24, 8), lambda x, w: layers(x, w.view(3, 8, 8).mT), Rule(split=3)),
    "mapped": ((2, 8, 5), torch.vmap(torch.matmul, (None, 0)), Rule(inputs=1, outputs=2)),
    "mapped over both": ((3, 8, 5), torch.vmap(torch.matmul), STACK),
    "mapped over examples": ((8, 5), torch.vmap(torch.matmul, (0, None)), IN_OUT),
    "ensemble": ((2, 8, 5), lambda x, w: x.expand(2, 3, 8) @ w, STACK),
    "ensemble after a trunk": ((2, 8, 5), lambda x, w: (x * w.mean()) @ w, STACK),
    "bilinear": ((5, 8, 8), lambda x, w: F.bilinear(x, x, w), Rule(inputs=(1, 2))),
    "complex pairs": (
        (8, 5, 2),
        lambda x, w: (x.cfloat() @ torch.view_as_complex(w)).abs(),
        Rule(inputs=0, outputs=1),
    ),
    "gain": ((2, 4), lambda x, w: x.view(3, 2, 4) * w, ADAMW),
    "bonus for each head": ((2, 4), lambda x, w: (x.view(3, 2, 4) * w).sum(-1), ADAMW),
    "mixing weights": ((6, 2), lambda x, w: w[3, 0] * x + w[3, 1] * x.flip(0), ADAMW),
    "decay rates": ((8, 4), lambda x, w: (x[..., None] * -w.exp()).exp().sum(-1), ADAMW),
    "positions": ((9, 8), lambda x, w: x + w[:3], ADAMW),
    "resized positions": ((1, 3, 4), lambda x, w: x + F.interpolate(w, 8, mode="linear"), ADAMW),
    "long convolution": ((3, 8), lambda x, w: torch.fft.irfft(x[:, :5] * torch.fft.rfft(w)), ADAMW),
    "lookup": ((9, 4), lambda x, w: F.embedding(x.gt(0).long(), w), ADAMW),
    "bag": ((9, 4), lambda x, w: F.embedding_bag(x.gt(0).long(), w), ADAMW),
    "index": ((9, 4), lambda x, w: w[x.gt(0).long()], ADAMW),
    "one-hot": ((9, 4), lambda x, w: F.one_hot(x.gt(0).long(), 9).float() @ w, ADAMW),
    "propagated over a graph": ((8, 4), lambda x, w: torch.sparse.mm(SPARSE, w) + x[0, :4], ADAMW),
    "prototypes": ((5, 8), torch.cdist, ADAMW),
    "entries of a triangle": (
        (4, 7),
        lambda x, w: x @ torch.zeros(8, 8).index_put((*torch.triu_indices(8, 8, 1),), w.flatten()),
        ADAMW,
    ),
    "solve": ((8, 8), lambda x, w: torch.linalg.solve(w, x.T), NO_RULE),
    "inverse": ((8, 8), lambda x, w: x @ w.inverse(), NO_RULE),
    "strides": ((5, 8), lambda x, w: x @ w.as_strided((8, 5), (1, 8)), NO_RULE),
    "custom operator": ((8, 5), project, NO_RULE),
    "opaque function": ((8, 5), Opaque.apply, NO_RULE),
}


@pytest.mark.parametrize("name", USES)
def test_a_bare_parameter(name):
    shape, use, rule = USES[name]
    check_hidden(lambda m, x: use(x, m.w), X, {"w": shape}, w=rule)


@pytest.mark.parametrize("use", [project, Opaque.apply, lambda x, w: x @ w.inverse()])
def test_a_product_that_is_not_understood_still_hides_the_layer_before_it(use):
    check(Net(lambda m, x: use(m.f(x), m.w), f=nn.Linear(8, 5), w=(5, 5)), X, w=NO_RULE)


def test_what_is_added_to_a_weight_that_is_not_understood_gets_no_rule():
    parts = {"w": (8, 8), "delta": (8, 8)}
    check_hidden(lambda m, x: x @ (m.w.inverse() + m.delta), X, parts, w=NO_RULE, delta=NO_RULE)


def test_a_parametrization_that_the_pass_puts_on_and_takes_off():
    def forward(m, x):
        parametrize.register_parametrization(m.f, "weight", nn.Identity())
        y = m.f(x)
        parametrize.remove_parametrizations(m.f, "weight", leave_parametrized=False)
        return y

    check_hidden(forward, X, {"f": nn.Linear(8, 5)})


def test_layers_between_spikes_are_hidden():
    model = Net(
        lambda m, x: Sign.apply(m.b(Sign.apply(m.a(x)))), a=nn.Linear(8, 8), b=nn.Linear(8, 3)
    )
    check(model, X, b=ADAMW)


CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), CONV),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), Rule(inputs=(1, 2, 3), split=2)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4), ADAMW),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3), Rule(inputs=(0, 2, 3), outputs=1)),
    "transposed groups": (
        lambda: nn.ConvTranspose2d(4, 6, 3, groups=2),
        Rule(inputs=(1, 2, 3), split=2),
    ),
    "transposed depthwise": (lambda: nn.ConvTranspose2d(4, 4, 3, groups=4), ADAMW),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name):
    build, rule = CONVOLUTIONS[name]
    check_hidden(lambda m, x: m.f(x), IMAGE, {"f": build()}, f=rule)


def for_each_example(x, kernels):
    return F.conv2d(x.flatten(0, 1)[None], kernels.reshape(-1, 4, 3, 3), groups=len(x))


KERNELS = {
    "modulated": ((6, 4, 3, 3), lambda w, s: w * s.view(2, 1, 4, 1, 1), CONV),
    "mixed": ((4, 6, 4, 3, 3), lambda w, s: s @ w.flatten(1), Rule(inputs=(2, 3, 4), outputs=1)),
    "summed": (
        (4, 6, 4, 3, 3),
        lambda w, s: (s.view(2, 4, 1, 1, 1, 1) * w).sum(1),
        Rule(inputs=(2, 3, 4), outputs=1),
    ),
    "in another basis": ((6, 4, 5), lambda w, s: w @ torch.ones(5, 9), NO_RULE),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_is_computed(name):
    shape, make, rule = KERNELS[name]
    check_hidden(
        lambda m, x: for_each_example(x, make(m.w, x.mean((2, 3)))), IMAGE, {"w": shape}, w=rule
    )


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (parametrizations.weight_norm, "f__parametrizations__weight__original1"),
        (parametrizations.spectral_norm, "f__parametrizations__weight__original"),
        (parametrizations.orthogonal, "f__parametrizations__weight__original"),
        (nn.utils.weight_norm, "f__weight_v"),
        (nn.utils.spectral_norm, "f__weight_orig"),
    ],
)
def test_a_parametrization(wrap, name):
    check_hidden(lambda m, x: m.f(x), X, {"f": wrap(nn.Linear(8, 5))}, **{name: MUON})
    check(Net(lambda m, x: m.f(x), f=wrap(nn.Linear(8, 5))), X, **{name: ADAMW})


@pytest.mark.parametrize("noisy", [lambda mean, a, b: mean + a * b, torch.addcmul])
def test_the_scale_of_a_weights_noise_is_used_entry_by_entry(noisy):
    def forward(m, x):
        return F.linear(x, noisy(m.mean, m.spread.exp(), torch.randn(5, 8)))

    check_hidden(forward, X, {"mean": (5, 8), "spread": (5, 8)}, spread=ADAMW)


@pytest.mark.parametrize("width", [6, 5])
def test_factors_whose_product_is_cut_into_a_kernel(width):
    def forward(m, x):
        return F.conv2d(x, m.w + (m.b @ m.a).view(m.w.shape))

    parts = {"w": (width, 4, 3, 3), "a": (6, 12), "b": (3 * width, 6)}
    check_hidden(forward, IMAGE, parts, w=CONV)


def test_lora_on_stacked_experts():
    """The factors lie as PEFT's `target_parameters` has them: rank 2, and 4 experts."""

    def forward(m, x):
        delta = torch.einsum("ore,eri->eio", m.b.view(5, 2, 4), m.a.view(4, 2, 8))
        return x.expand(4, 3, 8) @ (m.w + delta)

    parts = {"w": (4, 8, 5), "a": (8, 8), "b": (5, 8)}
    b = Rule(inputs=0, outputs=1, split=4, interleave=2)
    check_hidden(forward, X, parts, w=STACK, a=Rule(split=4), b=b)


@pytest.mark.parametrize("use", ["bi,eio->beo", "bi,eio->bo"])
@pytest.mark.parametrize("is_flat", [False, True])
def test_stacked_factors_stay_apart_in_one_product(use, is_flat):
    def forward(m, x):
        a, b = (m.a.view(8, 2, 4).permute(2, 0, 1), m.b.view(4, 2, 5)) if is_flat else (m.a, m.b)
        return torch.einsum(use, x, torch.einsum("eir,ero->eio", a, b))

    if is_flat:  # As PEFT has them.
        a = Rule(inputs=0, outputs=1, split=4, interleave=2)
        check_hidden(forward, X, {"a": (8, 8), "b": (8, 5)}, a=a, b=Rule(split=4))
    else:
        check_hidden(forward, X, {"a": (4, 8, 2), "b": (4, 2, 5)}, a=STACK, b=STACK)


def test_a_stack_with_a_shared_factor_may_as_well_be_a_basis():
    def forward(m, x):
        return torch.einsum("bi,eio->beo", x, m.a @ m.b)

    check_hidden(forward, X, {"a": (4, 8, 2), "b": (2, 5)}, a=NO_RULE, b=IN_OUT)


@pytest.mark.parametrize("count", [1, 4])
def test_learned_queries_are_no_factor_of_their_projection(count):
    def forward(m, x):
        q = m.q(m.latents).view(count, 2, 4).transpose(0, 1)
        k, v = (f(x).view(3, 2, 4).transpose(0, 1) for f in (m.k, m.v))
        return (q @ k.mT).softmax(-1) @ v

    parts = {name: nn.Linear(8, 8, bias=False) for name in "qkv"} | {"latents": (count, 8)}
    check_hidden(forward, X, parts, **({"latents": ADAMW} if count > 1 else {}))


def test_relative_positions_are_tables_although_they_are_contracted():
    def forward(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        chances = (q @ k.T + q @ m.keys.T).softmax(-1)
        return chances @ v + chances @ m.values

    parts = {"qkv": nn.Linear(8, 12), "keys": (3, 4), "values": (3, 4)}
    check_hidden(forward, X, parts, keys=ADAMW, values=ADAMW)


@pytest.mark.parametrize("rows", [lambda h, x: h[x], lambda h, x: torch.sparse.mm(SPARSE, h)[x]])
def test_a_table_of_nodes_that_is_projected_before_it_is_looked_up(rows):
    parts = {"nodes": (8, 6), "w": (6, 4)}
    check_hidden(lambda m, x: rows(m.nodes @ m.w, x), tokens(3), parts, nodes=ADAMW, w=IN_OUT)


def test_a_packed_sequence():
    def forward(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(3, 2, 4), [3, 2])
        return nn.utils.rnn.pad_packed_sequence(m.f(packed)[0])[0]

    gates = {f"f__weight_{x}_l0": Rule(split=3) for x in ("ih", "hh")}
    check_hidden(forward, X, {"f": nn.GRU(4, 5)}, **gates)


def test_forces_from_an_inner_gradient():
    def forward(m, x):
        energy = m.b(m.a(x.requires_grad_()).tanh()).sum()
        return energy, torch.autograd.grad(energy, x, create_graph=True)

    check(Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 2)), X.clone(), b=ADAMW)


def test_an_ensemble_of_modules_under_vmap():
    member = nn.Sequential(nn.Linear(8, 6, bias=False), nn.ReLU(), nn.Linear(6, 2, bias=False))

    def call(a, b, x):
        return torch.func.functional_call(member, {"0.weight": a, "2.weight": b}, x)

    model = Net(lambda m, x: torch.vmap(call, (0, 0, None))(m.a, m.b, x), a=(4, 6, 8), b=(4, 2, 6))
    check(model, X, a=Rule(inputs=2, outputs=1), b=ADAMW)


def test_torchs_own_scan():
    from torch._higher_order_ops.scan import scan

    def step(x, w):
        return (x @ w).tanh(), x.sum()

    check_hidden(lambda m, x: scan(step, x, m.w)[0], X, {"w": (3, 8, 8)}, w=STACK)


def test_torchs_own_cond():
    def forward(m, x):
        return torch.cond(x.sum() > -99, lambda x: x @ m.w, lambda x: -x @ m.w, (x,))

    check_hidden(forward, X, {"w": (8, 5)}, w=IN_OUT)


def test_torchs_own_while_loop():
    def forward(m, x):
        start = torch.tensor(0), x
        return torch.while_loop(lambda i, x: i < 9, lambda i, x: (i + 1, x @ m.w), start)[1]

    check(Net(forward, w=(8, 8)), X, w=IN_OUT)


def test_torchs_own_map():
    from torch._higher_order_ops.map import map as mapped

    check_hidden(lambda m, x: mapped(lambda w: x @ w, m.w), X, {"w": (3, 8, 5)}, w=STACK)


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def forward(m, x):
        return flex_attention(*m.f(x).view(1, 1, 3, 48).chunk(3, -1))

    model = Net(forward, f=nn.Linear(8, 48)).requires_grad_(False)  # A CPU has no backward pass.
    assert muon_torch.trace(model, X) == {"f.weight": "muon"}
