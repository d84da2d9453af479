"""GluonTS: hourly forecasters with the defaults of their estimators, trained through `loss`."""

import inspect

import torch
from gluonts.torch import (
    DeepAREstimator,
    PatchTSTEstimator,
    TemporalFusionTransformerEstimator,
    TiDEEstimator,
)

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen

SERIES = {"num_feat_static_cat": 1, "cardinality": [321]}


def forecaster(estimator):
    model = estimator.create_lightning_module().model
    batch = {
        name: value if value.dtype == torch.long else torch.rand_like(value)
        for name, value in model.describe_inputs(batch_size=2).zeros().items()
        if name in inspect.signature(model.loss).parameters
    }
    batch["past_observed_values"].fill_(1)
    batch |= {"future_target": torch.rand(2, 24), "future_observed_values": torch.ones(2, 24)}
    return Torch(model, forward=type(model).loss, **batch)


@specimen(labels={"embedder.*": "adamw", "rnn.weight_ih_l0": INPUT, "*": "muon"})
def deepar():
    return forecaster(DeepAREstimator("h", prediction_length=24, **SERIES))


@specimen(labels={"feat_static_embed.*": "adamw", "args_proj.*": "adamw", "*": "muon"})
def temporal_fusion():
    return forecaster(TemporalFusionTransformerEstimator("h", 24, static_cardinalities=[321]))


@specimen(labels={"patch_proj.*": INPUT, "*": "muon"})
def patch_tst():
    return forecaster(PatchTSTEstimator(prediction_length=24, patch_len=16))


@specimen(
    labels={
        "embedder.*": "adamw",
        "feat_proj.proj.fc.0.*": INPUT,
        "feat_proj.proj.skip.*": INPUT,
        "loopback_skip.*": INPUT,
        "*": "muon",
    }
)
def tide():
    return forecaster(TiDEEstimator("h", prediction_length=24, **SERIES))
