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

from muon_torch import Matrix, Muon
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.products import symmetric_product


def step(shapes, dtype=torch.float32, **options):
    params = {
        name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()
    }
    for param in params.values():
        param.requires_grad_().grad = torch.empty_like(param)
    Muon(params, weight_decay=0.1, ns_kernel="triton", **options).step()


def product(shape, dtype, transposed=False):
    x = torch.empty(shape, dtype=dtype, device="meta")
    x = x.mT if transposed else x
    symmetric_product(x, x, x.new_empty(*x.shape[:2], x.shape[1]), alpha=2.0, beta=-4.0)


EVERYTHING = {
    "dtype": torch.bfloat16,
    "ns_dtype": "bfloat16",
    "rules": {"w": Matrix(inputs=0, outputs=1, split=(11, 6))},
    **dict.fromkeys(["master_weights", "normuon", "cautious_weight_decay", "capturable"], True),
}
CASES = {
    "llama": lambda: step({"up": (14336, 4096), "down": (4096, 14336)}),
    "ragged, with every option": lambda: step({"w": (33, 17)}, ns_steps=1, **EVERYTHING),
    "on a sphere, at random": lambda: step(
        {"w": (32, 64)}, torch.bfloat16, ns_steps=1, hyperball=True, stochastic_rounding=True
    ),
    "float16 at random": lambda: step({"w": (32, 64)}, torch.float16, ns_steps=1),
    "bfloat16": lambda: product((2, 768, 768), torch.bfloat16, transposed=True),
    "small": lambda: product((2, 256, 256), torch.float16, transposed=True),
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
            "shared": compiled.metadata.shared,
            "code": compiled.asm["ptx" if backend == "cuda" else "amdgcn"],
        }

    with mock.patch.multiple(launch, launch=compile_only, check_supported=mock.DEFAULT):
        for case in CASES:
            CASES[case]()
    json.dump(list(found.values()), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
