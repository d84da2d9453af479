"""MONAI: medical segmentation, detection and classification, configured as in its tutorials."""

import torch
from monai.apps.detection.networks import retinanet_network
from monai.networks import nets

from tests.census.held_out._labels import INPUT, transposed
from tests.census.specimen import Torch, specimen


# It has no head: its last convolution is a residual branch, which the one before it feeds.
@specimen(
    labels={
        "model.0.conv.unit0.conv.weight": INPUT,
        "model.0.residual.weight": INPUT,
        "*.2.0.conv.weight": transposed(3),
        "*": "muon",
    }
)
def unet():
    model = nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    return Torch(model, torch.randn(2, 1, 32, 32, 32))


@specimen(labels={"convInit.*": INPUT, "conv_final.*": "adamw", "*": "muon"})
def segresnet():
    model = nets.SegResNet(init_filters=16, in_channels=4, out_channels=3, dropout_prob=0.2)
    return Torch(model, torch.randn(1, 4, 16, 16, 16))


@specimen(
    labels={
        "swinViT.patch_embed.*": INPUT,
        "encoder1.layer.conv[13].*": INPUT,
        "*.relative_position_bias_table": "adamw",
        "*.transp_conv.*": transposed(2),
        "out.*": "adamw",
        "*": "muon",
    }
)
def swin_unetr():
    model = nets.SwinUNETR(in_channels=1, out_channels=14, spatial_dims=2)
    return Torch(model, torch.randn(1, 1, 64, 64))


@specimen(
    labels={
        "feature_extractor.body.conv1.*": INPUT,
        "*.cls_logits.*": "adamw",
        "*.bbox_reg.*": "adamw",
        "*": "muon",
    }
)
def retinanet():
    backbone = nets.resnet18(spatial_dims=2, n_input_channels=1, conv1_t_stride=2)
    pyramid = retinanet_network.resnet_fpn_feature_extractor(backbone, 2, returned_layers=(1, 2))
    model = retinanet_network.RetinaNet(2, num_classes=1, num_anchors=3, feature_extractor=pyramid)
    return Torch(model, torch.randn(2, 1, 32, 32))


@specimen(labels={"features.conv0.*": INPUT, "class_layers.*": "adamw", "*": "muon"})
def densenet121():
    return Torch(nets.DenseNet121(2, in_channels=1, out_channels=6), torch.randn(2, 1, 64, 64))
