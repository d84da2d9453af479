"""The drop-ins against `torch.optim.Muon` and the `muon-optimizer` package themselves.

Both originals iterate in bfloat16, whose noise would hide a wrong detail. So most tests run them
with that one cast taken out, and `test_follows_the_unchanged_original` runs them as they are.
"""

import copy
import inspect
import io
from unittest import mock

import muon as package
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

from muon_parity import gradients
from muon_torch import compat
from tests.torch_twin.ranks import run_on_ranks

STEPS = 20
MATRICES = [(8, 24), (24, 8), (16, 16), (24, 8)]
MIXED = [(8, 24), (24, 8), (3, 12, 4), (24, 8), (8,), (6, 4)]


def in_float32():
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def weights(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def train(optimizer, params, steps=range(STEPS), scheduler=None, size=1.0):
    real = torch.tensor(gradients.real((16, 24), STEPS)).flatten(1)
    real *= size / real.abs().mean()
    for step in steps:
        for index, param in enumerate(params):
            grad = real[step].roll(24 * index)[: param.numel()].reshape(param.shape).clone()
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [p.full_tensor().detach() if isinstance(p, DTensor) else p.detach() for p in params]


def trained(build, shapes, **options):
    params = weights(shapes)
    return train(build(params), params, **options)


def assert_same_path(ours, theirs, tolerance=1e-4):
    for start, a, b in zip(weights([x.shape for x in theirs]), ours, theirs, strict=True):
        assert (a - b).norm() < tolerance * (b - start).norm(), tuple(start.shape)


def aux(cls, matrices=None, others=None):
    def build(params):
        return cls(
            [
                {"params": params[4:], "use_muon": False, **(others or {})},
                {"params": params[:4], "use_muon": True, **(matrices or {})},
            ]
        )

    return build


TUNED = (
    {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.2},
    {"lr": 0.02, "betas": (0.7, 0.8), "eps": 0.1, "weight_decay": 0.3},
)
PAIRS = {
    "torch": (lambda p: compat.Muon(p, 0.05), lambda p: torch.optim.Muon(p, 0.05), MATRICES),
    "package": (
        aux(compat.SingleDeviceMuonWithAuxAdam, *TUNED),
        aux(package.SingleDeviceMuonWithAuxAdam, *TUNED),
        MIXED,
    ),
}
each_pair = pytest.mark.parametrize(("ours", "theirs", "shapes"), PAIRS.values(), ids=PAIRS)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(compat.Muon, torch.optim.Muon), (compat.MuonWithAuxAdam, package.MuonWithAuxAdam)],
)
def test_the_signature_is_the_originals_plus_two_keywords(ours, theirs):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (ours, theirs)
    )
    added = [(name, inspect.Parameter.KEYWORD_ONLY, None) for name in ("process_group", "ns_dtype")]
    assert ours == [*theirs, *added]


def test_groups_have_the_originals_keys_defaults_and_order():
    def spelt(optimizer):
        groups = optimizer.param_groups
        return [group | {"params": [id(p) for p in group["params"]]} for group in groups]

    params = weights(MIXED)
    named = [("module.a", params[0]), ("module.b", params[1])]
    assert spelt(compat.Muon(params[:2])) == spelt(torch.optim.Muon(params[:2]))
    assert spelt(compat.Muon(named)) == spelt(torch.optim.Muon(named))
    for name in ("MuonWithAuxAdam", "SingleDeviceMuonWithAuxAdam"):
        ours, theirs = (aux(getattr(module, name))(params) for module in (compat, package))
        assert spelt(ours) == spelt(theirs)


@each_pair
def test_follows_the_unchanged_original(ours, theirs, shapes):
    assert_same_path(trained(ours, shapes), trained(theirs, shapes), tolerance=3e-2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "weight_decay": 0.5, "adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw", "lr": torch.tensor(0.02)},
        {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3, "eps": 30.0},
    ],
)
def test_muon_follows_the_original(options):
    def build(cls):
        def groups(p):
            return [{"params": p[:3]}, {"params": p[3:], "momentum": 0.5, "tag": "mine"}]

        return lambda params: cls(groups(params), **{"lr": 0.05} | options)

    with in_float32():
        theirs = trained(build(torch.optim.Muon), MATRICES)
    assert_same_path(trained(build(compat.Muon), MATRICES), theirs)


@pytest.mark.parametrize(("options", "size"), [((), 1.0), (TUNED, 1.0), (TUNED[:1], 1e-8)])
def test_muon_with_aux_adam_follows_the_original_without_a_process_group(options, size):
    with in_float32():
        theirs = trained(aux(package.SingleDeviceMuonWithAuxAdam, *options), MIXED, size=size)
    assert_same_path(trained(aux(compat.MuonWithAuxAdam, *options), MIXED, size=size), theirs, 3e-4)


@pytest.mark.parametrize("shape", [(8, 2, 3, 3), (32, 2, 2, 2), (6, 2, 4, 1)])
def test_filters_get_the_packages_update(shape):
    class Reshaping(package.SingleDeviceMuon):
        """The package computes a filter's update flat, and then fails to add it."""

        def step(self):
            (param,) = self.param_groups[0]["params"]
            momentum = self.state[param].setdefault("momentum_buffer", torch.zeros(shape))
            param.data -= 0.02 * package.muon_update(param.grad, momentum).reshape(shape)

    with in_float32():
        theirs = trained(Reshaping, [shape])
    assert_same_path(trained(aux(compat.MuonWithAuxAdam), [shape]), theirs)


@each_pair
def test_schedulers_that_edit_the_originals_keys_work(ours, theirs, shapes):
    def scheduled(build):
        params = weights(shapes)
        optimizer = build(params)
        schedulers = torch.optim.lr_scheduler
        cycle = "momentum" in optimizer.defaults
        scheduler = schedulers.OneCycleLR(optimizer, 0.1, STEPS + 1, cycle_momentum=cycle)
        train(optimizer, params, range(10), scheduler)
        edits = {"momentum": 0.5, "betas": (0.5, 0.6), "weight_decay": 0.7, "ns_steps": 2}
        for group in optimizer.param_groups:
            group.update({key: value for key, value in edits.items() if key in group})
        return train(optimizer, params, range(10, STEPS), scheduler)

    with in_float32():
        assert_same_path(scheduled(ours), scheduled(theirs))


@each_pair
@pytest.mark.parametrize("direction", [1, -1], ids=["to ours", "to theirs"])
def test_a_state_dict_carries_over(ours, theirs, shapes, direction):
    before, after = (theirs, ours)[::direction]
    params, file = weights(shapes), io.BytesIO()
    with in_float32():
        first, second = before(params), after(params)
        train(first, params, range(10))
        torch.save(first.state_dict(), file)
        for group in second.param_groups:
            group["lr"] = 0.0
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_same_path(train(second, params, range(10, STEPS)), trained(theirs, shapes))


@each_pair
def test_a_copy_steps_like_its_source(ours, theirs, shapes):
    params = weights(shapes)
    optimizer = ours(params)
    train(optimizer, params, range(2))
    copied, copied_params = copy.deepcopy((optimizer, params))
    a, b = train(optimizer, params, range(2)), train(copied, copied_params, range(2))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_added_groups_missing_gradients_and_empty_parameters():
    def run(cls, *empty):
        params = weights(MATRICES)
        optimizer = cls([*params[:2], *empty], lr=0.05)
        train(optimizer, [*params[:2], *empty], range(5))
        optimizer.add_param_group({"params": params[2:], "adjust_lr_fn": "match_rms_adamw"})
        params[0].grad = None
        return [params[0].detach(), *train(optimizer, params[1:], range(5, STEPS))]

    with in_float32():
        assert_same_path(run(compat.Muon, *weights([(0, 4)])), run(torch.optim.Muon))


@pytest.mark.parametrize(
    ("cls", "group", "words"),
    [
        (compat.Muon, {"adjust_lr_fn": "spectral"}, "adjust_lr_fn='spectral'"),
        (compat.Muon, {"use_muon": False}, "use_muon=False"),
        (compat.Muon, {"normuon": True}, "normuon=True"),
        (compat.Muon, {"lr": -1.0}, "lr=-1.0"),
        (compat.Muon, {"momentum": 1.5}, "momentum=1.5"),
        (compat.Muon, {"params": weights([(2, 3, 4)])}, r"shape \(2, 3, 4\)"),
        (compat.Muon, {"params": [torch.ones(2, 2, dtype=torch.cfloat)]}, "complex64"),
        (compat.MuonWithAuxAdam, {}, "use_muon=None"),
        (compat.MuonWithAuxAdam, {"use_muon": True, "betas": (0.9, 0.9)}, "betas="),
        (compat.MuonWithAuxAdam, {"use_muon": False, "momentum": 0.9}, "momentum=0.9"),
        (compat.MuonWithAuxAdam, {"use_muon": False, "betas": 0.9}, "betas=0.9"),
        (compat.MuonWithAuxAdam, {"use_muon": True, "params": weights([(4,)])}, "use_muon=False"),
    ],
)
def test_what_is_not_supported_raises_by_name_and_adds_nothing(cls, group, words):
    with pytest.raises(ValueError, match=words):
        cls([{"params": weights([(2, 2)])} | group])
    required = {} if cls is compat.Muon else {"use_muon": True}
    optimizer = cls([{"params": weights([(2, 2)])} | required])
    with pytest.raises(ValueError, match=words):
        optimizer.add_param_group({"params": weights([(2, 2)])} | group)
    assert len(optimizer.param_groups) == 1


def counted(build, params):
    with FlopCounterMode(display=False) as counter:
        train(build(params), params, range(1))
    return counter.get_total_flops()


def on_ranks():
    """Runs all that needs ranks in one launch."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def sharded(shapes):
        return [torch.nn.Parameter(distribute_tensor(p, mesh, [Shard(0)])) for p in weights(shapes)]

    ours, theirs = (aux(module.MuonWithAuxAdam, *TUNED) for module in (compat, package))
    builtin = PAIRS["torch"][0]
    matrices, mixed = sharded(MATRICES), sharded(MIXED)
    found = {
        "replicated": trained(ours, MIXED),
        "sharded": train(ours(mixed), mixed),
        "builtin": train(builtin(matrices), matrices),
        "flops": [
            counted(ours, weights([(8, 8)] * 4)),
            counted(
                lambda p: compat.Muon(p, process_group=dist.group.WORLD), weights([(8, 8)] * 4)
            ),
            counted(builtin, sharded([(8, 8)] * 4)),
        ],
    }

    # The original's all-gather needs matrices of one shape in each round.
    params = weights([(8, 24), (24, 8), (8, 24), (24, 8), (8,)])
    original = theirs(params)
    with in_float32():
        found["original"] = [x.clone() for x in train(original, params, range(10))]
    saved = original.state_dict()
    with pytest.raises(ValueError, match="lacks the momentum of 2 of 4"):
        ours(params).load_state_dict(saved)
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, saved["state"])
    resumed = ours(params)
    resumed.load_state_dict(saved | {"state": parts[0] | parts[1]})
    found["resumed"] = train(resumed, params, range(10, STEPS))
    return found


def test_on_real_ranks_the_work_is_shared_and_the_numbers_are_the_originals():
    first, second = run_on_ranks(on_ranks, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    builtin, single = PAIRS["torch"][1], PAIRS["package"][1]
    shapes = [x.shape for x in first["original"]]
    with in_float32():
        assert_same_path(first["replicated"], trained(single, MIXED))
        assert_same_path(first["sharded"], trained(single, MIXED))
        assert_same_path(first["builtin"], trained(builtin, MATRICES))
        assert_same_path(first["resumed"], trained(single, shapes))
    ours = trained(aux(compat.MuonWithAuxAdam, *TUNED), shapes, steps=range(10))
    assert_same_path(ours, first["original"])
    alone = counted(compat.Muon, weights([(8, 8)] * 4))
    assert alone > 0
    assert first["flops"] == [alone // 2] * 3
