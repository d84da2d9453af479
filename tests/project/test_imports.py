"""Each package imports only what its own extra installs."""

import ast
import sys

import pytest

from tests.project.support import ROOT, run

CORE = {"numpy", "muon_core"}
JAX = CORE | {"muon_jax", "jax", "optax", "safetensors"}
TORCH = CORE | {"muon_torch", "torch", "safetensors"}
# The first match wins. Optional parts may use more, and their package loads them only on request.
ALLOWED = {
    "muon_core/": CORE,
    "muon_jax/": JAX | {"flax"},  # only when it is handed a Flax module
    "muon_torch/hf/": TORCH | {"transformers", "accelerate"},
    "muon_torch/triton_kernel.py": TORCH | {"triton"},
    "muon_torch/": TORCH,
    "muon_parity/oracle.py": {"numpy"},
}


def imports(path):
    """The packages that a file imports anywhere, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(path.relative_to(ROOT).parts[0] if node.level else node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_source_files_import_only_their_own_dependencies():
    strays = {}
    for path in ROOT.glob("muon_*/**/*.py"):
        name = path.relative_to(ROOT).as_posix()
        if part := next((part for part in ALLOWED if name.startswith(part)), None):
            strays[name] = imports(path) - ALLOWED[part]
    assert all(any(name.startswith(part) for name in strays) for part in ALLOWED)
    assert {name: extra for name, extra in strays.items() if extra} == {}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("muon_core.planner", set()),
        ("muon_parity.cli", set()),
        ("muon_jax", {"jax"}),
        ("muon_torch", {"torch"}),
    ],
)
def test_an_import_loads_no_other_framework(module, expected):
    loaded = set(run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").split())
    optional = {"flax", "equinox", "transformers", "accelerate", "muon_torch.triton_kernel"}
    assert loaded & {"jax", "torch", *optional} == expected
