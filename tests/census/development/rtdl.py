import rtdl_revisiting_models as rtdl
import torch

from tests.census.specimen import Torch, specimen

FEATURES, CLASSES = 54, 7


@specimen
def mlp():
    model = rtdl.MLP(d_in=FEATURES, d_out=CLASSES, n_blocks=2, d_block=384, dropout=0.1)
    return Torch(model, torch.randn(8, FEATURES))


@specimen
def resnet():
    model = rtdl.ResNet(
        d_in=FEATURES,
        d_out=CLASSES,
        n_blocks=2,
        d_block=192,
        d_hidden_multiplier=2.0,
        dropout1=0.15,
        dropout2=0.0,
    )
    return Torch(model, torch.randn(8, FEATURES))


@specimen
def ft_transformer():
    options = rtdl.FTTransformer.get_default_kwargs()
    model = rtdl.FTTransformer(
        n_cont_features=10, cat_cardinalities=[4, 40], d_out=CLASSES, **options
    )
    return Torch(model, torch.randn(8, 10), torch.randint(4, (8, 2)))
