import loralib
import torchvision

from tests.census.development._support import images
from tests.census.specimen import Torch, specimen


@specimen
def vision_transformer():
    """Adapts each MLP, and trains a new head."""
    model = torchvision.models.VisionTransformer(32, 8, 2, 3, 192, 768, num_classes=100)
    for block in model.encoder.layers:
        block.mlp[0], block.mlp[3] = loralib.Linear(192, 768, r=8), loralib.Linear(768, 192, r=8)
    loralib.mark_only_lora_as_trainable(model)
    model.heads.requires_grad_()
    return Torch(model, images(32))
