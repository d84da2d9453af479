import segmentation_models_pytorch as smp

from muon_core.matrix import Matrix
from tests.census.development._support import images
from tests.census.specimen import Either, Torch, specimen


def segmenter(cls, encoder, classes, side=64, **settings):
    return Torch(cls(encoder, encoder_weights=None, classes=classes, **settings), images(side))


@specimen(labels={"*_head.*": "adamw", "encoder.conv1.*": Either("muon"), "*": "muon"})
def unet():
    return segmenter(smp.Unet, "resnet18", 21, aux_params={"classes": 20})


@specimen
def unet_plus_plus():
    return segmenter(smp.UnetPlusPlus, "mobilenet_v2", 1, decoder_attention_type="scse")


@specimen
def deeplab():
    return segmenter(smp.DeepLabV3Plus, "mobilenet_v2", 19)


@specimen(
    labels={
        "decoder.*.block.1.0.*": Matrix((0, 2, 3), 1),
        "*_head.*": "adamw",
        "encoder.conv1.*": Either("muon"),
        "*": "muon",
    }
)
def linknet():
    return segmenter(smp.Linknet, "resnet18", 2)


@specimen
def fpn():
    return segmenter(smp.FPN, "timm-tf_efficientnet_lite0", 150)


@specimen
def segformer():
    return segmenter(smp.Segformer, "mit_b0", 150)
