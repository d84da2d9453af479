import torch

from muon_core.matrix import Matrix
from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without(init_of="deepctr_torch"):  # It would ask the network for its latest version.
    from deepctr_torch import inputs, models

SPARSE = [inputs.SparseFeat(f"C{i}", 100 * (i + 1), embedding_dim=8) for i in range(6)]
COLUMNS = [*SPARSE, *(inputs.DenseFeat(f"I{i}", 1) for i in range(3))]


def clicks(model):
    return Torch(model, torch.randint(100, (4, len(COLUMNS))).float())


@specimen(labels={"embedding_dict.*": "adamw", "*": "muon"})
def xdeepfm():
    return clicks(models.xDeepFM(COLUMNS, COLUMNS))


@specimen(
    labels={
        "crossnet.kernels": Matrix(2, 1),
        "embedding_dict.*": "adamw",
        "crossnet.bias": "adamw",
        "*": "muon",
    }
)
def dcn():
    return clicks(models.DCN(COLUMNS, COLUMNS, cross_parameterization="matrix"))


@specimen(
    labels={
        "*.V_list": Matrix(2, 3),
        "*.[CU]_list": Matrix(3, 2),
        "embedding_dict.*": "adamw",
        "crossnet.bias": "adamw",
        "*": "muon",
    }
)
def dcn_mix():
    return clicks(models.DCNMix(COLUMNS, COLUMNS))


@specimen(labels={"int_layers.*": Matrix(0, 1), "embedding_dict.*": "adamw", "*": "muon"})
def autoint():
    return clicks(models.AutoInt(COLUMNS, COLUMNS))


@specimen
def fibinet():
    return clicks(models.FiBiNET(COLUMNS, COLUMNS))


@specimen
def mmoe():
    return clicks(models.MMOE(COLUMNS))
