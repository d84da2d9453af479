"""Many separate layers go in batches that take turns, which changes no update and bounds memory."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from benchmarks import jax_unscanned
from benchmarks.hlo import measure
from benchmarks.jax_mesh import LAYOUTS, ONE_DEVICE, OURS, PEER, step_cost
from muon_jax.backends import stacking
from muon_jax.distributed import device
from muon_parity.oracle import Rule
from tests.jax_twin.support import STACK, Leaf, Trial, assert_close, make_mesh
from tests.variant_cases import ALONE

slow = pytest.mark.slow
each_program = pytest.mark.parametrize("in_place", [True, False], ids=["in place", "update alone"])


def layers(count, **block):
    return {f"blocks.{i}.{name}": leaf for i in range(count) for name, leaf in block.items()}


def test_small_layers_in_several_batches():
    Trial(layers(11, up=Leaf((48, 160)))).run(steps=1)


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_small_layers_of_every_form(dtype):
    leaves = layers(
        23,
        fused=Leaf((64, 96), rule=Rule(inputs=0, outputs=1, split=(64, 16, 16))),
        down=Leaf((96, 64)),
        as_in_torch=Leaf((64, 64), rule=Rule(inputs=1, outputs=0)),
        experts=Leaf((3, 64, 16), rule=STACK),
    )
    trial = Trial(leaves | {"lone": Leaf((64, 200))}, ns_dtype=dtype)
    trial.run(limit=2e-5 if dtype == "float32" else 2e-2)


@slow
def test_enough_small_layers_to_fill_every_lane():
    Trial(layers(67, up=Leaf((64, 256)))).run(steps=1)


@slow
def test_small_layers_under_vmap_and_grad():
    trial = Trial(layers(9, up=Leaf((48, 160))))
    tx, grads = trial.muon(), trial.draw()

    def update(first):
        return tx.update(grads | {"blocks.0.up": first}, tx.init(trial.params), trial.params)[0]

    first = grads["blocks.0.up"]
    mapped = jax.jit(jax.vmap(update))(np.stack([first[::-1], first]))
    assert_close({name: x[1] for name, x in mapped.items()}, trial.oracle.step(grads))

    alone, weights = muon_jax.muon(**trial.options), first[::-1]
    lone = {"up": trial.params["blocks.0.up"]}
    slopes = (
        jax.jit(jax.grad(lambda x, f=f: (f(x) * weights).sum()))(first)
        for f in (
            lambda x: sum(update(x).values()),
            lambda x: alone.update({"up": x}, alone.init(lone), lone)[0]["up"],
        )
    )
    assert_close(*({"slope": x} for x in slopes))


@slow
@pytest.mark.parametrize("options", [{}, ALONE["int8 wire"] | ALONE["diagnostics"]], ids=str)
def test_a_large_kind_travels_in_several_loads(options, monkeypatch):
    monkeypatch.setattr(device, "_CPU_LOAD", 400)
    monkeypatch.setattr(stacking, "LARGE", 1)
    up, down = (
        Leaf((6, 14), P("fsdp"), dtype=np.float64),
        Leaf((14, 6), P("fsdp"), dtype=np.float64),
    )
    with jax.enable_x64():
        trial = Trial(layers(21, up=up) | layers(10, down=down), make_mesh(fsdp=2), **options)
        tx = trial.muon()
        state = tx.init(trial.params)
        step = jax.jit(tx.update).lower(trial.params, state, trial.params).compile()
        trial.step(step, state, limit=1e-10)
    assert measure(step).collectives["all-to-all"] >= 2 * (3 + 2)


@slow
@pytest.mark.codegen
@each_program
def test_narrow_layers_need_at_most_twice_optaxs_temporaries(in_place):
    shapes = jax_unscanned.NARROW["48 layers of 64 x 64"]
    ours, peer = (step_cost(x, shapes, ONE_DEVICE, in_place=in_place) for x in (OURS, PEER))
    assert ours.temp_bytes <= 2 * peer.temp_bytes


@slow
@pytest.mark.codegen
def test_llamas_mlps_on_eight_devices_need_at_most_twice_optaxs_temporaries():
    shapes = jax_unscanned.LARGE["Llama-3-8B's MLPs"]
    ours, peer = (step_cost(x, shapes, LAYOUTS["FSDP"], in_place=False) for x in (OURS, PEER))
    assert ours.temp_bytes <= 2 * peer.temp_bytes


@slow
def test_small_experts_that_each_device_holds_whole():
    Trial(layers(9, experts=Leaf((4, 48, 80), P("expert"), STACK)), make_mesh(expert=2)).run(
        steps=1
    )
