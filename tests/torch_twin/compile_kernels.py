"""Compiles all that Triton steps would launch, for a GPU that this machine need not have.

`python -m tests.torch_twin.compile_kernels cuda 90` prints each kernel's assembly as JSON. It needs
a process of its own, since Triton decides on import whether it interprets.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from muon_core import tuning
from muon_core.newton_schulz.products import Factors
from muon_torch import Matrix, Muon, devices
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.symmetric import symmetric_product
from tests.cubin import spilled_bytes


def step(shapes, dtype=torch.float32, **options):
    params = {
        name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()
    }
    for param in params.values():
        param.requires_grad_().grad = torch.empty_like(param)
    Muon(params, weight_decay=0.1, ns_kernel="triton", **options).step()


def product(shape, dtype, transposed=False, factors=(), tiling=None):
    x = torch.empty(shape, dtype=dtype, device="meta")
    x = x.mT if transposed else x
    symmetric_product(x, x, Factors(*factors), tiling)


def every_form():
    """Each form that this card can choose, with the operands that need the most shared memory."""
    entries = tuning.entries(devices.architecture(None))
    for tiling in {x.tiling for x in entries if type(x) is tuning.Product and x.bits == 16}:
        product((2, 1024, 1024), torch.float16, True, (), tiling)
        product((2, 1024, 1024), torch.float16, False, (2, 3, 4, 5), tiling)


EVERYTHING = {
    "dtype": torch.bfloat16,
    "ns_dtype": "bfloat16",
    "rules": {"w": Matrix(inputs=0, outputs=1, split=(11, 6))},
    **dict.fromkeys(["master_weights", "normuon", "cautious_weight_decay", "capturable"], True),
}
CASES = {
    "llama": lambda: step(
        {"up": (4, 14336, 4096), "down": (4, 4096, 14336)}, rules={"*": Matrix(inputs=2, outputs=1)}
    ),
    "ragged, with every option": lambda: step({"w": (33, 17)}, ns_steps=1, **EVERYTHING),
    "on a sphere, at random": lambda: step(
        {"w": (32, 64)}, torch.bfloat16, ns_steps=1, hyperball=True, stochastic_rounding=True
    ),
    "float16 at random": lambda: step({"w": (32, 64)}, torch.float16, ns_steps=1),
    "bfloat16 table": lambda: step({"embed": (128256, 4096), "norm": (4096,)}, torch.bfloat16),
    "ragged AdamW": lambda: step(
        {"bias": (33,)},
        torch.float16,
        adam_dtype="bfloat16",
        adam_weight_decay=0.1,
        adam_eps_root=1e-8,
        **dict.fromkeys(["master_weights", "cautious_weight_decay", "capturable"], True),
    ),
    "int8": lambda: step({"w": (32, 4096)}, torch.bfloat16, ns_steps=1, momentum_dtype="int8"),
    "bfloat16": lambda: product((8, 4096, 4096), torch.bfloat16, transposed=True),
    "small": lambda: product((64, 256, 256), torch.float16, transposed=True),
    "every form": every_form,
    "float32": lambda: product((2, 768, 3072), torch.float32),
    "constants": lambda: product((1, 1, 1), torch.float16),
}


def main(backend, arch):
    target = (
        GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64)
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    found = {}

    def compile_only(kernel, programs, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=(programs,), **options, enable_fp_fusion=True)
        assert compiled.asm["cubin" if backend == "cuda" else "hsaco"]
        found[case, compiled.hash] = {
            "case": case,
            "kernel": kernel.fn.__name__,
            "form": [options.get(name) for name in tuning.Tiles._fields],
            "spilled": spilled_bytes(compiled.asm["cubin"]) if backend == "cuda" else 0,
            "shared": compiled.metadata.shared,
            "code": compiled.asm["ptx" if backend == "cuda" else "amdgcn"],
        }

    card = f"sm_{arch}" if backend == "cuda" else arch
    with (
        mock.patch.multiple(launch, launch=compile_only, check_supported=mock.DEFAULT),
        mock.patch.object(devices, "architecture", return_value=card),
    ):
        for case in CASES:
            CASES[case]()
    json.dump(list(found.values()), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
