"""LyCORIS: adapters on every dense layer of a frozen language model."""

import torch
from litgpt import GPT
from lycoris import create_lycoris
from lycoris.logging import logger

from tests.census.specimen import Torch, specimen

logger.setLevel("ERROR")

LABELS = {"*_lm_head.*": "adamw", "*": "muon"}


def adapted(algorithm):
    base = GPT.from_name("pythia-14m", n_layer=2, padded_vocab_size=1024).requires_grad_(False)
    adapters = create_lycoris(base, linear_dim=16, linear_alpha=2.0, algo=algorithm)
    adapters.apply_to()
    model = torch.nn.ModuleDict({"base": base, "adapters": adapters})
    return Torch(model, torch.randint(1024, (2, 12)), forward=lambda model, x: model.base(x))


@specimen(labels=LABELS)
def locon():
    return adapted("locon")


@specimen(labels=LABELS)
def loha():
    return adapted("loha")
