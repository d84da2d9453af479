"""OpenCLIP: both kinds of image tower, made narrow and shallow."""

import torch
from open_clip.model import CLIP

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen

TEXT = {"context_length": 77, "vocab_size": 1000, "width": 128, "heads": 2, "layers": 2}
LABELS = {
    "visual.conv1.*": INPUT,
    "*positional_embedding": "adamw",
    "token_embedding.*": "adamw",
    "text_projection": "adamw",
}


def contrastive(embed_dim, **vision):
    model = CLIP(embed_dim, {"image_size": 96} | vision, TEXT)
    return Torch(model, torch.randn(2, 3, 96, 96), torch.randint(1000, (2, 77)))


@specimen(labels=LABELS | {"visual.proj": "adamw", "*": "muon"})
def vit():
    return contrastive(128, layers=2, width=192, patch_size=32)


@specimen(labels=LABELS | {"visual.attnpool.c_proj.*": "adamw", "*": "muon"})
def resnet():
    return contrastive(256, layers=(1, 2, 2, 1), width=16)
