"""A rule changes only what it matches, and a file brings its routing and factors to either twin."""

import jax
import numpy as np
import pytest
import torch

import muon_jax
import muon_jax.interop
import muon_torch
import muon_torch.interop
from muon_parity.oracle import Oracle, Rule, relative_error
from tests.release import in_jax, problem, rerouted

WIDTHS = {"fc1": (784, 256), "fc2": (256, 256), "fc3": (256, 10)}
OPTIONS = {"ns_dtype": "float32", "ns_steps": 1}


def in_torch(weights, grads):
    params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in weights.items()}
    for name, param in params.items():
        param.grad = torch.tensor(grads[name])
    muon_torch.Muon(params, 0.1, rules={"fc1.bias": "adamw"}, **OPTIONS).step()
    return {name: param.detach().numpy() for name, param in params.items()}


def in_optax(weights, grads):
    tx = muon_jax.muon(0.1, rules={"fc1.bias": "adamw"}, **OPTIONS)
    return jax.jit(tx.update)(grads, tx.init(weights), weights)[0]


@pytest.mark.parametrize("step", [in_torch, in_optax])
def test_a_rule_for_a_bias_leaves_the_head_and_a_split_alone(step):
    shapes = {f"{name}.weight": sizes[::-1] for name, sizes in WIDTHS.items()}
    shapes |= {"fc1.bias": (256,), "gate_up_proj.weight": (32, 256)}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    grads = {name: problem.values(shape, name) for name, shape in shapes.items()}
    rules = dict.fromkeys(shapes, Rule()) | {"gate_up_proj.weight": Rule(split=2)}
    rules |= dict.fromkeys(["fc1.bias", "fc3.weight"], Rule("adamw"))
    oracle = Oracle(weights, rules, learning_rate=0.1, ns_steps=1)
    oracle.step(grads)
    for name, moved in step(weights, grads).items():
        assert relative_error(moved, oracle.params[name]) < 1e-5, name


NAMES = {"Dense_*": "*"}


def test_an_older_file_of_the_other_twin_opens_under_the_rules_in_the_error():
    folder = problem.RELEASES[1] / "ruled" / "jax_mlp"
    run = rerouted.TorchRun("mlp")
    before = run.precise_weights()
    with pytest.raises(ValueError, match="saved_rules") as raised:
        muon_torch.interop.load(folder / "run.safetensors", run.optimizer, names=NAMES)
    np.testing.assert_equal(run.precise_weights(), before)

    rules = eval(str(raised.value).rpartition("rules=")[2], {"Matrix": muon_torch.Matrix})
    run = rerouted.TorchRun("mlp", rules=rules)
    muon_torch.interop.load(folder / "run.safetensors", run.optimizer, names=NAMES)
    saved = in_jax.Rerouted("jax_mlp", rules=muon_jax.saved_rules(folder / "flax.msgpack"))
    saved.from_flax(folder)
    momentum = run.optimizer.state[run.model[2].weight]["momentum_buffer"]
    np.testing.assert_array_equal(momentum.T, saved.state.momentum["Dense_2"]["kernel"])


@pytest.mark.parametrize(
    "factors",
    [{"lr_scale": {"*1.*": 0.5}}, {"weight_decay_scale": {"*2.*": 2}}, {"no_decay": ["*1.*"]}],
    ids=lambda factors: next(iter(factors)),
)
def test_a_file_is_refused_without_the_factors_that_it_was_saved_with(factors, tmp_path):
    path, keyword = tmp_path / "run.safetensors", next(iter(factors))
    source = in_jax.Rerouted("jax_mlp", **factors)
    muon_jax.interop.save(path, source.params, source.state, options=source.options, names=NAMES)
    with pytest.raises(ValueError, match=keyword):
        rerouted.TorchRun("mlp").from_interop(tmp_path)
    run = rerouted.TorchRun("mlp", **factors)
    run.from_interop(tmp_path)

    muon_torch.interop.save(path, run.optimizer, names=NAMES)
    with pytest.raises(ValueError, match=keyword):
        in_jax.Rerouted("jax_mlp").from_interop(tmp_path)
    source.from_interop(tmp_path)
    np.testing.assert_array_equal(
        source.params["Dense_1"]["kernel"].T, run.model[1].weight.detach()
    )
