"""QK-Clip on torch's own layers."""

import torch
from torch import nn

from muon_torch import Attention, Muon, QKClip


def test_multihead_attention_is_clipped_whole_even_without_gradients():
    layer = nn.MultiheadAttention(8, 2)
    nn.init.ones_(layer.in_proj_bias)
    before = layer.in_proj_weight.detach().clone()
    clip = QKClip({"attn": Attention(2, qkv="in_proj")})
    Muon(nn.ModuleDict({"attn": layer}), qk_clip=clip).step(max_logits={"attn": [400.0, 1.0]})

    factors = torch.tensor([0.5, 1, 0.5, 1, 1, 1]).repeat_interleave(4)
    assert torch.equal(layer.in_proj_weight, before * factors[:, None])
    assert torch.equal(layer.in_proj_bias, factors)
