from kornia.feature import DISK, HardNet
from kornia.models import rrdbnet, tiny_vit
from kornia.models.rt_detr.model import RTDETR, RTDETRConfig
from kornia.models.yunet.model import YuNet

from tests.census.development._support import images
from tests.census.specimen import Either, Torch, specimen


@specimen
def rtdetr():
    return Torch(RTDETR.from_config(RTDETRConfig("resnet18d", 80)), images(160))


@specimen(
    labels={
        "head.*.conv2.*": "adamw",
        "*.conv?.conv2.weight": "adamw",
        "model0.conv1.weight": Either("muon"),
        "*": "muon",
    }
)
def face_detector():
    return Torch(YuNet("train", pretrained=False), images(128))


@specimen
def tinyvit():
    return Torch(tiny_vit.TinyViT.from_config("5m"), images(224))


@specimen(labels={"conv_last.*": "adamw", "conv_first.*": Either("muon"), "*": "muon"})
def super_resolution():
    return Torch(rrdbnet.RRDBNet(3, 3, num_block=2), images(16))


@specimen(labels={"features.19.*": "adamw", "features.0.*": Either("muon"), "*": "muon"})
def hardnet():
    return Torch(HardNet(pretrained=False), images(32, channels=1))


@specimen(labels={"*.path_up.3.*": "adamw", "*.path_down.0.*": Either("muon"), "*": "muon"})
def disk():
    return Torch(DISK(), images(64), forward=DISK.heatmap_and_dense_descriptors)
