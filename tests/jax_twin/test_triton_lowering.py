"""The JAX step lowered for an H100 by the real jax-triton, Triton and XLA. Nothing runs."""

import re
from unittest import mock

import jax
import optax
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from benchmarks.recipes import RECIPES
from tests.cubin import spilled_bytes
from tests.jax_twin.support import make_mesh
from tests.jax_twin.test_accelerators import products

pytestmark = pytest.mark.jax_triton

WIDE_STORE = r"st\.global[.\w]*\.(v4\.b32|v2\.b64)"


def lowered(platform, mesh=None, shapes=((512, 2048), (2048, 512)), capability=90, **options):
    """Returns the step's module, and the assembly and spilled bytes of each kernel compiled."""
    from triton.backends.nvidia.compiler import CUDABackend

    from benchmarks.jax_gpu import as_if_on

    tx, compiled, make_ptx = (
        muon_jax.muon(0.1, ns_kernel="triton", **options),
        [],
        CUDABackend.make_ptx,
    )
    sharding = mesh and jax.NamedSharding(mesh, P("fsdp"))
    leaves = (jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in shapes)
    params = {f"layer{i}": x for i, x in enumerate(leaves)}

    def step(params, grads):
        updates, state = tx.update(grads, tx.init(params), params)
        return optax.apply_updates(params, updates), state

    def keep(backend, source, *rest):
        assembly = make_ptx(backend, source, *rest)
        compiled.append((assembly, spilled_bytes(backend.make_cubin(assembly, *rest))))
        return assembly

    with as_if_on(capability), mock.patch.object(CUDABackend, "make_ptx", keep):
        return jax.jit(step).trace(params, params).lower(lowering_platforms=(platform,)), compiled


@pytest.fixture(autouse=True)
def compile_afresh(tmp_path, monkeypatch):
    from muon_kernels import symmetric

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    vars(symmetric.kernel).pop("_jT_kernel_cache", None)
    jax.clear_caches()


def test_the_large_product_has_wgmma_and_bulk_copies_and_spills_nothing():
    _, compiled = lowered("cuda", shapes=[(4096, 14336), (14336, 4096)] * 4)
    assert len(compiled) >= 4  # X X^T by rows and by columns, and one or two added terms.
    for code, spilled in compiled:
        assert "wgmma.mma_async.sync.aligned.m64n256k16" in code and "cp.async.bulk.tensor" in code
        assert re.search(WIDE_STORE, code) and not re.search(r"(ld|st)\.global[.\w]*\.b16", code)
        assert not spilled


@pytest.mark.parametrize(
    ("recipe", "needed", "allowed"),
    [
        ("Muon, float32", 22, 32.1),
        ("Muon, bfloat16", 16, 24.1),
        ("Muon, bfloat16, int8 momentum", 10, 22),
        ("AdamW, bfloat16", 22, 22.1),
    ],
)
@pytest.mark.filterwarnings("ignore:Error reading persistent")  # That needs a card.
def test_xlas_gpu_compiler_fuses_the_stages_around_the_kernel(recipe, needed, allowed):
    from benchmarks.jax_gpu import count

    assert needed <= count(RECIPES[recipe], blocks=4).bytes <= allowed


@pytest.mark.filterwarnings("ignore:Error reading persistent")
def test_in_float32_it_holds_one_chunk_at_a_time():
    from benchmarks.jax_gpu import count

    assert 0 < count(RECIPES["Muon, float32"], blocks=8).workspace_bytes <= 2e9


def test_an_a100_keeps_plain_loads():
    """jax-triton turns a factor of one into an integer."""
    _, compiled = lowered("cuda", shapes=[(4096, 14336)], capability=80, ns_coefficients=(1, 1, -1))
    assert compiled
    for code, _ in compiled:
        assert "mma.sync" in code and "cp.async.cg" in code and "cp.async.bulk" not in code


def test_on_a_mesh_the_kernel_does_all_symmetric_products():
    module, compiled = lowered("cuda", make_mesh(fsdp=2), [(2048, 8192), (8192, 2048)])
    text = module.as_text()
    assert "all_to_all" in text and "triton_kernel_call" in text
    left = products(mock.Mock(mlir_module=lambda: text))
    assert left and all("8192" in line.split("->")[1] for line in left)  # Only Q X is XLA's.
    assert compiled
    for code, _ in compiled:
        assert "wgmma.mma_async" in code and "cp.async" in code
        assert re.search(WIDE_STORE, code)


@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_other_platforms_keep_their_block_products(platform):
    module, compiled = lowered(platform)
    assert "triton" not in module.as_text() and not compiled
    assert "dot_general" in module.as_text()
