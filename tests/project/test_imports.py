"""Each package imports only what its own extra installs."""

import ast
import graphlib
import sys

import pytest

from tests.project.support import ROOT, run

CORE = {"numpy", "muon_core"}
JAX = CORE | {"muon_jax", "jax", "optax", "safetensors"}
TORCH = CORE | {"muon_torch", "torch", "safetensors"}
# The first match wins. Optional parts may use more, and their package loads them only on request.
ALLOWED = {
    "muon_core/": CORE,
    "muon_jax/backends/triton.py": JAX | {"jax_triton", "muon_kernels"},
    "muon_jax/keras.py": JAX | {"keras"},
    "muon_jax/migrations.py": JAX | {"flax", "orbax", "etils"},  # only for their checkpoints
    "muon_jax/": JAX | {"flax"},  # only when it is handed a Flax module
    "muon_torch/titan.py": TORCH | {"torchtitan"},
    "muon_torch/megatron.py": TORCH | {"megatron"},
    "muon_torch/hf/": TORCH | {"transformers", "accelerate"},
    "muon_torch/backends/triton/": TORCH | {"triton", "muon_kernels"},
    "muon_kernels/": {"triton", "muon_kernels"},
    "muon_torch/": TORCH,
    "muon_parity/oracle.py": {"numpy", "muon_parity"},
    "muon_parity/rounding.py": {"numpy"},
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


def module_graph():
    """For each module, the project's modules that it imports, inside functions and guards too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("muon_*/**/*.py")
    }
    graph = {}
    for module, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                found |= {name if name in paths else node.module for name in inner}
        graph[module] = found & paths.keys()
    return graph


def test_the_oracle_shares_nothing_with_the_twins():
    assert module_graph()["muon_parity.oracle"] == {"muon_parity.rounding"}


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "modules"])
def test_imports_run_one_way(depth):
    def node(module):
        return ".".join(module.split(".")[:depth])

    sorter = graphlib.TopologicalSorter()
    for module, imported in module_graph().items():
        sorter.add(node(module), *{*map(node, imported)} - {node(module)})
    order = list(sorter.static_order())  # It raises on a cycle.
    assert order.index("muon_core.options") < order.index("muon_torch.step")


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("muon_core.distributed.planner", set()),
        ("muon_parity.cli", set()),
        ("muon_jax", {"jax"}),
        ("muon_torch", {"torch"}),
    ],
)
@pytest.mark.slow
def test_an_import_loads_no_other_framework(module, expected):
    loaded = set(run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").split())
    optional = {"flax", "equinox", "transformers", "accelerate", "deepspeed", "muon_kernels"}
    assert loaded & {"jax", "torch", *optional} == expected
