import torch

from tests.census.development._support import without
from tests.census.specimen import Either, Torch, specimen

with without("openunmix.utils", "openunmix.transforms"):
    from openunmix.model import OpenUnmix


@specimen(labels={"fc1.weight": Either("muon"), "fc3.weight": "adamw", "*": "muon"})
def separator():
    return Torch(OpenUnmix(nb_bins=513, max_bin=372, hidden_size=128), torch.rand(2, 2, 513, 16))
