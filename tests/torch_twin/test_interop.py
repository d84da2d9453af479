"""Saving and loading in torch alone: on one device, and on real ranks."""

import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import muon_torch
from muon_torch import interop
from muon_torch.state.slots import KEYS
from tests.core import interop_sample as sample
from tests.torch_twin.layouts import transformer_trial
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import assert_identical, bag, snapshot


def sample_model():
    blocks = (nn.ModuleDict({"qkv": nn.Linear(4, 12, bias=False)}) for _ in range(2))
    layers = {"embed": nn.Embedding(4, 4), "blocks": nn.ModuleList(blocks)}
    layers |= {"conv": nn.Conv2d(2, 2, 2, bias=False), "norm": nn.RMSNorm(4).bfloat16()}
    model = nn.ModuleDict(layers | {"fixed": nn.Linear(4, 4, bias=False)})
    return model, muon_torch.Muon(model, rules=sample.TORCH_RULES, **sample.OPTIONS)


@pytest.mark.parametrize("path", sample.FILES, ids=lambda path: path.stem)
def test_every_version_loads_without_unpickling(path, monkeypatch):
    model, optimizer = sample_model()
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert interop.load(path, optimizer) == sample.STEP
    assert optimizer.skipped_steps == sample.SKIPPED
    for (name, slot), expected in sample.in_torch().items():
        param = model.get_parameter(name)
        actual = param if slot == "weight" else optimizer.state[param][KEYS[slot]]
        assert_identical(actual.float(), torch.tensor(expected))
    assert [state["step"] for state in optimizer.state.values()] == [sample.STEP] * 5


def test_a_changed_byte_loads_nothing(tmp_path):
    model, optimizer = sample_model()
    before = [param.clone() for param in model.parameters()]
    (path := tmp_path / "run").write_bytes(sample.FILES[-1].read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="checksum"):
        interop.load(path, optimizer)
    assert all(map(torch.equal, model.parameters(), before))
    fresh = sample_model()[1].state_dict()["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], fresh, rtol=0, atol=0)


def test_master_weights_fill_a_float32_model():
    model = sample_model()[0].float()
    options = sample.OPTIONS | {"master_weights": False}
    interop.load(sample.FILES[0], muon_torch.Muon(model, rules=sample.TORCH_RULES, **options))
    assert_identical(model.norm.weight.data, torch.tensor(sample.in_jax()["norm.scale", "master"]))


def test_a_weight_that_was_changed_by_hand_overrules_its_master(tmp_path):
    model, optimizer = sample_model()
    interop.load(sample.FILES[0], optimizer)
    model.norm.weight.data[0] = -1
    interop.save(tmp_path / "run", optimizer)
    other, optimizer = sample_model()
    interop.load(tmp_path / "run", optimizer)
    assert_identical(other.norm.weight, model.norm.weight)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_used_optimizer_is_rewound_and_continues_exactly(steps, tmp_path):
    trial = transformer_trial(normuon=True).advance(steps)
    interop.save(tmp_path / "run", trial.optimizer)
    expected = snapshot(trial.advance(2).optimizer)
    trial.steps = interop.load(tmp_path / "run", trial.optimizer)
    assert_identical(snapshot(trial.advance(2).optimizer), expected)


def test_each_parameter_keeps_its_own_step(tmp_path):
    model = bag(w=(2, 3), often=(3,), seldom=(3,))
    optimizer = muon_torch.Muon(model)
    for used in (model.seldom, model.often, model.often):
        optimizer.zero_grad()
        used.sum().backward()
        optimizer.step()
    interop.save(tmp_path / "run", optimizer)
    fresh = muon_torch.Muon(model)
    interop.load(tmp_path / "run", fresh)
    assert [fresh.state[p]["step"] for p in model.parameters()] == [0, 2, 1]


def test_a_refused_file_changes_nothing(tmp_path):
    interop.save(tmp_path / "run", transformer_trial(adam_b2=0.5).advance(1).optimizer)
    optimizer = transformer_trial().advance(2).optimizer
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"adam_b2 is 0\.5 in the file, but 0\.95"):
        interop.load(tmp_path / "run", optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "pickled")
    with pytest.raises(ValueError, match="no safetensors file"):
        interop.load(tmp_path / "pickled", optimizer)
    assert_identical(snapshot(optimizer), before)


def test_what_cannot_be_stored(tmp_path):
    model = bag(w=(2, 3))
    with pytest.raises(ValueError, match=r"Use a muon_torch\.Muon"):
        interop.save(tmp_path / "run", torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="Two parameters have the name 'w'"):
        interop.save(tmp_path / "run", muon_torch.Muon([{"params": bag(w=(2, 3))} for _ in "ab"]))
    model.z = nn.Parameter(torch.ones(2, dtype=torch.complex64), requires_grad=False)
    with pytest.raises(ValueError, match="'z' has dtype complex64"):
        interop.save(tmp_path / "run", muon_torch.Muon(model))
    with pytest.raises(ValueError, match="'w' has no dense values"):
        interop.save(tmp_path / "run", muon_torch.Muon(bag(w=(2, 3)).to("meta")))
    assert not list(tmp_path.iterdir())


def watch(function, alive, counts):
    """Wraps a function to count how many of its earlier results are alive at each call."""

    def watched(*args):
        counts.append(sum(reference() is not None for reference in alive))
        result = function(*args)
        if not any(result is arg for arg in args):
            alive.append(weakref.ref(result))
        return result

    return watched


def on_ranks(layout, folder):
    trial, gathered, read = transformer_trial(layout, normuon=True), [], []
    interop._gathered = watch(interop._gathered, [], gathered)
    interop.Transfer.read = watch(interop.Transfer.read, [], read)

    before = snapshot(trial.optimizer)
    with pytest.raises((ValueError, FileNotFoundError), match="absent"):
        interop.load(folder / ("absent" if dist.get_rank() == 1 else "one"), trial.optimizer)
    assert_identical(snapshot(trial.optimizer), before)

    trial.steps = interop.load(folder / "one", trial.optimizer)
    assert len(read) > 50 and not any(read)
    interop.save(folder / "many", trial.optimizer)
    if layout != "ddp":
        assert len(gathered) > 50 and max(gathered) <= 2  # Gloo's threads let go late.
        with pytest.raises((ValueError, FileNotFoundError), match="No such file"):
            interop.save(folder / "absent" / "run", trial.optimizer)
    return trial.advance(1).weights()


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("shard=2,tp=2", 4),
        ("ddp", 2),
        pytest.param("shard=3,tp=2", 6, marks=pytest.mark.slow),  # Uneven, and cut twice.
        pytest.param("replicate=2,shard=2", 4, marks=pytest.mark.slow),
    ],
)
def test_ranks_load_and_save_one_tensor_at_a_time_and_fail_together(layout, ranks, tmp_path):
    trial = transformer_trial(normuon=True).advance(2)
    trial.model.embed.weight.data[-1] = -0.0
    interop.save(tmp_path / "one", trial.optimizer)
    expected = trial.advance(1).weights()
    for weights in run_on_ranks(on_ranks, ranks, layout, tmp_path):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    assert (tmp_path / "many").read_bytes() == (tmp_path / "one").read_bytes()
    assert "normuon/blocks.0.up.weight" in safetensors.torch.load_file(tmp_path / "many")
