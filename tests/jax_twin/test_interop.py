"""Saving and loading in JAX alone: chains, meshes and processes."""

import functools
import os
import pathlib
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import muon_jax
from muon_jax import interop, state
from muon_jax.params import tree
from tests.core import interop_sample as sample
from tests.jax_twin.support import make_mesh

OPTIONS = {"ns_steps": 1, "weight_decay": 0.1}
RATE = optax.linear_schedule(0.1, 0.01, 10)
muon = functools.partial(muon_jax.muon, **OPTIONS)
save = functools.partial(interop.save, options=OPTIONS)
load = functools.partial(interop.load, options=OPTIONS)


def draw(seed):
    rng = np.random.default_rng(seed)
    return {"kernel": rng.random((8, 4), np.float32), "bias": rng.random(4, np.float32)}


def assert_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def stepper(tx):
    @jax.jit
    def step(params, opt_state, grads):
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def advance(run, steps):
        for seed in steps:
            run = step(*run, draw(seed))
        return run

    return advance, step


@pytest.mark.parametrize("path", sample.FILES, ids=lambda path: path.stem)
def test_every_version_loads(path):
    expected, options = sample.in_jax(), sample.OPTIONS | {"rules": sample.JAX_RULES}
    shapes = {
        name: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16 if name == "norm.scale" else x.dtype)
        for (name, slot), x in expected.items()
        if slot == "weight"
    }
    params = unflatten_dict(shapes, sep=".")
    blank = jax.eval_shape(muon_jax.muon(0.1, **options).init, params)
    params, loaded = interop.load(path, params, blank, options=options)
    assert (loaded.count, loaded.skipped) == (sample.STEP, sample.SKIPPED)
    actual = {(name, "weight"): x for name, x in tree.arrays(params).items()}
    actual |= {(n, s): x for n, slots in state.by_name(loaded).items() for s, x in slots.items()}
    assert_equal({key: np.asarray(x, np.float32) for key, x in actual.items()}, expected)


def half_precision_run(dtype):
    """Its weights move by more than their size, so rounding leaves some off their masters."""
    rng = np.random.default_rng(0)
    start, *grads = ({"kernel": x} for x in rng.standard_normal((6, 64, 64)).astype(dtype))
    start["kernel"] *= dtype(1e-3)
    tx = muon(0.01, master_weights=True)
    _, step = stepper(tx)
    blank = start, tx.init(start)
    return blank, functools.reduce(lambda run, g: step(*run, g), grads[:3], blank), step, grads[3:]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_run_with_master_weights_resumes_bit_for_bit(dtype, tmp_path):
    blank, run, step, grads = half_precision_run(dtype)
    assert (run[1].master["kernel"].astype(dtype) != run[0]["kernel"]).any()
    options = OPTIONS | {"master_weights": True}
    save(tmp_path / "run", *run, options=options)
    resumed = load(tmp_path / "run", *blank, options=options)
    assert_equal(resumed, run)
    for grad in grads:
        run, resumed = step(*run, grad), step(*resumed, grad)
    assert_equal(resumed, run)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_float32_model_gets_no_master_that_is_out_of_date(dtype, tmp_path):
    _, (params, opt_state), _, _ = half_precision_run(dtype)
    weight, master = np.array(params["kernel"]), np.array(opt_state.master["kernel"])
    weight[0] = -1
    half_way = 1 + np.float32([1, 3]) * np.float32(jnp.finfo(dtype).eps) / 2
    master[1, :2], weight[1, :2] = half_way, half_way.astype(dtype)
    opt_state = opt_state._replace(master={"kernel": master})
    options = OPTIONS | {"master_weights": True}
    save(tmp_path / "run", {"kernel": weight}, opt_state, options=options)
    wide = {"kernel": np.zeros((64, 64), np.float32)}
    loaded, _ = load(tmp_path / "run", wide, muon(0.1).init(wide))
    expected = np.where(master.astype(dtype) == weight, master, np.float32(weight))
    assert_equal(loaded["kernel"], expected)


def test_a_changed_byte_is_refused(tmp_path):
    run = draw(0), muon(0.1).init(draw(0))
    save(path := tmp_path / "run", *run)
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="checksum"):
        load(path, *run)


def injected():
    return optax.inject_hyperparams(lambda rate: muon(rate))(RATE)


LABELS = {"kernel": "a", "bias": "b"}
CHAINS = {
    "chain": optax.chain(optax.clip(0.5), muon(RATE), optax.scale_by_schedule(RATE)),
    "decay schedule": optax.chain(optax.add_decayed_weights(RATE), muon(0.1)),
    "inject": optax.apply_if_finite(injected(), 3),
    "multi steps": optax.MultiSteps(injected(), lambda step: 2 - (step > 1)),
    "partition": optax.partition({"a": injected(), "b": optax.set_to_zero()}, LABELS),
    "two muons": optax.partition({"a": muon(RATE), "b": muon(0.3)}, LABELS),
}


@pytest.mark.filterwarnings("error", "ignore:Muon found no matrix")
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_carries_on_from_the_right_step(name, tmp_path):
    tx = CHAINS[name]
    advance, _ = stepper(tx)
    middle = advance((draw(0), tx.init(draw(0))), range(4))
    save(tmp_path / "run", *middle)
    used = advance((draw(9), tx.init(draw(9))), range(1))
    resumed = load(tmp_path / "run", *used)
    assert_equal(advance(resumed, range(4, 7)), advance(middle, range(4, 7)))


def test_schedules_outside_muon_count_skipped_steps(tmp_path):
    tx = optax.chain(muon(RATE, skip_nonfinite=True), optax.scale_by_schedule(RATE))
    (advance, step), start = stepper(tx), (draw(0), tx.init(draw(0)))
    run = step(*advance(start, range(2)), jax.tree.map(lambda x: x * np.inf, draw(0)))
    save(tmp_path / "run", *run)
    assert (run[1][0].count, run[1][1].count) == (2, 3)
    assert_equal(load(tmp_path / "run", *start), run)


def test_what_a_file_would_lose_is_reported(tmp_path):
    params, accumulating = draw(0), optax.MultiSteps(muon(0.1), 2)
    midway = accumulating.init(params)._replace(mini_step=np.int32(1))
    with pytest.raises(ValueError, match="Save when mini_step is 0"):
        save(tmp_path / "run", params, midway)
    with pytest.warns(UserWarning, match=r"2 arrays of other transformations.*\[1\]\.ema"):
        save(tmp_path / "run", params, optax.chain(muon(0.1), optax.ema(0.9)).init(params))
    outside = optax.chain(accumulating, optax.scale_by_schedule(RATE))
    with pytest.warns(UserWarning, match="the count of ScaleByScheduleState"):
        load(tmp_path / "run", params, outside.init(params))


def test_arguments_that_do_not_belong_together(tmp_path):
    path, params = tmp_path / "run", draw(0)
    opt_state = muon(0.1).init(params)
    with pytest.raises(ValueError, match=r"holds no muon_jax\.MuonState"):
        save(path, params, optax.sgd(0.1).init(params))
    with pytest.raises(ValueError, match="more than one MuonState"):
        save(path, params, (opt_state, opt_state))
    with pytest.raises(ValueError, match="'kernel' lacks its normuon"):
        save(path, params, opt_state, options={"normuon": True})
    with pytest.raises(ValueError, match="the rule 'muon' for 'kernel'"):
        save(path, params, opt_state, options={"rules": {"kernel": "adamw"}})
    with pytest.raises(TypeError, match="Did you mean momentum"):
        save(path, params, opt_state, options={"beta": 0.9})
    with pytest.raises(ValueError, match=r"'kernal', which matches no JAX name.*'kernel'"):
        save(path, params, opt_state, names={"kernal": "weight"})
    assert not list(tmp_path.iterdir())


def test_the_nnx_optimizer(nnx, tmp_path):
    def build(seed):
        model = nnx.Linear(8, 4, rngs=nnx.Rngs(seed))
        tx = optax.chain(muon(0.1, normuon=True), optax.scale_by_schedule(RATE))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sin(m(jnp.eye(8))).sum())(model))

    (model, optimizer), (other, resumed) = build(0), build(1)
    keywords = {"options": OPTIONS | {"normuon": True}}
    train(model, optimizer)
    save(tmp_path / "run", nnx.state(model, nnx.Param), optimizer.opt_state, **keywords)
    params = nnx.state(other, nnx.Param)
    params, resumed.opt_state = load(tmp_path / "run", params, resumed.opt_state, **keywords)
    nnx.update(other, params)
    train(model, optimizer)
    train(other, resumed)
    assert_equal(nnx.state(other), nnx.state(model))


def sharded(params, mesh):
    def put(x):
        sharding = NamedSharding(mesh, P(*mesh.axis_names[: x.ndim]))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, params)


def used_state(params):
    blank = jax.eval_shape(muon(0.1).init, params)
    return jax.tree.map(lambda x: np.arange(3, x.size + 3, dtype=x.dtype).reshape(x.shape), blank)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_result_is_sharded_like_the_arguments(kind, tmp_path):
    saved = draw(0), used_state(draw(0))
    save(tmp_path / "run", *saved)
    mesh = make_mesh(kind, a=4, b=2)
    params = sharded(draw(1), mesh)
    templates = [blank := (params, muon(0.1).init(params))]
    with jax.set_mesh(mesh):
        if kind == AxisType.Explicit:
            templates.append(jax.eval_shape(lambda run: run, blank))
        for template in templates:
            loaded = load(tmp_path / "run", *template)
            assert_equal(loaded, saved)
            for x, y in zip(jax.tree.leaves(loaded), jax.tree.leaves(blank), strict=True):
                assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        save(tmp_path / "again", *loaded)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "run").read_bytes()


def test_saving_holds_one_tensor_at_a_time_on_the_host(tmp_path):
    kernel = np.ones((512, 512), np.float32)
    params = sharded({f"w{i}": kernel for i in range(8)}, make_mesh(a=4, b=2))
    opt_state = muon(0.1).init(params)
    tracemalloc.start()
    try:
        save(tmp_path / "run", params, opt_state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kernel.nbytes < peak < 2 * kernel.nbytes


@pytest.mark.slow
def test_two_processes_load_save_and_fail_together(tmp_path):
    save(tmp_path / "one", draw(0), used_state(draw(0)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "no_proxy": "*"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, address, str(rank), tmp_path],
            cwd=pathlib.Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


def work(address, rank, folder):
    # Gloo would listen on whatever the host's name resolves to, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    params = sharded(draw(1), make_mesh(host=2, chip=2))
    blank = params, muon(0.1).init(params)
    with pytest.raises((ValueError, FileNotFoundError), match="absent"):
        load(f"{folder}/{'absent' if rank == '1' else 'one'}", *blank)
    loaded = load(f"{folder}/one", *blank)
    assert not loaded[1].momentum["kernel"].is_fully_addressable
    with pytest.raises((ValueError, FileNotFoundError), match="absent"):
        save(f"{folder}/absent/run", *loaded)
    save(f"{folder}/two", *loaded)
    assert os.path.exists(f"{folder}/two")
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(*sys.argv[1:])
