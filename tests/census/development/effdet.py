from unittest import mock

from tests.census.development._support import images, without
from tests.census.specimen import Either, Torch, specimen

with (
    without("pycocotools", "pycocotools.coco", "pycocotools.cocoeval"),
    mock.patch("torch.jit.script", lambda function: function),  # It scripts torchvision's NMS.
):
    import effdet


def detector(name):
    config = effdet.get_efficientdet_config(name)
    config.image_size = 256, 256
    return Torch(effdet.EfficientDet(config, pretrained_backbone=False), images(256))


@specimen(
    labels={
        "*.conv_dw.*": "adamw",
        "*.predict.*": "adamw",
        "*.conv_stem.*": Either("muon"),
        "*": "muon",
    }
)
def efficientdet():
    return detector("efficientdet_d0")


@specimen
def mobiledet():
    return detector("mobiledetv2_110d")
