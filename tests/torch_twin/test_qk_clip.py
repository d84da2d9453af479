"""QK-Clip on torch's own layers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from muon_torch import Attention, Muon, QKClip
from tests.torch_twin.ranks import run_on_ranks


def test_multihead_attention_is_clipped_whole_even_without_gradients():
    layer = nn.MultiheadAttention(8, 2)
    nn.init.ones_(layer.in_proj_bias)
    before = layer.in_proj_weight.detach().clone()
    clip = QKClip({"attn": Attention(2, qkv="in_proj")})
    Muon(nn.ModuleDict({"attn": layer}), qk_clip=clip).step(max_logits={"attn": [400.0, 1.0]})

    factors = torch.tensor([0.5, 1, 0.5, 1, 1, 1]).repeat_interleave(4)
    assert torch.equal(layer.in_proj_weight, before * factors[:, None])
    assert torch.equal(layer.in_proj_bias, factors)


def _ranks_with_different_maxima():
    model = nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2)})
    weight = nn.init.ones_(model.attn.in_proj_weight)
    clip = QKClip({"attn": Attention(2, qkv="in_proj")})
    maxima = {"attn": [400.0 * dist.get_rank(), 1.0]}
    with pytest.raises(ValueError, match=r"qk_clip needs .* all ranks.*process_group"):
        Muon(model, qk_clip=clip).step(max_logits=maxima)
    assert (weight == 1).all()

    Muon(model, qk_clip=clip, process_group=dist.group.WORLD).step(max_logits=maxima)
    assert (weight[:4] == 0.5).all()
    alone, _ = dist.new_subgroups(1)
    Muon(model, qk_clip=clip, process_group=alone).step(max_logits=maxima)
    assert (weight[:4] == (0.5, 0.25)[dist.get_rank()]).all()


@pytest.mark.slow
def test_ranks_clip_only_once_muon_knows_who_holds_copies():
    run_on_ranks(_ranks_with_different_maxima, 2)
