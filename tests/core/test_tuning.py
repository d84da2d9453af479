"""Which form of the symmetric kernel a launch gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muon_core import tuning
from tests.core.support import examples

CARDS = [*tuning.TABLE, "sm_80", "sm_89", "sm_103", "gfx942"]


def tile(card, count, side, is_aligned=True):
    tiling = tuning.product(card, count, side, 16, is_aligned).tiling
    return tiling.height, tiling.width, tiling.tma


@pytest.mark.parametrize("card", ["sm_90", "sm_100", "sm_103"])
def test_large_sides_get_wide_tiles_and_bulk_copies_if_their_rows_allow(card):
    assert tile(card, 4, 4096) == (128, 256, True)
    assert tile(card, 1, 4097, is_aligned=False) == (128, 128, False)


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "gfx942", "sm_999"])
def test_other_cards_keep_plain_loads(card):
    assert tile(card, 8, 4096) == (128, 128, False)


def test_too_few_matrices_to_fill_the_card_get_smaller_tiles_and_a_dense_gram():
    assert [tile("sm_90", count, 4096)[:2] for count in (4, 3)] == [(128, 256), (128, 128)]
    assert [tile("sm_90", count, 1024)[:2] for count in (4, 3)] == [(128, 128), (64, 64)]
    dense = [tuning.product("sm_90", count, 1024, 16, True).dense_gram for count in (2, 1)]
    assert dense == [False, True]


@examples
@given(st.sampled_from(CARDS), st.integers(1, 300), st.integers(1, 6000), st.integers(0, 99))
def test_the_check_knows_every_form_that_a_launch_can_get(card, count, side, more):
    known = tuning.forms(card, side, side + more)
    for row in side, side + more:
        assert tuning.product(card, count, side, 16, row % 8 == 0).tiling in known
    assert not tuning.product(card, count, side, 32, True).tiling.tma


def test_programs_are_the_tiles_of_the_blocks_on_and_below_the_diagonal():
    wide, square = (tuning.Tiles(128, width, 64, 8, 8, 3) for width in (256, 128))
    assert [wide.programs(n) for n in (1, 256, 257, 4096)] == [2, 2, 6, 272]
    assert [square.programs(n) for n in (1, 256, 257, 4096)] == [1, 3, 6, 528]
