"""Ultralytics: detection and instance segmentation, from the configurations that it ships."""

import torch
from ultralytics.nn import tasks

from tests.census.held_out._labels import INPUT, transposed
from tests.census.specimen import Torch, specimen


def predictions(model, images):
    """The loss reads only the sizes of the feature maps."""
    return {name: value for name, value in model(images).items() if name != "feats"}


@specimen(labels={"model.0.*": INPUT, "model.22.cv[23].?.2.weight": "adamw", "*": "muon"})
def yolov8n():
    model = tasks.DetectionModel("yolov8n.yaml", verbose=False)
    return Torch(model, torch.rand(2, 3, 64, 64), forward=predictions)


@specimen(
    labels={
        "model.0.*": INPUT,
        "*.attn.pe.*": "adamw",
        "model.23.cv3.?.[01].0.conv.weight": "adamw",  # Depthwise.
        "model.23.cv[234].?.2.weight": "adamw",
        "model.23.proto.cv3.*": "adamw",
        "model.23.proto.upsample.*": transposed(2),
        "*": "muon",
    }
)
def yolo11n_seg():
    model = tasks.SegmentationModel("yolo11n-seg.yaml", verbose=False)
    return Torch(model, torch.rand(2, 3, 64, 64), forward=predictions)


# The boxes of each stage are outputs. The next stage reads only a detached copy, so they are heads.
@specimen(
    labels={
        "model.0.stem1.*": INPUT,
        "model.[248].conv.weight": "adamw",  # Depthwise, as is the next.
        "model.[5679].m.?.conv2.conv.weight": "adamw",
        "*.denoising_class_embed.*": "adamw",
        "*_score_head.*": "adamw",
        "*_bbox_head.*layers.2.weight": "adamw",
        "*": "muon",
    }
)
def rtdetr_l():
    model = tasks.RTDETRDetectionModel("rtdetr-l.yaml", verbose=False)
    targets = {
        "cls": torch.tensor([3, 17]),
        "bboxes": torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.4, 0.6, 0.3, 0.2]]),
        "batch_idx": torch.tensor([0, 1]),
        "gt_groups": [1, 1],
    }
    images = torch.rand(2, 3, 64, 64)
    return Torch(model, images, targets, forward=lambda m, x, y: m.predict(x, batch=y)[:4])
