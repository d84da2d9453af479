import torch
from snac import SNAC

from muon_core.matrix import Matrix
from tests.census.specimen import Either, Torch, specimen


@specimen(
    labels={
        "encoder.block.0.*": Either("muon"),
        "encoder.block.?.block.?.block.1.*": "adamw",  # depthwise, like the next three
        "encoder.block.5.*": "adamw",
        "decoder.model.0.*": "adamw",
        "decoder.model.?.block.?.block.1.*": "adamw",
        "*.codebook.weight": "adamw",
        "decoder.model.7.*": "adamw",
        "decoder.model.?.block.1.*": Matrix(inputs=(0, 2), outputs=1),  # transposed
        "*": "muon",
    }
)
def codec():
    model = SNAC(24000, 16, [2, 4, 8, 8], None, 384, [8, 8, 4, 2], None, vq_strides=[4, 2, 1])
    return Torch(model, torch.randn(2, 1, 2048))
