"""Hydra builds the optimizer from a config that has our own classes nested in it."""

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

from muon_parity.oracle import Rule
from muon_torch import Attention, QKClip
from tests.torch_twin.trial import ADAMW, Trial

OPTIMIZER = """
_target_: muon_torch.Muon
_partial_: true
rules:
  "0.weight": {_target_: muon_torch.Matrix, split: [4, 8]}
  "1.weight": {_target_: muon_torch.Matrix, inputs: [0], outputs: 1, split: 2}
  "2.weight": adamw
"""
CLIP = """
_target_: muon_torch.QKClip
layers:
  attn: {_target_: muon_torch.Attention, heads: 4, kv_heads: 2, query: q, key: k}
threshold: 50
"""
CONVERSIONS = ["none", "partial", "object", "all"]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_nested_matrices_give_their_updates(convert):
    model = nn.Sequential(*(nn.Linear(*x, bias=False) for x in ((6, 12), (12, 8), (8, 3))))
    expected = {"0.weight": Rule(split=(4, 8)), "1.weight": Rule(inputs=0, outputs=1, split=2)}
    build = instantiate(OmegaConf.create(OPTIMIZER), _convert_=convert)
    Trial(model, expected | {"2.weight": ADAMW}, build=build, scaling="spectral").run(1)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_a_clip_nested_in_the_optimizer(convert):
    clip = OmegaConf.create(CLIP)
    config = OmegaConf.create({"_target_": "muon_torch.Muon", "_partial_": True, "qk_clip": clip})
    layer = nn.ModuleDict({"q": nn.Linear(8, 8), "k": nn.Linear(8, 4)})
    optimizer = instantiate(config, _convert_=convert)(nn.ModuleDict({"attn": layer}))
    assert optimizer.qk_clip == QKClip({"attn": Attention(4, 2, "q", "k")}, 50)
