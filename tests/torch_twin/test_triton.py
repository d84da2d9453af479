"""The Triton kernel against float64: in the interpreter, and on CUDA when marked `gpu`."""

import dataclasses

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import muon_torch
from muon_core import tuning
from muon_core.newton_schulz.products import Factors
from muon_core.options import Options
from muon_kernels import symmetric
from muon_parity import oracle
from muon_torch import devices
from muon_torch.backends.newton_schulz import orthogonalize_batches
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.launch import check_supported
from muon_torch.backends.triton.symmetric import symmetric_product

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
def launched(monkeypatch):
    """The arguments of every launch of the kernel, by name."""
    found, original = [], launch.launch

    def record(kernel, programs, *arguments, **options):
        if kernel is symmetric.kernel:
            found.append(dict(zip(kernel.arg_names, arguments, strict=False)) | options)
        original(kernel, programs, *arguments, **options)

    monkeypatch.setattr(launch, "launch", record)
    return found


def check_product(a, b, *factors, tiling=None):
    """Asserts the mirrored lower triangle, to within float32 sums and one rounding.

    The operands need not give a symmetric product, so a tile from the wrong side shows.
    """
    alpha, beta, gamma, delta = factors = Factors(*factors)
    out = a.new_full((len(a), a.shape[1], a.shape[1]), torch.nan)
    result = symmetric_product(a, b, factors, tiling, out)
    assert (result.dtype, result.device) == (a.dtype, a.device)
    assert torch.equal(result, result.mT)
    x, y = a.double(), b.double()
    terms = [beta * x, gamma * y, delta * torch.eye(x.shape[1]).to(x)] if any(factors[1:]) else []
    expected = alpha * x @ y.mT + sum(terms)
    magnitude = abs(alpha) * x.abs() @ y.abs().mT + sum(map(abs, terms))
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
    check_product(randn(like, *shape), randn(like, *shape), 2)
    check_product(randn(like, batch, size, size), randn(like, batch, size, size), 2, -4.7, 3, 5)


FORMS = {x.tiling for card in tuning.TABLE.values() for x in card if type(x) is tuning.Product}


def check_form(like, launched, tiling, size):
    known = [getattr(x, "tiling", None) for x in tuning.entries(devices.architecture(like.device))]
    if like.is_cuda and (tiling not in known or like.itemsize > 2):
        pytest.skip("this card never takes it")
    wide, square = (2, size, tiling.depth + 8), (2, size, size)
    check_product(randn(like, *wide), randn(like, *wide), tiling=tiling)
    check_product(*(randn(like, *wide).mT.contiguous().mT for _ in "ab"), tiling=tiling)
    check_product(randn(like, *square), randn(like, *square), 2, -4.7, 3, 5, tiling=tiling)
    assert {tuning.Tiles(*map(x.get, tiling._fields)) for x in launched} == {tiling}
    assert [x["by_columns"] for x in launched] == [False, tiling.tma, False]


@pytest.mark.parametrize("tiling", sorted(FORMS), ids=lambda x: "-".join(map(str, x)))
def test_every_form_on_ragged_shapes(like, launched, tiling):
    """The last block of a wide form has only one of its two rows of tiles."""
    check_form(like, launched, tiling, tiling.width + 8 + (not tiling.tma))


@pytest.mark.slow
@pytest.mark.parametrize("tiling", sorted(FORMS), ids=lambda x: "-".join(map(str, x)))
def test_and_where_the_last_block_is_nearly_whole(like, launched, tiling):
    check_form(like, launched, tiling, 3 * tiling.width - 8 - (not tiling.tma))


@pytest.mark.slow
@pytest.mark.parametrize("tiling", sorted(FORMS), ids=lambda x: "-".join(map(str, x)))
def test_the_whole_iteration_in_every_form_equals_the_oracle(tiling):
    side, random = tiling.width + 8 + (not tiling.tma), torch.Generator().manual_seed(0)
    shapes = (1, side, 2 * side + 8), (1, 2 * side + 24, side)
    xs = [torch.randn(shape, generator=random) for shape in shapes]
    options = Options(ns_dtype="float16", ns_method="gram")
    iteration = dataclasses.replace(options.iteration("triton"), tried=tiling)
    results = orthogonalize_batches([x.clone() for x in xs], options.eps, iteration)
    for x, result in zip(xs, results, strict=True):
        assert oracle.relative_error(result, oracle.orthogonalize(x)) < STEP_ERROR[torch.float16]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [256, 1024, 2048])
def test_the_size_of_a_launch_changes_no_bit(size, dtype):
    """Replicas that Muon was not told of may have other matrices beside the same one."""
    a, b = torch.randn(2, 1, size, size, dtype=dtype, device=CUDA) / 16
    first, *others = (
        symmetric_product(a, b, Factors(2.1, -4.7, 3.3, 5.1), tiling)
        for tiling in tuning.forms(devices.architecture(a.device), size, size)
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("blocks", "group"), [(1, 1), (4, 1), (5, 2), (6, 3), (7, 3), (3, 8)])
def test_the_bands_cover_the_triangle(blocks, group):
    a, b = torch.randn(2, 2, 32 * blocks - 5, 16, generator=torch.Generator().manual_seed(0))
    check_product(a, b, tiling=tuning.Tiles(16, 32, 16, group, 1, 1))


@triton.jit
def _places(out, side, group: tl.constexpr):
    row, column = symmetric._block(tl.program_id(0), side, group)
    tl.store(out + 2 * tl.program_id(0), row)
    tl.store(out + 2 * tl.program_id(0) + 1, column)


@pytest.mark.slow
def test_programs_that_run_together_read_few_rows_of_the_operands():
    """For a side of 14,336, where 66 blocks at a time fill an H100. Row by row they read 56."""
    out = torch.empty(56 * 57 // 2, 2, dtype=torch.int32)
    _places[(len(out),)](out, 56, tuning.product("sm_90", 1, 14336, 16, True).tiling.group)
    assert sorted(out.tolist()) == torch.tril_indices(56, 56).T.tolist()
    assert np.mean([len(wave.unique()) for wave in out.split(66)]) < 20


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:, :, 1:],
        lambda x: x[:, :, :-1].contiguous(),
        lambda x: x[:, :, ::2],
        lambda x: x[:1].expand(x.shape),
    ],
    ids=["address", "rows", "steps", "broadcast"],
)
def test_what_bulk_copies_cannot_read_gets_plain_loads(spoil, launched):
    a = spoil(torch.randn(2, 24, 48, generator=torch.Generator().manual_seed(0)).half())
    b, tiling = a.flip(1).contiguous(), tuning.Tiles(32, 32, 32, 8, 2, 2, tma=True)
    check_product(a, b, tiling=tiling)
    check_product(b, a, tiling=tiling)
    assert [x["tma"] for x in launched] == [False, False]


def test_long_sums_accumulate_in_float32(like):
    a = randn(like, 1, 16, 2048).abs()
    check_product(a, a)


def test_any_strides(like):
    transposed = randn(like, 2, 40, 70).mT
    sliced = randn(like, 4, 141, 125)[::2, 1::2, 5::3]
    check_product(transposed, sliced, -0.5)
    check_product(sliced, transposed)
    check_product(randn(like, 70, 70).mT.expand(2, 70, 70), randn(like, 2, 70, 70).mT, 1, 3, 2)


def test_nothing_beyond_the_edges_is_read(like):
    moat = like.new_full((2, 80, 80), torch.nan)
    inside = moat[:, 3:70, 5:72].copy_(randn(like, 2, 67, 67))
    check_product(inside, inside.mT, 1.0, 1.0)


def test_nor_by_bulk_copies(launched):
    moat = torch.full((2, 80, 80), torch.nan, dtype=torch.float16)
    inside = moat[:, 3:70, 8:75].normal_()
    for x in (inside, inside.mT):
        check_product(x, x, tiling=tuning.Tiles(32, 64, 32, 8, 2, 2, tma=True))
    assert all(x["tma"] for x in launched)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(like, axis):
    """Each stride fits in 32 bits, but not its multiples. The storage is hardly touched."""
    shape, strides = [2, 33, 33], [33 * 33, 33, 1]
    shape[axis], strides[axis] = 33, 2**26
    a = like.new_empty(2**31 + 33**3).as_strided(shape, strides).copy_(randn(like, *shape))
    check_product(a, a, 1.0, 1.0)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_empty_operands(like, shape):
    a = like.new_empty(shape)
    assert torch.equal(symmetric_product(a, a), like.new_zeros(*shape[:2], shape[1]))


def test_nan_stays_in_its_matrix(like):
    a = randn(like, 3, 20, 20)
    expected = symmetric_product(a, a)
    a[1] = torch.nan
    result = symmetric_product(a, a)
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
def test_orthogonalize_matches_the_oracle(like, launched, method, shape):
    x = torch.randn(shape, device=like.device)
    result = muon_torch.orthogonalize(x, ns_kernel="triton", ns_dtype=like.dtype, ns_method=method)
    assert oracle.relative_error(result, oracle.orthogonalize(x)) < STEP_ERROR[like.dtype]
    assert len(launched) >= 10
    assert {x["size"] for x in launched} == {min(shape[-2:])}


def test_steps_match_the_oracle(like, launched):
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
    assert {x["size"] for x in launched} == {16, 40}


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
