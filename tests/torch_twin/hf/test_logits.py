"""The masks that FlashAttention and FlexAttention imply, against masks written out in full."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from muon_torch.hf import logits

LENGTH = 10
ROW, COLUMN = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL = ROW >= COLUMN
REAL = torch.stack([COLUMN < 4, COLUMN >= 3])
PACKED = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in (3, 5, 2)))
POSITIONS = torch.cat([torch.arange(n) for n in (3, 5, 2)])[None]


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(logits, "_QUERY_BLOCK", 4)


def assert_sees(visible, batch, implementation, mask, **options):
    # So many heads that any wrongly hidden or visible pair holds the maximum of some of them.
    torch.manual_seed(0)
    query, key = torch.randn(batch, 512, LENGTH, 8), torch.randn(batch, 256, LENGTH, 8)
    scores = 0.5 * query @ key.repeat_interleave(2, 1).mT
    expected = scores.masked_fill(~visible, -torch.inf).amax((0, 2, 3))
    options = dict(scaling=0.5, is_causal=True) | options
    torch.testing.assert_close(logits.measure(implementation, query, key, mask, options), expected)


@pytest.mark.parametrize(
    ("visible", "batch", "mask", "options"),
    [
        (CAUSAL, 2, None, {}),
        (CAUSAL & (ROW - COLUMN < 3), 2, None, dict(sliding_window=3)),
        ((ROW - COLUMN).abs() < 3, 2, None, dict(sliding_window=3, is_causal=False)),
        (CAUSAL & REAL[:, None, None, :] & REAL[:, None, :, None], 2, REAL, {}),
        (CAUSAL & PACKED, 1, None, dict(position_ids=POSITIONS)),
        (PACKED, 1, None, dict(cu_seq_lens_k=torch.tensor([0, 3, 8, 10]).int(), is_causal=False)),
    ],
    ids=["causal", "window", "two-sided window", "padded", "packed", "packed by lengths"],
)
def test_flash(visible, batch, mask, options):
    assert_sees(visible, batch, "flash_attention_2", mask, **options)


def test_flex():
    def allowed(batch, head, row, column):
        return (row >= column) & REAL[batch, column]

    mask = create_block_mask(allowed, 2, None, LENGTH, LENGTH, device="cpu")
    assert_sees(CAUSAL & REAL[:, None, None, :], 2, "flex_attention", mask)


def test_position_bias_in_a_mask_is_left_out():
    alibi = (COLUMN - ROW).float().masked_fill(~CAUSAL, torch.finfo(torch.float32).min)
    assert_sees(CAUSAL, 2, "sdpa", alibi[None, None])


def test_eager_without_a_mask_sees_everything():
    assert_sees(torch.tensor(True), 2, "eager", None)
