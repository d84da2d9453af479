"""What only accelerators would show, on fake devices, with mocks, or on CPU ranks."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from muon_core.options import DEFAULTS
from muon_torch import Muon, devices, offload, step
from muon_torch.placement import dtensor
from muon_torch.ranks import agreement
from muon_torch.ranks.grid import Peers
from tests.torch_twin.layouts import fsdp, transformer_trial
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import ADAMW, GAUSSIAN, Trial, assert_identical, bag, gaussian, snapshot

pytestmark = pytest.mark.oldest


def test_a_step_on_a_device_without_fused_or_capturable_adamw():
    """Like Apple's MPS, the meta device has neither, and here nothing can be read on the host."""
    model = bag(w=(6, 8), bias=(6,)).to("meta")
    optimizer = Muon(model, weight_decay=0.1)
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    optimizer.step()
    assert optimizer.state[model.bias]["exp_avg"].is_meta


@pytest.mark.parametrize("options", [{}, {"adam_b1": 0.0, "adam_b2": 0.999}], ids=str)
def test_that_path_gives_the_oracles_update(options):
    model = bag(w=(6, 8), embed=(8, 6))
    model.embed.data = model.embed.data.mT.contiguous().mT  # The fused kernel cannot take this.
    trial = Trial(model, {"embed": ADAMW}, lr=torch.tensor(0.125), **options)
    with mock.patch("muon_torch.private.fused_adamw_", side_effect=AssertionError):
        trial.run()


def test_objects_are_gathered_on_the_parameters_device():
    current, seen = [], []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    def gather(values, value, group):
        seen.append(list(current))
        values[:] = [value] * len(values)

    group = agreement.SyncGroup(Peers(None, (0, 1), 0), torch.device("cuda", 3), ())
    with (
        mock.patch("torch.cuda.device", device),
        mock.patch.object(dist, "all_gather_object", gather),
        mock.patch.object(agreement, "unanimous", return_value=False),  # Only then do any travel.
    ):
        agreement.agree([group], lambda _: [], None)
    assert seen == [[torch.device("cuda", 3)]] * 2


def test_skip_nonfinite_on_the_cpu_of_a_cuda_build():
    trial = Trial(bag(w=(6, 8)), skip_nonfinite=True)
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")):
        trial.run(1).assign({})
        trial.optimizer.step()
    assert trial.optimizer.skipped_steps == 0


def _communicators_in_flight(layout, options, limit):
    trial = transformer_trial(layout, bucket_bytes=1000, **options).run(1, limit)
    flying, overlaps, used = {}, [], set()

    def watched(collective):
        def start(*args, group, async_op=False):
            overlaps.extend(other for other in flying.values() if other is not group)
            work, key = collective(*args, group=group, async_op=async_op), object()
            used.add(group)
            if async_op:
                flying[key] = group
            return SimpleNamespace(wait=lambda: (work.wait(), flying.pop(key, None)))

        return start

    names = "all_to_all_single", "broadcast", "all_reduce"
    with mock.patch.multiple(dist, **{name: watched(getattr(dist, name)) for name in names}):
        trial.run(1, limit)
    assert len(used) >= 2 and not overlaps and not flying


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout, options, limit",
    [
        ("replicate=2,shard=2", {}, GAUSSIAN),
        ("shard=2,tp=2", {"wire_dtype": "int8"}, 2e-2),
        ("shard=2,tp=2", {"dion_fraction": 0.5, "normuon": True}, GAUSSIAN),
    ],
    ids=str,
)
def test_two_communicators_are_never_in_flight(layout, options, limit):
    run_on_ranks(_communicators_in_flight, 4, layout, options, limit)


def _offloaded_shards():
    """FSDP2's `CPUOffloadPolicy` leaves the shards on the host, and the mesh on the accelerator."""
    trial = Trial(bag(w=(6, 12), v=(12, 6)), shard=fsdp)
    trial.assign(trial.gradients())
    source = dtensor.source_of(trial.model.w)
    with (
        mock.patch.object(type(source.spec.mesh), "device_type", "cuda"),
        mock.patch("torch.accelerator.current_device_index", return_value=3),
    ):
        assert source.device == torch.device("cuda", 3)

    # This stand-in for an accelerator shows which messages and products are on it.
    seen, original = [], step.orthogonalize_batches

    def iterate(batches, *rest):
        seen.extend(x.device.type for x in batches)
        return original(batches, *rest)

    def exchange(received, sent, *sizes, group, async_op):
        seen.extend((received.device.type, sent.device.type))
        return SimpleNamespace(wait=lambda: None)

    def to(x, *args, to=torch.Tensor.to, **kwargs):
        is_back = x.is_meta and args == (torch.device("cpu"),)
        return torch.zeros(x.shape, dtype=x.dtype) if is_back else to(x, *args, **kwargs)

    with (
        mock.patch.object(type(source), "device", torch.device("meta")),
        mock.patch.object(step, "orthogonalize_batches", iterate),
        mock.patch.object(dist, "all_to_all_single", exchange),
        mock.patch.object(torch.Tensor, "to", to),
    ):
        trial.optimizer.step()
    assert seen == ["meta"] * 5
    assert all(x.is_cpu for x in trial.optimizer.state[trial.model.w].values())


def test_offloaded_shards_are_exchanged_and_orthogonalized_on_the_accelerator():
    run_on_ranks(_offloaded_shards, 2)


def test_pinning_the_state_of_qwen_2_5_7b_wastes_under_a_tenth():
    layer = [(3584, 3584)] * 2 + [(512, 3584)] * 2 + [(18944, 3584)] * 3
    vectors = [(3584,)] * 3 + [(512,)] * 2
    shapes = (layer + vectors * 2) * 28 + [(152064, 3584)] * 4
    state, blocks, empty = [torch.empty(x, device="meta") for x in shapes], [], torch.empty

    def pinned(size, dtype, device, pin_memory):
        blocks.append(2 ** (size - 1).bit_length())  # As torch's allocator rounds.
        return empty(size, dtype=dtype, device="meta")

    with mock.patch("torch.empty", pinned):
        offload.pin(state)
    needed = sum(x.numel() for x in state)
    assert needed <= sum(blocks) < 1.1 * needed


def test_pinning_keeps_each_tensor_and_its_values():
    values = [gaussian(shape, shape) for shape in ((5, 70), (3,), (64, 9), (1, 1))]
    values.append(values[0].bfloat16())
    state, empty = [x.clone() for x in values], torch.empty
    with mock.patch("torch.empty", lambda *sizes, pin_memory, **rest: empty(*sizes, **rest)):
        offload.pin(state)
    assert_identical(state, values)
    assert len({x.untyped_storage().data_ptr() for x in state}) < len(state)


def _one_ranks_gradient_changes():
    def partial(whole, like):
        return DTensor.from_local(whole, like.device_mesh, [Partial()])

    trial = Trial(bag(w=(6, 8), v=(6, 8)), shard=fsdp).run(1)
    w, whole, last = trial.model.w, gaussian((6, 8)), dist.get_rank() == 1
    w.grad_dtype = None
    for usual, odd in (
        (copy.copy(w.grad), partial(whole, w)),
        (partial(whole, w), partial(whole.bfloat16(), w)),
        (copy.copy(w.grad), w.grad.bfloat16()),
    ):
        w.grad, before = odd if last else usual, snapshot(trial.optimizer)
        with pytest.raises(ValueError, match="'w' does not have the same dtype and placements"):
            trial.optimizer.step()
        assert_identical(snapshot(trial.optimizer), before)
    trial.run(1)


def test_a_gradient_that_changes_on_one_rank_raises_on_all():
    run_on_ranks(_one_ranks_gradient_changes, 2, timeout=60)


@pytest.mark.parametrize(
    "architecture, dtype", [("gfx90a:sramecc+:xnack-", "bfloat16"), ("gfx942", "float16")]
)
def test_an_mi200_iterates_in_bfloat16(architecture, dtype):
    card = SimpleNamespace(gcnArchName=architecture)
    with (
        mock.patch("torch.version.hip", "7.0"),
        mock.patch("torch.cuda.get_device_properties", return_value=card),
        mock.patch.object(devices, "architecture", devices.architecture.__wrapped__),
    ):
        platform = devices.platform(torch.device("cuda", 0))
    assert DEFAULTS.iteration().dtype_on(platform, "float32") == dtype


def test_a_card_has_its_name_in_the_table_of_tiles():
    with mock.patch(
        "torch.cuda.get_device_properties", lambda _: SimpleNamespace(major=9, minor=0)
    ):
        assert devices.architecture.__wrapped__(torch.device("cuda", 0)) == "sm_90"


def _settings_stay_as_they_were():
    backends, cuda = torch.backends, torch.backends.cuda.matmul
    for device, matmul in (("cpu", backends.mkldnn.matmul), ("cuda", cuda)):
        for own in ("none", "tf32"):
            backends.fp32_precision, matmul.fp32_precision = "tf32", own
            with devices.full_precision(torch.device(device)):
                assert matmul.fp32_precision == "ieee"
            assert backends.fp32_precision == matmul.fp32_precision == "tf32"
            backends.fp32_precision = "ieee"  # Only what was left to inherit follows.
            assert matmul.fp32_precision == {"none": "ieee", "tf32": "tf32"}[own]

    backends.fp32_precision = cuda.fp32_precision = "none"
    cuda.allow_tf32 = cuda.allow_fp16_accumulation = True
    cuda.allow_bf16_reduced_precision_reduction = False, False
    with devices.full_precision(torch.device("cuda")):
        assert cuda.fp32_precision == "ieee"
        assert not (cuda.allow_fp16_accumulation or cuda.allow_fp16_reduced_precision_reduction)
    assert cuda.allow_tf32 and cuda.allow_fp16_accumulation
    assert cuda.allow_fp16_reduced_precision_reduction
    assert not cuda.allow_bf16_reduced_precision_reduction_split_k


def test_global_precision_settings_are_overridden_and_left_as_they_were():
    run_on_ranks(_settings_stay_as_they_were, 1)  # In a process of its own.


@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_step_reads_its_flags_only_if_a_gradient_is_missing(has_gradient):
    ours = agreement.Gradients(*np.array([[has_gradient], [0], [1], [0], [not has_gradient]]))
    groups = [agreement.SyncGroup(Peers(None, (0, 1), 0), torch.device("meta"), [0])]
    with mock.patch.object(dist, "all_reduce") as all_reduce:
        if has_gradient:
            assert agreement.all_reduce_flags(groups, False, ours, False).having.tolist() == [True]
        else:
            with pytest.raises(NotImplementedError, match="meta"):  # It has no values to read.
                agreement.all_reduce_flags(groups, False, ours, False)
    all_reduce.assert_called_once()


def test_an_error_is_raised_at_once_where_other_ranks_would_not_hear_of_it():
    trial = Trial(bag(w=(6, 8))).run(1)
    group = agreement.SyncGroup(Peers(None, (0, 1), 0), torch.device("meta"), [0])
    trial.optimizer._engine.bindings[()].sync_groups = [group]
    trial.optimizer.param_groups[0]["momentum"] = 2.0
    refused = pytest.raises(ValueError, match="momentum")
    with mock.patch.object(dist, "all_reduce") as all_reduce, refused:
        trial.optimizer.step()
    all_reduce.assert_not_called()
