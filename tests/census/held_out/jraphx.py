"""JraphX: node classifiers in NNX, with the features and classes of Cora."""

import jax.numpy as jnp
from flax import nnx
from jraphx.nn import models

from tests.census.held_out._flax import stateful
from tests.census.held_out._labels import INPUT
from tests.census.specimen import specimen

LABELS = {"convs.0.*": INPUT, "convs.2.*": "adamw", "*": "muon"}


def classifier(kind, **options):
    def build():
        return kind(1433, 64, num_layers=3, out_features=7, rngs=nnx.Rngs(0), **options)

    edges = jnp.stack([jnp.arange(10), jnp.roll(jnp.arange(10), 1)])
    return stateful(build, kind.__call__, jnp.zeros((10, 1433)), edges)


@specimen(labels=LABELS)
def gcn():
    return classifier(models.GCN)


@specimen(labels={"*.att_*": "adamw"} | LABELS)
def gat():
    return classifier(models.GAT, heads=8)


@specimen(labels=LABELS)
def graphsage():
    return classifier(models.GraphSAGE)
