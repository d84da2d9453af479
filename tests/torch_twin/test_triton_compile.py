"""The whole step through Triton's real compiler, for GPUs that this machine need not have."""

import json
import re
import sys

import pytest

from muon_core import tuning
from tests.project.support import run

pytestmark = pytest.mark.slow

MATRIX_INSTRUCTION = {
    "80": "mma.sync",
    "89": "mma.sync",
    "90": "wgmma.mma_async",
    "100": "tcgen05.mma",
    "120": "mma.sync",
    "gfx942": "v_mfma",
}
# The most shared memory that each card gives a block, in KiB.
SHARED = {"80": 163, "89": 99, "90": 227, "100": 227, "120": 99, "gfx942": 64}
KERNELS = {"fill", "advance", "inverse_norms", "normalize", "kernel", "apply"}
WIDE_STORE = r"st\.global[.\w]*\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)|global_store_dwordx4"
WIDE_LOAD = r"ld\.global[.\w]*\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)|(global|buffer)_load_dwordx4"
NARROW = r"(ld|st)\.global[.\w]*\.b16|(global|buffer)_(load|store)_u?short"


@pytest.mark.parametrize(
    "arch", ["80", "89", pytest.param("90", marks=pytest.mark.oldest), "100", "120", "gfx942"]
)
def test_every_kernel_compiles_to_the_instructions_that_make_it_fast(arch):
    is_cuda = arch.isdecimal()
    command = "-m", "tests.torch_twin.compile_kernels", "cuda" if is_cuda else "hip", arch
    compiled = json.loads(run(sys.executable, *command, TRITON_INTERPRET=0))

    def code(case, kernel="kernel"):
        found = [x["code"] for x in compiled if (x["case"], x["kernel"]) == (case, kernel)]
        assert found
        return found

    for case in ("llama", "ragged, with every option"):
        assert {x["kernel"] for x in compiled if x["case"] == case} == KERNELS
    for x in compiled:
        assert re.search(rf"\.target sm_{arch}a?\b" if is_cuda else arch, x["code"])
        assert x["shared"] <= SHARED[arch] * 1024, (x["case"], x["form"])
        assert arch != "90" or x["case"] == "float32" or not x["spilled"], (x["case"], x["form"])

    entries = tuning.entries(f"sm_{arch}" if is_cuda else arch)
    forms = {x.tiling for x in entries if type(x) is tuning.Product and x.bits == 16}
    assert {tuple(x["form"]) for x in compiled if x["case"] == "every form"} == forms
    for product in code("llama") + code("bfloat16") + code("small"):
        assert MATRIX_INSTRUCTION[arch] in product
        assert not is_cuda or ("cp.async" in product and re.search(WIDE_STORE, product))
    for product in code("llama") + code("bfloat16"):
        assert ("cp.async.bulk.tensor" in product) == (arch in ("90", "100", "120"))
        assert arch != "90" or "m64n256k16" in product
    for stage in code("bfloat16 table", "adamw") + code("int8", "advance"):
        assert re.search(WIDE_LOAD, stage) and not re.search(NARROW, stage)
    for kernel in ("advance", "normalize", "apply"):
        for stage in code("llama", kernel):
            assert re.search(WIDE_LOAD, stage) and not re.search(NARROW, stage), kernel
            assert re.search(WIDE_STORE, stage) or not is_cuda, kernel
    if is_cuda:
        (float32,) = code("float32")
        assert re.search(r"fma\.rn\.f32", float32)
        assert "tf32" not in float32 and MATRIX_INSTRUCTION[arch] not in float32
        assert "st.global" in code("constants")[0]
