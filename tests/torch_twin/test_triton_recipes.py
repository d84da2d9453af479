"""AdamW's half and int8 momentum in the kernels: in the interpreter, and on CUDA."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from muon_parity.oracle import Rule, relative_error
from muon_torch.plan import chunks
from tests.torch_twin.layouts import mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_triton_step import (
    FUSED,
    QUICK,
    RULES,
    SHAPES,
    launches,
    trial_of,
)
from tests.torch_twin.trial import ADAMW, UNDECAYED, assert_identical
from tests.variant_cases import AT_RANDOM, assert_same_step

pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.filterwarnings("ignore:.*AdamW")]

TABLES = {"table": (150, 64), "ragged": (67, 65), "stack": (3, 6, 8), "gain": (64,), "one": (1, 1)}
ALL_ADAMW = dict.fromkeys(TABLES, ADAMW) | {"gain": UNDECAYED}


def check_adamw(dtype, shard=None, on="cpu", shapes=TABLES, spoil=lambda trial: None, **options):
    """Three steps at random, each from the same weights as the oracle's. Returns the launches."""
    rules = {name: ALL_ADAMW[name] for name in shapes}
    options = {"lr": 1e-3, "adam_b2": 0.999, "adam_weight_decay": 0.5, **AT_RANDOM} | options
    trial = trial_of(shapes, rules, shard, getattr(torch, dtype), on, **options)
    trial.oracle.weight_dtype = dtype
    for _ in range(3):
        trial.assign(trial.gradients())
        spoil(trial)
        before, trial.oracle.params = trial.weights(), trial.weights()
        trial.oracle.step(trial.backward_gradients())
        with launches() as counts:
            trial.optimizer.step()
        assert_same_step(before, trial.weights(), trial.oracle.params, AT_RANDOM)
    for key, slot in ("exp_avg", "adam_mu"), ("exp_avg_sq", "adam_nu"):
        for name, x in trial.state(key).items():
            assert relative_error(x, trial.oracle.state[name][slot]) < 3e-4, (name, key)
    return counts["adamw"]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {}),
        ("float16", {"lr": 1e-4}),
        ("bfloat16", {"adam_dtype": "bfloat16", "cautious_weight_decay": True}),
        ("bfloat16", {"adam_b1": 0.0, "adam_b2": 0.0, "capturable": True}),
    ],
    ids=str,
)
def test_half_precision_tables_are_rounded_as_the_oracle_does(dtype, options, device):
    assert check_adamw(dtype, on=device, **options) == 3  # Ragged, and with and without decay.


def test_a_table_in_more_chunks_than_a_launch_holds():
    with mock.patch.object(chunks, "CHUNK", 8):
        assert check_adamw("bfloat16", shapes={"table": (70, 8)}) == 2


def test_gradients_of_another_type_or_at_odd_addresses(device):
    def spoil(trial):
        table, gain = trial.model.table, trial.model.gain
        table.grad_dtype = None
        table.grad = table.grad.float()
        gain.grad = gain.grad.new_empty(65)[1:].copy_(gain.grad)

    assert check_adamw("bfloat16", on=device, spoil=spoil) == 4


def test_a_transposed_gradient_takes_plain_operations():
    def spoil(trial):
        trial.model.table.grad = trial.model.table.grad.mT.contiguous().mT

    assert check_adamw("bfloat16", shapes={"table": (16, 8)}, spoil=spoil) == 0


def _adamw_on_ranks():
    places = {"table": [Shard(0), Shard(1)], "ragged": [Shard(1), Replicate()]}
    places |= {"stack": [Shard(1), Shard(2)], "one": [Shard(0), Shard(1)], "gain": [Shard(0)] * 2}
    return check_adamw("bfloat16", placed(mesh(a=2, b=2), **places), adam_dtype="bfloat16")


def test_the_random_bits_follow_the_whole_table_on_any_mesh():
    assert all(run_on_ranks(_adamw_on_ranks, 4))


def test_masters_keep_small_steps_and_follow_outside_changes(device):
    options = {"dtype": torch.bfloat16, "device": device, "master_weights": True, "lr": 1e-5}
    trial = trial_of({"table": (9, 20)}, {"table": ADAMW}, **options)
    for step in range(3):
        if step == 1:
            trial.model.table.data[0] = trial.oracle.params["table"][0] = 0.25
        trial.assign(trial.gradients())
        trial.oracle.step(trial.backward_gradients())
        with launches() as counts:
            trial.optimizer.step()
        assert counts["adamw"] == 1
    master = trial.optimizer.state[trial.model.table]["master"]
    np.testing.assert_allclose(master.cpu(), trial.oracle.params["table"], rtol=0, atol=1e-7)
    assert_identical(trial.model.table.detach(), master.bfloat16())


def test_float32_keeps_torchs_kernel_unless_its_decay_is_cautious(device):
    for is_cautious in False, True:
        options = {"device": device, "cautious_weight_decay": is_cautious, "adam_weight_decay": 2.0}
        with launches() as counts:
            trial_of({"table": (9, 20)}, {"table": ADAMW}, **options).run(3)
        assert counts["adamw"] == 3 * is_cautious


def check_int8(shapes=SHAPES, rules=RULES, shard=None, on="cpu", **options):
    trial = trial_of(shapes, rules, shard, device=on, momentum_dtype="int8", **QUICK | options)
    for size in 1.0, 30.0, 1e-3:  # The scales rise and fall.
        trial.assign({name: size * grad for name, grad in trial.gradients().items()})
        with launches() as counts:
            trial.check_step(tolerance=1e-2)
        assert {"advance", "apply"} <= set(counts) <= FUSED
        for name, codes in trial.state("momentum_buffer").items():
            scales = trial.optimizer.state[trial.params[name]]["momentum_scale"].cpu().numpy()
            values = 2 * scales * codes * abs(codes) / 127**2
            differ = ~np.isclose(values, trial.oracle.state[name]["momentum"], rtol=1e-5, atol=0)
            assert differ.sum() <= differ.size // 500, name
            trial.oracle.state[name]["momentum"] = values


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "normuon": True, "offload_state": True}], ids=str
)
def test_int8_momentum_has_the_oracles_codes(options, device):
    check_int8(on=device, **options)


def test_a_row_of_several_runs_has_one_scale(device):
    check_int8({"w": (6, 2100)}, {}, on=device)


def _int8_on_ranks():
    places = {"fused": [Shard(0), Shard(1)], "heads": [Replicate(), Shard(0)]}
    places |= {"experts": [Shard(0), Shard(2)], "kernel": [Shard(1), Shard(0)]}
    shard = placed(mesh(a=2, b=2), row=[Shard(0), Shard(0)], **places)
    check_int8(SHAPES | {"row": (2, 19)}, RULES | {"row": Rule()}, shard, bucket_bytes=1000)


def test_and_so_has_a_row_on_several_ranks():
    run_on_ranks(_int8_on_ranks, 4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_int8_momentum_keeps_a_row_that_is_not_finite(bad, device):
    options = {"device": device, "momentum_dtype": "int8", **QUICK}
    ours, plain = (trial_of({"w": (4, 8)}, ns_kernel=x, **options) for x in ("triton", "plain"))
    for trial in ours, plain:
        trial.assign(trial.gradients())
        trial.model.w.grad[1, 2], trial.model.w.grad[2] = bad, 0
        trial.optimizer.step()
    assert_identical(*(x.optimizer.state[x.model.w] for x in (ours, plain)))
    assert ours.optimizer.state[ours.model.w]["momentum_scale"][1].isinf()
