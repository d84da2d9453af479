"""YOLOX, whose forward pass computes its own loss."""

import torch
from yolox.config import YoloxConfig

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen


@specimen(labels={"backbone.backbone.stem.*": INPUT, "head.*_preds.*": "adamw", "*": "muon"})
def small():
    model = YoloxConfig.get_named_config("yolox_s").get_model()
    boxes = torch.tensor([[[3.0, 30, 30, 20, 24]], [[17.0, 24, 36, 28, 16]]])
    return Torch(model, torch.rand(2, 3, 64, 64), boxes, forward=lambda m, *x: m(*x)["total_loss"])
