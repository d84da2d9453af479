"""The Triton kernel against float64: in the interpreter, and on CUDA when marked `gpu`."""

import numpy as np
import pytest
import torch

import muon_torch
from muon_kernels import symmetric
from muon_parity import oracle
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.launch import check_supported
from muon_torch.backends.triton.products import symmetric_product

ON_CUDA = pytest.mark.gpu
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# Five steps on a Gaussian matrix.
STEP_ERROR = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(
    params=[
        ("cpu", torch.float32),
        ("cpu", torch.float16),
        pytest.param(("cuda", torch.float32), marks=ON_CUDA),
        pytest.param(("cuda", torch.float16), marks=ON_CUDA),
        pytest.param(("cuda", torch.bfloat16), marks=ON_CUDA),
    ],
    ids=lambda param: f"{param[0]}-{param[1]}".replace("torch.", ""),
)
def like(request):
    """An empty tensor with the device and dtype under test."""
    device, dtype = request.param
    torch.manual_seed(0)
    return torch.empty(0, device=device, dtype=dtype)


@pytest.fixture
def products(monkeypatch):
    """The size of every product that reaches the kernel."""
    sizes, original = [], launch.launch

    def record(kernel, programs, *arguments, **options):
        if kernel is symmetric.kernel:
            sizes.append(arguments[0].shape[1])
        original(kernel, programs, *arguments, **options)

    monkeypatch.setattr(launch, "launch", record)
    return sizes


def check_product(a, b, c=None, alpha=1.0, beta=0.0):
    """Asserts the mirrored lower triangle, to within float32 sums and one rounding.

    The operands need not give a symmetric product, so a tile from the wrong side shows.
    """
    result = symmetric_product(a, b, c, alpha, beta)
    assert (result.dtype, result.device) == (a.dtype, a.device)
    assert torch.equal(result, result.mT)
    x, y = a.double(), b.double()
    addend = 0 if c is None else beta * c.double()
    expected = alpha * x @ y.mT + addend
    magnitude = abs(alpha) * x.abs() @ y.abs().mT + abs(addend)
    kind = torch.finfo(a.dtype)
    bound = kind.eps / 2 * (expected.abs() + kind.tiny) + 2e-6 * magnitude
    assert ((result.double() - expected).abs().tril() <= bound).all()


def randn(like, *shape):
    return torch.randn(shape).to(like)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 17, 33), (2, 64, 64), (2, 65, 31), (2, 130, 70), (1, 250, 5), (1, 513, 65)],
    ids=str,
)
def test_product_with_whole_and_ragged_tiles(like, shape):
    batch, size, _ = shape
    check_product(randn(like, *shape), randn(like, *shape), randn(like, batch, size, size), 2, -4.7)


def test_long_sums_accumulate_in_float32(like):
    a = randn(like, 1, 16, 2048).abs()
    check_product(a, a)


def test_any_strides(like):
    transposed = randn(like, 2, 40, 70).mT
    sliced = randn(like, 4, 141, 125)[::2, 1::2, 5::3]
    broadcast = randn(like, 70, 70).mT.expand(2, 70, 70)
    check_product(transposed, sliced, broadcast, -0.5, 3.0)
    check_product(sliced, transposed)


def test_nothing_beyond_the_edges_is_read(like):
    moat = like.new_full((2, 80, 80), torch.nan)
    inside = moat[:, 3:70, 5:72].copy_(randn(like, 2, 67, 67))
    check_product(inside, inside.mT, inside, 1.0, 1.0)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(like, axis):
    """Each stride fits in 32 bits, but not its multiples. The storage is hardly touched."""
    shape, strides = [2, 33, 33], [33 * 33, 33, 1]
    shape[axis], strides[axis] = 33, 2**26
    a = like.new_empty(2**31 + 33**3).as_strided(shape, strides).copy_(randn(like, *shape))
    check_product(a, a, a, 1.0, 1.0)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_empty_operands(like, shape):
    a, c = like.new_empty(shape), like.new_ones(*shape[:2], shape[1])
    assert torch.equal(symmetric_product(a, a, c, beta=3.0), 3 * c)


def test_nan_stays_in_its_matrix_and_a_zero_beta_ignores_c(like):
    a = randn(like, 3, 20, 20)
    expected = symmetric_product(a, a)
    a[1] = torch.nan
    result = symmetric_product(a, a, torch.full_like(a, torch.nan), beta=0.0)
    assert result[1].isnan().all()
    assert torch.equal(result[::2], expected[::2])


def test_traces_into_one_graph_for_every_size(like):
    def polynomial(x):
        return muon_torch.orthogonalize(x, ns_kernel="triton", ns_dtype=like.dtype, ns_steps=1)

    torch.compiler.reset()
    compiled = torch.compile(polynomial, fullgraph=True, backend="aot_eager")
    for shape, stance in [((2, 8, 12), "default"), ((3, 40, 50), "fail_on_recompile")]:
        x = randn(like, *shape) / 8
        torch._dynamo.mark_dynamic(x, [0, 1, 2])
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), polynomial(x))


@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(1, 70, 96), (2, 60, 24)], ids=str)
def test_orthogonalize_matches_the_oracle(like, products, method, shape):
    x = torch.randn(shape, device=like.device)
    result = muon_torch.orthogonalize(x, ns_kernel="triton", ns_dtype=like.dtype, ns_method=method)
    assert oracle.relative_error(result, oracle.orthogonalize(x)) < STEP_ERROR[like.dtype]
    assert len(products) >= 10
    assert set(products) == {min(shape[-2:])}


def test_steps_match_the_oracle(like, products):
    shapes = {"wide": (16, 48), "tall": (48, 16), "square": (40, 40)}
    weights = {
        name: torch.zeros(shape, device=like.device, requires_grad=True)
        for name, shape in shapes.items()
    }
    reference = oracle.Oracle(weights, learning_rate=0.02, weight_decay=0.1)
    optimizer = muon_torch.Muon(
        weights.items(), lr=0.02, weight_decay=0.1, ns_kernel="triton", ns_dtype=like.dtype
    )
    for _ in range(2):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        reference.step({name: weight.grad for name, weight in weights.items()})
        optimizer.step()
    for name, weight in weights.items():
        assert oracle.relative_error(weight, reference.params[name]) < STEP_ERROR[like.dtype]
    assert set(products) == {16, 40}


@pytest.mark.parametrize(
    ("interpret", "device", "dtype", "message"),
    [
        ("0", CPU, torch.float32, "needs a CUDA device.*cpu.*ns_kernel=None"),
        ("1", torch.device("mps"), torch.float32, "needs a CUDA device.*mps"),
        ("1", CPU, torch.bfloat16, "bfloat16 under TRITON_INTERPRET"),
        ("1", CUDA, torch.bfloat16, "bfloat16 under TRITON_INTERPRET"),
    ],
)
def test_unsupported_settings_raise(monkeypatch, interpret, device, dtype, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(ValueError, match=message):
        check_supported(device, dtype)


def test_a_step_without_cuda_raises_before_anything_changes(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    layer = torch.nn.Linear(8, 8)
    layer(torch.ones(8)).sum().backward()
    before = [oracle.as_float64(parameter) for parameter in layer.parameters()]
    optimizer = muon_torch.Muon(layer, weight_decay=0.1, ns_kernel="triton")
    with pytest.raises(ValueError, match="needs a CUDA device"):
        optimizer.step()
    assert all(map(np.array_equal, map(oracle.as_float64, layer.parameters()), before))
    assert not any(np.any(np.array(x)) for s in optimizer.state.values() for x in s.values())
