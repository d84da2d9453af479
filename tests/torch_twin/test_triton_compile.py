"""The kernel through Triton's real compiler, for GPUs that this machine need not have."""

import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from muon_torch import triton_kernel

pytestmark = pytest.mark.slow

TENSOR_CORE_INSTRUCTION = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
SHARED_MEMORY_LIMIT = 99 * 1024  # sm_86 and sm_89; the data-centre parts allow more


@pytest.fixture(params=TENSOR_CORE_INSTRUCTION, ids="sm_{}".format)
def arch(request):
    return request.param


@pytest.fixture
def compile_product(arch, monkeypatch, tmp_path):
    """Compiles what `symmetric_product` would launch, specialised on the same arguments."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernel, compiled = triton.jit(triton_kernel._kernel), []

    def compile_only(*args, **kwargs):
        compiled.append(kernel.warmup(*args, grid=(1,), **kwargs))

    monkeypatch.setattr(triton_kernel, "_jitted", lambda _: defaultdict(lambda: compile_only))
    monkeypatch.setattr(triton_kernel, "check_supported", lambda device, dtype: None)

    def run(*args, **kwargs):
        triton_kernel.symmetric_product(*args, **kwargs)
        result = compiled.pop()
        assert result.asm["cubin"]
        assert re.search(rf"\.target sm_{arch}a?\b", result.asm["ptx"])
        assert result.metadata.shared <= SHARED_MEMORY_LIMIT
        return result.asm["ptx"]

    return run


@pytest.mark.parametrize(
    ("size", "dtype", "transposed"),
    [(768, torch.float16, False), (768, torch.bfloat16, True), (256, torch.float16, True)],
)
def test_half_precision_uses_tensor_cores_and_asynchronous_loads(
    compile_product, arch, size, dtype, transposed
):
    x = torch.empty(2, size, size, dtype=dtype)
    a = x.mT if transposed else x
    ptx = compile_product(a, a, x, alpha=2.0, beta=-4.0)
    assert TENSOR_CORE_INSTRUCTION[arch] in ptx
    assert "cp.async" in ptx


def test_float32_never_meets_tf32(compile_product):
    x = torch.empty(2, 768, 3072)
    ptx = compile_product(x, x)
    assert "fma.rn.f32" in ptx
    assert "tf32" not in ptx
    assert not any(instruction in ptx for instruction in TENSOR_CORE_INSTRUCTION.values())


@pytest.mark.parametrize("shape", [(3, 17, 33), (1, 1, 1)])
def test_ragged_sizes_and_sizes_that_triton_turns_into_constants(compile_product, shape):
    x = torch.empty(shape, dtype=torch.float16)
    assert "st.global" in compile_product(x, x, x.new_empty(*shape[:2], shape[1]), beta=1.0)
