"""What only a CUDA device can show. The kernel's own checks for CUDA are in test_triton.py."""

import pytest
import torch

import muon_torch
from muon_parity import oracle
from muon_torch.triton_kernel import symmetric_product

pytestmark = pytest.mark.gpu

SHAPES = {"qkv": (2304, 768), "proj": (768, 768), "down": (768, 3072), "ragged": (1000, 517)}
KERNELS = pytest.mark.parametrize("ns_kernel", [None, "triton"])


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    torch.manual_seed(0)
    torch.compiler.reset()


def polynomial(x):
    gram = symmetric_product(x, x)
    return symmetric_product(gram, gram, gram, 2.0, -4.75)


def worst_step_error(gradient_scale=1.0, **options):
    weights = {
        name: torch.zeros(shape, device="cuda", requires_grad=True)
        for name, shape in SHAPES.items()
    }
    reference = oracle.Oracle(weights, learning_rate=0.02, weight_decay=0.1)
    optimizer = muon_torch.Muon(weights.items(), lr=0.02, weight_decay=0.1, **options)
    for _ in range(2):
        for weight in weights.values():
            weight.grad = gradient_scale * torch.randn_like(weight)
        reference.step({name: weight.grad for name, weight in weights.items()})
        optimizer.step()
    return max(oracle.relative_error(weights[name], reference.params[name]) for name in SHAPES)


@KERNELS
@pytest.mark.parametrize("gradient_scale", [1e-9, 1.0, 1e9])
def test_default_float16_step_matches_the_oracle(ns_kernel, gradient_scale):
    assert worst_step_error(gradient_scale, ns_kernel=ns_kernel) < 5e-3


@KERNELS
def test_float32_step_is_float32_under_autocast(ns_kernel):
    with torch.autocast("cuda", torch.bfloat16):
        assert worst_step_error(ns_kernel=ns_kernel, ns_dtype="float32") < 2e-5


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_kernel_equals_eager(mode):
    compiled = torch.compile(polynomial, fullgraph=True, mode=mode)
    for _ in range(3):  # "reduce-overhead" warms up, records a CUDA graph, then replays it
        x = torch.randn(4, 600, 900, dtype=torch.float16, device="cuda") / 64
        assert torch.equal(compiled(x), polynomial(x))


@pytest.mark.parametrize(
    "function",
    [polynomial, lambda x: muon_torch.orthogonalize(x, ns_kernel="triton")],
    ids=["kernel", "orthogonalize"],
)
def test_cuda_graph_replays_on_new_input(function):
    x = torch.randn(4, 600, 900, dtype=torch.float16, device="cuda") / 64
    function(x)  # compiling is not allowed during a capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    x.normal_(std=1 / 64)
    graph.replay()
    assert torch.equal(result, function(x))
