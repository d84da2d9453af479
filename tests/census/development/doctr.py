import torch

from tests.census.development._support import images, without
from tests.census.specimen import Torch, specimen

ABSENT = (
    "cv2",
    "pyclipper",
    "shapely",
    "shapely.geometry",
    "langdetect",
    "anyascii",
    "pypdfium2",
    "defusedxml",
    "rapidfuzz",
    "rapidfuzz.distance",
    "validators",
)
with without(*ABSENT, init_of="doctr"):
    from doctr import models

FRESH = {"pretrained_backbone": False}


def reader(build):
    return Torch(build(**FRESH), torch.randn(2, 3, 32, 128), ["muon", "twins"])


def both_maps(model, pages):
    """Its loss reads both heads, and needs polygons."""
    features = model.fpn(list(model.feat_extractor(pages).values()))
    return model.prob_head(features), model.thresh_head(features)


@specimen
def db_net():
    return Torch(models.db_mobilenet_v3_large(**FRESH), images(64), forward=both_maps)


@specimen
def fast():
    return Torch(models.fast_tiny(exportable=True, **FRESH), images(64))


@specimen
def crnn():
    return reader(models.crnn_mobilenet_v3_small)


@specimen
def parseq():
    return reader(models.parseq)
