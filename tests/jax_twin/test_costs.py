"""What the compiled step costs its busiest device. The inputs are only shapes."""

import functools
import math

import pytest

from benchmarks.jax_mesh import (
    LAYOUTS,
    ONE_DEVICE,
    OURS,
    PEER,
    Layout,
    step_cost,
    step_cost_in_subprocess,
)
from benchmarks.shapes import gpt2, llama, llama3_8b

pytestmark = pytest.mark.slow

# Too narrow for blocks, which would take three times as long to compile for each layout.
MODEL = llama(layers=8, width=64, hidden=224)
MODEL_BYTES = 4 * sum(map(math.prod, MODEL.values()))


@functools.cache
def cost(layout=None, **options):
    return step_cost(OURS, MODEL, LAYOUTS[layout] if layout else ONE_DEVICE, **options)


def test_one_device_does_under_two_thirds_of_the_dense_work():
    model = llama(layers=8, width=256, hidden=896)
    dense = sum(20 * max(s) * min(s) ** 2 + 10 * min(s) ** 3 for s in model.values())
    floor = sum(3 * max(s) * min(s) ** 2 + 17 * min(s) ** 3 for s in model.values())
    ours = step_cost(OURS, model, ONE_DEVICE)
    assert floor <= ours.flops <= 2 / 3 * dense
    assert ours.collective_count == 0


@pytest.mark.codegen
def test_large_batches_of_different_shapes_take_turns_in_one_buffer():
    model = gpt2(layers=12)
    largest_batch = 12 * 4 * max(map(math.prod, model.values()))
    assert step_cost(OURS, model, ONE_DEVICE, ns_steps=1).temp_bytes < 1.5 * largest_batch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_devices_do_an_eighth_each(layout):
    assert cost(layout).flops <= 1.1 / 8 * cost().flops


@pytest.mark.parametrize("layout", LAYOUTS)
def test_collectives_do_not_grow_with_ns_steps(layout):
    shorter = cost(layout, ns_steps=1)
    assert shorter.flops < cost(layout).flops
    assert shorter.collectives == cost(layout).collectives
    assert shorter.bytes_moved == cost(layout).bytes_moved


@pytest.mark.parametrize("layout", ["FSDP", "FSDP x TP", "scanned on axis 0", "scanned on axis 1"])
def test_a_device_moves_little_more_than_its_shard_there_and_back(layout):
    assert 0 < cost(layout).bytes_moved <= 2.5 * MODEL_BYTES / 8


def test_whole_experts_move_nothing():
    assert cost("experts").collective_count == 0


def test_replicas_that_do_not_share_move_nothing():
    alone = cost("replicated", ns_steps=1, share_replicas=False)
    assert (alone.flops, alone.collective_count) == (8 * cost("replicated", ns_steps=1).flops, 0)


@pytest.mark.codegen
def test_ten_times_the_depth_needs_no_more_workspace():
    def workspace(layers):
        model = gpt2(layers)
        # Optax hands updates on as whole arrays. From this depth on, one shape's exist at a time.
        updates = layers * 4 * max(map(math.prod, model.values()))
        return step_cost(OURS, model, ONE_DEVICE).temp_bytes - updates

    assert 0 < workspace(120) <= 1.01 * workspace(12)


def test_llama_3_8b_on_64_and_256_devices():
    on_64 = step_cost_in_subprocess(OURS, llama3_8b(), Layout({"fsdp": 64}))
    # Scanned layers are the same matrices, and compile much faster for this many devices.
    on_256 = step_cost_in_subprocess(OURS, llama3_8b(), Layout({"fsdp": 256}, stack_axis=0))
    assert on_64.flops <= 8.5e12
    assert on_64.bytes_moved <= 1.2e9
    assert on_64.temp_bytes <= 1.5e9
    assert on_256.flops <= on_64.flops / 2


def test_two_layers_on_eight_devices_cost_no_more_than_in_optax():
    ours, peer = (step_cost(name, llama3_8b(layers=2), LAYOUTS["FSDP"]) for name in (OURS, PEER))
    assert ours.flops <= peer.flops
