"""An equivariant graph network that denoises coordinates."""

import torch
from egnn_pytorch import EGNN_Network

from tests.census.specimen import Torch, specimen


@specimen(labels={"*_emb.weight": "adamw", "layers.2.1.node_mlp.*": "unused", "*": "muon"})
def denoiser():
    model = EGNN_Network(num_tokens=21, num_positions=1024, dim=32, depth=3)
    residues, places = torch.randint(21, (2, 24)), torch.randn(2, 24, 3)
    return Torch(model, residues, places, forward=lambda model, *x: model(*x)[1])
