"""The default `ns_kernel` and its first-use check, with Triton's interpreter for a GPU."""

import contextlib
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing._internal.two_tensor import TwoTensor

import muon_torch
from muon_core import tuning
from muon_core.backends import stand_in_shape
from muon_core.newton_schulz.plan import ns_plan
from muon_core.options import Options
from muon_kernels import adamw, stages, symmetric, tables
from muon_parity import oracle
from muon_parity.checks import HALF_LIMITS
from muon_parity.oracle import relative_error
from muon_torch import Attention, Muon, QKClip, compat, devices
from muon_torch.backends.triton import launch
from muon_torch.engine import first_use
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_triton_step import FLOAT16, QUICK, launches, run_fused, trial_of
from tests.torch_twin.trial import assert_identical, bag, gaussian

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

CLIP = QKClip({"": Attention(heads=2, query="q", key="k")})


@contextlib.contextmanager
def as_if_on_a_gpu(launcher=None):
    with (
        mock.patch.multiple(first_use, is_candidate=lambda *_: True, _faults={}),
        mock.patch.object(launch, "launch", launcher or launch.launch),
    ):
        yield


def auto_trial(shard=None):
    return trial_of({"w": (6, 12), "v": (6, 12)}, shard=shard, ns_kernel=None, **QUICK)


def test_on_a_cpu_the_default_is_plain_with_no_check_and_no_word():
    unchecked = mock.patch.object(first_use, "check", side_effect=AssertionError)
    with warnings.catch_warnings(action="error"), launches() as counts, unchecked:
        assert auto_trial().run(1, FLOAT16).optimizer.backend == "plain"
        muon_torch.orthogonalize(gaussian((6, 12)), ns_dtype="float16")
    assert not counts


@pytest.mark.parametrize(
    "interprets, capability, dtype, expected",
    [
        ("0", (8, 0), "float16", True),
        ("1", (8, 0), "float16", False),
        ("0", (7, 5), "float16", False),
        ("0", (9, 0), "float32", False),
    ],
)
def test_which_cards_are_candidates(interprets, capability, dtype, expected, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interprets)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert first_use.is_candidate(torch.device("cuda"), dtype) is expected


def test_no_triton_is_needed_where_there_is_no_matrix():
    with pytest.warns(UserWarning, match="AdamW"):
        trial = trial_of({"bias": (6,), "gain": (6,)}, ns_kernel=None)
    with as_if_on_a_gpu():
        assert trial.run(1).optimizer.backend == "plain"


def test_the_default_takes_triton_after_one_check_that_nobody_notices():
    trial, other, state, seen = auto_trial(), auto_trial(), torch.get_rng_state(), []
    with (
        as_if_on_a_gpu(),
        warnings.catch_warnings(action="error", category=UserWarning),
        register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer)),
    ):
        first, second, others = run_fused(trial, 1), run_fused(trial, 1), run_fused(other, 1)
    assert second["apply"] == others["apply"] == 1 < first["apply"]
    assert trial.optimizer.backend == "triton"
    assert seen == [trial.optimizer, trial.optimizer, other.optimizer]
    assert_identical(torch.get_rng_state(), state)


def test_a_stand_in_is_small_and_gets_the_kernels_of_its_matrix():
    sides = [1, 7, 16, 17, 24, 32, 33, 48, 64, 100, 127, 128, 136, 500, 511, 512, 520, 768]
    sides += [1024, 1025, 4096, 14336, 50257]
    iteration = Options().iteration("triton")

    def kernels(shape):
        tiles = [min(1024, 2 ** (side - 1).bit_length()) for side in shape]
        divisors = [(side == 1, side % 8 == 0, side % 16 == 0) for side in shape]
        order = shape[0] < shape[1], shape[0] > shape[1]
        return tiles, divisors, order

    def longest_segment(shape):
        return max(map(len, ns_plan(*shape, iteration, "gpu", "float32").segments))

    for shape in itertools.product(sides, repeat=2):
        small = stand_in_shape(*shape)
        assert min(small) <= 528 and max(small) <= 1040
        assert kernels(small) == kernels(shape), shape
        assert longest_segment(small) >= longest_segment(shape), shape


def planted(kernel, is_faulty, **changes):
    """Returns a launcher on which one form of a kernel gets wrong arguments, or writes zeros."""
    original = launch.launch

    def faulty(launched, programs, *args, **kwargs):
        given = dict(zip(launched.arg_names, args, strict=False)) | kwargs
        if launched is not kernel or not is_faulty(given):
            return original(launched, programs, *args, **kwargs)
        if kernel is symmetric.kernel:
            return given["out"].zero_()
        args = [changes.get(name, x) for name, x in zip(launched.arg_names, args, strict=False)]
        return original(launched, programs * bool(changes), *args, **kwargs)

    return faulty


def step_once(shape=(8, 16), dtype=torch.float32, grad_dtype=None, **options):
    model = torch.nn.ModuleDict({name: bag(dtype, weight=shape) for name in "qk"})
    options = {"rules": {"*": muon_torch.Matrix(1, 0)}, "ns_dtype": "float16"} | options
    optimizer = Muon(model, **options, **QUICK)
    for param in model.parameters():
        param.grad_dtype = None
        param.grad = gaussian(shape).to(grad_dtype or dtype)
    optimizer.step(max_logits={} if "qk_clip" in options else None)
    return optimizer


BFLOAT16 = {"dtype": torch.bfloat16}
ADAMW = {"rules": {"q.*": muon_torch.Matrix(1, 0), "k.*": "adamw"}}
# A fault, what a run needs to meet it, and a run that is nearly the same but does not.
FAULTS = {
    "tiles of 64": (
        planted(symmetric.kernel, lambda x: x["height"] == 64),
        {"shape": (33, 40)},
        {"shape": (32, 40)},
    ),
    "tiles of 128": (
        planted(symmetric.kernel, lambda x: x["height"] == 128),
        {"shape": (512, 512), "preconditioning": "aol"},
        {"shape": (512, 512), "dion_fraction": 0.125},
    ),
    "tiles that only a larger batch would get": (
        planted(symmetric.kernel, lambda x: x["height"] == 128),
        {"shape": (512, 512), "ns_method": "standard"},
        {"shape": (496, 496), "ns_method": "standard"},
    ),
    "AdamW": (
        planted(adamw.adamw, lambda x: x["aligned"]),
        BFLOAT16 | ADAMW,
        ADAMW,
    ),
    "AdamW's random bits": (
        planted(adamw.adamw, lambda x: x["weight_constants"], weight_constants=(0, 1, 0, 0)),
        BFLOAT16 | ADAMW,
        BFLOAT16 | ADAMW | {"master_weights": True},
    ),
    "what cautious decay leaves out": (
        planted(adamw.adamw, lambda x: not x["cautious"]),
        BFLOAT16 | ADAMW | {"cautious_weight_decay": True, "weight_decay": 0.1},
        BFLOAT16 | ADAMW | {"cautious_weight_decay": True, "adam_weight_decay": 0.1},
    ),
    "AdamW on ragged sizes": (
        planted(adamw.adamw, lambda x: not x["aligned"], b2=0.0),
        ADAMW | {"adam_dtype": "bfloat16"},
        {"adam_dtype": "bfloat16"},
    ),
    "the scales of int8": (
        planted(stages.advance, lambda x: x["peaks"] is not None),
        {"momentum_dtype": "int8"},
        {"momentum_dtype": "bfloat16"},
    ),
    "Gram steps": (
        planted(symmetric.kernel, lambda x: x["d"] is not None),
        {"ns_method": "gram"},
        {"ns_method": "standard"},
    ),
    "wide runs": (
        planted(stages.apply, lambda x: x["width"] == 1024),
        {"shape": (4, 3000)},
        {"shape": (4, 512)},
    ),
    "float16 weights": (
        planted(stages.apply, lambda x: x["weight_type"] == tl.float16),
        {"dtype": torch.float16},
        BFLOAT16,
    ),
    "bfloat16 gradients": (
        planted(stages.advance, lambda x: x["grad_type"] == tl.bfloat16, weight=1.0),
        {"grad_dtype": torch.bfloat16},
        {"momentum_dtype": "bfloat16"},
    ),
    "bfloat16 momentum": (
        planted(stages.advance, lambda x: x["momentum_type"] == tl.bfloat16, weight=1.0),
        {"momentum_dtype": "bfloat16"},
        {"grad_dtype": torch.bfloat16},
    ),
    "random bits": (
        planted(stages.apply, lambda x: x["index_strides"], random_constants=(0, 1, 0, 0)),
        BFLOAT16,
        BFLOAT16 | {"stochastic_rounding": False},
    ),
    "masters": (
        planted(stages.apply, lambda x: x["master_strides"], master_strides=None),
        BFLOAT16 | {"master_weights": True},
        {"master_weights": True},
    ),
    "gains": (planted(stages.apply, lambda x: x["gain_stride"] is not None), {"normuon": True}, {}),
    "scales of a split": (
        planted(stages.apply, lambda x: x["gain_stride"] is not None),
        {"rules": {"*": muon_torch.Matrix(1, 0, (6, 2))}, "scaling": "spectral"},
        {"rules": {"*": muon_torch.Matrix(1, 0, 2)}, "scaling": "spectral"},
    ),
    "clip": (
        planted(stages.apply, lambda x: x["factor_stride"] is not None),
        {"qk_clip": CLIP},
        {"normuon": True},
    ),
    "sphere": (
        planted(stages.apply, lambda x: x["factor_stride"] is not None, factor_stride=0, gain=2.0),
        {"hyperball": True},
        {"cautious_weight_decay": True},
    ),
    "cautious decay": (
        planted(stages.apply, lambda x: x["cautious"], cautious=False),
        {"cautious_weight_decay": True, "weight_decay": 0.1},
        BFLOAT16 | {"hyperball": True, "normuon": True, "diagnostics": True},
    ),
    "a rate on the device": (
        planted(stages.apply, lambda x: x["rate_at"] is not None, rate_at=None),
        {"lr": torch.tensor(0.1)},
        {"qk_clip": CLIP, "rules": {"*": muon_torch.Matrix(0, 1, 2)}},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_if_and_only_if_the_run_would_meet_it(fault):
    launcher, meets, misses = FAULTS[fault]
    with as_if_on_a_gpu(launcher), pytest.warns(UserWarning, match="plain back end.*differs"):
        assert step_once(**meets).backend == "plain"
    with as_if_on_a_gpu(launcher), warnings.catch_warnings(action="error", category=UserWarning):
        assert step_once(**misses).backend == "triton"


@pytest.mark.parametrize("tiling", tuning.forms("sm_90", 2048, 2049), ids=lambda x: str([*x]))
def test_on_an_h100_each_form_is_checked(tiling):
    """2048 x 2049 is read by bulk copies in its n x n products, and by plain loads in X X^T."""

    def is_faulty(given):
        return tuple(map(given.get, tiling._fields)) == tiling

    with (
        as_if_on_a_gpu(planted(symmetric.kernel, is_faulty)),
        mock.patch.object(devices, "architecture", return_value="sm_90"),
    ):
        uses = first_use.products(torch.device("cpu"), "float16", "standard", (2048, 2049), False)
        works, fault = first_use.check(None, uses)
    assert not works and "differs" in fault
    assert len(uses) == 3


def test_the_products_are_checked_in_the_runs_own_type():
    """The interpreter refuses bfloat16 products, and that is a fault of this type alone."""
    with as_if_on_a_gpu(), pytest.warns(UserWarning, match="plain back end.*bfloat16"):
        assert step_once(ns_dtype="bfloat16").backend == "plain"
        assert step_once(ns_dtype="float16").backend == "triton"


def test_a_long_table_is_checked_before_a_kernel_follows_it():
    launcher = planted(tables.fill, lambda x: x["count"] == 256, count=255)
    with as_if_on_a_gpu(launcher), pytest.warns(UserWarning, match="table of 256"):
        assert step_once().backend == "plain"


def _auto_with_a_fault_on_one_rank():
    for fault, words in (
        (planted(stages.apply, lambda _: True), "differs"),
        (mock.Mock(side_effect=RuntimeError("Failed to find C compiler")), "C compiler"),
    ):
        trial, is_faulty = auto_trial(fsdp), dist.get_rank() == 1
        with as_if_on_a_gpu(fault if is_faulty else None), pytest.warns(UserWarning) as caught:
            trial.run(1, FLOAT16)
            trial.optimizer.param_groups[0]["nesterov"] = trial.oracle.nesterov = False
            trial.run(1, FLOAT16)
            with launches() as counts:
                trial.run(1, FLOAT16)
        (warning,) = (str(w.message) for w in caught if "ns_kernel" in str(w.message))
        assert (words if is_faulty else "another rank") in warning and not counts


def test_if_one_ranks_check_fails_all_warn_once_and_take_the_plain_back_end():
    run_on_ranks(_auto_with_a_fault_on_one_rank, 2)


def _auto_on_ranks():
    with as_if_on_a_gpu(), warnings.catch_warnings(action="error", category=UserWarning):
        run_fused(auto_trial(fsdp), 1)
        assert step_once(qk_clip=CLIP, process_group=dist.group.WORLD).backend == "triton"


def test_the_check_is_silent_on_several_ranks():
    run_on_ranks(_auto_on_ranks, 2)


def test_a_drop_in_gets_the_checked_kernels():
    weight = torch.zeros(6, 12, requires_grad=True)
    weight.grad = gaussian((6, 12))
    optimizer = compat.Muon([weight], lr=1.0, ns_dtype="float16")
    with as_if_on_a_gpu():
        optimizer.step()
    assert optimizer.backend == "triton"
    assert relative_error(-weight.detach(), oracle.orthogonalize(weight.grad)) < FLOAT16


def orthogonalize(x):
    return muon_torch.orthogonalize(x, ns_dtype="float16")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
        lambda f: make_fx(f)(torch.ones(6, 12)),
    ],
    ids=["eager", "compiled", "traced"],
)
def test_orthogonalize_takes_triton_however_it_is_run(wrap):
    torch.compiler.reset()
    x = gaussian((6, 12))
    with as_if_on_a_gpu():
        function = wrap(orthogonalize)
        function(x)
        with launches() as counts:
            assert relative_error(function(x), oracle.orthogonalize(x)) < HALF_LIMITS["float16"]
    assert set(counts) == {"kernel"}


def test_orthogonalize_stays_plain_for_a_subclass_and_in_a_capture_with_no_check_before_it():
    x = gaussian((6, 12))
    with as_if_on_a_gpu(), launches() as counts:
        results = [orthogonalize(TwoTensor(x, x.clone())).a]
        with mock.patch.object(devices, "is_capturing", return_value=True):
            results.append(orthogonalize(x))
    assert not counts
    assert all(relative_error(y, oracle.orthogonalize(x)) < HALF_LIMITS["float16"] for y in results)
