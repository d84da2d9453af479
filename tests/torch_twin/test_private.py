"""Torch's private names are used in one file, and each still means what we take it to mean."""

import ast

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.utils.flop_counter import FlopCounterMode

from muon_torch import private
from tests.project.support import ROOT
from tests.torch_twin.layouts import fsdp_over, mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import bag

pytestmark = pytest.mark.oldest

# Torch's names, and those of the libraries that shard plain tensors.
PRIVATE = "private.py", *(f"placement/{name}.py" for name in ("fsdp1", "megatron", "zero"))


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    used, ours = {}, {"_replace", "_asdict"}
    for path in {*ROOT.glob("muon_torch/**/*.py")} - {ROOT / "muon_torch" / x for x in PRIVATE}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                ours.add(getattr(node, "id", None) or node.attr)
            elif isinstance(node, ast.Attribute):
                used[node.attr] = path.name
            elif isinstance(node, ast.ImportFrom | ast.Import):
                for alias in node.names:
                    words = f"{getattr(node, 'module', '')}.{alias.name}".split(".")
                    used |= dict.fromkeys(words, path.name)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
                used[str(getattr(node.args[1], "value", ""))] = path.name
    assert "_routes" in used
    assert {
        name: file for name, file in used.items() if is_private(name) and name not in ours
    } == {}


def test_the_foreach_operations():
    x, two = [torch.zeros(2)], [torch.full((2,), 2.0)]
    private.foreach_copy_(x, two)
    private.foreach_add_(x, two, alpha=3)
    private.foreach_mul_(x, two)
    private.foreach_lerp_(x, two, 0.5)
    assert x[0].tolist() == [9, 9]


def test_the_fused_adamw_does_not_count_steps():
    w, grad, mu, nu, step = ([torch.tensor(x)] for x in (1.0, 3.0, 0.0, 0.0, 1.0))
    numbers = {"lr": 0.25, "beta1": 0.5, "beta2": 0.5, "weight_decay": 2.0, "eps": 0.0}
    private.fused_adamw_(w, grad, mu, nu, [], step, amsgrad=False, maximize=False, **numbers)
    assert [x.item() for x in w + mu + nu + step] == pytest.approx([0.25, 1.5, 4.5, 1.0])


def test_the_guard_sees_all_but_values_and_addresses():
    x = torch.ones(3, 3)
    is_alike = private.guard([x])
    assert is_alike(torch.zeros(3, 3))
    others = x.double(), x.to("meta"), x[:2], x.mT, x.to_sparse(), nn.Parameter(x, False), 1
    assert not any(map(is_alike, others))


def test_modules_and_their_wrappers():
    layer = nn.Linear(2, 2, bias=False)
    assert private.uncompiled(torch.compile(layer)) is private.uncompiled(layer) is layer
    for wrapper in torch.compile(layer), checkpoint_wrapper(layer):
        ((name, child),) = private.children(wrapper)
        assert name in private.WRAPPED_MODULES and child is layer
        assert list(private.own_parameters(wrapper)) == []
    assert [name for name, _ in private.children(nn.Sequential(layer, layer))] == ["0", "1"]
    assert [name for name, _ in private.own_parameters(layer)] == ["weight"]


def test_writes_are_counted():
    x = torch.zeros(())
    assert private.write_count(x) + 1 == private.write_count(x.fill_(0))


def test_tensors_without_values():
    with FakeTensorMode():
        assert not private.has_values(torch.ones(1))
    assert not private.has_values(torch.ones(1, device="meta"))
    assert private.has_values(torch.ones(1))


def test_dispatch_modes_can_be_left():
    with FlopCounterMode(display=False) as counter:
        torch.ones(2, 2) @ torch.ones(2, 2)
        with private.without_dispatch_modes():
            torch.ones(8, 8) @ torch.ones(8, 8)
    assert counter.get_total_flops() == 16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cpu_says_whether_it_multiplies_halves(dtype):
    assert type(private.cpu_multiplies(dtype)) is bool


def _distributed_names():
    world, rank = mesh(shard=2, tp=2), dist.get_rank()
    if rank:  # Rank 0 never hears of it, and rank 1 is in one more group than the others.
        if rank == 1:
            private.new_group((1,))
        gathered = [None] * 3
        dist.all_gather_object(gathered, rank, private.new_group((3, 1, 2)))
        assert gathered == [3, 1, 2]
    mine = torch.tensor([float(world.get_local_rank("tp"))])
    assert private.all_reduce(mine, "avg", world, 1).item() == 0.5

    twice, once = bag(w=(8, 4)), bag(w=(8, 4))
    fsdp_over(placed(world["tp"], Shard(0)), world["shard"])(twice)
    assert type(twice.w.placements[0]) is private.StridedShard
    assert private.local(twice.w).is_set_to(twice.w.to_local()) and private.spec(mine) is None
    assert private.spec(twice.w).placements == twice.w.placements and private.local(mine) is mine
    shards, specs = private.shards([twice.w, mine])
    assert shards[0] is private.local(twice.w) and shards[1] is mine
    assert specs == [twice.w.device_mesh, None, twice.w.placements, None]
    placed(world["tp"], Shard(1))(once)
    _pre_dp_module_transform(once)
    assert private.spec_before_ddp(once.w).placements == (Shard(1),)

    model = bag(w=(8, 4), own=(2,))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own"])
    assert getattr(model, private.IGNORED_BY_DDP) == ["own"]

    for original in False, True:
        options = {"use_orig_params": original, "device_id": torch.device("cpu")}
        wrapper = FullyShardedDataParallel(bag(w=(8, 4)), **options)
        assert all(map(private.is_flat, wrapper.parameters()))
        assert [name for name, _ in private.children(wrapper)] == ["_fsdp_wrapped_module"]
    assert not private.is_flat(once.w)


def test_the_distributed_names():
    run_on_ranks(_distributed_names, 4)


def test_an_untracked_view_shares_its_memory():
    x = nn.Parameter(torch.zeros(4))
    with torch.no_grad(), private.without_view_tracking():
        x.as_strided((2,), (2,), 1).add_(1)
    assert x.tolist() == [0, 1, 0, 1] and private.write_count(x) == 0
