"""Megatron's shards are refused by their cause, and its layers train where they are whole."""

import contextlib
import importlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from muon_parity.oracle import Oracle, Rule, relative_error
from muon_torch import Muon, clip_grad_norm_
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import assert_identical, gaussian, snapshot
from tests.trainers import flat_trial as trial

pytestmark = pytest.mark.trainers

RULES = {"*": "muon"}


@contextlib.contextmanager
def tensor_parallel(size):
    state = importlib.import_module("megatron.core.parallel_state")
    state.initialize_model_parallel(size, create_gloo_process_groups=False)
    try:
        yield
    finally:
        state.destroy_model_parallel()


def layers(**options):
    """Returns a column and a row layer, each with a gradient."""
    from megatron.core import ModelParallelConfig, tensor_parallel

    options |= {"config": ModelParallelConfig(use_cpu_initialization=True), "bias": False}
    options |= {"init_method": nn.init.normal_, "skip_bias_add": False}
    torch.manual_seed(0)
    model = nn.ModuleDict()
    model["column"] = tensor_parallel.ColumnParallelLinear(6, 16, **options)
    model["row"] = tensor_parallel.RowParallelLinear(16, 6, input_is_parallel=True, **options)
    for name, param in model.named_parameters():
        param.grad = gaussian(param.shape, name)
    return model


def refuses_shards(_):
    with tensor_parallel(2):
        for name, layer in layers().items():
            for params in nn.ModuleDict({name: layer}), [(f"{name}.weight", layer.weight)]:
                with pytest.raises(ValueError, match=f"'{name}.weight' is a tensor-parallel shard"):
                    Muon(params)
            before = layer.weight.grad.clone()
            with pytest.raises(ValueError, match="tensor- or expert-parallel shard"):
                clip_grad_norm_(layer.parameters(), 1.0)
            assert torch.equal(layer.weight.grad, before)
    with tensor_parallel(1), pytest.raises(ValueError, match="tensor-parallel shard"):
        Muon(layers(tp_group=dist.group.WORLD))


def trains_whole_layers(_):
    with tensor_parallel(1):
        model = layers()
        start = {name: x.detach().double().numpy() for name, x in model.named_parameters()}
        grads = {name: x.grad.double().numpy() for name, x in model.named_parameters()}
        norm = np.sqrt(sum((x**2).sum() for x in grads.values()))
        assert relative_error(clip_grad_norm_(model.parameters(), np.inf), norm) < 1e-6
        Muon(model, 1.0, rules=RULES, process_group=dist.group.WORLD).step()
    expected = Oracle(dict(start), dict.fromkeys(start, Rule()), 1.0).step(grads)
    for name, param in model.named_parameters():
        assert relative_error(param.detach().numpy() - start[name], expected[name]) < trial.LIMIT


def refuses_main_grad(_):
    with tensor_parallel(1):
        model = layers()
        for param in model.parameters():  # As Megatron's DDP does, which needs CUDA.
            param.main_grad, param.grad = param.grad, None
        optimizer = Muon(model, rules=RULES)
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=r"'column\.weight' has its gradient in main_grad"):
            optimizer.step()
        assert_identical(snapshot(optimizer), before)
        with pytest.raises(ValueError, match="main_grad"):
            clip_grad_norm_(model.parameters(), 1.0)

        start = model["row"].weight.clone()
        for param in model.parameters():
            param.grad = param.main_grad
        optimizer.step()
        assert not torch.equal(model["row"].weight, start)


SCENARIOS = {x.__name__: x for x in (refuses_shards, trains_whole_layers, refuses_main_grad)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(trial.run_each, 2, SCENARIOS, tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks_it(ranks, name):
    trial.results(ranks, name)
