"""The JAX step with the kernel in Triton's interpreter, behind a stand-in for jax-triton."""

import re
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_core.backends import TRITON, Backend
from muon_jax import backends, first_use
from muon_parity import gradients
from muon_parity.oracle import orthogonalize, relative_error
from tests.jax_twin.support import STACK, Leaf, Trial, make_mesh

pytestmark = pytest.mark.slow

KERNEL = {"ns_kernel": "triton", "ns_dtype": "float16"}


@pytest.fixture
def launches():
    """Makes the CPU take the Triton back end, and lists the launches that have run."""
    torch = pytest.importorskip("torch", reason="the interpreter takes torch's tensors")
    ran, lock = [], threading.Lock()

    def triton_call(a, b, c, *, kernel, name, out_type, grid, backend_options, **arguments):
        def launch(*operands):
            out = torch.tensor(np.full(out_type.shape, np.nan, out_type.dtype))
            tensors = [x if x is None else torch.tensor(np.array(x, order="C")) for x in operands]
            with lock:  # Each device has a thread, and the interpreter has global state.
                kernel[(grid,)](*tensors, out, **arguments)
            ran.append(arguments)
            return out.numpy()

        return jax.pure_callback(launch, out_type, a, b, c)

    import triton.runtime.interpreter  # noqa: F401  It must outlive the patch of sys.modules.

    import muon_kernels.symmetric  # noqa: F401

    with (
        mock.patch.object(Backend, "on", lambda self, platform: self),
        mock.patch.dict(backends._implementations),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setitem(sys.modules, "jax_triton", SimpleNamespace(triton_call=triton_call))
        yield ran
    sys.modules.pop("muon_jax.backends.triton", None)
    jax.clear_caches()


@pytest.mark.parametrize("shape", [(40, 100), (100, 40), (48, 48)], ids=str)
def test_real_gradients(shape, launches):
    grad = gradients.real(shape, 1)[0]
    result = jax.jit(lambda x: muon_jax.orthogonalize(x, **KERNEL))(grad)
    assert relative_error(result, orthogonalize(grad)) < 1e-2
    assert any(launch["by_columns"] for launch in launches) == (shape[0] > shape[1])


def test_a_step_on_a_mesh(launches):
    leaves = {
        "up": Leaf((12, 40), P("fsdp", "tp")),
        "experts": Leaf((2, 20, 6), P("fsdp", "tp"), STACK),
    }
    trial = Trial(leaves, make_mesh(fsdp=2, tp=2), **KERNEL)
    tx = trial.muon()
    with jax.set_mesh(trial.mesh):
        trial.step(jax.jit(tx.update), tx.init(trial.params), limit=6e-3)
    assert launches


def test_xla_fuses_the_stages_around_the_kernel(launches):
    trial = Trial({"w": Leaf((32, 256))}, **KERNEL, ns_steps=1)
    tx = trial.muon()

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    text = (
        jax.jit(step).lower(trial.params, tx.init(trial.params), trial.params).compile().as_text()
    )
    whole = r"= \w+\[(?:1,)?(?:32,256|256,32)\]\S* ([\w-]+)\((.*)"
    passes = [x for x in re.findall(whole, text[text.index("ENTRY") :]) if x[0] != "parameter"]
    assert {kind for kind, _ in passes} <= {"fusion", "dot"}
    assert len(passes) <= 8  # Two advance, three normalize, two for Q X, and one apply.
    assert sum("%params" in operands for _, operands in passes) == 1


@pytest.fixture
def candidate(launches):
    """Makes "auto" take the CPU for a card, and forgets earlier checks."""
    first_use._triton_works.cache_clear()
    first_use._fault.cache_clear()
    with mock.patch.object(first_use, "is_candidate", return_value=True):
        yield launches
    first_use._triton_works.cache_clear()
    first_use._fault.cache_clear()


def traced_step(leaves, **options):
    trial = Trial(leaves, ns_dtype="float16", **options)
    tx = trial.muon()
    return jax.jit(tx.update).lower(trial.params, tx.init(trial.params), trial.params)


@pytest.mark.parametrize(
    ("devices", "options"), [(1, {"ns_method": "gram"}), (2, {}), (2, {"dion_fraction": 0.5})]
)
def test_by_default_the_check_runs_each_kind_of_kernel_in_the_step(devices, options, candidate):
    def kinds():
        found = {(x["tile"], x["by_columns"], x["dense"] == 16, not x["beta"]) for x in candidate}
        candidate.clear()
        return found

    leaves = {"up": Leaf((48, 80), P("x")), "down": Leaf((21, 9))}
    trial = Trial(leaves, make_mesh(x=devices), ns_dtype="float16", **options)
    tx = trial.muon()
    state, update = tx.init(trial.params), jax.jit(tx.update)
    with jax.set_mesh(trial.mesh):
        update.eval_shape(trial.params, state, trial.params)
        checked = kinds()
        trial.step(update, state, limit=1e-2)
    assert set() < kinds() <= checked


def test_a_wrong_kernel_is_left_out_with_a_warning(candidate):
    with (
        mock.patch("muon_kernels.symmetric.tile_count", return_value=0),
        pytest.warns(UserWarning, match="takes the plain back end.*differs"),
    ):
        assert "callback" not in traced_step({"w": Leaf((8, 24))}).as_text()


def test_one_of_several_processes_raises_and_does_not_fall_back_alone(candidate):
    with (
        mock.patch("muon_kernels.symmetric.tile_count", return_value=0),
        mock.patch.object(jax, "process_count", return_value=2),
        pytest.raises(ValueError, match=r"differs.*ns_kernel='plain'"),
    ):
        traced_step({"w": Leaf((8, 24))})


def test_a_step_with_the_kernel_can_be_differentiated(launches):
    x, weights = gradients.gaussian((8, 24), 2)

    def gradient(ns_kernel):
        options = {"ns_kernel": ns_kernel, "ns_dtype": "float32", "ns_steps": 2}
        return jax.jit(jax.grad(lambda x: (muon_jax.orthogonalize(x, **options) * weights).sum()))

    assert relative_error(gradient("triton")(x), gradient("plain")(x)) < 1e-4
    assert launches


def test_auto_on_a_cpu_is_plain_and_checks_nothing():
    x, options = gradients.gaussian((8, 24), 1)[0], {"ns_steps": 1, "ns_dtype": "float16"}
    with mock.patch.object(first_use, "_triton_works", side_effect=AssertionError):
        auto = muon_jax.orthogonalize(x, **options)
    np.testing.assert_array_equal(auto, muon_jax.orthogonalize(x, ns_kernel="plain", **options))


def test_without_jax_triton_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.raises(ValueError, match=r"muon-twins\[jax-triton\]"):
        backends.of(TRITON)
