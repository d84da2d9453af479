import torch

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without(init_of="deepctr_torch"):  # It would ask the network for its latest version.
    from deepctr_torch import inputs, models

SPARSE = [inputs.SparseFeat(f"C{i}", 100 * (i + 1), embedding_dim=8) for i in range(6)]
COLUMNS = [*SPARSE, *(inputs.DenseFeat(f"I{i}", 1) for i in range(3))]


def clicks(model):
    return Torch(model, torch.randint(100, (4, len(COLUMNS))).float())


@specimen
def xdeepfm():
    return clicks(models.xDeepFM(COLUMNS, COLUMNS))


@specimen
def dcn():
    return clicks(models.DCN(COLUMNS, COLUMNS, cross_parameterization="matrix"))


@specimen
def dcn_mix():
    return clicks(models.DCNMix(COLUMNS, COLUMNS))


@specimen
def autoint():
    return clicks(models.AutoInt(COLUMNS, COLUMNS))


@specimen
def fibinet():
    return clicks(models.FiBiNET(COLUMNS, COLUMNS))


@specimen
def mmoe():
    return clicks(models.MMOE(COLUMNS))
