"""RecBole: recommenders with their default settings, at the sizes of MovieLens 100K."""

from importlib.resources import files
from types import SimpleNamespace

import torch
import yaml
from recbole.model.general_recommender.multivae import MultiVAE
from recbole.model.general_recommender.neumf import NeuMF
from recbole.model.sequential_recommender import GRU4Rec, SASRec

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen

SIZES = {"user_id": 944, "item_id": 1683}


def build(kind):
    config = {"device": "cpu"}
    for name in "dataset/sample", f"model/{kind.__name__}":
        config |= yaml.safe_load((files("recbole") / f"properties/{name}.yaml").read_text())
    config["layer_norm_eps"] = 1e-12  # PyYAML reads it as a string.
    history = torch.randint(1683, (944, 20)), torch.ones(944, 20), None
    return kind(config, SimpleNamespace(num=SIZES.get, history_item_matrix=lambda: history))


def next_item(kind):
    interaction = {
        "item_id_list": torch.randint(1, 1683, (3, 50)),
        "item_length": torch.full((3,), 50),
        "item_id": torch.randint(1, 1683, (3,)),
    }
    return Torch(build(kind), interaction, forward=kind.calculate_loss)


@specimen(labels={"*_embedding.weight": "adamw", "*": "muon"})
def sasrec():
    return next_item(SASRec)


@specimen(labels={"item_embedding.weight": "adamw", "*": "muon"})
def gru4rec():
    return next_item(GRU4Rec)


@specimen(labels={"*_embedding.weight": "adamw", "*": "muon"})
def neumf():
    return Torch(build(NeuMF), torch.randint(944, (5,)), torch.randint(1683, (5,)))


@specimen(labels={"encoder.0.weight": INPUT, "decoder.2.weight": "adamw", "*": "muon"})
def multivae():
    return Torch(build(MultiVAE), (torch.rand(5, 1683) < 0.05).float())
