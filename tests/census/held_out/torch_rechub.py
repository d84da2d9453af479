"""Torch-RecHub: ranking, matching and multi-task recommenders."""

import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

from muon_torch import Matrix
from tests.census.specimen import Torch, specimen

SIZES = {"user": 600, "age": 7, "job": 21, "item": 370, "genre": 18}
TABLES = {"embedding.*": "adamw"}
MLP = {"dims": [256, 128], "dropout": 0.2}


def sparse(*names):
    return [SparseFeature(name, SIZES[name], embed_dim=16) for name in names or SIZES]


def dense():
    return [DenseFeature("price"), DenseFeature("hour")]


def history(pooling):
    return [SequenceFeature("history", SIZES["item"], 16, pooling, shared_with="item")]


def batch():
    ids = {name: torch.randint(size, (6,)) for name, size in SIZES.items()}
    numbers = {"price": torch.rand(6), "hour": torch.rand(6)}
    return ids | numbers | {"history": torch.randint(SIZES["item"], (6, 10))}


@specimen(labels=TABLES | {"*": "muon"})
def deepfm():
    fields = sparse()
    return Torch(ranking.DeepFM(dense() + fields, fields, MLP), batch())


@specimen(
    labels=TABLES
    | {
        "crossnet.v_list.*": Matrix(inputs=1, outputs=2),
        "crossnet.[uc]_list.*": Matrix(inputs=2, outputs=1),
        "*": "muon",
    }
)
def dcn_v2():
    return Torch(ranking.DCNv2(dense() + sparse(), n_cross_layers=3, mlp_params=MLP), batch())


@specimen(labels=TABLES | {"*": "muon"})
def din():
    profile, layers = sparse("user", "age", "job"), {"dims": [256, 128]}
    return Torch(ranking.DIN(profile, history("concat"), sparse("item"), layers, layers), batch())


# The gates mix every expert, with no top-k, so they are not routers.
@specimen(labels=TABLES | {"*": "muon"})
def mmoe():
    tasks, towers = ["classification"] * 2, [{"dims": [8]}] * 2
    return Torch(multi_task.MMOE(dense() + sparse(), tasks, 8, {"dims": [16]}, towers), batch())


@specimen(labels=TABLES | {"*_mlp.mlp.8.weight": "adamw", "*": "muon"})
def dssm():
    user, item = sparse("user", "age", "job") + history("mean"), sparse("item", "genre")
    tower = {"dims": [256, 128, 64], "activation": "prelu"}
    return Torch(matching.DSSM(user, item, tower, tower), batch())
