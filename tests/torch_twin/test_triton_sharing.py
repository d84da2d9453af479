"""Matrices with one short side share their n x n launches, and get what they would get alone."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from muon_core import tuning
from muon_kernels import symmetric
from muon_parity.oracle import Rule
from muon_torch import devices
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.symmetric import prepared
from tests.torch_twin.layouts import fsdp, mesh, placed
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.test_triton_step import FLOAT16, QUICK, trial_of
from tests.torch_twin.trial import EXPERTS, assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

SHAPES = {"up": (40, 16), "down": (16, 40), "square": (16, 16), "experts": (2, 16, 24)}
SHAPES |= {"fused": (24, 32), "other": (8, 40)}
RULES = {"experts": EXPERTS, "fused": Rule(split=(16, 8))}
GRAM = {"ns_method": "gram", **QUICK}


@contextlib.contextmanager
def squares():
    """Lists the matrices and the form of each launch between n x n matrices."""
    found, original = [], launch.launch

    def record(kernel, programs, *arguments, **options):
        if kernel is symmetric.kernel and arguments[2] is not None:
            found.append((*arguments[2].shape[:2], options["height"]))
        original(kernel, programs, *arguments, **options)

    with mock.patch.object(launch, "launch", record):
        yield found


@pytest.mark.parametrize("options", [{}, {"wire_dtype": "int8"}], ids=["fused", "plain stages"])
def test_wide_tall_square_stacked_and_split_matrices_share(options, device):
    trial = trial_of(SHAPES, RULES, device=device, **GRAM, **options)
    with squares() as launched:
        trial.run(1, 5e-2 if options else FLOAT16)
    assert [x[0] for x in launched if x[1] == 16] == [6] * 5


def test_so_do_the_lines_that_dion_chooses():
    shapes = {"up": (40, 16), "down": (16, 40), "few": (8, 64)}
    with squares() as launched:
        trial_of(shapes, dion_fraction=0.5, **GRAM).run(2, 2e-2)
    assert {x[:2] for x in launched} == {(2, 8), (1, 4)}


def test_company_changes_no_bit_and_a_nan_stays_in_its_matrix():
    together = trial_of(SHAPES, RULES, **GRAM)
    together.assign(together.gradients())
    together.model.down.grad[0, 0] = torch.nan
    together.optimizer.step()
    for name in SHAPES.keys() - {"down"}:
        rules = {name: RULES[name]} if name in RULES else {}
        alone = trial_of({name: SHAPES[name]}, rules, **GRAM).advance(1)
        assert_identical(together.params[name], alone.params[name])


def test_groups_keep_their_own_coefficients_and_eps():
    trial = trial_of({"a": (16, 40)}, **GRAM)
    groups = {"b": {"ns_coefficients": [(1.5, -0.5, 0.0)] * 2}, "c": {"eps": 100.0}}
    alone = [trial_of({n: (16, 24)}, **GRAM | options).advance(1) for n, options in groups.items()]
    added = [trial_of({name: (16, 24)}, **GRAM) for name in groups]
    for other, options in zip(added, groups.values(), strict=True):
        other.assign(other.gradients())
        trial.optimizer.add_param_group({"params": [*other.params.items()], **options})
    trial.run(1, FLOAT16)
    for other, expected in zip(added, alone, strict=True):
        assert_identical(other.params, expected.params)


def _an_owners_matrices_share():
    shapes = {f"{name}{i}": SHAPES[name] for name in ("up", "down", "square") for i in range(2)}
    with squares() as launched:
        trial_of(shapes, shard=fsdp, **GRAM).run(1, FLOAT16)
    assert [x[0] for x in launched] == [3] * 5


def test_on_a_mesh_an_owners_matrices_share():
    run_on_ranks(_an_owners_matrices_share, 2)


def _replicas(share_replicas):
    """Here four matrices fill the card, and fewer get tiles that differ in a last bit."""
    large, small = (tuning.Tiles(n, n, n, 8, 1, 1, tma=True) for n in (32, 16))
    table = tuning.Product(0, 4, large), tuning.Product(0, 0, small, dense_gram=True)
    shapes = {f"w{i}": (24, 40 + 8 * (i % 2)) for i in range(7)}
    shapes |= {"lone": (32, 48), "whole": (32, 40), "experts": (5, 32, 40)}
    places = {"whole": [Replicate()] * 2, "experts": [Shard(0), Replicate()]}
    shard = placed(mesh(replica=2, shard=2), Replicate(), Shard(0), **places)
    rules, original = {"experts": EXPERTS}, launch.launch

    def rounds_by_tile(kernel, programs, *arguments, **options):
        original(kernel, programs, *arguments, **options)
        if options.get("depth") == small.depth:
            arguments[4].view(torch.int16)[:, 0, 0] += 1

    with (
        mock.patch.object(launch, "launch", rounds_by_tile),
        mock.patch.dict(tuning.TABLE, card=table),
        mock.patch.object(devices, "architecture", return_value="card"),
        squares() as launched,
    ):
        prepared.cache_clear()
        # Reading the weights asserts that all replicas have the same bits.
        trial_of(shapes, rules, shard, share_replicas=share_replicas, **GRAM).run(2, FLOAT16)
    return launched


@pytest.mark.parametrize("share_replicas", [False, True])
def test_replicas_get_the_same_bits_whatever_fills_their_cards(share_replicas):
    """One replica has three experts and the other two, which must not change their company."""
    tiles = {x[2] for launched in run_on_ranks(_replicas, 4, share_replicas) for x in launched}
    assert tiles == ({16} if share_replicas else {16, 32})
