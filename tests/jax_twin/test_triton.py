"""The JAX step with the kernel in Triton's interpreter, behind a stand-in for jax-triton."""

import collections
import dataclasses
import functools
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
from benchmarks.shapes import llama3_8b
from muon_core import tuning
from muon_core.backends import TRITON, Backend
from muon_core.matrix import Matrix, View
from muon_core.options import Options
from muon_jax import backends, first_use
from muon_jax.backends import target
from muon_jax.backends.newton_schulz import orthogonalize_slabs
from muon_parity import gradients
from muon_parity.oracle import orthogonalize, relative_error
from tests.jax_twin.support import STACK, Leaf, Trial, make_mesh

pytestmark = pytest.mark.slow

KERNEL = {"ns_kernel": "triton", "ns_dtype": "float16"}
Described = collections.namedtuple("Described", ["array", "block"])


@pytest.fixture
def launches():
    """Makes the CPU take the Triton back end, and lists the launches that have run."""
    torch = pytest.importorskip("torch", reason="the interpreter takes torch's tensors")
    ran, lock = [], threading.Lock()

    from triton.tools.tensor_descriptor import TensorDescriptor

    def triton_call(*given, kernel, name, out_type, grid, backend_options, **arguments):
        blocks = [x.block if isinstance(x, Described) else None for x in given]

        def launch(*operands):
            out = torch.tensor(np.full(out_type.shape, np.nan, out_type.dtype))
            tensors = [x if x is None else torch.tensor(np.array(x, order="C")) for x in operands]
            pairs = zip(tensors, blocks, strict=True)
            tensors = [TensorDescriptor.from_tensor(x, block) if block else x for x, block in pairs]
            with lock:  # Each device has a thread, and the interpreter has global state.
                kernel[(grid,)](*tensors, out, **arguments)
            ran.append(arguments | {"count": len(out)})
            return out.numpy()

        launch.flops = 2 * grid * arguments["height"] * arguments["width"] * arguments["inner"]
        arrays = (x.array if isinstance(x, Described) else x for x in given)
        return jax.pure_callback(launch, out_type, *arrays)

    stand_in = SimpleNamespace(
        triton_call=triton_call, TensorDescriptor=SimpleNamespace(from_array=Described)
    )
    import triton.runtime.interpreter  # noqa: F401  It must outlive the patch of sys.modules.

    import muon_kernels.symmetric  # noqa: F401

    with (
        mock.patch.object(Backend, "on", lambda self, platform: self),
        mock.patch.dict(backends._implementations),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setitem(sys.modules, "jax_triton", stand_in)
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


@pytest.mark.parametrize("shape", [(264, 520), (520, 264), (264, 301)], ids=str)
def test_wide_tiles_and_bulk_copies_on_ragged_shapes(shape, launches):
    wide = tuning.product("sm_90", 8, 4096, 16, True).tiling
    grad = gradients.real(shape, 1)[0]
    with (
        mock.patch.dict(tuning.TABLE, card=(tuning.Product(0, 0, wide),)),
        mock.patch.object(target, "architecture", return_value="card"),
    ):
        result = jax.jit(lambda x: muon_jax.orthogonalize(x, **KERNEL))(grad)
        assert relative_error(result, orthogonalize(grad)) < 1.5e-2
    odd = shape[1] % 8 > 0  # X X^T is then dense, since one such matrix cannot fill a card.
    assert [(x["width"], x["tma"]) for x in launches] == [(256, True)] * (16 - 2 * odd)


@pytest.mark.parametrize("devices", [1, 2])
def test_matrices_with_one_short_side_share_their_launches(devices, launches):
    shapes = {"up": (40, 16), "down": (16, 40), "square": (16, 16), "other": (8, 40)}
    leaves = {f"{name}{i}": Leaf(x, P("x")) for name, x in shapes.items() for i in range(2)}
    trial = Trial(leaves, make_mesh(x=devices), ns_method="gram", **KERNEL)
    tx = trial.muon()
    with jax.set_mesh(trial.mesh):
        trial.step(jax.jit(tx.update), tx.init(trial.params), limit=2e-2)
    assert {x["count"] for x in launches if x["beta"] and x["size"] == 16} == {6 // devices}


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_stack_of_several_chunks_at_any_scale(scale, launches):
    x = gradients.gaussian((8, 24), 5)
    three = dataclasses.replace(TRITON, workspace=3 * 2 * 8 * (2 * 24 + 5 * 8))
    backends._implementations[three] = backends.of(TRITON)
    iteration = dataclasses.replace(Options(ns_dtype="float16").iteration(), backend=three)
    rest = [View.of("", x.shape, Matrix(2, 1))], 1e-37, iteration, "gpu"
    (result,) = jax.jit(lambda x: orthogonalize_slabs([x], *rest))(scale * x)
    assert relative_error(result, orthogonalize(x)) < 6e-3
    assert {launch["count"] for launch in launches} == {3, 2}


def flops(jaxpr):
    """Counts XLA's products, and the tiles of the stand-in for the kernel."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (axis,), _ = step.params["dimension_numbers"][0]
            total += 2 * step.outvars[0].aval.size * step.invars[0].aval.shape[axis]
        elif step.primitive.name == "pure_callback":
            total += step.params["callback"].callback_func.flops
        inner = (getattr(x, "jaxpr", x) for x in step.params.values())
        total += step.params.get("length", 1) * sum(flops(x) for x in inner if hasattr(x, "eqns"))
    return total


def test_llama_3_8b_takes_at_most_2_percent_more_flops_than_gram_newton_schulz(launches):
    from benchmarks.triton_counts import peer_flops, same_tiles

    shapes = llama3_8b()
    slabs = [jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in shapes.values()]
    views = [View.of("", shape[::-1], Matrix(0, 1)) for shape in shapes.values()]
    rest = views, 1e-15, Options().iteration("triton"), "gpu"
    with same_tiles() as card, mock.patch.object(target, "architecture", return_value=card):
        traced = jax.make_jaxpr(lambda slabs: orthogonalize_slabs(slabs, *rest))(slabs)
        assert 1 <= flops(traced.jaxpr) / peer_flops(shapes, card) <= 1.02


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
        found = {(x["height"], x["by_columns"], x["dense"] == 16, not x["beta"]) for x in candidate}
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
        mock.patch.object(tuning.Tiles, "programs", return_value=0),
        pytest.warns(UserWarning, match="takes the plain back end.*differs"),
    ):
        assert "callback" not in traced_step({"w": Leaf((8, 24))}).as_text()


def test_one_of_several_processes_raises_and_does_not_fall_back_alone(candidate):
    with (
        mock.patch.object(tuning.Tiles, "programs", return_value=0),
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


def test_so_can_one_in_half_precision_and_it_can_be_mapped(launches):
    x, weights = gradients.gaussian((8, 24), 2), gradients.gaussian((8, 24), 1, 1)[0]

    def run(ns_kernel, ns_dtype):
        options = {"ns_kernel": ns_kernel, "ns_dtype": ns_dtype, "ns_steps": 2, "ns_method": "gram"}
        each = functools.partial(muon_jax.orthogonalize, **options)
        gradient = jax.grad(lambda x: (each(x) * weights).sum())
        return [jax.jit(jax.vmap(function))(x) for function in (each, gradient)]

    for ours, plain in zip(run("triton", "float16"), run("plain", "float32"), strict=True):
        assert relative_error(ours, plain) < 1e-2
    assert launches


def test_zeros_stay_zeros_and_eps_bounds_the_norm(launches):
    x = gradients.gaussian((8, 24), 2) * np.float32([0, 1e-3])[:, None, None]
    result = jax.jit(lambda x: muon_jax.orthogonalize(x, eps=1.0, ns_steps=1, **KERNEL))(x)
    assert not result[0].any()
    assert relative_error(result[1], 3.4445 * x[1]) < 2e-3


def test_auto_on_a_cpu_is_plain_and_checks_nothing():
    x, options = gradients.gaussian((8, 24), 1)[0], {"ns_steps": 1, "ns_dtype": "float16"}
    with mock.patch.object(first_use, "_triton_works", side_effect=AssertionError):
        auto = muon_jax.orthogonalize(x, **options)
    np.testing.assert_array_equal(auto, muon_jax.orthogonalize(x, ns_kernel="plain", **options))


def test_without_jax_triton_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.raises(ValueError, match=r"muon-twins\[jax-triton\]"):
        backends.of(TRITON)
