"""The whole Triton step against the oracle: in the interpreter, and on CUDA when marked `gpu`."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from muon_core.coefficients import PRESETS
from muon_parity import gradients
from muon_parity.oracle import Rule, orthogonalize, relative_error
from muon_torch import Attention, Muon, QKClip
from muon_torch.backends.triton import launch
from tests.torch_twin.layouts import fsdp, mesh, placed, tokens, transformer_trial
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_mesh_options import check_clipped_step, clipped_transformer
from tests.torch_twin.trial import EXPERTS, Trial, assert_identical, bag, gaussian, spelled_out
from tests.variant_cases import ALONE, assert_same_step

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

FLOAT16 = 6e-3  # Five steps on a small Gaussian matrix.
TRITON = {"ns_kernel": "triton", "ns_dtype": "float16"}
QUICK = {"ns_coefficients": [(3.4445, -4.7750, 2.0315), (2.0, -1.5, 0.5)]}
FUSED = {"advance", "inverse_norms", "normalize", "kernel", "apply", "fill"}


@contextlib.contextmanager
def launches():
    """Counts the launches of each kernel."""
    counts, original = collections.Counter(), launch.launch

    def counted(kernel, *args, **kwargs):
        counts[kernel.fn.__name__] += 1
        return original(kernel, *args, **kwargs)

    with mock.patch.object(launch, "launch", counted):
        yield counts


def trial_of(shapes, rules=None, shard=None, dtype=torch.float32, device="cpu", **options):
    rules = rules or {}
    model = bag(dtype, **shapes).to(device)
    return Trial(model, rules, shard, rules=spelled_out(rules), **TRITON | options)


def run_fused(trial, steps=2, tolerance=FLOAT16):
    with launches() as counts:
        trial.run(steps, tolerance)
    assert set(counts) | {"fill"} == FUSED  # A step writes addresses only if they have changed.
    return counts


def peers_error(grad, **options):
    """The error of the usual bfloat16 iteration, as torch.optim.Muon has it."""
    weight = torch.zeros_like(grad, requires_grad=True)
    weight.grad = grad
    torch.optim.Muon([weight], lr=1.0, weight_decay=0.0, **options).step()
    scale = max(1, grad.shape[0] / grad.shape[1]) ** 0.5
    return relative_error(-weight / scale, orthogonalize(grad))


@pytest.mark.parametrize(
    "shape", [(128, 256), (512, 256), (136, 136), (264, 264), (48, 100)], ids=str
)
def test_real_gradients_are_at_least_as_accurate_as_in_the_peers(shape, device):
    grad = torch.tensor(gradients.real(shape, 1)[0])
    trial = trial_of({"w": shape}, device=device)
    trial.assign({"w": grad})
    with launches() as counts:
        trial.check_step(tolerance=peers_error(grad) / 2)
    assert set(counts) == FUSED


def _real_gradients_on_ranks():
    trial = transformer_trial("shard=2,tp=2", layers=1, weight_decay=0.0, **TRITON)
    trial.wrapped(tokens(0).chunk(2)[dist.get_rank() // 2]).backward()
    grads, before = trial.backward_gradients(), trial.weights()
    with launches() as counts:
        trial.optimizer.step()
    assert {"advance", "apply"} <= set(counts)
    expected = trial.oracle.step(grads)
    for name, weight in trial.weights().items():
        if name.startswith("blocks") and weight.ndim == 2:
            limit = peers_error(torch.tensor(grads[name]).float()) / 2
            assert relative_error(weight - before[name], expected[name]) < limit, name


def test_so_they_are_under_fsdp2_and_tensor_parallelism():
    run_on_ranks(_real_gradients_on_ranks, 4)


SHAPES = {"fused": (30, 17), "heads": (24, 9), "experts": (3, 7, 33), "kernel": (70, 20)}
RULES = {
    "fused": Rule(split=(7, 4, 4), interleave=2),
    "heads": Rule(split=3),
    "experts": EXPERTS,
    "kernel": Rule(inputs=0, outputs=1, split=(12, 8)),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normuon": True, "scaling": "spectral"},
        {"nesterov": False, "skip_nonfinite": True},
        {"hyperball": True, "normuon": True, "offload_state": True, "diagnostics": True},
    ],
    ids=str,
)
def test_splits_experts_and_odd_sizes(options, device):
    run_fused(trial_of(SHAPES, RULES, device=device, **QUICK, **options))


def check_stochastic_rounding(shard=None, device="cpu", dtype="bfloat16", size=1.0):
    """The direction is float16's, so a few entries may round the other way."""
    options = {"stochastic_rounding": True, "lr": (1e-3 if dtype == "bfloat16" else 1e-4) * size}
    shapes, rules = SHAPES | dict.fromkeys("ab", (20, 24)), RULES | dict.fromkeys("ab", Rule())
    trial = trial_of(shapes, rules, shard, getattr(torch, dtype), device, **options, **QUICK)
    trial.oracle.weight_dtype = dtype
    for param in trial.params.values():
        param.detach().mul_(size)
    for _ in range(2):
        trial.assign(trial.gradients())
        before, trial.oracle.params = trial.weights(), trial.weights()
        trial.oracle.step(trial.backward_gradients())
        with launches() as counts:
            trial.optimizer.step()
        assert "apply" in counts
        assert_same_step(before, trial.weights(), trial.oracle.params, options)


@pytest.mark.parametrize("dtype, size", [("bfloat16", 1), ("float16", 1), ("float16", 1e-4)])
def test_stochastic_rounding(dtype, size, device):
    check_stochastic_rounding(None, device, dtype, size)


def test_stochastic_rounding_on_ranks():
    run_on_ranks(check_stochastic_rounding, 2, fsdp)


@pytest.mark.parametrize("case", ["dion3", "int8 wire"])
def test_variants_that_reduce_over_rows_take_the_products_alone(case, device):
    with launches() as counts:
        trial_of({"w": (12, 20)}, device=device, **QUICK, **ALONE[case]).run(2, 2e-2)
    assert set(counts) == {"kernel"}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset(preset, device):
    run_fused(trial_of({"w": (12, 40)}, device=device, ns_coefficients=preset), 1, 2e-2)


def test_rows_of_several_runs_that_differ_in_size(device):
    grad = gaussian((6, 2100))
    grad[:, 1024:2048] *= 1e-3
    for scale in (1e-12, 1e20):
        trial = trial_of({"w": (6, 2100)}, {"w": Rule(split=2)}, device=device, **QUICK)
        trial.assign({"w": scale * grad * torch.tensor([1e9, 1.0]).repeat_interleave(3)[:, None]})
        trial.check_step(tolerance=FLOAT16)


def test_zeros_move_nothing_and_a_nan_stays_in_its_matrix(device):
    trial = trial_of({"a": (4, 8), "b": (4, 8)}, device=device, weight_decay=0.0, **QUICK)
    before = trial.model.a.detach().clone()
    trial.assign({"a": torch.zeros(4, 8), "b": torch.ones(4, 8)})
    trial.model.b.grad[1, 2] = torch.nan
    trial.optimizer.step()
    assert_identical(trial.model.a.detach(), before)
    assert trial.model.b.isnan().all()


def test_cautious_decay_spares_the_weights_that_the_update_grows(device):
    trial = trial_of({"w": (8, 8)}, device=device, cautious_weight_decay=True, weight_decay=5.0)
    trial.assign({"w": torch.linalg.qr(gaussian((8, 8))).Q.sign()})
    trial.check_step(tolerance=2e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_keep_small_updates_and_follow_outside_changes(dtype, device):
    trial = trial_of(
        {"w": (9, 20)}, dtype=dtype, device=device, master_weights=True, lr=1e-4, **QUICK
    )
    trial.advance(1).model.w.data[0] = 0.25
    start = trial.state("master")["w"]
    start[0] = 0.25
    trial.oracle.params["w"], trial.oracle.state["w"] = start.copy(), {}
    trial.oracle.state["w"]["momentum"] = trial.state("momentum_buffer")["w"]
    for _ in range(2):
        trial.assign(trial.gradients())
        trial.oracle.step(trial.backward_gradients())
        trial.optimizer.step()
    master = trial.optimizer.state[trial.model.w]["master"]
    assert relative_error(master.cpu() - start, trial.oracle.params["w"] - start) < FLOAT16
    assert_identical(trial.model.w.detach(), master.to(dtype))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_only_some_weights_of_a_batch_have_masters(names, device):
    grad = gaussian((8, 16)).bfloat16().to(device)
    params = {"a": torch.ones_like(grad, dtype=torch.float32), "b": torch.ones_like(grad)}
    for param in params.values():
        param.requires_grad_().grad = grad.to(param.dtype)
    optimizer = Muon({name: params[name] for name in names}, 1e-3, master_weights=True, **TRITON)
    optimizer.step()
    expected = -1e-3 * 0.2 * 16**0.5 * orthogonalize(grad.float().cpu())
    for moved in (params["a"].detach(), optimizer.state[params["b"]]["master"]):
        assert relative_error(moved.cpu() - 1, expected) < FLOAT16


def test_without_momentum_a_huge_gradient_leaves_no_trace(device):
    trial = trial_of({"w": (8, 16)}, device=device, momentum=0.0, nesterov=False, **QUICK)
    for scale in (1e6, 1e-2):
        trial.assign({"w": scale * trial.gradients()["w"]})
        trial.check_step(tolerance=FLOAT16)


@pytest.mark.parametrize("spoil", [lambda x: x.to("meta"), lambda x: x[:4]])
def test_state_that_was_replaced_never_reaches_a_kernel(spoil):
    trial = trial_of({"w": (8, 16)}, **QUICK).advance(1)
    state = trial.optimizer.state[trial.model.w]
    state["momentum_buffer"] = spoil(state["momentum_buffer"])
    with launches() as counts, pytest.raises(ValueError, match=r"'w' .* momentum"):
        trial.optimizer.step()
    assert not counts


@pytest.mark.parametrize("change", [torch.Tensor.double, lambda x: x.mT.contiguous().mT])
def test_state_in_another_type_or_layout_is_read_as_it_is(change):
    trial = trial_of({"w": (8, 16)}, **QUICK).run(1, FLOAT16)
    state = trial.optimizer.state[trial.model.w]
    state["momentum_buffer"] = change(state["momentum_buffer"])
    run_fused(trial, 1)


def test_bfloat16_weights_and_momentum(device):
    options = {"dtype": torch.bfloat16, "momentum_dtype": "bfloat16", "lr": 1.0}
    options["stochastic_rounding"] = False
    run_fused(trial_of({"w": (9, 20)}, device=device, **options, **QUICK), 2, 1e-2)


def test_strided_and_misaligned_tensors_in_one_batch(device):
    trial = trial_of(dict.fromkeys("abcd", (8, 16)), device=device, **QUICK)
    trial.model.d.data = trial.model.d.data.mT.contiguous().mT
    trial.assign(trial.gradients())
    a, b, c, _ = trial.params.values()
    a.grad = a.grad.mT.contiguous().mT
    b.grad = b.grad.new_zeros(8, 33)[:, 1::2].copy_(b.grad)
    c.grad_dtype = None
    c.grad = c.grad.double()
    trial.check_step(tolerance=FLOAT16)


def test_launches_do_not_grow_with_the_matrices(device):
    few, many = (
        run_fused(trial_of({f"w{i}": (4, 8) for i in range(n)}, device=device, **QUICK), 1)
        for n in (1, 20)
    )
    assert few == many


def test_tables_longer_than_one_launch_holds(device):
    entries = [7**i % 2**57 for i in range(300)]
    assert launch.table(entries, torch.device(device))[:300].tolist() == entries


@pytest.mark.parametrize(
    "rule, shape, options",
    [
        (Rule(inputs=(1, 2), outputs=0), (6, 4, 3), {}),
        (Rule(), (6, 12), {"preconditioning": "aol"}),
        (Rule(), (6, 12), {"dtype": torch.float64}),
    ],
    ids=["convolution", "aol", "float64"],
)
def test_what_the_kernels_do_not_cover_takes_the_plain_stages(rule, shape, options, device):
    with launches() as counts:
        trial_of({"w": shape}, {"w": rule}, device=device, **QUICK, **options).run(2, FLOAT16)
    assert set(counts) == {"kernel"}


def test_float64_products_are_plain_too():
    options = {"dtype": torch.float64, "ns_dtype": None}
    with launches() as counts:
        trial_of({"w": (6, 12)}, **options).run(1, 1e-10)
    assert not counts


def test_qk_clip():
    trial = clipped_transformer("plain", layers=1, **TRITON, **QUICK)
    maxima = {"blocks.0.attn": torch.tensor([400.0, 5.0, 1.0, 3.0])}
    check_clipped_step(trial, maxima, maxima, FLOAT16)


def test_qk_clip_reaches_every_layer_of_a_stack_that_has_no_gradient():
    model = torch.nn.ModuleDict({name: bag(weight=(3, 8, 8)) for name in "qk"})
    clip = QKClip({"": Attention(heads=2, query="q", key="k")})
    optimizer = Muon(model, rules=spelled_out({"*": EXPERTS}), qk_clip=clip, **TRITON, **QUICK)
    before, model.q.weight.grad = model.k.weight.detach().clone(), torch.ones(3, 8, 8)
    optimizer.step(max_logits={"": torch.tensor([400.0, 50.0]).expand(3, 2)})
    before[:, :4] /= 2
    assert_identical(model.k.weight.detach(), before)


def test_inside_torch_compile(device):
    torch.compiler.reset()
    trial = trial_of({"w": (6, 12), "bias": (6,)}, device=device, **QUICK)
    with launches() as counts:
        trial.run(2, FLOAT16, step=torch.compile(trial.optimizer.step, backend="aot_eager"))
    assert set(counts) == FUSED


def _meshes():
    world = mesh(a=2, b=2)
    placements = {
        "fused": [Shard(0), Shard(1)],
        "heads": [Replicate(), Shard(0)],
        "experts": [Shard(0), Shard(2)],
        "kernel": [Shard(1), Shard(0)],
        "row": [Shard(0), Shard(0)],  # Some ranks hold nothing.
    }
    shard = placed(world, **placements)
    shapes, rules = SHAPES | {"row": (2, 19)}, RULES | {"row": Rule()}
    trial_of(shapes, rules, shard, normuon=True, bucket_bytes=1000, **QUICK).run(2, FLOAT16)

    trial = trial_of({"w": (8, 12)}, shard=placed(world, Shard(0), Replicate()), **QUICK)
    grad = gaussian((8, 12))
    trial.model.w.grad = DTensor.from_local(grad / 4, world, [Partial(), Partial()])
    trial.check_step({"w": grad}, FLOAT16)


def test_uneven_empty_and_replicated_shards_and_partial_gradients():
    run_on_ranks(_meshes, 4)


def _ranks_with_different_kernels():
    for kernel in ("triton", "auto"):
        trial = trial_of({"w": (6, 12)}, shard=fsdp, ns_kernel=(kernel, "plain")[dist.get_rank()])
        with pytest.raises(ValueError, match=f"(?s)ranks disagree.*{kernel}"):
            trial.advance(1)


def test_ranks_with_different_kernels_all_raise():
    run_on_ranks(_ranks_with_different_kernels, 2)
