import enum
import sys

import torch

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

ABSENT = [
    f"rectools.{name}"
    for name in (
        "dataset",
        "dataset.dataset",
        "dataset.features",
        "dataset.torch_datasets",
        "types",
        "models.base",
        "models.rank",
        "models.nn.transformers.base",
        "models.nn.transformers.data_preparator",
    )
]
with without(*ABSENT, init_of="rectools"), without(init_of="rectools.models"):
    sys.modules["rectools.models.rank"].Distance = enum.StrEnum("Distance", ["DOT", "COSINE"])
    from rectools.models.nn import item_net
    from rectools.models.nn.transformers import ligr, net_blocks, similarity, torch_backbone

ITEMS, WIDTH, HEADS, SESSION = 3706, 256, 4, 20


def next_item(layers):
    items = item_net.SumOfEmbeddingsConstructor(
        ITEMS, [item_net.IdEmbeddingsItemNet(WIDTH, ITEMS, 0.2)]
    )
    positions = net_blocks.LearnableInversePositionalEncoding(True, SESSION, WIDTH)
    scores = similarity.DistanceSimilarityModule()
    model = torch_backbone.TransformerTorchBackbone(HEADS, 0.2, items, positions, layers, scores)
    return Torch(model, {"x": torch.randint(1, ITEMS, (2, SESSION))})


@specimen
def bert4rec():
    return next_item(net_blocks.PreLNTransformerLayers(2, WIDTH, HEADS, 0.2))


@specimen
def esasrec():
    return next_item(ligr.LiGRLayers(2, WIDTH, HEADS, 0.2))
