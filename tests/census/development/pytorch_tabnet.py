import torch
from pytorch_tabnet import tab_network

from tests.census.specimen import Torch, specimen

FEATURES = 14
COLUMNS = {
    "cat_idxs": [0, 1],
    "cat_dims": [9, 16],
    "cat_emb_dim": [3, 4],
    "group_attention_matrix": torch.eye(FEATURES),
}


def rows():
    return torch.randint(9, (8, FEATURES)).float()


@specimen(labels={"embedder.*": "adamw", "*.final_mapping.*": "adamw", "*": "muon"})
def classifier():
    return Torch(tab_network.TabNet(FEATURES, 7, **COLUMNS), rows())


@specimen
def pretraining():
    model = tab_network.TabNetPretraining(FEATURES, **COLUMNS)
    return Torch(model, rows())
