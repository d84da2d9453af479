"""The step lowers for GPUs and TPUs, and the real TPU compiler accepts it. Nothing runs on them."""

import math
import re
from unittest import mock

import jax
import pytest
from jax.sharding import PartitionSpec as P

from benchmarks.jax_mesh import LAYOUTS, OURS, step_cost_in_subprocess
from benchmarks.shapes import llama
from muon_jax.backends import target
from muon_jax.distributed import exchange
from tests.jax_twin.support import BIAS, Leaf, Trial, make_mesh

LEAVES = {
    "up": Leaf((16, 64), P("fsdp", "tp")),
    "square": Leaf((16, 16), P("tp", "fsdp")),
    "bias": Leaf((16,), P(), BIAS),
}


def export(platforms, mesh=None, **options):
    trial = Trial(LEAVES, mesh, **options)
    tx = trial.muon()
    state = tx.init(trial.params)
    exporter = jax.export.export(jax.jit(tx.update), platforms=platforms)
    return trial, state, exporter(trial.params, state, trial.params)


def products(exported):
    return [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]


def operand_types(lines):
    return {dtype for line in lines for dtype in re.findall(r"x(b?f\d+)>", line.split("->")[0])}


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "f32"), ("cuda", "f16"), ("tpu", "bf16")])
@pytest.mark.parametrize("sharded", [False, True], ids=["one device", "mesh"])
def test_the_target_chooses_the_dtype_not_the_host(platform, dtype, sharded):
    *_, exported = export([platform], make_mesh(fsdp=4, tp=2) if sharded else None)
    assert operand_types(products(exported)) == {dtype}
    assert ("all_to_all" in exported.mlir_module()) == sharded


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_float32_products_ask_for_the_highest_precision(platform):
    *_, exported = export([platform], ns_dtype="float32")
    assert operand_types(products(exported)) == {"f32"}
    assert all("HIGHEST" in line for line in products(exported))


def test_one_export_for_every_platform_runs_here_in_float32():
    trial, state, exported = export(["cpu", "cuda", "tpu"], make_mesh(fsdp=4, tp=2))
    assert operand_types(products(exported)) == {"f32", "f16", "bf16"}
    with jax.set_mesh(trial.mesh):
        trial.step(jax.jit(exported.call), state)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_exchange_is_traced_once_and_only_for_the_target(platform):
    jax.clear_caches()
    with mock.patch.object(exchange, "on_device", wraps=exchange.on_device) as body:
        export([platform], make_mesh(fsdp=4, tp=2), ns_steps=1)
    assert [call.args[1].platform for call in body.call_args_list] == [
        platform.replace("cuda", "gpu")
    ]


def test_an_mi200_iterates_in_bfloat16():
    jax.clear_caches()
    card = mock.Mock(device_kind="AMD Instinct MI250X")
    with mock.patch("muon_jax.backends.target.jax.devices", return_value=[card]):
        *_, exported = export(["rocm"], ns_steps=2)
    jax.clear_caches()
    assert operand_types(products(exported)) == {"bf16"}


def test_reproducible_products_ignore_the_default_precision():
    with jax.default_matmul_precision("bfloat16"):
        *_, exported = export(["cuda"], reproducible=True)
    assert operand_types(products(exported)) == {"f64"}
    assert all("HIGHEST" in line for line in products(exported))


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_keeps_the_exchange_and_the_memory_small():
    model = llama(layers=8)
    shard_bytes = 4 * sum(map(math.prod, model.values())) / 8
    cost = step_cost_in_subprocess(OURS, model, LAYOUTS["FSDP x TP"], tpu="v5e:2x4")
    assert set(cost.collectives) == {"all-to-all"}
    assert cost.collective_count <= 4 * len(set(model.values()))
    assert cost.bytes_moved <= 2.5 * shard_bytes / 2  # The exchange is in bfloat16.
    assert cost.temp_bytes <= 3 * shard_bytes


@pytest.mark.parametrize(
    ("capability", "name"), [("9.0", "sm_90"), ("12.0", "sm_120"), ("gfx942", "gfx942")]
)
def test_a_card_has_its_name_in_the_table_of_tiles(capability, name):
    with mock.patch.object(
        jax, "local_devices", lambda: [mock.Mock(compute_capability=capability)]
    ):
        assert target.architecture() == name
