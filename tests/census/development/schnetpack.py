import torch

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without("ase", "ase.units", "ase.data", "schnetpack.transform", init_of="schnetpack"):
    import schnetpack
    from schnetpack import atomistic, nn, properties, representation
    from schnetpack.model import NeuralNetworkPotential

schnetpack.__version__ = ""  # Its __init__ would set this.


def potential(kind):
    body = kind(128, 3, nn.GaussianRBF(20, cutoff=5.0), nn.CosineCutoff(5.0))
    pairs = (1 - torch.eye(5)).nonzero()
    methane = {
        properties.Z: torch.tensor([6, 1, 1, 1, 1]),
        properties.Rij: torch.randn(len(pairs), 3),
        properties.idx_i: pairs[:, 0],
        properties.idx_j: pairs[:, 1],
        properties.idx_m: torch.zeros(5, dtype=torch.long),
    }
    model = NeuralNetworkPotential(body, output_modules=[atomistic.Atomwise(128)])
    return Torch(model, methane, forward=lambda model, atoms: model(dict(atoms)))


@specimen
def schnet():
    return potential(representation.SchNet)


@specimen
def painn():
    return potential(representation.PaiNN)
