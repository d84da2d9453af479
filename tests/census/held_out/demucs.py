"""Demucs: music separation."""

import torch
from demucs.demucs import Demucs
from demucs.htdemucs import HTDemucs

from tests.census.held_out._labels import INPUT, transposed
from tests.census.specimen import Torch, specimen

SOURCES = ["drums", "bass", "other", "vocals"]


@specimen(
    labels={
        "encoder.0.0.weight": INPUT,
        "decoder.4.3.weight": "adamw",
        "decoder.?.3.weight": transposed(1),
        "*": "muon",
    }
)
def waveform():
    return Torch(Demucs(SOURCES, channels=16, depth=5), torch.randn(1, 2, 4096))


@specimen(
    labels={
        "*encoder.0.conv.weight": INPUT,
        "freq_emb.*": "adamw",
        "*decoder.3.conv_tr.weight": "adamw",
        "decoder.?.conv_tr.weight": transposed(2),
        "tdecoder.?.conv_tr.weight": transposed(1),
        "*": "muon",
    }
)
def hybrid_transformer():
    return Torch(HTDemucs(SOURCES, channels=24, t_layers=2), torch.randn(1, 2, 8192))
