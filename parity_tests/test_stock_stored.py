"""Runs that had whole matrices in stock attention and recurrent layers go on as they were."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import muon_jax
import muon_torch
import muon_torch.interop
from parity_tests import write_stored as run
from parity_tests.support import GAUSSIAN, assert_close

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / "stored" / f"release_{n}" for n in (1, 2)], ids=["1", "2"]
)


def assert_as_recorded(updates, path):
    assert_close([updates], [dict(np.load(path))], GAUSSIAN)


@pytest.mark.filterwarnings("error", "ignore:.*gate_up_proj")
@pytest.mark.parametrize("with_saved_rules", [False, True])
def test_a_state_dict(folder, with_saved_rules):
    model, saved = run.torch_model(), torch.load(folder / "state_dict.pt", weights_only=True)
    rules = muon_torch.saved_rules(saved) if with_saved_rules else None
    optimizer = muon_torch.Muon(model, run.RATE, rules=rules)
    optimizer.load_state_dict(saved)
    assert_as_recorded(run.torch_step(model, optimizer, 2), folder / "torch.npz")


def test_an_interop_file_under_its_saved_rules(folder):
    model, path = run.torch_model(), folder / "run.safetensors"
    with pytest.raises(ValueError, match="saved_rules"):
        muon_torch.interop.load(path, muon_torch.Muon(model, run.RATE))
    optimizer = muon_torch.Muon(model, run.RATE, rules=muon_torch.saved_rules(path))
    muon_torch.interop.load(path, optimizer)
    assert_as_recorded(run.torch_step(model, optimizer, 2), folder / "torch.npz")


def test_a_pickled_transformation(folder):
    transformation, state = pickle.loads((folder / "gru.pickle").read_bytes())
    assert_as_recorded(run.jax_step(run.nnx_gru(), transformation, state, 2)[0], folder / "gru.npz")


def test_a_jax_state_with_the_rule_that_keeps_a_cell_whole(folder):
    _, state = pickle.loads((folder / "gru.pickle").read_bytes())
    rules = muon_jax.saved_rules(state, {"*dense_[ih].kernel": muon_jax.Matrix()})
    updates, _ = run.jax_step(run.nnx_gru(), muon_jax.muon(run.RATE, rules=rules), state, 2)
    assert_as_recorded(updates, folder / "gru.npz")


def test_a_single_key_head_keeps_its_rule_under_saved_rules(folder):
    _, state = pickle.loads((folder / "attention.pickle").read_bytes())
    transformation = muon_jax.muon(run.RATE, rules=muon_jax.saved_rules(state))
    updates, _ = run.jax_step(run.one_key_head(), transformation, state, 2)
    assert_as_recorded(updates, folder / "attention.npz")
