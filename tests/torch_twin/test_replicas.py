"""Plain tensors share the work only among ranks that Muon was told of."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel as Ddp

from muon_torch import Muon, explain
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import assert_identical, snapshot
from tests.trainers import support
from tests.trainers.support import MATRICES, OPTIONS, RATE, STEPS, Net, batch, counting


def train(wrapped, optimizer, steps=range(STEPS)):
    with counting() as counts:
        for step in steps:
            optimizer.zero_grad()
            wrapped(batch(step, dist.get_rank(), dist.get_world_size())).backward()
            optimizer.step()
    return sum(counts)


def _told():
    found = []
    for is_given in True, False:
        model = Net()
        if is_given:
            optimizer = Muon(wrapped := Ddp(model), RATE, **OPTIONS)
        else:
            optimizer = Muon(model.parameters(), RATE, process_group=dist.group.WORLD, **OPTIONS)
            wrapped = Ddp(model)
        with warnings.catch_warnings(action="error"):
            count = train(wrapped, optimizer, range(1))
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                count += train(wrapped, optimizer, range(1, STEPS))
        # Only the flags travel in a steady step, and no gradient is compared.
        assert [x.args[0].dtype for x in all_reduce.call_args_list] == [torch.int64] * (STEPS - 1)
        found.append((count, support.weights(model)))
        check_alone(*pickle.loads(pickle.dumps((model, optimizer))), model)
    return found


def test_replicas_that_it_was_told_of_share_their_matrices():
    expected = support.by_the_oracle()
    for by_rank in zip(*run_on_ranks(_told, 3), strict=True):
        assert [count for count, _ in by_rank] == [STEPS] * MATRICES
        for _, weights in by_rank:
            support.assert_same(weights, expected)


def check_alone(model, optimizer, source=None):
    """A step must be the one that this rank would take with nobody else around."""
    for ours, theirs in zip(model.parameters(), (source or model).parameters(), strict=True):
        ours.grad = theirs.grad
    twin, alone = copy.deepcopy((model, optimizer))
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    for group in alone.param_groups:
        group["share_replicas"] = False
    optimizer.step()
    alone.step()
    support.assert_same(support.weights(model), support.weights(twin))


def _no_replicas():
    rank = dist.get_rank()

    model = Net()  # No wrapper.
    with warnings.catch_warnings(action="error"):
        assert train(model, Muon(model, RATE)) == STEPS * MATRICES

    model = Net()  # A wrapper that Muon was not given. One rank steps alone, and one skips a step.
    optimizer, wrapped = Muon(model, RATE, **OPTIONS), Ddp(model)
    if rank:
        for step in range(STEPS):
            optimizer.zero_grad()
            model(batch(step)).backward()
            optimizer.step()
        support.assert_same(support.weights(model), support.by_the_oracle())
    assert train(wrapped, optimizer, range(1)) == MATRICES
    if rank:
        check_alone(model, optimizer)

    model = Net()  # Local SGD, which will start later.
    optimizer, wrapped = Muon(model, RATE), Ddp(model)
    state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    wrapped.register_comm_hook(state, local_sgd.post_localSGD_hook)
    train(wrapped, optimizer, range(3))
    assert train(wrapped, optimizer, range(1)) == MATRICES

    model = Net()  # Uneven inputs: a rank that has joined takes no step.
    optimizer = Muon(wrapped := Ddp(model), RATE)
    assert train(wrapped, optimizer, range(1)) < MATRICES
    with wrapped.join():
        assert train(wrapped, optimizer, range(1 + rank)) == (1 + rank) * MATRICES

    model = Net()  # Each rank holds other parameters.
    wrapped = Ddp(model)
    with pytest.raises(ValueError, match=r"ZeroRedundancyOptimizer.*use_muon"):
        ZeroRedundancyOptimizer(model.parameters(), Muon, lr=RATE)
    alone = copy.deepcopy(model)
    hidden = [[x.up.weight, x.mix.weight, x.down.weight] for x in (model, alone)]
    train(wrapped, ZeroRedundancyOptimizer(hidden[0], Muon, lr=RATE))
    train(Ddp(alone), Muon(hidden[1], RATE, share_replicas=False))
    support.assert_same(support.weights(model), support.weights(alone))


def test_ranks_that_are_no_replicas_stay_right():
    run_on_ranks(_no_replicas, 2, timeout=60)


def _unreduced():
    rank, world = dist.get_rank(), dist.group.WORLD
    model = Net()
    optimizer = Muon(model, RATE, process_group=world, **OPTIONS)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'up.weight' have different gradients.*Average"):
        train(model, optimizer)
    assert_identical(snapshot(optimizer), before)
    train(Ddp(model), optimizer)
    support.assert_same(support.weights(model), support.by_the_oracle())

    model = Net()  # Behind a head of zeros, no matrix has a gradient yet.
    nn.init.zeros_(model.out.weight)
    with pytest.raises(ValueError, match=r"'out.weight' have different gradients"):
        train(model, Muon(model, process_group=world), range(1))

    model = Net()  # Nothing has.
    optimizer = Muon(model, process_group=world)
    (0 * model(batch(0))).backward()
    optimizer.step()
    with pytest.raises(ValueError, match="different gradients"):
        train(model, optimizer, range(1))

    model = Net()  # The norms agree, and only one matrix differs.
    model(batch(0)).backward()
    model.mix.weight.grad *= -1 if rank else 1
    with pytest.raises(ValueError, match=r"'mix.weight' have different gradients"):
        Muon(model, process_group=world).step()

    model.mix.weight.grad *= -1.001 if rank else 1  # Only rounding is left.
    Muon(model, process_group=world).step()
    model.mix.weight.grad *= -1 if rank else 1
    check_alone(model, Muon(model, process_group=world, share_replicas=False))


def _unreduced_in_one_shard():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(Net(), mesh=grid)
    model(batch(0)).backward()
    model.down.weight.grad.to_local().mul_(2 if dist.get_rank() == 3 else 1)
    with pytest.raises(ValueError, match=r"'down.weight' have different gradients"):
        Muon(model).step()


@pytest.mark.parametrize(("scenario", "ranks"), [(_unreduced, 2), (_unreduced_in_one_shard, 4)])
def test_replicas_with_different_gradients_raise_on_every_rank(scenario, ranks):
    run_on_ranks(scenario, ranks, timeout=60)


def _over_tensor_parallelism():
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Net()
    model.mix, model.down = nn.Linear(13, 12), nn.Linear(12, 7)
    alone = copy.deepcopy(model)
    plan = {"mix": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    wrapped = Ddp(tp.parallelize_module(model, mesh["tp"], plan), device_mesh=mesh["dp"])
    params, reference = dict(model.named_parameters()), Muon(alone, RATE, **OPTIONS)
    assert explain(wrapped).routes["mix.weight"].matrices == ((1, 12, 13),)
    optimizer, resumed = (Muon(wrapped, RATE, **OPTIONS) for _ in range(2))
    for step in range(STEPS):
        if step == 2:
            resumed.load_state_dict(optimizer.state_dict())
            optimizer = resumed
        for net, stepper, data in (
            (wrapped, optimizer, batch(step, mesh["dp"].get_local_rank(), 2)),
            (alone, reference, batch(step)),
        ):
            stepper.zero_grad()
            net(data).backward()
            stepper.step()
    expected, part = support.weights(alone), slice(6 * mesh["tp"].get_local_rank(), None)
    for name in "mix.weight", "mix.bias":
        expected[name] = expected[name][part][:6]
    expected["down.weight"] = expected["down.weight"][:, part][:, :6]
    support.assert_same({name: x.detach().numpy() for name, x in params.items()}, expected)


def test_ddp_over_tensor_parallelism():
    run_on_ranks(_over_tensor_parallelism, 4)


def _frozen_and_sharded_later():
    model = Net()
    optimizer = Muon(model, RATE, rules={"up.*": "frozen"})
    names = {param: name for name, param in model.named_parameters()}
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    for group in optimizer.param_groups:  # As accelerate does for Trainer.
        group["params"] = [model.get_parameter(names[param]) for param in group["params"]]
    train(model, optimizer, range(1))
    assert model.up.weight.grad is not None
    optimizer.zero_grad()
    assert model.up.weight.grad is None


def test_frozen_parameters_that_fsdp2_replaces_are_followed():
    run_on_ranks(_frozen_and_sharded_later, 2)
