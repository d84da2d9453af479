import torch

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without(init_of="dnc"):
    from dnc.dnc import DNC


@specimen
def copier():
    model = DNC(8, 64, nr_cells=16, cell_size=20, read_heads=4)
    return Torch(model, torch.randn(2, 4, 8), forward=lambda m, x: m(x, (None, None, None))[0])
