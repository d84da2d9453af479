"""The sweep of the kernels' tiles, in Triton's interpreter and with a clock that the test sets."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import tune
from muon_core import tuning
from muon_core.tuning import Tiles
from muon_torch.backends.triton import launch
from tests.project.support import ROOT

pytestmark = pytest.mark.slow

LARGE, SMALL, WRONG = (
    Tiles(32, 64, 32, 4, 2, 2, True),
    Tiles(16, 16, 32, 4, 1, 2),
    Tiles(*[32] * 6),
)


def invented_milliseconds(function):
    """A card that runs 12 programs at once, and whose dense X X^T is best for a lone matrix."""
    waves = []

    def record(kernel, programs, *arguments, **options):
        if "depth" in options:
            cost = {LARGE.height: 5, SMALL.height: 2}[options["height"]]
            waves.append(0 if options["group"] == WRONG.group else cost * -(-programs // 12))
        elif "block" in options:
            waves.append(abs(options["block"] - 2048))

    is_product = hasattr(function, "args")
    with mock.patch.object(launch, "launch", record):
        function()
    return sum(waves) if waves or not is_product else 1.5 * len(function.args[0]) ** 2


def test_the_printed_entries_choose_what_won(capsys):
    def with_a_fault(kernel, programs, *arguments, **options):
        original(kernel, programs, *arguments, **options)
        if options.get("group") == WRONG.group:
            arguments[4].zero_()

    original = launch.launch
    with (
        mock.patch.multiple(
            tune,
            milliseconds=invented_milliseconds,
            candidates=lambda _: [WRONG, LARGE, SMALL],
            COUNTS=(6, 2, 1),
            SIDES=(64,),
            STAGES=[(4096, 8), (2048, 4)],
            STAGE_SHAPE=(1, 4, 16),
        ),
        mock.patch.object(launch, "launch", with_a_fault),
    ):
        table, pasted = "\n".join(tune.report(torch.device("cpu"), "Card")).split("\n\n")
    assert f"| 64 | 6 | {tuple(LARGE)} | 10.80x | 10.80x |" in table
    assert f"{WRONG} is left out" in capsys.readouterr().err

    (entries,) = eval(f"{{{pasted}}}", vars(tuning)).values()
    assert {entry.measured for entry in entries} == {"Card"}
    with mock.patch.dict(tuning.TABLE, card=entries):
        chosen = [tuning.product("card", count, 64, 16, True) for count in (7, 6, 2, 1)]
        assert [tuning.stage("card", half).entries for half in ("muon", "adamw")] == [4096, 2048]
    assert [x.tiling for x in chosen] == [LARGE, LARGE, SMALL, SMALL]
    assert [x.dense_gram for x in chosen] == [False, False, False, True]


@pytest.mark.parametrize(
    ("card", "has_tma"), [("sm_90", True), ("sm_89", False), ("gfx942", False)]
)
def test_bulk_copies_are_tried_only_where_the_card_has_them(card, has_tma):
    assert {x.tma for x in tune.candidates(card)} == {False, has_tma}
    assert tuning.product(card, 8, 4096, 16, True).tiling in tune.candidates(card)


def test_without_a_card_it_says_so():
    command = [sys.executable, "-m", "benchmarks.tune"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "needs a GPU" in done.stderr
