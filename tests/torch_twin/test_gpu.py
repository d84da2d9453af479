"""What only a CUDA device can show. The kernel's own checks for CUDA are in test_triton.py."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import muon_torch
from muon_core.newton_schulz.products import Factors
from muon_parity import oracle
from muon_parity.checks import HALF_LIMITS
from muon_torch.backends.triton.symmetric import symmetric_product
from tests.torch_twin.layouts import placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import Trial, assert_identical, bag, snapshot

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:ns_kernel")]

SHAPES = {"qkv": (2304, 768), "proj": (768, 768), "down": (768, 3072), "ragged": (1000, 517)}
KERNELS = pytest.mark.parametrize("ns_kernel", ["plain", "triton", "auto"])
VARIANTS = [
    {"normuon": True, "diagnostics": True},
    {"hyperball": True, "offload_state": True},
    {"dion_fraction": 0.5, "skip_nonfinite": True},
    {"preconditioning": "aol"},
]


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


def polynomial(x):
    gram = symmetric_product(x, x)
    return symmetric_product(gram, gram, Factors(2.0, -4.75))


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
    assert worst_step_error(gradient_scale, ns_kernel=ns_kernel) < HALF_LIMITS["float16"]


@KERNELS
def test_float32_step_is_float32_under_autocast(ns_kernel):
    with torch.autocast("cuda", torch.bfloat16):
        assert worst_step_error(ns_kernel=ns_kernel, ns_dtype="float32") < 2e-5


@KERNELS
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_variants_match_the_oracle_and_resume_to_the_bit(ns_kernel, options):
    def start():
        model = bag(a=(512, 1280), b=(1280, 512), ragged=(300, 517), bias=(512,)).cuda()
        return Trial(model, ns_kernel=ns_kernel, **options)

    first, second = start().run(2, HALF_LIMITS["float16"]), start()
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.steps = first.steps
    assert_identical(snapshot(second.advance(2).optimizer), snapshot(first.advance(2).optimizer))


@KERNELS
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=str)
def test_a_grad_scaler_unscales_and_skips(ns_kernel, options):
    trial = Trial(bag(a=(256, 640), bias=(256,)).cuda(), ns_kernel=ns_kernel, **options)
    scaler = torch.amp.GradScaler(init_scale=2.0**10)

    def step(grads):
        trial.optimizer.zero_grad()
        scaler.scale(sum((p * grads[k].cuda()).sum() for k, p in trial.params.items())).backward()
        scaler.step(trial.optimizer)
        scaler.update()

    for _ in range(2):
        grads = trial.gradients()
        trial.check_step(grads, HALF_LIMITS["float16"], functools.partial(step, grads))
        before = snapshot(trial.optimizer)
        step(grads | {"bias": torch.full([256], torch.inf)})
        assert_identical(snapshot(trial.optimizer), before)


@KERNELS
def test_a_step_on_another_stream_waits_for_its_gradients(ns_kernel):
    def run(stream):
        model = bag(a=(256, 640), bias=(256,)).cuda()
        trial = Trial(model, ns_kernel=ns_kernel, offload_state=True).advance(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                torch.cuda._sleep(10**8)  # The host runs ahead of the card.
                for param in model.parameters():
                    param.grad = param.grad.roll(1)
                trial.optimizer.step()
                if stream is None:
                    torch.cuda.synchronize()
        torch.cuda.synchronize()
        return snapshot(trial.optimizer)

    assert_identical(run(torch.cuda.Stream()), run(None))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_kernel_equals_eager(mode):
    def iterate(x):
        return muon_torch.orthogonalize(x, ns_kernel="triton")

    compiled = torch.compile(iterate, fullgraph=True, mode=mode)
    for _ in range(3):  # "reduce-overhead" warms up, records a CUDA graph, then replays it
        x = torch.randn(4, 600, 900, dtype=torch.float16, device="cuda") / 64
        assert torch.equal(compiled(x), iterate(x))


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


def replays_like_ordinary_steps(ns_kernel, shard=None):
    def start():
        model = bag(a=(256, 640), b=(640, 256), bias=(256,)).cuda()
        trial = Trial(model, shard=shard, ns_kernel=ns_kernel, capturable=True, normuon=True)
        return trial.advance(1), torch.optim.lr_scheduler.ExponentialLR(trial.optimizer, 0.5)

    (captured, scheduler), (ordinary, its_scheduler) = start(), start()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.optimizer.step()
    for _ in range(3):
        ordinary.advance(1)
        for ours, theirs in zip(captured.params.values(), ordinary.params.values(), strict=True):
            ours.grad.copy_(theirs.grad)
        graph.replay()
        scheduler.step()
        its_scheduler.step()
    assert_identical(snapshot(captured.optimizer), snapshot(ordinary.optimizer))


@KERNELS
def test_a_captured_step_follows_a_scheduler(ns_kernel):
    replays_like_ordinary_steps(ns_kernel)


@KERNELS
def test_a_steady_step_never_synchronizes(ns_kernel):
    trial = Trial(bag(a=(256, 640), bias=(256,)).cuda(), ns_kernel=ns_kernel).advance(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trial.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert int(trial.optimizer.state[trial.model.a]["step"]) == 2


def _over_nccl(ns_kernel):
    torch.cuda.set_device(dist.get_rank())
    shard = placed(init_device_mesh("cuda", (2,)), Shard(0))
    model = bag(a=(257, 640), b=(640, 256), bias=(256,)).cuda()
    Trial(model, shard=shard, ns_kernel=ns_kernel, normuon=True).run(2, 5e-3)
    replays_like_ordinary_steps(ns_kernel, shard)


@KERNELS
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_two_cards_over_nccl(ns_kernel):
    run_on_ranks(_over_nccl, 2, ns_kernel, backend="nccl")
