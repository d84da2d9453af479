"""What only a GPU can show of the JAX twin, and of the two twins together."""

import importlib.util

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_parity import gradients
from muon_parity.checks import HALF_LIMITS
from muon_parity.oracle import orthogonalize, relative_error
from tests.jax_twin.support import BIAS, Leaf, Trial, make_mesh

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:ns_kernel")]

needs_jax_triton = pytest.mark.skipif(
    not importlib.util.find_spec("jax_triton"), reason="jax-triton needs Python 3.12 and Triton 3.7"
)
KERNELS = pytest.mark.parametrize(
    "ns_kernel", ["plain", "auto", pytest.param("triton", marks=needs_jax_triton)]
)
LEAVES = {
    "up": Leaf((768, 3072), P("fsdp")),
    "square": Leaf((768, 768), P(None, "fsdp")),
    "ragged": Leaf((1000, 517), P("fsdp")),
    "bias": Leaf((768,), P(), BIAS),
}


@pytest.fixture(autouse=True)
def on_a_gpu():
    assert jax.default_backend() == "gpu"


@KERNELS
@pytest.mark.parametrize("cards", [1, 2])
def test_steps_match_the_oracle(ns_kernel, cards):
    if jax.device_count() < cards:
        pytest.skip("needs two cards")
    trial = Trial(LEAVES, make_mesh(fsdp=cards), ns_kernel=ns_kernel, ns_coefficients="original")
    tx = trial.muon()
    update, state = jax.jit(tx.update), tx.init(trial.params)
    with jax.set_mesh(trial.mesh):
        for _ in range(2):
            state = trial.step(update, state, limit=HALF_LIMITS["float16"])


@KERNELS
def test_the_twins_agree_on_real_gradients(ns_kernel, capsys):
    import torch

    import muon_torch

    grad = gradients.real((768, 3072), 1)[0]
    ours = np.asarray(muon_jax.orthogonalize(grad, ns_kernel=ns_kernel))
    twins = muon_torch.orthogonalize(torch.tensor(grad).cuda(), ns_kernel=ns_kernel).cpu().numpy()
    assert max(relative_error(x, orthogonalize(grad)) for x in (ours, twins)) < 5e-2
    with capsys.disabled():
        bits = np.log2(1 + relative_error(ours, twins) / np.finfo(np.float16).eps)
        print(f"\n{ns_kernel}: the twins differ in about the last {bits:.1f} bits of float16")
