"""FSDP1 gives the update of one device, orthogonalizes each matrix once, and resumes."""

import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import muon_torch
from muon_parity.oracle import relative_error
from muon_torch import Matrix, interop
from muon_torch.engine import first_use
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import FROZEN, assert_identical, bag, gaussian, snapshot
from tests.trainers import flat_trial as trial
from tests.trainers import stored
from tests.trainers.fsdp1_trial import KINDS, STORED, advance, load_sharded, save_sharded, wrap
from tests.variant_cases import AT_RANDOM

pytestmark = pytest.mark.trainers

CASES = {
    "plain": {},
    "sharded checkpoint": {"checkpoint": "sharded", "options": {"bucket_bytes": 1000}},
    "accumulation and clipping": {"micro": 2, "clip": 1.0, "strategy": "SHARD_GRAD_OP"},
    "bfloat16 and offload": {"dtype": torch.bfloat16, "offload": True},
    "float16 with an overflow": {"dtype": torch.float16, "clip": 1.0},
    "master weights": {"pure": True, "options": {"master_weights": True}},
    "bfloat16 weights": {"pure": True, "options": {"bucket_bytes": 1000}, "oracle": AT_RANDOM},
    "no shards": {"strategy": "NO_SHARD"},
    "no shards, no sharing": {"strategy": "NO_SHARD", "options": {"share_replicas": False}},
    "cautious": {"options": {"cautious_weight_decay": True, "skip_nonfinite": True}},
    "reproducible": {"options": {"reproducible": True}},
    "frozen rule": {"options": {"rules": {"blocks.1.up.weight": "frozen"}}, "checkpoint": "own"},
}
HYBRID = {"hybrid": {"strategy": "HYBRID_SHARD", "options": {"bucket_bytes": 2000}}}


def whole_weights(model, optimizer, from_masters):
    if from_masters:
        saved = FSDP.optim_state_dict(model, optimizer, optim_state_dict=optimizer.state_dict())
        masters = {name: state["master"] for name, state in saved["state"].items()}
    names = [name for name, _ in trial.net().named_parameters()]
    weights = model.state_dict()
    return {name: weights[name].clone() for name in names} | (masters if from_masters else {})


def move_state(old, new, how, folder):
    """Saves a model and its optimizer, and loads them into others."""
    if how == "sharded":
        save_sharded(*old, folder)
        load_sharded(*new, folder)
        return
    new[0].load_state_dict(old[0].state_dict())
    if how == "own":
        new[1].load_state_dict(old[1].state_dict())
    else:
        new[1].load_state_dict(FSDP.optim_state_dict_to_load(*new, FSDP.optim_state_dict(*old)))


# FSDP1's offloading takes a GPU for granted in these two calls.
@mock.patch.object(torch.Tensor, "pin_memory", lambda x: x)
@mock.patch.object(torch.cpu.Stream, "synchronize", lambda _: None, create=True)
def train(views, case, folder):
    micro, options = case.get("micro", 1), case.get("options", {})
    is_half = case.get("dtype") == torch.float16
    scaler = ShardedGradScaler("cpu", init_scale=8.0, enabled=is_half)

    def build():
        model = wrap(views, **case)
        optimizer = trial.muon(model, **options)
        return model, optimizer, trial.schedule(optimizer)

    def step(number, factor=1.0):
        for i in range(micro):
            scaler.scale(trial.loss(model, number, i, factor=factor) / micro).backward()
        if case.get("clip"):
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(case["clip"])
        scaler.step(optimizer)
        scaler.update()
        # Offloading from CPU ranks would add each gradient to the last one, unless that is zeroed.
        optimizer.zero_grad(set_to_none=not case.get("offload"))

    model, optimizer, scheduler = build()
    for number in range(trial.STEPS):
        if number == 1 and (is_half or options.get("skip_nonfinite")):
            step(number, torch.inf if dist.get_rank() == 1 else 1.0)
        if number == 2:
            old, saved = (model, optimizer), scheduler.state_dict()
            model, optimizer, scheduler = build()
            scheduler.load_state_dict(saved)
            move_state(old, (model, optimizer), case.get("checkpoint"), folder)
        if number == 3:
            flops = trial.count_flops(optimizer)
        step(number)
        scheduler.step()
    for held, state in optimizer.state.items():
        assert all(x.shape == held.shape for key, x in state.items() if key != "step")
    return whole_weights(model, optimizer, options.get("master_weights")), sum(flops)


def resume_stored(name, folder):
    views, options = STORED[name]
    model = wrap(views)
    optimizer = trial.muon(model, **options)
    load_sharded(model, optimizer, stored.unpack(name, folder / str(dist.get_rank())))
    advance(model, optimizer, range(stored.STEPS, trial.STEPS))
    return whole_weights(model, optimizer, from_masters=False)


def routes_as_unwrapped(_):
    expected = str(muon_torch.explain(trial.net(), trial.RULES))
    for views in KINDS.values():
        found = str(muon_torch.explain(wrap(views), trial.RULES))
        assert found == expected, found + "\n" + expected


def ignored_parameters_stay_local(_):
    for views in KINDS.values():
        models = wrap(views, ignored=True), trial.net()
        for model in models:
            trial.loss(model, 0, 0).backward()
            trial.muon(model).step()
        ours, alone = (dict(model.blocks[2].named_parameters()) for model in models)
        torch.testing.assert_close(ours, alone, rtol=0, atol=1e-6)


def state_is_there_from_the_start(_):
    for views, is_gathered in itertools.product(KINDS.values(), (False, True)):
        model = wrap(views, "SHARD_GRAD_OP")
        loss = trial.loss(model, 0, 0) if is_gathered else None
        optimizer = trial.muon(model)
        if is_gathered:
            loss.backward()
            optimizer.zero_grad()
        for held in (x for group in optimizer.param_groups for x in group["params"]):
            if held.requires_grad and held.numel():
                assert dict(optimizer.state)[held]["exp_avg"].shape == held.shape
        steps = trial.count_flops(optimizer)
        _, saved = get_state_dict(model, optimizer)
        assert not steps
        assert {float(state["step"]) for state in saved["state"].values()} == {0}


def refuses(folder):
    def assert_refused(optimizer, message):
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=message):
            optimizer.step()
        assert_identical(snapshot(optimizer), before)

    for views in KINDS.values():
        model = wrap(views, channels_last=True)
        with pytest.raises(ValueError, match=r"'conv.weight' is not contiguous"):
            trial.muon(model)

        model = wrap(views)
        narrow = {"blocks.1.stack": Matrix(inputs=1, outputs=2)}
        with pytest.raises(ValueError, match=r"'blocks.1.stack' has fewer than 3 inputs.*radius"):
            trial.muon(model, rules=narrow, hyperball=True)
        trial.loss(model, 0, 0).backward()
        assert_refused(trial.muon(model, ns_steps=4 + dist.get_rank()), "ranks disagree")

        optimizer = trial.muon(model)
        optimizer.step()
        other = trial.muon(model, rules={"conv.weight": "adamw"})
        with pytest.raises(ValueError, match=r"would get the state of|parameters, not"):
            other.load_state_dict(optimizer.state_dict())
        saved = optimizer.state_dict()
        other = trial.muon(model)  # JSON turns the keys into strings.
        other.load_state_dict(saved | {"state": {str(k): x for k, x in saved["state"].items()}})
        torch.testing.assert_close(other.state_dict()["state"], saved["state"], rtol=0, atol=0)
        with pytest.raises(ValueError, match="interop file holds whole"):
            interop.save(folder / "file", optimizer)
        if dist.get_rank() == 1:
            optimizer.zero_grad()
        assert_refused(optimizer, "gradient for only some of its slices")
        optimizer.zero_grad()
        with model.no_sync():
            trial.loss(model, 0, 0).backward()
        assert_refused(optimizer, "outside no_sync")


def checks_what_it_loads(_):
    def assert_refused(optimizer, saved, message):
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert_identical(snapshot(optimizer), before)

    def stepped(**options):
        optimizer = trial.muon(model, **options)
        trial.loss(model, 0, 0).backward()
        optimizer.step()
        return optimizer

    for views in KINDS.values():
        model = wrap(views, pure=True)
        optimizer = stepped()
        damage = [("step", lambda _, x=x: torch.tensor(x)) for x in (torch.nan, -1.0, [1.0] * 3)]
        for key, change in *damage, ("exp_avg_sq", lambda x: x - 1):
            saved = optimizer.state_dict()
            saved["state"] = {i: x and x | {key: change(x[key])} for i, x in saved["state"].items()}
            assert_refused(optimizer, saved, key)

        with_masters = stepped(master_weights=True).state_dict()
        optimizer.load_state_dict(with_masters)
        torch.testing.assert_close(optimizer.state_dict()["state"], with_masters["state"])
        other = trial.muon(model)
        saved = other.state_dict() | {"state": with_masters["state"]}
        assert_refused(other, saved, "master_weights")


def refuses_an_optimizer_from_before_the_wrapper(_):
    for views in KINDS.values():
        model = trial.net().requires_grad_()
        optimizer = trial.muon(model)
        wrapper = FSDP(model, device_id=torch.device("cpu"), use_orig_params=views)
        trial.loss(wrapper, 0, 0).backward()
        with pytest.raises(ValueError, match=r"Wrap the model first|[Bb]uild .* after"):
            optimizer.step()


def takes_triton_if_all_ranks_pass(_):
    from muon_torch.backends.triton import launch

    def broken(*_, **__):
        raise RuntimeError("no compiler")

    def step(expected, launcher, **options):
        model = FSDP(bag(w=(6, 12), v=(6, 12)), device_id=torch.device("cpu"))
        (flat,) = model.parameters()
        start, flat.grad = flat.detach().clone(), gaussian(flat.shape, dist.get_rank())
        optimizer = muon_torch.Muon(model, ns_dtype="float16", ns_steps=2, **options)
        with (
            mock.patch.multiple(first_use, is_candidate=lambda *_: True, _faults={}),
            mock.patch.object(launch, "launch", launcher),
        ):
            optimizer.step()
        assert optimizer.backend == expected
        return flat.detach() - start

    plain = step("plain", broken, ns_kernel="plain")
    triton = step("triton", launch.launch, ns_kernel="triton")
    assert relative_error(triton, plain) < 1e-2
    assert_identical(step("triton", launch.launch), triton)
    with mock.patch.object(warnings, "warn") as warn:
        assert_identical(step("plain", broken if dist.get_rank() == 1 else launch.launch), plain)
    assert sum("plain back end" in str(call.args[0]) for call in warn.call_args_list) == 1


def scenarios(cases):
    return {
        f"{kind}, {name}": functools.partial(train, views, case)
        for name, case in cases.items()
        for kind, views in KINDS.items()
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    everything = scenarios(CASES) | {"routes": routes_as_unwrapped, "refuses": refuses}
    everything |= {"state": state_is_there_from_the_start, "ignored": ignored_parameters_stay_local}
    everything |= {"loads": checks_what_it_loads, "auto": takes_triton_if_all_ranks_pass}
    everything |= {"too early": refuses_an_optimizer_from_before_the_wrapper}
    everything |= {name: functools.partial(resume_stored, name) for name in STORED}
    return run_on_ranks(trial.run_each, 3, everything, tmp_path_factory.mktemp("fsdp1"))


def check(found, case):
    options, micro, clip = case.get("options", {}), case.get("micro", 1), case.get("clip")
    expected = dict.fromkeys(options.get("rules", ()), FROZEN)
    for weights, _ in found:
        told = options | case.get("oracle", {})
        trial.assert_is_oracle(weights, len(found), micro, clip, expected, **told)
    flops, once = [count for _, count in found], trial.one_device_flops(**options)
    if options.get("share_replicas", True):
        assert sum(flops) == once and max(flops) < 0.6 * once
    else:
        assert flops == [once] * len(found)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_three_ranks_resume_and_match_the_oracle(ranks, kind, name):
    check(trial.results(ranks, f"{kind}, {name}"), CASES[name])


@pytest.mark.parametrize("name", STORED)
def test_a_stored_checkpoint_resumes(ranks, name):
    for weights in trial.results(ranks, name):
        trial.assert_is_oracle(weights, 3, **STORED[name][1])


def test_hybrid_sharding_divides_the_matrices_among_all_ranks(tmp_path):
    found = run_on_ranks(trial.run_each, 4, scenarios(HYBRID), tmp_path)
    for kind in KINDS:
        check(trial.results(found, f"{kind}, hybrid"), HYBRID["hybrid"])


def test_routing_is_that_of_the_unwrapped_model(ranks):
    trial.results(ranks, "routes")


def test_each_rank_trains_its_own_ignored_parameters(ranks):
    trial.results(ranks, "ignored")


def test_a_checkpoint_finds_the_state_without_a_step(ranks):
    trial.results(ranks, "state")


def test_a_damaged_state_is_refused_and_no_saved_tensor_is_dropped(ranks):
    trial.results(ranks, "loads")


def test_an_optimizer_that_was_built_before_wrapping_raises(ranks):
    trial.results(ranks, "too early")


def test_the_default_kernel_is_triton_where_every_rank_passes_its_check(ranks):
    trial.results(ranks, "auto")


def test_what_cannot_run_is_refused_on_every_rank(ranks):
    trial.results(ranks, "refuses")
