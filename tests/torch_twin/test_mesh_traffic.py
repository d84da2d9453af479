"""How much each rank computes and sends, and in what order."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from benchmarks.torch_mesh_meter import Meter
from muon_parity.oracle import Rule
from muon_torch import explain
from tests.torch_twin.layouts import fsdp, mesh, placed, transformer_trial
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import EXPERTS, Trial, bag, gaussian, spelled_out


def measure(trial):
    """Returns the meter of a steady step."""
    trial.advance(1).assign(trial.gradients())
    with Meter() as meter:
        trial.optimizer.step()
    return meter


def exchanges(meter):
    return [collective for collective in meter.collectives if "reduce" not in collective.name]


def test_the_meter_counts_what_it_should():
    a, b = torch.ones(2, 3, 5), torch.ones(2, 5, 7)
    with Meter() as meter:
        for _ in range(3):
            (a @ b).baddbmm_(a, b)[0, 0, 0].item()
    assert (meter.flops, meter.peak_bytes, meter.host_reads) == (6 * 2 * 210, 4 * 42, 3)


def _flops(name, **options):
    return measure(transformer_trial(name, layers=4, **options)).flops


@pytest.mark.parametrize(
    "name, ranks",
    [("ddp", 4), ("tp=2", 2), ("replicate=2,shard=2", 4), ("replicate=2,shard=2,tp=2", 8)],
)
def test_each_matrix_is_orthogonalized_once_and_the_work_is_even(name, ranks):
    flops, alone = run_on_ranks(_flops, ranks, name), _flops("plain")
    assert alone <= sum(flops) <= 1.02 * alone
    assert max(flops) <= 1.1 * alone / ranks


def _inside_shard_groups():
    groups = []

    def record(*args, group=None, **kwargs):
        groups.append(dist.get_process_group_ranks(group))
        return exchange(*args, group=group, **kwargs)

    exchange = dist.all_to_all_single
    with mock.patch.object(dist, "all_to_all_single", record):
        flops = _flops("replicate=2,shard=2", share_replicas=False)
    assert groups and all(ranks in ([0, 1], [2, 3]) for ranks in groups)
    return flops


def test_without_sharing_replicas_repeat_the_work_and_exchange_nothing():
    assert sum(run_on_ranks(_inside_shard_groups, 4)) == 2 * _flops("plain")


def _whole_experts():
    rules = {"w": EXPERTS}
    shard = placed(mesh(ep=2), Shard(0))
    meter = measure(Trial(bag(w=(4, 8, 8)), rules, shard, rules=spelled_out(rules)))
    assert meter.flops and not exchanges(meter)


def test_experts_held_whole_stay_where_they_are():
    run_on_ranks(_whole_experts, 2)


def equal_matrices(count, **options):
    return Trial(bag(**{f"w{i}": (32, 64) for i in range(count)}), shard=fsdp, **options)


def _payloads():
    for dtype, size in (("float32", 4), ("float16", 2), ("bfloat16", 2)):
        share = 8 * 32 * 64 * size / dist.get_world_size()
        meter = measure(equal_matrices(8, ns_dtype=dtype))
        assert share <= meter.payload <= 2.2 * share, dtype
    counts = {len(measure(equal_matrices(8, ns_steps=steps)).collectives) for steps in (1, 9)}
    assert len(counts) == 1


def test_a_rank_sends_its_share_twice_in_the_dtype_of_the_iteration():
    run_on_ranks(_payloads, 2)


def _half_precision():
    # A float16 iteration is good to about 1e-3, and a bfloat16 one to about 1e-2.
    grad = gaussian((16, 24))
    for dtype, tolerance in (("float16", 5e-3), ("bfloat16", 4e-2)):
        for scale in (1e-12, 1e-6, 1.0, 1e6, 1e20):
            trial = Trial(bag(w=(16, 24)), shard=fsdp, ns_dtype=dtype)
            trial.assign({"w": scale * grad})
            trial.check_step({"w": grad}, tolerance)
    for rows in (slice(0, 4), slice(4, 16)):  # Shards of very different sizes, and all-zero ones.
        for factor in (0.0, 1e-3, 1e-9):
            trial, uneven = Trial(bag(w=(16, 24)), shard=fsdp, ns_dtype="float16"), 1e-7 * grad
            uneven[rows] *= factor
            trial.assign({"w": uneven})
            trial.check_step(tolerance=5e-2)
    rules = {"w": EXPERTS}
    shard = placed(mesh(shard=4), Shard(1))
    trial = Trial(bag(w=(2, 16, 24)), rules, shard, rules=spelled_out(rules), ns_dtype="float16")
    trial.assign({"w": torch.stack([1e4 * grad, 1e-9 * grad])})
    trial.check_step(tolerance=5e-3)
    rules = {"w": Rule(split=(6, 10))}  # One shard holds rows of a large and of a tiny matrix.
    trial = Trial(bag(w=(16, 24)), rules, fsdp, rules=spelled_out(rules), ns_dtype="float16")
    trial.assign({"w": torch.cat([1e4 * grad[:6], 1e-9 * grad[6:]])})
    trial.check_step(tolerance=5e-3)
    transformer_trial("replicate=2,shard=2", ns_dtype="float16").run(2, 2e-2)


@pytest.mark.slow
def test_a_half_precision_exchange_does_not_depend_on_the_size_of_the_gradient():
    run_on_ranks(_half_precision, 4)


def _memory():
    cap = 2 * 32 * 64 * 4
    shallow, deep = (measure(equal_matrices(count, bucket_bytes=cap)) for count in (16, 48))
    assert deep.peak_bytes <= 1.02 * shallow.peak_bytes
    assert max(collective.bytes for collective in exchanges(deep)) <= 1.02 * cap


def test_buckets_obey_their_cap_and_memory_does_not_grow_with_depth():
    run_on_ranks(_memory, 2)


def _timeline():
    """Returns, for each exchange, the FLOPs done when it started and when it was waited for."""
    trial = equal_matrices(8, bucket_bytes=32 * 64 * 4).advance(1)
    trial.assign(trial.gradients())
    spans, exchange = [], dist.all_to_all_single

    class Timed:
        def __init__(self, *args, **kwargs):
            self.work, self.span = exchange(*args, **kwargs), [meter.flops]
            spans.append(self.span)

        def wait(self):
            self.span.append(meter.flops)
            return self.work.wait()

    with mock.patch.object(dist, "all_to_all_single", Timed), Meter() as meter:
        trial.optimizer.step()
    return [tuple(4 * flops / meter.flops for flops in span) for span in spans]


def test_the_next_gather_and_the_last_scatter_are_in_flight_while_a_bucket_computes():
    gathers = [(0, 0), (0, 1), (1, 2), (2, 3)]  # In buckets computed so far, of four.
    scatters = [(1, 2), (2, 3), (3, 4), (4, 4)]
    for spans in run_on_ranks(_timeline, 2):
        assert sorted(spans) == sorted(gathers + scatters)


def _steady_step():
    trial = transformer_trial("shard=2,tp=2").advance(1)
    refuse = mock.Mock(side_effect=AssertionError("a steady step must not do this"))
    with mock.patch.multiple(dist, all_gather_object=refuse, new_group=refuse, barrier=refuse):
        meter = measure(trial)
    assert len(meter.collectives) <= 4


def test_a_steady_step_needs_few_collectives_and_no_negotiation():
    run_on_ranks(_steady_step, 4)


def _with_factors():
    counts = []
    for scales in {}, {"w0": 0.5, "w1": 0.25, "w2": 2.0}:
        # Each rank has its own function object, as it would in any job.
        trial = equal_matrices(6, lr_scale=scales, scaling=lambda fan_in, fan_out: 0.5).run(1)
        counts.append(len(exchanges(measure(trial))))
    assert counts[0] == counts[1] > 0
    assert explain(trial.model).routes["w0"].sharding.endswith(": Shard(dim=0)")


def test_parameters_with_different_rates_share_one_exchange():
    run_on_ranks(_with_factors, 2)
