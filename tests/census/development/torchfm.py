import numpy as np
import torch
from torchfm.model import afi, afm, ncf

from tests.census.specimen import Torch, specimen

FIELDS = [600, 400, 20, 7, 30]


def clicks(cls, *settings, **keywords):
    model = cls(np.array(FIELDS), *settings, **keywords)
    return Torch(model, torch.randint(7, (4, len(FIELDS))))


@specimen(labels={"embedding.*": "adamw", "*": "muon"})
def attentional():
    return clicks(afm.AttentionalFactorizationMachineModel, 16, 16, (0.2, 0.2))


@specimen(labels={"embedding.*": "adamw", "*": "muon"})
def interactions():
    return clicks(afi.AutomaticFeatureInteractionModel, 16, 64, 2, 3, (400, 400), (0, 0, 0))


@specimen
def collaborative():
    return clicks(ncf.NeuralCollaborativeFiltering, [0], [1], 16, (16, 16), 0.2)
