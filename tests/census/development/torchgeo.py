import torch

from tests.census.development._support import images, without
from tests.census.specimen import Torch, specimen

with without(init_of="torchgeo.models"):
    from torchgeo.models import changestar, farseg, fcn, fcsiam, ltae


def pairs():
    return torch.randn(2, 2, 3, 64, 64)


@specimen
def far_seg():
    return Torch(farseg.FarSeg("resnet18", classes=16, backbone_pretrained=False), images(64))


@specimen
def change_star():
    return Torch(changestar.ChangeStarFarSeg("resnet18", backbone_pretrained=False), pairs())


@specimen
def land_cover():
    return Torch(fcn.FCN(in_channels=13, classes=10), images(32, 13))


@specimen
def siamese():
    return Torch(fcsiam.FCSiamConc("resnet18", encoder_weights=None), pairs())


@specimen
def temporal_attention():
    return Torch(ltae.LTAE(), torch.randn(2, 24, 128))
