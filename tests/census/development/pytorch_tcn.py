import torch
from pytorch_tcn import TCN

from tests.census.specimen import Torch, specimen


@specimen
def tagger():
    model = TCN(9, [64] * 4, use_skip_connections=True, output_projection=6)
    return Torch(model, torch.randn(2, 9, 64))
