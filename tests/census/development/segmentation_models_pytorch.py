import segmentation_models_pytorch as smp

from tests.census.development._support import images
from tests.census.specimen import Torch, specimen


def segmenter(cls, encoder, classes, side=64, **settings):
    return Torch(cls(encoder, encoder_weights=None, classes=classes, **settings), images(side))


@specimen
def unet():
    return segmenter(smp.Unet, "resnet18", 21, aux_params={"classes": 20})


@specimen
def unet_plus_plus():
    return segmenter(smp.UnetPlusPlus, "mobilenet_v2", 1, decoder_attention_type="scse")


@specimen
def deeplab():
    return segmenter(smp.DeepLabV3Plus, "mobilenet_v2", 19)


@specimen
def linknet():
    return segmenter(smp.Linknet, "resnet18", 2)


@specimen
def fpn():
    return segmenter(smp.FPN, "timm-tf_efficientnet_lite0", 150)


@specimen
def segformer():
    return segmenter(smp.Segformer, "mit_b0", 150)
