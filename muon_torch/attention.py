"""Measures the attention logits that QK-Clip needs."""

import math

import torch

from muon_core.options import check_count
from muon_core.qk_clip import check_heads


@torch.no_grad()
def max_attention_logits(
    query: torch.Tensor,
    key: torch.Tensor,
    *,
    scale: float | None = None,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    block_size: int = 256,
) -> torch.Tensor:
    """Returns the largest logit of each head, holding only `block_size` rows of logits at a time.

    Args:
        query: (batch, heads, queries, dim), after any rotary embedding.
        key: (batch, kv_heads, keys, dim). Adjacent query heads share a key head.
        scale: The factor on the dot products; None is 1 / sqrt(dim).
        mask: Broadcasts to (batch, heads, queries, keys). False hides a logit, and so does an
            additive mask's -10,000 or less. Other additive values are left out, since clipping
            cannot shrink them.
        causal: Whether query i sees only the keys up to i.
        block_size: How many queries to take at once.

    Returns:
        A tensor of shape (heads,), with no gradient. A head that sees nothing gets -inf.
    """
    check_heads(query.shape, key.shape, head_axis=1)
    batch, heads, queries, dim = query.shape
    _, kv_heads, keys, _ = key.shape
    if mask is not None:
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise ValueError(
                f"mask has dtype {mask.dtype}. Give booleans, True where a key is seen."
            )
        mask = mask.expand(*mask.shape[:-2], queries, keys)
    dtype = torch.promote_types(query.dtype, torch.float32)
    key = key.to(dtype)
    positions = torch.arange(max(queries, keys), device=query.device)
    largest = query.new_full((heads,), -math.inf, dtype=dtype)
    for start in range(0, queries, check_count("block_size", block_size)):
        rows = slice(start, min(start + block_size, queries))
        with torch.autocast(query.device.type, enabled=False):
            logits = query[:, :, rows].to(dtype).reshape(batch, kv_heads, -1, dim) @ key.mT
        logits = logits.view(batch, heads, -1, keys).mul_(dim**-0.5 if scale is None else scale)
        if mask is not None:
            seen = mask[..., rows, :]
            logits.masked_fill_(~seen if seen.dtype == torch.bool else seen < -9_000, -math.inf)
        if causal:
            logits.masked_fill_(positions[:keys] > positions[rows, None], -math.inf)
        largest = largest.maximum(logits.amax((0, 2, 3)))
    return largest
