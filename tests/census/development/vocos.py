import torch

from tests.census.development._audio import torchaudio  # noqa: F401
from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without("encodec"):
    from vocos import Vocos, feature_extractors, heads, models


@specimen
def vocoder():
    backbone = models.VocosBackbone(100, dim=128, intermediate_dim=384, num_layers=4)
    head = heads.ISTFTHead(128, n_fft=1024, hop_length=256)
    model = Vocos(feature_extractors.MelSpectrogramFeatures(), backbone, head)
    # Its own forward is for inference.
    return Torch(
        model, torch.randn(2, 4096), forward=lambda m, x: m.head(m.backbone(m.feature_extractor(x)))
    )
