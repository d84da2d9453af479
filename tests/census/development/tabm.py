import rtdl_num_embeddings
import torch
from tabm import TabM

from tests.census.specimen import Torch, specimen


def ensemble(**options):
    model = TabM.make(n_num_features=10, cat_cardinalities=[4, 40], d_out=7, **options)
    return Torch(model, torch.randn(8, 10), torch.randint(4, (8, 2)))


@specimen
def default():
    return ensemble()


@specimen
def periodic_embeddings():
    return ensemble(num_embeddings=rtdl_num_embeddings.PeriodicEmbeddings(10, lite=False))
